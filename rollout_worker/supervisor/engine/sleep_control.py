"""Puts the engine to sleep while the spool says so, once the work in hand is done."""

from collections.abc import Callable

from rollout_spool.fs.layout import Spool
from rollout_spool.fs.watch import Listing
from rollout_worker.supervisor.engine.manager import EngineManager, Phase

_EVERY_S = 0.2


class SleepControl:
    def __init__(
        self, spool: Spool, worker_id: str, engine: EngineManager, clock: Callable[[], float]
    ) -> None:
        self._listing = Listing(spool.sleep, every_s=30)  # it may name every worker
        self._worker_id = worker_id
        self._engine = engine
        self._clock = clock
        self._looked_at = -_EVERY_S
        self.wanted = False

    def look(self, *, busy: bool) -> None:
        if self._clock() - self._looked_at >= _EVERY_S:
            self._looked_at = self._clock()
            if (names := self._listing.poll()) is not None:
                self.wanted = self._worker_id in names
        if self.wanted and not busy and self._engine.phase is Phase.READY:
            self._engine.sleep()
        elif not self.wanted and self._engine.phase is Phase.ASLEEP:
            self._engine.wake()
