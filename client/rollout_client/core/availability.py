"""Whether a wait can still end: the spool is there, and a worker serves it or is on its way."""

import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rollout_client.pools.pending import PendingWorkers
from rollout_spool.errors import SetupError, WorkerError, printable
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.roster import LONGEST_GAP_S, Worker

log = logging.getLogger(__name__)

_START_S = 120.0  # the longest that a launched worker may take to its first heartbeat
_ASK_EVERY_S = 2.0
_WORKER_COMMAND = re.compile(r"(.*/)?rollout[-_]worker")


def check_spool(spool: Spool) -> None:
    if "results" not in spool.top.names():
        raise SetupError(f"the spool {spool.root} has been deleted", "bad_spool")


@contextmanager
def naming_a_deleted_spool(spool: Spool) -> Iterator[None]:
    try:
        yield
    except OSError:
        check_spool(spool)
        raise


def no_worker(spool: Spool, workers: list[Worker], request_id: str) -> WorkerError:
    """Says what became of the worker that was heard from last."""
    advice = (
        "start one with spawn_worker() or rollout-worker, or raise `worker_wait_s` if one is on "
        "its way; the request stays queued"
    )
    if not workers:
        return WorkerError(f"no worker serves {spool.root}: {advice}", request_id=request_id)
    last, status = workers[-1], workers[-1].status
    code, fate = "no_worker", "died, or is cut off"
    if status and status.state == "failed":
        code, fate = "worker_failed", f"failed: {status.cause}"
    elif status and status.state == "stopped":
        fate = f"stopped: {status.cause}"
    return WorkerError(
        f"no worker serves {spool.root}. The last, {last.worker_id}, {fate}. Then {advice}",
        code,
        detail=spool.log_tail(last.worker_id),
        request_id=request_id,
    )


class Availability:
    """Decides when to stop waiting for a worker."""

    def __init__(
        self, spool: Spool, worker_wait_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.awaited: str | None = None  # how a worker is on its way, while none serves
        self._spool = spool
        self._worker_wait_s = worker_wait_s
        self._clock = clock
        self._pools = PendingWorkers(spool)
        self._looked_at = self._asked_at = -math.inf
        self._unserved_s = 0.0

    def gives_up(self, workers: list[Worker]) -> bool:
        now = self._clock()
        gap_s, self._looked_at = now - self._looked_at, now
        if gap_s > LONGEST_GAP_S or any(worker.serving for worker in workers):
            self.awaited, self._unserved_s = None, 0.0
            return False
        self._unserved_s += gap_s
        overdue = self._unserved_s > self._worker_wait_s
        if not overdue and min(self._unserved_s, now - self._asked_at) < _ASK_EVERY_S:
            return False
        before = self.awaited
        self.awaited = self._pools.reason() or launched_worker(self._spool.root, workers)
        self._looked_at = self._asked_at = self._clock()  # a scheduler can take seconds to answer
        if self.awaited and self.awaited != before:
            log.warning("waiting for a worker: %s", printable(self.awaited))
        expected = self.awaited or before  # it may have arrived since `workers` was read
        if expected or overdue:
            self._unserved_s = 0.0
        return overdue and not expected


def launched_worker(root: str, workers: list[Worker]) -> str | None:
    """A young process of this host that runs a worker on `root`, which has not been heard from.

    It may be the shell, `ssh` or `srun` that is to start the worker.
    """
    import psutil

    heard = {worker.status.pid for worker in workers if worker.status}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if time.time() - process.create_time() > _START_S:
                continue
            spools = (os.path.join(process.cwd(), s) for s in _spools_in(process.cmdline()))
            if os.path.realpath(root) in map(os.path.realpath, spools):
                family = {member.pid for member in [process, *process.children(recursive=True)]}
                if family.isdisjoint(heard | {os.getpid()}):
                    return f"process {process.pid} is starting rollout-worker"
    return None


def _spools_in(command: list[str]) -> Iterator[str]:
    for words in command, " ".join(command).split():  # a shell gets its command as one word
        if any(map(_WORKER_COMMAND.fullmatch, words)):
            for word, following in zip(words, [*words[1:], ""], strict=True):
                if word.partition("=")[0] == "--spool":
                    yield os.path.expanduser(word.partition("=")[2] or following)
