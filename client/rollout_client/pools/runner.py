"""The program that a pool's job runs: a parent to one worker, which ends when the parent does.

SIGTERM hands work back now, SIGUSR1 drains, and SIGUSR2 drains and then requeues the Slurm job.
The worker makes up its own id, so a job that is run again never reuses one.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from rollout_client.spawn import worker_environment

STOP, DRAIN, REQUEUE = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
COMMAND = [sys.executable, "-P", "-m", "rollout_client.pools.runner"]
_POLL_S = 0.1


class Runner:
    def __init__(self) -> None:
        self.orders: set[int] = set()  # add to it from any thread, or a signal handler

    def run(self, flags: list[str], may_start: Callable[[], bool] = lambda: True) -> int:
        """Run a worker to its end. The status is 0 if it ended because it was told to."""
        while not self.orders and not may_start():
            time.sleep(_POLL_S)
        if self.orders:
            return 0
        # The worker inherits this thread's mask, in which Ray blocks SIGINT.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "rollout_worker", f"--parent-pid={os.getpid()}", *flags],
            env=worker_environment(os.environ, {}),
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ray kills an actor's process group, with no time to hand back
        )
        while worker.poll() is None and not self.orders:
            time.sleep(_POLL_S)
        worker.terminate()
        while worker.poll() is None and STOP not in self.orders:
            time.sleep(_POLL_S)
        worker.send_signal(signal.SIGINT)  # a second signal ends the draining
        status = worker.wait()
        return 0 if self.orders else status


def _has_ended(pid: int) -> Callable[[], bool]:
    """A trainer's children hold GPUs too, and may outlive it, so they are waited for as well."""
    family: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess):
        family.add(psutil.Process(pid))

    def check() -> bool:
        living, seen = set(), list(family)
        while seen:
            process = seen.pop()
            with suppress(psutil.NoSuchProcess):
                # The trainer may itself have launched this pool, whose jobs are then its children.
                alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
                if alive and process.cmdline()[1:4] != COMMAND[1:]:
                    living.add(process)
                    seen += set(process.children()) - family
        family.clear()
        family.update(living)
        return not living

    return check


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("job_name")  # what a local pool finds this process by
    parser.add_argument("--after-pid", type=int)
    given, flags = parser.parse_known_args()
    runner = Runner()
    for signum in STOP, DRAIN, REQUEUE:
        signal.signal(signum, lambda received, _: runner.orders.add(received))
    may_start = _has_ended(given.after_pid) if given.after_pid else lambda: True
    status = runner.run(flags, may_start)
    # A local pool that was launched from inside a Slurm job must not requeue that job.
    if runner.orders == {REQUEUE} and os.environ.get("SLURM_JOB_NAME") == given.job_name:
        status = subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]).returncode
    sys.exit(status)


if __name__ == "__main__":
    main()
