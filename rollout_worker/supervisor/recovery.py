"""Watches the other workers, and puts right what a dead one left half done."""

import logging
import threading

from rollout_spool import claims
from rollout_spool.layout import Spool
from rollout_spool.roster import Roster, Worker

log = logging.getLogger(__name__)

_EVERY_S = 1.0


class ClaimRecovery:
    def __init__(self, spool: Spool, worker_id: str, roster: Roster) -> None:
        self._spool = spool
        self._worker_id = worker_id
        self._roster = roster
        self._undelivered: set[str] = set()
        self._peers: list[Worker] = []

    def run(self, stopping: threading.Event) -> None:
        """On a thread of its own, since a dead host can block a rename for minutes."""
        while True:
            try:
                self.round()
            except OSError as error:
                log.warning("cannot look after other workers' claims: %s", error)
            if stopping.wait(_EVERY_S):
                return

    def round(self) -> None:
        # A worker beats before it claims, so listing in this order never finds a live holder
        # that the roster has yet to hear of.
        holders = claims.holders(self._spool)
        self._peers = [w for w in self._roster.look() if w.worker_id != self._worker_id]
        alive = {self._worker_id} | {peer.worker_id for peer in self._peers if peer.alive}
        for worker_id in holders:
            if worker_id not in alive:
                for place in claims.held_by(self._spool, worker_id):
                    log.warning("%s is dead; requeueing request %r", worker_id, place.request_id)
                    claims.hand_back(self._spool, place)
                (self._spool.claimed / worker_id).remove_if_empty()
        undelivered = claims.undelivered(self._spool)
        overdue, self._undelivered = undelivered & self._undelivered, undelivered
        claims.deliver(self._spool, overdue)

    def peer_may_load(self, weights_id: str) -> bool:
        """Whether another worker is taking requests and has not failed on these weights."""
        return any(
            peer.serving
            and peer.status is not None
            and peer.status.state not in ("draining", "sleeping")
            and weights_id not in peer.status.unloadable
            for peer in self._peers
        )
