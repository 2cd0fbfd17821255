"""Writes what becomes of a claim: its progress, its record, or its return to the queue.

A record that cannot be written yet, as on a full disk, is held until it can.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from rollout_spool.errors import RolloutError, error_for, traceback_tail
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import claims
from rollout_spool.queue.claims import RequestFile
from rollout_spool.queue.heartbeat import RecentError
from rollout_spool.records import array_record
from rollout_spool.records.array_record import PackedResult
from rollout_spool.records.result import COLUMNS, Result, error_record
from rollout_worker.supervisor.jobs.job import Job

log = logging.getLogger(__name__)

_RETRY_S = 0.5


def _tag(file: RequestFile) -> dict[str, str]:
    return {"request_id": file.request_id}


def _in_pieces(result: Result) -> Iterator[bytes]:
    """Its JSON, from samples that a job has encoded. To join many would hold up the heartbeat."""
    fields = {name: getattr(result, name) for name in Result.__struct_fields__}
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


def _encode(result: Result) -> list[bytes]:
    if not isinstance(result, PackedResult):
        return list(_in_pieces(result))
    extras = msgspec.structs.replace(result.extras, prompt_token_ids=[])
    rest = b"".join(_in_pieces(msgspec.structs.replace(result, extras=extras)))
    return list(array_record.encode(result, rest))


class ResultWriter:
    def __init__(self, spool: Spool, clock: Callable[[], float]) -> None:
        self._spool = spool
        self._clock = clock
        self._pending: deque[tuple[RequestFile, list[bytes]]] = deque()
        self._retry_at: float | None = None
        self.served = self.errors = 0
        self.recent_errors: deque[RecentError] = deque(maxlen=5)

    @property
    def files(self) -> list[RequestFile]:
        return [file for file, _ in self._pending]

    @property
    def is_stuck(self) -> bool:
        return self._retry_at is not None

    def answer(self, file: RequestFile, result: Result) -> None:
        self.served += 1
        self._pending.append((file, _encode(result)))

    def fail(self, file: RequestFile, digest: str | None, error: RolloutError) -> None:
        log.warning(
            "request %r failed (%s): %s",
            file.request_id,
            error.code,
            error.message,
            extra=_tag(file),
        )
        self.errors += 1
        error = error_for(error.code, error.message, error.detail or traceback_tail(error))
        record = error_record(file.request_id, digest, error)
        summary = (record.error or "")[:300]
        self.recent_errors.append(RecentError(file.request_id, error.code, summary))
        self._pending.append((file, [msgspec.json.encode(record)]))

    def save(self, job: Job) -> bool:
        """Returns whether all that the job has drawn is now on disk."""
        if job.origin is None or not job.starts:
            return True
        try:
            job.writer.save(job.origin, job.prompt_token_ids, job.unsaved, job.starts)
        except OSError as error:
            log.warning("cannot save the progress of a request: %s", error, extra=job.tag)
            return False
        job.unsaved.clear()
        return True

    def mark_alone(self, job: Job) -> None:
        with suppress(OSError):  # then this loss, if it comes, is not counted
            job.writer.mark_alone()

    def hand_back(self, file: RequestFile, worker_id: str | None) -> None:
        """To the queue, or to that worker. A claim that will not move is taken up again."""
        try:
            if worker_id:
                claims.hand_over(self._spool, file, worker_id)
            else:
                log.info("handing back request %r", file.request_id, extra=_tag(file))
                claims.hand_back(self._spool, file)
        except OSError as error:
            log.error("cannot hand back request %r: %s", file.request_id, error, extra=_tag(file))

    def forget(self, job: Job) -> None:
        """Its claim is gone. If it has ended, a save that came too late must not stay behind."""
        if job.starts:
            claims.clear_late_progress(self._spool, job.file.request_id)

    def flush(self) -> bool:
        """Returns whether any record was written."""
        if self._retry_at is not None and self._clock() < self._retry_at:
            return False
        settled = self._settle_pending()
        try:
            claims.deliver(self._spool, settled)
        except OSError as error:  # they are answered for good, and any worker will deliver them
            log.error("cannot deliver a record yet: %s", error)
        return bool(settled)

    def _settle_pending(self) -> list[str]:
        settled: list[str] = []
        while self._pending:
            file, record = self._pending.popleft()
            try:
                stem = claims.settle(self._spool, file, *record)
            except OSError as error:
                if self._retry_at is None:
                    log.error(
                        "cannot answer request %r yet: %s", file.request_id, error, extra=_tag(file)
                    )
                self._pending.append((file, record))  # last, so that smaller ones get their turn
                self._retry_at = self._clock() + _RETRY_S
                return settled
            if stem:
                settled.append(stem)
                log.info("answered request %r", file.request_id, extra=_tag(file))
            else:
                log.info(
                    "request %r is no longer ours to answer", file.request_id, extra=_tag(file)
                )
        self._retry_at = None
        return settled
