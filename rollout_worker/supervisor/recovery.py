"""Watches the other workers, and puts right what a dead one left half done."""

import logging
import threading

from rollout_spool import claims, progress
from rollout_spool.layout import Spool
from rollout_spool.roster import Roster
from rollout_worker.supervisor.fleet import Fleet

log = logging.getLogger(__name__)

_EVERY_S = 1.0


class ClaimRecovery:
    def __init__(self, spool: Spool, worker_id: str, roster: Roster) -> None:
        self._spool = spool
        self._worker_id = worker_id
        self._roster = roster
        self._undelivered: set[str] = set()

    def run(self, fleet: Fleet, stopping: threading.Event) -> None:
        """On a thread of its own, since a dead host can block a rename for minutes."""
        while True:
            try:
                self.round(fleet)
            except OSError as error:
                log.warning("cannot look after other workers' claims: %s", error)
            if stopping.wait(_EVERY_S):
                return

    def round(self, fleet: Fleet) -> None:
        # A worker beats before it claims, so listing in this order never finds a live holder
        # that the roster has yet to hear of.
        holders = claims.holders(self._spool)
        peers = {w.worker_id: w for w in self._roster.look() if w.worker_id != self._worker_id}
        fleet.peers = peers
        alive = {self._worker_id} | {worker_id for worker_id, peer in peers.items() if peer.alive}
        for worker_id in holders:
            if worker_id not in alive:
                for file in claims.held_by(self._spool, worker_id):
                    log.warning(
                        "%s is dead; requeueing request %r",
                        worker_id,
                        file.request_id,
                        extra={"request_id": file.request_id},
                    )
                    progress.mark_lost(self._spool, file.request_id, file.claim_id)
                    if not claims.hand_back(self._spool, file):
                        claims.clear_late_progress(self._spool, file.request_id)
                (self._spool.claimed / worker_id).remove_if_empty()
        undelivered = claims.undelivered(self._spool)
        overdue, self._undelivered = undelivered & self._undelivered, undelivered
        claims.deliver(self._spool, overdue)
