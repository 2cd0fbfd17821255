"""The process that stamps a trainer's heartbeat. It runs as a script, on the standard library.

A thread would fall silent whenever the trainer holds the GIL, as it does to decode a large result.
"""

import os
import signal
import sys
import time
from contextlib import suppress

MARK = "beat."


def beat(folder: str, mode: int, trainer_pid: int, every_s: float, marks: bool) -> None:
    """With `marks` it also renames a folder inside, for where a stamp may show late."""
    # Schedulers signal every process of a job, and the trainer may go on to save its state.
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    os.umask(0)
    while os.getppid() == trainer_pid:
        with suppress(OSError):
            os.mkdir(folder, mode)  # gc removes it if this host was cut off for long
        with suppress(OSError):
            os.utime(folder, follow_symlinks=False)
        with suppress(OSError):
            if marks:
                _mark(folder, mode)
        time.sleep(every_s)


def _mark(folder: str, mode: int) -> None:
    new = f"{folder}/{MARK}{os.urandom(8).hex()}"
    if old := [name for name in os.listdir(folder) if name.startswith(MARK)]:
        os.rename(f"{folder}/{old[0]}", new)
    else:
        os.mkdir(new, mode)


if __name__ == "__main__":
    beat(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), sys.argv[5] == "True")
