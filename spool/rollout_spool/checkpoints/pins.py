"""A pin asks pruners to spare a version: the empty folder <run>/pinned.<version>.<nonce>.

Its owner keeps stamping it, so the pin of a process that died lapses.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollout_spool.checkpoints.manifest import version_name
from rollout_spool.fs.files import Folder, ignoring_gone, nonce

LEASE_S = 600.0  # several times the longest stall that NFS was seen to cause

_EVERY_S = 10.0
_NAME = re.compile(r"pinned\.(\d+)\.[0-9a-f]{16}")


@contextmanager
def holding(run: Folder, version: int) -> Iterator[None]:
    pin = run / f"pinned.{version_name(version)}.{nonce()}"
    owner, released = os.getpid(), threading.Event()

    def renew() -> None:
        while not released.wait(_EVERY_S):
            with suppress(OSError):
                pin.make()
                pin.touch()

    pin.make()
    thread = threading.Thread(target=renew, name="rollout-pin", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == owner:  # not a forked data loader that is unwinding
            released.set()
            thread.join()
            pin.remove_if_empty()


def held(run: Folder, now: float) -> set[int]:
    return {version for _, version, stamp in _pins(run) if now - stamp <= LEASE_S}


def lapsed(run: Folder, now: float) -> list[Folder]:
    return [pin for pin, _, stamp in _pins(run) if now - stamp > LEASE_S]


def _pins(run: Folder) -> Iterator[tuple[Folder, int, float]]:
    for match in filter(None, map(_NAME.fullmatch, run.names())):
        with ignoring_gone():
            yield run / match[0], int(match[1]), (run / match[0]).stamp()
