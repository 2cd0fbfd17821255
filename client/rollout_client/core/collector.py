"""Waiting for the records of requests, on a thread or in a coroutine."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from copy import copy

from rollout_client.core.deadline import Deadline
from rollout_client.core.result_watcher import ResultWatcher
from rollout_client.core.submission import Submission
from rollout_spool.errors import CollectTimeoutError, RolloutError
from rollout_spool.fs.layout import Spool
from rollout_spool.records.result import Result


class Arrivals:
    """The records that some batches still lack. `wake` is called, on any thread, when one shows."""

    def __init__(
        self, watcher: ResultWatcher, batches: Iterable[Submission], wake: Callable[[], object]
    ) -> None:
        self._watcher = watcher
        self._wake = wake
        self._pending: dict[Future[None], tuple[Submission, str]] = {}
        for batch in batches:
            for part_id in batch.part_ids:
                self._expect(batch, part_id)

    def _expect(self, batch: Submission, part_id: str) -> None:
        arrival, wake = self._watcher.expect(part_id), self._wake
        self._pending[arrival] = batch, part_id
        arrival.add_done_callback(lambda done: done.cancelled() or wake())

    def due(self, deadline: Deadline) -> Iterator[tuple[Submission, str]]:
        """The parts to read now. Once time is up, that is all of them, and then TimeoutError."""
        late = deadline.left == 0
        for arrival in [arrival for arrival in self._pending if late or arrival.done()]:
            batch, part_id = self._pending.pop(arrival)
            if not arrival.cancel() and (error := arrival.exception()):
                if isinstance(error, RolloutError):
                    error = copy(error)
                    error.request_id = batch.request_id
                raise error
            yield batch, part_id
        if late and self._pending:
            raise TimeoutError

    def take(self, batch: Submission, part_id: str, record: bytes | None) -> bool:
        """Returns whether the batch has ended."""
        if record is None:  # not there yet, or NFS lists it and will not yet open it
            self._watcher.forget(part_id)
            self._expect(batch, part_id)
            return False
        batch.check(part_id, record)
        return batch.ended

    def close(self) -> None:
        for arrival in self._pending:
            arrival.cancel()


class Collector:
    def __init__(self, spool: Spool, worker_wait_s: float) -> None:
        self._spool = spool
        self._worker_wait_s = worker_wait_s
        self._watchers: dict[int, ResultWatcher] = {}  # by pid: a fork keeps no threads

    @property
    def watcher(self) -> ResultWatcher:
        pid = os.getpid()
        return self._watchers.get(pid) or self._watchers.setdefault(
            pid, ResultWatcher(self._spool, self._worker_wait_s)
        )

    @contextmanager
    def naming_timeouts(self, request_ids: Iterable[str], deadline: Deadline) -> Iterator[None]:
        """Turns a TimeoutError into one that names the first of `request_ids` by then."""
        try:
            yield
        except TimeoutError:
            request_id, awaited = next(iter(request_ids)), self.watcher.availability.awaited
            why = f", and waits for a worker: {awaited}" if awaited else ""
            raise CollectTimeoutError(
                f"request {request_id} has no result after {deadline.timeout} s{why}; "
                "collect it again, or cancel it",
                request_id=request_id,
            ) from None

    def results(
        self, request_ids: Iterable[str], deadline: Deadline, max_staleness: int | None = None
    ) -> Iterator[tuple[Submission, Result]]:
        """Each request as soon as it has ended. Its records stay in the spool."""
        left, news = dict.fromkeys(request_ids), threading.Event()
        with self.naming_timeouts(left, deadline):
            batches = (Submission(self._spool, request_id) for request_id in left)
            with closing(Arrivals(self.watcher, deadline.run(list, batches), news.set)) as arrivals:
                while left:
                    news.wait(deadline.left)
                    news.clear()
                    for batch, part_id in arrivals.due(deadline):
                        if arrivals.take(batch, part_id, deadline.run(batch.read, part_id)):
                            yield batch, deadline.run(batch.result, max_staleness)
                            del left[batch.request_id]
