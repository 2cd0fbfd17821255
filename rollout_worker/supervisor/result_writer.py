"""Writes records, and holds on to those that cannot be written yet, as on a full disk."""

import logging
from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from rollout_spool import claims
from rollout_spool.claims import RequestFile
from rollout_spool.errors import RolloutError, error_for, traceback_tail
from rollout_spool.heartbeat import RecentError
from rollout_spool.layout import Spool
from rollout_spool.result import COLUMNS, Result, error_record

log = logging.getLogger(__name__)

_RETRY_S = 0.5


def _in_pieces(result: Result) -> Iterator[bytes]:
    """Its JSON, from samples that a job has encoded. To join many would hold up the heartbeat."""
    fields = msgspec.structs.asdict(result)
    columns = {name: fields.pop(name) for name in COLUMNS if fields[name] is not None}
    yield msgspec.json.encode(fields).removesuffix(b"}")
    for name, rows in columns.items():
        yield f',"{name}":['.encode()
        for prompt, row in enumerate(rows):
            yield b",[" if prompt else b"["
            for number, sample in enumerate(row):
                yield from (b",", sample) if number else (sample,)
            yield b"]"
        yield b"]"
    yield b"}"


class ResultWriter:
    def __init__(self, spool: Spool, clock: Callable[[], float]) -> None:
        self._spool = spool
        self._clock = clock
        self._pending: deque[tuple[RequestFile, list[bytes]]] = deque()
        self._retry_at: float | None = None
        self.served = self.errors = 0
        self.recent_errors: deque[RecentError] = deque(maxlen=5)

    @property
    def places(self) -> list[RequestFile]:
        return [place for place, _ in self._pending]

    @property
    def is_stuck(self) -> bool:
        return self._retry_at is not None

    def answer(self, place: RequestFile, result: Result) -> None:
        self.served += 1
        self._pending.append((place, list(_in_pieces(result))))

    def fail(self, place: RequestFile, digest: str | None, error: RolloutError) -> None:
        log.warning("request %r failed (%s): %s", place.request_id, error.code, error.message)
        self.errors += 1
        error = error_for(error.code, error.message, error.detail or traceback_tail(error))
        record = error_record(place.request_id, digest, error)
        summary = (record.error or "")[:300]
        self.recent_errors.append(RecentError(place.request_id, error.code, summary))
        self._pending.append((place, [msgspec.json.encode(record)]))

    def flush(self) -> None:
        if self._retry_at is not None and self._clock() < self._retry_at:
            return
        settled = self._settle_pending()
        try:
            claims.deliver(self._spool, settled)
        except OSError as error:  # they are answered for good, and any patrol will deliver them
            log.error("cannot deliver a record yet: %s", error)

    def _settle_pending(self) -> list[str]:
        settled: list[str] = []
        while self._pending:
            place, record = self._pending.popleft()
            try:
                stem = claims.settle(self._spool, place, *record)
            except OSError as error:
                if self._retry_at is None:
                    log.error("cannot answer request %r yet: %s", place.request_id, error)
                self._pending.append((place, record))  # last, so that smaller ones get their turn
                self._retry_at = self._clock() + _RETRY_S
                return settled
            if stem:
                settled.append(stem)
                log.info("answered request %r", place.request_id)
            else:
                log.info("request %r is no longer ours to answer", place.request_id)
        self._retry_at = None
        return settled
