"""From a request's id to its checked result."""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress

from rollout_client import validate_result
from rollout_client.deadline import Deadline
from rollout_client.result_watcher import ResultWatcher, unknown_request
from rollout_spool import claims, tickets, weights
from rollout_spool.errors import CollectTimeoutError
from rollout_spool.layout import Spool
from rollout_spool.request import check_id
from rollout_spool.result import Result
from rollout_spool.tickets import RequestSummary

_UNREADABLE_S = 0.01  # between tries at a result that NFS lists but will not yet open


def timed_out(request_id: str, timeout: float | None) -> CollectTimeoutError:
    return CollectTimeoutError(
        f"request {request_id} has no result after {timeout} s; collect it again, or cancel it",
        request_id=request_id,
    )


class Collector:
    def __init__(self, spool: Spool, worker_wait_s: float) -> None:
        self._spool = spool
        self._worker_wait_s = worker_wait_s
        self._watchers: dict[int, ResultWatcher] = {}  # by pid: a fork keeps no threads
        self.summaries: dict[str, RequestSummary] = {}  # of our requests without a ticket

    @property
    def watcher(self) -> ResultWatcher:
        pid = os.getpid()
        return self._watchers.get(pid) or self._watchers.setdefault(
            pid, ResultWatcher(self._spool, self._worker_wait_s)
        )

    def parts_of(self, request_id: str) -> dict[str, RequestSummary | None]:
        """The ids under which the request's records will appear."""
        if summary := self.summaries.get(check_id(request_id)):
            return {request_id: summary}
        if ticket := tickets.read(self._spool, request_id):
            tickets.enqueue_staged(self._spool, ticket)
            return {summary.request_id: summary for summary in ticket.parts}
        if claims.find(self._spool, request_id) is None:
            raise unknown_request(self._spool, request_id)
        return {request_id: None}

    def collect(
        self, request_id: str, timeout: float | None, keep: bool, max_staleness: int | None
    ) -> Result:
        deadline = Deadline(timeout)
        try:
            records = deadline.run(lambda: self._fetch(request_id, deadline))
            parts = [
                validate_result.check(
                    data, part_id, summary, f"{self._spool.results.path}/{part_id}.json"
                )
                for part_id, summary, data in records
            ]
            result = validate_result.merge(request_id, parts)
            deadline.run(lambda: self._localise(result, max_staleness))
        except TimeoutError:
            raise timed_out(request_id, timeout) from None
        if not keep:
            with suppress(TimeoutError):
                deadline.run(lambda: self._remove(request_id, [p.request_id for p in parts]))
        return result

    def ended(self, request_ids: list[str], timeout: float | None) -> Iterator[str]:
        """The ids, each as soon as all its records are there."""
        deadline = Deadline(timeout)
        arrivals: dict[Future[None], str] = {}
        try:
            for request_id, parts in deadline.run(
                lambda: [(each, self.parts_of(each)) for each in request_ids]
            ):
                arrivals |= {self.watcher.expect(part_id): request_id for part_id in parts}
            while arrivals:
                if not (done := wait(arrivals, deadline.left, FIRST_COMPLETED).done):
                    raise TimeoutError
                for arrival in done:
                    arrival.result()
                    if (request_id := arrivals.pop(arrival)) not in arrivals.values():
                        yield request_id
        except TimeoutError:
            raise timed_out(next(iter(arrivals.values() or request_ids)), timeout) from None
        finally:
            for arrival in arrivals:
                arrival.cancel()

    def cancel(self, request_id: str) -> bool:
        return any([claims.cancel(self._spool, part) for part in self.parts_of(request_id)])  # noqa: C419

    def abandon(self, request_id: str) -> None:
        """Cancel a request that nobody will collect, and remove its records."""
        parts = self.parts_of(request_id)
        for part_id in parts:
            claims.cancel(self._spool, part_id)
        self._remove(request_id, parts)

    def _fetch(
        self, request_id: str, deadline: Deadline
    ) -> list[tuple[str, RequestSummary | None, bytes]]:
        parts = self.parts_of(request_id)
        return [
            (part_id, summary, self._wait(part_id, deadline)) for part_id, summary in parts.items()
        ]

    def _wait(self, request_id: str, deadline: Deadline) -> bytes:
        while True:
            arrival = self.watcher.expect(request_id)
            try:
                with suppress(TimeoutError):
                    arrival.result(deadline.left)
            finally:
                arrival.cancel()
            if (data := self._spool.results.read(self._spool.file_name(request_id))) is not None:
                return data
            if deadline.left == 0:
                raise TimeoutError
            self.watcher.forget(request_id)
            time.sleep(_UNREADABLE_S)

    def _localise(self, result: Result, max_staleness: int | None) -> None:
        result.weights_dir = weights.locate(result.weights_dir or "", self._spool.root)
        if max_staleness is not None:
            validate_result.check_staleness(result, result.weights_dir, max_staleness)

    def _remove(self, request_id: str, part_ids: Iterable[str]) -> None:
        # The ticket goes first: left alone, it would stand for a request that no longer exists.
        if self.summaries.pop(request_id, None) is None:
            tickets.discard(self._spool, request_id)
        for part_id in part_ids:
            claims.remove_result(self._spool, part_id)
            self.watcher.forget(part_id)
