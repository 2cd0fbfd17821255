"""Requests that outlive the process that sent them.

A request's id says who owns it and what work it is, and ends in a nonce. So one listing tells a
restarted owner what is under way, and no late file can pass for a new request's. A record stays in
the spool until its owner releases it.

The stream, `batch`, the gateway and TRL's sampler each own such a set. What to send, and when, is
theirs to decide.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from rollout_client.core.deadline import Deadline
from rollout_client.core.staleness import RecentHeads
from rollout_client.core.submission import Submission, discard, forget
from rollout_client.core.submitter import Submitter
from rollout_client.core.survey import Explanation
from rollout_client.core.waiter import Waiter
from rollout_spool.errors import RequestError
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue import claims, tickets
from rollout_spool.records.result import Result


class Label(Protocol):
    """What an owner needs to know of a request, and can read back from its id."""

    @property
    def stem(self) -> str:
        """The id, less the dot and the nonce that end it."""

    @property
    def work(self) -> Hashable:
        """Equal for two requests if either will do."""


L = TypeVar("L", bound=Label)


@dataclass(eq=False)
class DurableRequest(Generic[L]):
    label: L
    request_id: str
    inherited: bool = True  # from an earlier process
    has_ticket: bool = False
    submission: Submission | None = None  # from when it is queued or adopted

    @property
    def has_record(self) -> bool:
        return self.submission is not None and self.submission.is_answered

    def result(self, heads: RecentHeads | None = None) -> Result:
        """Call once it has ended. Raises its error, if it has one."""
        assert self.submission
        return self.submission.result(None, heads)


class DurableRequests(Generic[L]):
    """`parse` gives the label of an id that is this owner's, and None for any other.

    Any thread may start, await and release requests. `next_ended` is for an owner with one thread.
    """

    def __init__(
        self,
        spool: Spool,
        new_waiter: Callable[[], Waiter],
        parse: Callable[[str], L | None],
        submitter: Submitter | None = None,
    ) -> None:
        self.under_way: dict[str, DurableRequest[L]] = {}  # by id, until `keep` or `release`
        self.spool, self._new_waiter, self._parse = spool, new_waiter, parse
        self._submitter = submitter or Submitter(spool)
        self._waiter: Waiter | None = None
        self._inherited: dict[Hashable, list[DurableRequest[L]]] = {}  # by work, until adopted
        with spool_errors(spool):
            for request in self.in_spool():
                self._inherited.setdefault(request.label.work, []).append(request)

    @property
    def inherited(self) -> list[DurableRequest[L]]:
        """What earlier processes left, and this one has neither adopted nor swept."""
        return [request for same in list(self._inherited.values()) for request in same]

    @property
    def holdup(self) -> Explanation | None:
        """What `next_ended` was last found to wait for."""
        return self._waiter.holdup if self._waiter else None

    def start(self, label: L, fields: dict[str, Any], *, split: bool = False) -> DurableRequest[L]:
        """Adopt an earlier process's request for the same work, or else queue one."""
        for request in list(self._inherited.get(label.work, ())):
            if self.adopt(request):
                return request
        request = DurableRequest(label, f"{label.stem}.{nonce()}", inherited=False)
        self.under_way[request.request_id] = request  # first, so that Ctrl-C leaves no stray
        try:
            self._submitter.submit_new(fields, request.request_id, split=split)
        except Exception:
            del self.under_way[request.request_id]
            raise
        request.submission = Submission(self.spool, request.request_id)
        request.has_ticket = request.submission.has_ticket
        if self._waiter:
            self._waiter.add(request.submission)
        return request

    def adopt(self, request: DurableRequest[L]) -> bool:
        """Go on with an inherited request, or with one whose wait was cancelled.

        False means that it has left the spool since.
        """
        self._forget(request)
        try:
            self._reopen(request)
        except (RequestError, tickets.DamagedError):
            return False
        self.under_way[request.request_id] = request
        if self._waiter and request.submission:
            self._waiter.add(request.submission)
        return True

    def next_ended(self, deadline: Deadline, advice: str) -> DurableRequest[L]:
        """Wait for any request to end. It stays under way until `keep` or `release`.

        `advice` ends the message of a timeout.
        """
        waiter = self._waiting()
        with waiter.naming_timeouts(next(iter(self.under_way)), deadline, advice):
            return self.under_way[waiter.wait(deadline).request_id]

    def poll(self, seconds: float = 0) -> DurableRequest[L] | None:
        """`next_ended`, or None after `seconds`."""
        ended = self._waiting().poll(seconds)
        return self.under_way[ended.request_id] if ended else None

    def wait_for(self, request: DurableRequest[L], deadline: Deadline, advice: str) -> None:
        """Wait for this one alone."""
        if self._waiter and request.submission:
            self._waiter.drop(request.submission)
        with (
            self._new_waiter() as waiter,
            waiter.naming_timeouts(request.request_id, deadline, advice),
        ):
            waiter.add(self._reopen(request))
            waiter.wait(deadline)

    async def ended(self, request: DurableRequest[L]) -> None:
        """`wait_for`, in a coroutine. A wait that is cancelled leaves the request running."""
        assert request.submission
        with self._new_waiter() as waiter:
            waiter.add(request.submission)
            await waiter.wait_async(Deadline(None))

    def partial(self, request: DurableRequest[L]) -> Result:
        """What has been saved of it so far. It disturbs no wait."""
        return self._open(request).partial()

    def cancel(self, request: DurableRequest[L]) -> None:
        """End it now, so that whoever waits for it gets `cancelled`."""
        self._open(request).cancel()

    def keep(self, request: DurableRequest[L]) -> None:
        """Stop counting it as under way, and leave its record for a restart until `release`."""
        if self._waiter and request.submission:
            self._waiter.drop(request.submission)
        self._forget(request)
        self.under_way.pop(request.request_id, None)
        if request.submission:
            request.submission.free_memory()

    def release(self, requests: Iterable[DurableRequest[L]]) -> None:
        """Cancel those that have not ended, and remove every record."""
        for request in (requests := list(requests)):
            self.keep(request)
        plain = [request for request in requests if not request.has_ticket]
        with spool_errors(self.spool):
            claims.cancel_parts(self.spool, [r.request_id for r in plain if not r.has_record])
            if plain:
                forget(self.spool, *(request.request_id for request in plain))
            for request in (request for request in requests if request.has_ticket):
                if request.submission and request.has_record:
                    request.submission.remove()
                else:
                    discard(self.spool, request.request_id)

    def sweep(self, unwanted: Callable[[L], bool]) -> list[L]:
        """Release those that are `unwanted`, under way or inherited. Returns their labels."""
        found = [r for r in (*self.under_way.values(), *self.inherited) if unwanted(r.label)]
        self.release(found)
        return [request.label for request in found]

    def sweep_all(self) -> None:
        """Release all that the spool has of this owner's, the kept ones too."""
        with spool_errors(self.spool):
            self.release(self.in_spool())

    def in_spool(self) -> Iterator[DurableRequest[L]]:
        """A request that was split has a ticket, and its parts have ids of their own."""
        spool, parts = self.spool, set[str]()
        for request_id in spool.ids(spool.tickets.names()):
            if (label := self._parse(request_id)) is not None:
                yield DurableRequest(label, request_id, has_ticket=True)
                parts.add(request_id)
                with suppress(tickets.DamagedError):  # gc removes the parts that only it knew
                    ticket = tickets.read(spool, request_id)
                    parts.update(part.request_id for part in (ticket.parts if ticket else ()))
        for request_id in sorted(claims.all_ids(spool) - parts):
            if (label := self._parse(request_id)) is not None:
                yield DurableRequest(label, request_id)

    def stop_waiting(self) -> None:
        """Call after a wait was cut short, and at the end. The next wait reads the spool again."""
        waiter, self._waiter = self._waiter, None
        if waiter:
            waiter.close()

    def _waiting(self) -> Waiter:
        if self._waiter is None:
            waiter = self._new_waiter()
            for request in list(self.under_way.values()):
                if request.submission is None:  # `start` was cut short, perhaps before it queued it
                    request.submission = Submission(self.spool, request.request_id, plain=True)
                elif request.submission.ended:  # its owner may not have heard of that
                    self._reopen(request)
                waiter.add(request.submission)
            self._waiter = waiter
        return self._waiter

    def _reopen(self, request: DurableRequest[L]) -> Submission:
        request.submission = self._open(request)
        return request.submission

    def _open(self, request: DurableRequest[L]) -> Submission:
        return Submission(self.spool, request.request_id, plain=not request.has_ticket)

    def _forget(self, request: DurableRequest[L]) -> None:
        same = self._inherited.pop(request.label.work, ())
        if others := [each for each in same if each.request_id != request.request_id]:
            self._inherited[request.label.work] = others
