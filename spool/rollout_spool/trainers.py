"""A trainer's heartbeat: the timestamp of trainers/<name>/. Workers on any host can follow it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollout_spool.files import is_gone
from rollout_spool.layout import Spool
from rollout_spool.roster import Silence

_EVERY_S = 0.5


@contextmanager
def beating(spool: Spool, name: str) -> Iterator[None]:
    folder, done = spool.trainers / name, threading.Event()

    def beat() -> None:
        while not done.wait(_EVERY_S):
            with suppress(OSError):
                folder.make()
                folder.touch()

    folder.make()
    thread = threading.Thread(target=beat, name="rollout-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        folder.remove_if_empty()


def wait_for_end_of_trainer(spool: Spool, name: str, lease_s: float) -> None:
    """Return once the trainer has left, or has been silent or absent for `lease_s`."""
    silence, seen = Silence(0.0, time.monotonic()), False
    while silence.seconds <= lease_s:
        time.sleep(_EVERY_S)
        try:
            silence.observe((spool.trainers / name).stamp(), time.monotonic())
            seen = True
        except OSError as error:
            if seen and is_gone(error):
                return
            silence.observe(silence.stamp, time.monotonic())
