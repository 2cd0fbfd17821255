"""Checks whether a pool or this host is starting a worker, so that a client keeps waiting."""

import logging
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from rollout_client.pools import records
from rollout_client.pools.backend import PoolJob
from rollout_client.pools.identity import Identity
from rollout_client.pools.pool import Pool
from rollout_spool.errors import RolloutError
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.roster import Roster, Worker

log = logging.getLogger(__name__)

_ASK_EVERY_S = 10.0
_FIRST_HEARTBEAT_S = 120.0
# Callers ask only while no worker serves, so a pause this long means that a new outage has begun.
_NEW_OUTAGE_S = 30.0
_ANSWER_S = 60.0
_NO_ANSWER = RolloutError, OSError, ValueError, msgspec.DecodeError, subprocess.TimeoutExpired
_WORKER_COMMAND = re.compile(r"(.*/)?rollout[-_]worker")


class PendingWorkers:
    def __init__(self, spool: Spool, clock: Callable[[], float] = time.monotonic) -> None:
        self._spool = spool
        self._clock = clock
        self._reason: str | None = None
        self._asked_at = -math.inf
        self._running_since: dict[tuple[str, str], float] = {}

    def coming(self, workers: list[Worker]) -> str | None:
        """Say why another worker is expected, or None. `workers` are those already seen."""
        return self.reason() or launched_worker(self._spool.root, workers)

    def reason(self) -> str | None:
        """What a pool's next worker waits for, or None if no worker is known to be coming.

        Call it only while no worker serves.
        """
        if self._reason is None or self._clock() - self._asked_at >= _ASK_EVERY_S:
            try:
                self._reason = self._ask()
            except OSError as error:
                log.warning("cannot tell whether a pool has workers to come: %s", error)
                self._reason = None
            self._asked_at = self._clock()
        return self._reason

    def _ask(self) -> str | None:
        if self._clock() - self._asked_at > _NEW_OUTAGE_S:
            self._running_since = {}
        jobs, now = list(self._jobs()), self._clock()
        self._running_since = {
            (name, job.job_id): self._running_since.get((name, job.job_id), now)
            for name, job in jobs
            if job.state == "running"
        }
        for name, job in jobs:
            if job.state != "running":  # one that is ending may be on its way back to the queue
                return f"job {job.job_id} of pool {name} is {job.state} {job.detail}".rstrip()
        # A job whose worker is alive but has failed will not start another.
        if jobs and len(jobs) > sum(w.alive and not w.serving for w in Roster(self._spool).look()):
            for (name, job_id), since in self._running_since.items():
                if now - since < _FIRST_HEARTBEAT_S:
                    running = f"job {job_id} of pool {name} is running"
                    return f"{running}, but its worker is not serving yet"
        return None

    def _jobs(self) -> Iterator[tuple[str, PoolJob]]:
        root = os.path.realpath(self._spool.root)
        for name in self._spool.ids(self._spool.pools.names()):
            try:
                record = records.read(Identity(root, name))
                if record is None or _waits_for_us(record):
                    continue
                if record.notice.backend == "ray" and not _connected_to_ray():
                    jobs = _ask_from_another_process(root, name)
                else:
                    jobs = Pool(root, name).status().jobs
            except _NO_ANSWER as error:
                log.warning("cannot tell whether pool %r has workers to come: %s", name, error)
                continue
            yield from ((name, job) for job in jobs)


def _waits_for_us(record: records.PoolRecord) -> bool:
    """A pool that starts after this process or job can never serve it."""
    ours = {"local": str(os.getpid()), "slurm": os.environ.get("SLURM_JOB_ID")}
    if record.notice.backend == "ray" and _connected_to_ray():
        ours["ray"] = sys.modules["ray"].get_runtime_context().get_job_id()
    after = record.spec.pool.after if record.spec else None
    return after is not None and after == ours.get(record.notice.backend)


def _connected_to_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _ask_from_another_process(spool: str, name: str) -> list[PoolJob]:
    """If we joined Ray here, the trainer's own `ray.init` would fail later."""
    command = [sys.executable, "-P", "-m", "rollout_client", "pool", "list", "--json"]
    done = subprocess.run(
        [*command, f"--spool={spool}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_ANSWER_S,
    )
    for pool in msgspec.json.decode(done.stdout, type=list[dict[str, Any]]):
        if pool["name"] == name:
            if "error" in pool:
                raise RolloutError(pool["error"])
            return msgspec.convert(pool["jobs"], list[PoolJob])
    return []


def launched_worker(root: str, workers: list[Worker]) -> str | None:
    """A young process of this host that runs a worker on `root`, which has not been heard from.

    It may be the shell, `ssh` or `srun` that is to start the worker.
    """
    import psutil

    heard = {worker.status.pid for worker in workers if worker.status}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if time.time() - process.create_time() > _FIRST_HEARTBEAT_S:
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
