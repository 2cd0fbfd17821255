"""Durable requests for an event loop. Threads queue and remove them, so the loop never blocks."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic

from rollout_client.core.durable import DurableRequest, DurableRequests, L
from rollout_client.core.submission import unknown_request
from rollout_spool.errors import RolloutError

log = logging.getLogger(__name__)

GATHER_S = 0.01  # for requests that can share a listing of the spool

Queued = Future[DurableRequest[L]]


def already_queued(request: DurableRequest[L]) -> Queued[L]:
    (queued := Future[DurableRequest[L]]()).set_result(request)
    return queued


class BackgroundRequests(Generic[L]):
    def __init__(self, durable: DurableRequests[L], threads: int) -> None:
        self._durable, self._unwanted, self._removal_is_due = durable, deque[Queued[L]](), False
        self._submitting = ThreadPoolExecutor(threads, "rollout-submit")
        self._removing = ThreadPoolExecutor(1, "rollout-remove")

    def start(
        self, label: L, fields: Callable[[], dict[str, Any]], *, split: bool = False
    ) -> Queued[L]:
        return self._submitting.submit(lambda: self._durable.start(label, fields(), split=split))

    async def joined(self, queued: Queued[L], *, again: bool = False) -> DurableRequest[L]:
        """Ready for `ended`. `again` says that it is inherited, or has been awaited before."""
        request = await asyncio.shield(asyncio.wrap_future(queued))
        if again and not await asyncio.to_thread(self._durable.adopt, request):
            raise unknown_request(self._durable.spool, request.request_id)
        return request

    def remove(self, requests: Iterable[Queued[L]]) -> None:
        """Returns at once. Any that has not ended is cancelled."""
        self._unwanted += requests
        if self._unwanted and not self._removal_is_due:
            self._removal_is_due = True
            self._removing.submit(self._remove_unwanted)

    def close(self) -> None:
        """Returns when the spool has all that was asked of it."""
        self._submitting.shutdown()
        self._removing.shutdown()

    def _remove_unwanted(self) -> None:
        time.sleep(GATHER_S)
        self._removal_is_due = False
        started = [self._unwanted.popleft() for _ in range(len(self._unwanted))]
        try:
            self._durable.release(each.result() for each in started if not each.exception())
        except RolloutError as error:
            log.warning("some requests stay in the spool until gc: %s", error)
