"""What the other workers are doing, as their heartbeats tell it."""

import math
import random
from collections.abc import Callable, Collection

from rollout_spool import claims
from rollout_spool.heartbeat import WorkerStatus, read_status
from rollout_spool.layout import Spool
from rollout_spool.roster import Worker

_SAMPLE = 8  # how many peers one decision reads, however large the fleet
_FRESH_S = 0.05
_LEAVING = ("draining", "sleeping")


class Fleet:
    def __init__(self, spool: Spool, worker_id: str, clock: Callable[[], float]) -> None:
        self._spool = spool
        self._worker_id = worker_id
        self._clock = clock
        self._sample: list[WorkerStatus] = []
        self._sampled_at = -math.inf
        self.sampled_share = 1.0  # of all the peers
        self.peers: dict[str, Worker] = {}  # set by the recovery thread, about once a second

    def sample(self) -> list[WorkerStatus]:
        """Some live peers that take requests, as they are now."""
        if self._clock() - self._sampled_at >= _FRESH_S:
            dead = {worker_id for worker_id, peer in self.peers.items() if not peer.alive}
            others = sorted(set(claims.holders(self._spool)) - dead - {self._worker_id})
            chosen = random.sample(others, min(len(others), _SAMPLE))
            statuses = (read_status(self._spool, worker_id) for worker_id in chosen)
            self._sample = [status for status in statuses if status and status.room > 0]
            self._sampled_at = self._clock()
            self.sampled_share = len(chosen) / len(others) if others else 1.0
        return self._sample

    def awake(self) -> list[WorkerStatus]:
        """The peers that are serving, or soon will be, as of the last second."""
        serving = (peer.status for peer in self.peers.values() if peer.serving)
        return [status for status in serving if status and status.state not in _LEAVING]

    def is_awake(self, worker_id: str) -> bool:
        peer = self.peers.get(worker_id)
        if peer and not peer.alive:
            return False
        if peer and peer.status and peer.status.room > 0:
            return True
        status = read_status(self._spool, worker_id)  # it may have started or woken just now
        return status is not None and status.state not in (*_LEAVING, "stopped", "failed")

    def peer_may_load(self, names: Collection[str]) -> bool:
        """Whether some peer has not yet failed on the weights that go by these names."""
        return any(set(status.unloadable).isdisjoint(names) for status in self.awake())
