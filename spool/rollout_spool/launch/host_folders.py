"""Temporary folders that last for as long as some process of this host holds them.

To hold one is to have a shared lock on it, which the kernel releases however the process ends. So
the next worker can tell a folder that is in use from one that a killed process tree left behind.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, get_args

Kind = Literal["engine", "mirror"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_HOST_FILE = "host"


def _boot() -> str:
    """Containers on a host share this and their locks. Nothing from before a reboot is reused."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def path_of(parent: str, kind: Kind, key: str) -> str:
    own = hashlib.sha256(os.fsencode(f"{os.geteuid()} {key}")).hexdigest()[:12]
    return os.path.join(parent, f"rollout-{kind}-{_boot()}-{own}")


class FolderLock:
    """A lock on a folder. It lapses with `close`, or with the process."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    def __enter__(self) -> "FolderLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take(self, *, shared: bool, wait: bool = False) -> bool:
        """False if another holds it, or if it has been removed."""
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        try:
            fcntl.flock(self._fd, mode)
        except BlockingIOError:
            return False
        return self.is_in_place()

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fd), os.lstat(self.path))
        except FileNotFoundError:
            return False

    def is_ours(self) -> bool:
        return os.fstat(self._fd).st_uid == os.geteuid()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def hold(path: str) -> FolderLock:
    """Make the folder if need be, and keep others from clearing it."""
    while True:
        os.makedirs(path, 0o700, exist_ok=True)
        # Another process may be clearing it.
        with suppress(FileNotFoundError), ExitStack() as unless_returned:
            lock = unless_returned.enter_context(FolderLock(path))
            if not lock.is_ours():
                raise PermissionError(errno.EPERM, "It belongs to another user", path)
            if lock.take(shared=True, wait=True):
                if not (host := Path(path, _HOST_FILE)).exists():
                    host.write_text(socket.gethostname())
                unless_returned.pop_all()
                return lock


def clear_unheld(parent: str, *kinds: Kind) -> None:
    """`parent` may be on a shared filesystem, where the locks of other hosts do not show."""
    for kind in kinds or KINDS:
        for path in Path(parent).glob(f"rollout-{kind}-*-*"):
            with suppress(OSError), FolderLock(str(path)) as lock:
                if lock.is_ours() and _is_of_this_host(path) and lock.take(shared=False):
                    shutil.rmtree(path)


def _is_of_this_host(path: Path) -> bool:
    since_boot = path.name.split("-")[2] == _boot()
    return since_boot or (path / _HOST_FILE).read_text() == socket.gethostname()
