"""Decides whether file events wake this worker, so that one request does not wake a whole host.

A worker that keeps hearing of requests which others take stops listening, and only polls. It
listens again once it has claimed one. So it is the workers that are being used that listen, and
when they leave a request to a peer, they ring for that peer by stamping its folder of claims.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

from rollout_spool.fs.layout import Spool
from rollout_spool.fs.watch import FileEvents, PollBackoff, on_arrival

_MISSES_ALLOWED = 2


class Listener:
    def __init__(self, spool: Spool, worker_id: str, polling: PollBackoff) -> None:
        self._spool = spool
        self._worker_id = worker_id
        self._polling = polling
        self._events = FileEvents()
        self._misses = 0

    def start(self, wake: Callable[[str], None]) -> None:
        bell = self._spool.claimed / self._worker_id
        self._events = on_arrival(self._spool.requests, wake, bell=bell)

    def heard(self, now: float) -> None:
        self._misses += 1  # until it turns out otherwise
        if not self._polling.standing_by:
            self._polling.heard_event(now)

    def claimed(self) -> None:
        self._misses = 0
        if self._polling.standing_by:
            self._polling.standing_by = False
            self._events.resume()

    def pause_if_unneeded(self) -> None:
        if self._misses > _MISSES_ALLOWED and not self._polling.standing_by:
            self._events.pause()
            self._polling.stand_by()

    def ring(self, worker_ids: Iterable[str]) -> None:
        for worker_id in set(worker_ids) - {self._worker_id}:
            with suppress(OSError):  # it has left, or will see the request at its next poll
                (self._spool.claimed / worker_id).touch()
