"""Finds each job's weights on disk, and watches the run whose weights are loaded for newer ones."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from rollout_spool.checkpoints import manifest, weights
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import RequestError, WeightsError
from rollout_spool.fs.layout import Spool
from rollout_worker import ipc
from rollout_worker.faults import Fault, fault_of
from rollout_worker.supervisor.engine.manager import EngineManager, Phase
from rollout_worker.supervisor.jobs.dispatcher import Dispatcher
from rollout_worker.supervisor.jobs.job import Job, JobState

log = logging.getLogger(__name__)

NFS_LAG_S = 2.0  # how long weights may be absent, or other than stamped, after a request is written
PASSING_S = 15.0  # how long an error such as EIO is given to pass
_LEAST_PATIENCE_S = 0.3
_RETRY_S = 0.1
_FOLLOW_EVERY_S = 0.05
_PREFETCH_EVERY_S = 0.5


class WeightWatcher:
    def __init__(
        self, spool: Spool, engine: EngineManager, work: Dispatcher, clock: Callable[[], float]
    ) -> None:
        self._spool, self._engine, self._work, self._clock = spool, engine, work, clock
        self._failing: dict[Job, tuple[float, float]] = {}  # when to look again, and to give up
        self._followed_at = self._prefetched_at = -math.inf
        self._prefetched: str | None = None

    def look(self) -> None:
        now, jobs = self._clock(), self._work.jobs
        if self._failing:
            self._failing = {job: self._failing[job] for job in jobs if job in self._failing}
        self._find([job for job in jobs if job.state is JobState.FINDING_WEIGHTS])
        loaded = self._engine.weights
        if loaded is None or self._engine.phase is not Phase.READY:
            return
        if now - self._followed_at >= _FOLLOW_EVERY_S:
            self._followed_at, runs = now, defaultdict(list)
            for job in jobs:
                if job.request.follow and job.weights:
                    runs[job.weights_key].append(job)
            for followers in runs.values():
                if any(job.in_engine for job in followers):
                    self._prefetched_at = now
                    self._follow(followers)
        if loaded.version is not None and now - self._prefetched_at >= _PREFETCH_EVERY_S:
            self._prefetched_at = now
            self._prefetch(loaded)

    def _find(self, jobs: list[Job]) -> None:
        seen = dict[str, Weights]()
        resident = (slot.weights for slot in self._engine.slots.held.values())
        held = {(w.location, w.weights_id): w for w in resident if w.version is not None}
        for job in jobs:
            stamp, follow = job.request.weights_id, job.request.follow
            if stamp and (loaded := held.get((job.location, stamp))) and not follow:
                self._work.set_weights(job, loaded)  # the id is a hash: the disk can add nothing
            elif self._clock() >= self._failing.get(job, (0.0,))[0]:
                try:
                    found = seen.get(job.location) or self._identify(job.location)
                    seen[job.location] = found
                    if stamp not in (None, found.weights_id) and not found.on_hub:
                        raise weights.changed_error(job.location, stamp, found.weights_id)
                    if follow and found.version is None:
                        message = f"`follow` needs published weights, and {job.location} is not"
                        self._work.fail(job, RequestError(message))
                    else:
                        newest = self._identify(manifest.newest(job.location)) if follow else found
                        self._failing.pop(job, None)
                        self._work.set_weights(job, newest, named=found)
                except WeightsError as error:
                    self._failed([job], error)

    def _follow(self, followers: list[Job]) -> None:
        try:
            newest = manifest.newest(followers[0].location)
            known = followers[0].weights
            same = known and all(
                job.weights and job.weights.location == newest for job in followers
            )
            self._found(followers, known if known and same else self._identify(newest))
        except WeightsError as error:  # meanwhile they go on with the version that they have
            self._failed(followers, error)

    def _prefetch(self, loaded: Weights) -> None:
        with suppress(WeightsError):  # a request for them will be told
            newest = manifest.newest(loaded.location)
            if newest not in (loaded.location, self._prefetched):
                self._prefetched = newest
                self._engine.send(ipc.Prefetch(self._identify(newest)))

    def _identify(self, location: str) -> Weights:
        return weights.identify(location, self._spool.root)

    def _found(self, jobs: list[Job], found: Weights) -> None:
        for job in jobs:
            self._failing.pop(job, None)
            self._work.set_weights(job, found)

    def _failed(self, jobs: list[Job], error: WeightsError) -> None:
        now, overdue = self._clock(), []
        for job in jobs:
            give_up_at = self._failing[job][1] if job in self._failing else None
            if give_up_at is None:
                log.info("will look again for its weights: %s", error.message, extra=job.tag)
                give_up_at = now + self._patience_s(job, error)
            self._failing[job] = now + _RETRY_S, give_up_at
            if now > give_up_at and job.state is not JobState.STOPPING:
                overdue.append(job)
        if overdue:
            failure = ipc.Failure.of(error, "weights_invalid")
            self._work.weights_failed(overdue, failure, in_engine=False)

    def _patience_s(self, job: Job, error: WeightsError) -> float:
        if fault_of(error) is Fault.PASSING:
            return PASSING_S
        if job.in_engine:
            return NFS_LAG_S
        # From the request's age, so that a mistyped path does not wait that long on every worker.
        return max(_LEAST_PATIENCE_S, NFS_LAG_S - (self._spool.now() - job.written_at))
