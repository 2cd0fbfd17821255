"""Writes records, and holds on to those that cannot be written yet, as on a full disk."""

import logging
from collections import deque
from collections.abc import Callable

import msgspec

from rollout_spool import claims
from rollout_spool.claims import Place
from rollout_spool.errors import RolloutError, error_for, traceback_tail
from rollout_spool.heartbeat import RecentError
from rollout_spool.layout import Spool
from rollout_spool.result import Result, error_record

log = logging.getLogger(__name__)

_RETRY_S = 0.5


class Outbox:
    def __init__(self, spool: Spool, clock: Callable[[], float]) -> None:
        self._spool = spool
        self._clock = clock
        self._pending: deque[tuple[Place, bytes]] = deque()
        self._retry_at: float | None = None
        self.served = self.errors = 0
        self.recent_errors: deque[RecentError] = deque(maxlen=5)

    @property
    def places(self) -> list[Place]:
        return [place for place, _ in self._pending]

    @property
    def is_stuck(self) -> bool:
        return self._retry_at is not None

    def answer(self, place: Place, result: Result) -> None:
        self.served += 1
        self._pending.append((place, msgspec.json.encode(result)))

    def fail(self, place: Place, digest: str | None, error: RolloutError) -> None:
        log.warning("request %r failed (%s): %s", place.request_id, error.code, error.message)
        self.errors += 1
        error = error_for(error.code, error.message, error.detail or traceback_tail(error))
        record = error_record(place.request_id, digest, error)
        summary = (record.error or "")[:300]
        self.recent_errors.append(RecentError(place.request_id, error.code, summary))
        self._pending.append((place, msgspec.json.encode(record)))

    def flush(self) -> None:
        if self._retry_at is not None and self._clock() < self._retry_at:
            return
        while self._pending:
            place, record = self._pending.popleft()
            try:
                if claims.settle(self._spool, place, record):
                    log.info("answered request %r", place.request_id)
                else:
                    log.info("request %r is no longer ours to answer", place.request_id)
            except OSError as error:
                if self._retry_at is None:
                    log.error(
                        "cannot answer request %r yet, and keep trying: %s", place.request_id, error
                    )
                self._pending.append((place, record))  # last, so that smaller ones get their turn
                self._retry_at = self._clock() + _RETRY_S
                return
        self._retry_at = None
