"""The program that a pool's job runs: a parent to one worker, which it replaces if that fails.

SIGTERM hands work back now, SIGUSR1 drains, and SIGUSR2 drains and then requeues the Slurm job.
Each worker gets a new id, so a job that is run again never reuses one.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psutil

from rollout_client.core.deadline import Deadline
from rollout_client.pools.restarts import MAX_RESTARTS, RestartPolicy, WorkerFailure, write_failure
from rollout_client.pools.spawn import start_supervisor
from rollout_spool.errors import SetupError, printable
from rollout_spool.fs.layout import Spool
from rollout_spool.launch.settings import new_worker_id
from rollout_spool.queue.heartbeat import read_status

T = TypeVar("T")

STOP, DRAIN, REQUEUE = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
COMMAND = [sys.executable, "-P", "-m", "rollout_client.pools.runner"]
_POLL_S = 0.1
_SPOOL_ANSWER_S = 5.0


class WorkerKeeper:
    """`arguments` are the job's name, the keeper's own flags, and the worker's."""

    def __init__(self, arguments: list[str]) -> None:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("job_name")  # what a local pool finds this process by
        parser.add_argument("--spool", required=True)
        parser.add_argument("--after-pid", type=int)
        parser.add_argument("--max-restarts", type=int, default=MAX_RESTARTS)
        parser.add_argument("--time-limit-s", type=float, default=0.0)
        self._given, self._flags = parser.parse_known_args(arguments)
        self.job_name: str = self._given.job_name
        self.orders: set[int] = set()  # add to it from any thread, or a signal handler

    def run(self) -> int:
        """Run workers until one ends without failing, or too many have failed in a row.

        The status is 0 if the job ended because it was told to.
        """
        self._note(None)
        if self._given.after_pid:
            self._wait_until(_has_ended(self._given.after_pid))
        policy = RestartPolicy(self._given.max_restarts)
        limit_at = time.monotonic() + (self._given.time_limit_s or math.inf)  # for all its workers
        while not self.orders and (began := time.monotonic()) < limit_at:
            worker_id = new_worker_id()
            status = self._run_worker(worker_id, limit_at - began)
            if status == 0 or self.orders:
                break
            if not self._back_off(policy, worker_id, status, time.monotonic() - began):
                return status
        return 0

    def _run_worker(self, worker_id: str, time_left_s: float) -> int:
        flags = [f"--spool={self._given.spool}", f"--worker-id={worker_id}", *self._flags]
        flags += [f"--time-limit-s={time_left_s}"] if time_left_s < math.inf else []
        worker = start_supervisor(flags, {})
        self._wait_until(lambda: worker.poll() is not None)
        worker.terminate()
        while worker.poll() is None and STOP not in self.orders:
            time.sleep(_POLL_S)
        worker.send_signal(signal.SIGINT)  # a second signal ends the draining
        return worker.wait()

    def _back_off(
        self, policy: RestartPolicy, worker_id: str, status: int, lasted_s: float
    ) -> bool:
        """Report a worker's failure, and wait. Returns whether to start another."""
        last = self._in_spool(lambda spool: read_status(spool, worker_id))
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        cause = f"worker {worker_id} {how}"
        if last and last.state == "failed" and last.cause:
            cause += f": {last.cause}"
        pause_s = policy.pause_after(lasted_s, had_engine=bool(last and last.engine))
        self._note(WorkerFailure(cause, policy.failures, gave_up=pause_s is None))
        next_step = "giving up" if pause_s is None else f"starting another in {pause_s:g} s"
        print(printable(f"{cause}; {next_step}"), file=sys.stderr, flush=True)
        if pause_s is None:
            return False
        resume_at = time.monotonic() + pause_s
        self._wait_until(lambda: time.monotonic() >= resume_at)
        self._note(None)
        # A new worker would bring back a spool that its owner has deleted.
        with suppress(TimeoutError):
            return Deadline(_SPOOL_ANSWER_S).run(lambda: os.path.isdir(self._given.spool))
        return True

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        while not self.orders and not is_done():
            time.sleep(_POLL_S)

    def _note(self, failure: WorkerFailure | None) -> None:
        self._in_spool(lambda spool: write_failure(spool, self.job_name, failure))

    def _in_spool(self, call: Callable[[Spool], T]) -> T | None:
        """A full or hung spool may be why the worker failed, and must not hold up a stop."""
        with suppress(OSError, SetupError):  # a TimeoutError too
            deadline = Deadline(_SPOOL_ANSWER_S)
            return deadline.run(lambda: call(Spool(self._given.spool, create=False)))
        return None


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
    keeper = WorkerKeeper(sys.argv[1:])
    for signum in STOP, DRAIN, REQUEUE:
        signal.signal(signum, lambda received, _: keeper.orders.add(received))
    status = keeper.run()
    # A local pool that was launched from inside a Slurm job must not requeue that job.
    if keeper.orders == {REQUEUE} and os.environ.get("SLURM_JOB_NAME") == keeper.job_name:
        status = subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]).returncode
    sys.exit(status)


if __name__ == "__main__":
    main()
