"""A trainer's heartbeat: the timestamp of trainers/<name>/. Workers on any host can follow it."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rollout_spool.fs.files import Folder, is_gone
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import trainer_beat
from rollout_spool.queue.roster import Silence

_EVERY_S = 0.5


@contextmanager
def beating(spool: Spool, name: str) -> Iterator[None]:
    folder, trainer_pid = spool.trainers / name, os.getpid()
    folder.make()
    arguments = map(
        str, (folder.path, folder.mode, trainer_pid, _EVERY_S, bool(spool.clock_error_s))
    )
    beater = subprocess.Popen(
        [sys.executable, "-I", "-S", trainer_beat.__file__, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C and Ctrl-Z are the trainer's to handle
    )
    try:
        yield
    finally:
        if os.getpid() == trainer_pid:  # not a forked data loader that is unwinding
            beater.kill()
            beater.wait()
            remove(folder)


def remove(folder: Folder) -> None:
    for name in folder.names():
        if name.startswith(trainer_beat.MARK):
            (folder / name).remove_if_empty()
    folder.remove_if_empty()


def wait_for_end_of_trainer(spool: Spool, name: str, lease_s: float) -> None:
    """Return once the trainer has left, or has been silent or absent for `lease_s`."""
    silence, seen, folder = Silence(None, time.monotonic()), False, spool.trainers / name
    while silence.seconds <= lease_s:
        time.sleep(_EVERY_S)
        try:
            marks = folder.names() if spool.clock_error_s else []
            silence.observe((folder.stamp(), marks), time.monotonic())
            seen = True
        except OSError as error:
            if seen and is_gone(error):
                return
            silence.observe(silence.beat, time.monotonic())
