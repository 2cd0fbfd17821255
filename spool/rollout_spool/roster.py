"""Which workers are alive, judged without comparing the clocks of two hosts."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollout_spool.files import is_gone
from rollout_spool.heartbeat import WorkerStatus, pid_space, read_status
from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.layout import Spool

# The most that one gap between two looks can count against a worker. If the observer was frozen or
# the server was down, nobody could have seen a beat.
LONGEST_GAP_S = 3.0


@dataclass
class Silence:
    """For how long a heartbeat has been watched and has not changed."""

    stamp: float
    looked_at: float
    seconds: float = 0.0

    def observe(self, stamp: float, now: float) -> None:
        gap = min(now - self.looked_at, LONGEST_GAP_S)
        self.seconds = self.seconds + gap if stamp == self.stamp else 0.0
        self.stamp, self.looked_at = stamp, now


@dataclass(frozen=True)
class Worker:
    worker_id: str
    status: WorkerStatus | None  # None until it is first written, or if it cannot be read
    silent_s: float
    alive: bool
    stamp: float  # of its last beat, by the file server's clock

    @property
    def serving(self) -> bool:
        """It takes requests, or will once it has started."""
        return self.alive and (self.status is None or self.status.state != "failed")


class Roster:
    """`server_time` stands in for `Spool.now`, which writes. It may run late, but never early."""

    def __init__(
        self,
        spool: Spool,
        clock: Callable[[], float] = time.monotonic,
        server_time: Callable[[], float] | None = None,
    ) -> None:
        self._spool = spool
        self._clock = clock
        self._server_time = server_time or spool.now
        self._pid_space = pid_space()
        self._silences: dict[str, Silence] = {}
        self._workers: dict[str, Worker] = {}

    def look(self) -> list[Worker]:
        """Every worker that has a record, the one heard from last at the end."""
        workers = {}
        for worker_id in self._spool.workers.names():
            known = self._workers.get(worker_id)
            if known and known.status and known.status.exited:
                workers[worker_id] = known
            elif worker := self._look_at(worker_id, known):
                workers[worker_id] = worker
        self._workers = workers
        self._silences = {name: self._silences[name] for name in workers}
        return sorted(workers.values(), key=lambda worker: worker.stamp)

    def _look_at(self, worker_id: str, known: Worker | None) -> Worker | None:
        try:
            stamp = (self._spool.workers / worker_id).stamp()
        except OSError as error:
            if is_gone(error) or isinstance(error, NotADirectoryError):
                return None
            raise
        silence = self._silences.get(worker_id)
        unchanged = known is not None and silence is not None and silence.stamp == stamp
        if silence is None:  # both times are the file server's
            age = max(0.0, self._server_time() - stamp)
            silence = self._silences[worker_id] = Silence(stamp, self._clock(), age)
        else:
            silence.observe(stamp, self._clock())
        # A change within the stamp's tick leaves it as it was, so read until the stamp is old.
        settled = known and unchanged and known.silent_s > LONGEST_GAP_S
        status = known.status if known and settled else read_status(self._spool, worker_id)
        alive = silence.seconds <= (status or WorkerSettings()).lease_s
        if status and (status.exited or self._process_is_gone(status)):
            alive = False
        return Worker(worker_id, status, silence.seconds, alive, stamp)

    def _process_is_gone(self, status: WorkerStatus) -> bool:
        """On the worker's own host there is no need to wait out the lease."""
        if status.pid_space is None or status.pid_space != self._pid_space:
            return False
        try:
            os.kill(status.pid, 0)
            with open(f"/proc/{status.pid}/stat", "rb") as stat:
                return stat.read().rpartition(b")")[2].split()[0] == b"Z"
        except OSError as error:
            return isinstance(error, ProcessLookupError)
