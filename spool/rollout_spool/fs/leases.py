"""A lease is a folder that its owner keeps stamping, so that of a process that died lapses."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rollout_spool.fs.files import Folder

LEASE_S = 600.0  # several times the longest stall that NFS was seen to cause

_EVERY_S = 10.0


@contextmanager
def renewing(lease: Folder, release: Callable[[], object] = lambda: None) -> Iterator[None]:
    owner, released = os.getpid(), threading.Event()

    def renew() -> None:
        while not released.wait(_EVERY_S):
            with suppress(OSError):
                lease.make()
                lease.touch()

    lease.make()
    thread = threading.Thread(target=renew, name="rollout-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == owner:  # not a forked data loader that is unwinding
            released.set()
            thread.join()
            release()
