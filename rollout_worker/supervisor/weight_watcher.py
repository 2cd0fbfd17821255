"""Watches the run whose weights are loaded, for a newer version."""

from collections.abc import Callable
from contextlib import suppress

from rollout_spool import manifest, weights
from rollout_spool.errors import WeightsError
from rollout_worker import ipc as m
from rollout_worker.supervisor.dispatcher import Dispatcher
from rollout_worker.supervisor.engine_manager import EngineManager

_FOLLOWING_S = 0.05
_OTHERWISE_S = 0.5


class WeightWatcher:
    """Points followers at the newest version. Without any, has the engine fetch it ahead."""

    def __init__(
        self, root: str, engine: EngineManager, work: Dispatcher, clock: Callable[[], float]
    ) -> None:
        self._root = root
        self._engine = engine
        self._work = work
        self._clock = clock
        self._looked_at = 0.0
        self._prefetched: str | None = None

    def look(self) -> None:
        loaded, now = self._engine.weights, self._clock()
        if loaded is None or loaded.version is None or self._engine.phase != "ready":
            return
        lines = {job.line for job in self._work.jobs if job.run is not None and job.request.follow}
        if now - self._looked_at < (_FOLLOWING_S if lines else _OTHERWISE_S):
            return
        self._looked_at = now
        for line in lines:
            self._move_followers(line)
        with suppress(WeightsError):  # a request for them will be told
            newest = self._prefetched if lines else manifest.newest(loaded.location)
            if newest and newest not in (loaded.location, self._prefetched):
                self._prefetched = newest
                self._engine.send(m.Prefetch(weights.identify(newest, self._root)))

    def _move_followers(self, line: str) -> None:
        followers = [job for job in self._work.jobs if job.line == line and job.weights]
        try:
            newest = manifest.newest(followers[0].location)
            if all(job.weights and job.weights.location == newest for job in followers):
                return
            found = weights.identify(newest, self._root)
        except WeightsError as error:
            for job in followers:
                self._work.fail(job, error)
        else:
            for job in followers:
                job.weights = found
