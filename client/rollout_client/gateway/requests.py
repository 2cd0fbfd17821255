"""When a call's requests start, are joined and end. They outlast its caller, and the gateway.

A request's id says which call it is for. So when a caller leaves, or the gateway dies, the request
runs on, and a retry finds it. One that nobody comes back for is cancelled.
"""

import asyncio
import re
from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
import xxhash

from rollout_client.client import RolloutClient
from rollout_client.core.background_requests import BackgroundRequests, Queued, already_queued
from rollout_client.core.durable import DurableRequest, DurableRequests
from rollout_client.core.submitter import Submitter
from rollout_client.gateway.policy import Policy
from rollout_client.gateway.store import GatewayStore
from rollout_client.serving.call import OnSaved, completed
from rollout_spool.errors import RolloutError
from rollout_spool.queue import progress
from rollout_spool.records.result import Result

_LOOK_EVERY_S = 0.5  # at what a stream's request has saved
_ID = re.compile(r".+-(\w+)-(\w+-\w+)-(\w+)-(\w+)(?:\..+)?")


class CallLabel(NamedTuple):
    gateway: str
    call: str  # the session's id, and the digest of the call as it came
    content: str  # the digest of its prompts and options
    weights: str  # the digest of the id of its weights, or of the run that it follows

    @property
    def stem(self) -> str:
        return "-".join(("call", *self))

    @property
    def work(self) -> "CallLabel":
        return self


@dataclass(eq=False)
class CallRequest:
    label: CallLabel
    queued: Queued[CallLabel]
    rows: list[Any] = field(default_factory=list, repr=False)  # its prompts, which no record has
    saved: Result | None = None  # what it had when it was cut short
    expiry: asyncio.TimerHandle | None = field(default=None, repr=False)  # once a caller has left

    @property
    def request_id(self) -> str:
        return self.queued.result().request_id


class CallRequests:
    """For the server's event loop alone, once that runs."""

    def __init__(self, client: RolloutClient, store: GatewayStore, retry_wait_s: float) -> None:
        self._spool, self._gateway_id = store.spool, store.state.gateway_id
        self._retry_wait_s = retry_wait_s
        # If the gateway keeps nothing, nobody can come for a request after a power cut.
        self._fields = {"durable": store.durable, "echo_ids": False}
        submitter = Submitter(self._spool, pinned=True)
        self._durable = DurableRequests(self._spool, client._waiter, self._parse, submitter)
        self._left: dict[str, list[CallRequest]] = {}  # by call: those that have no caller
        self._background = BackgroundRequests(self._durable, threads=4)
        self._looking = ThreadPoolExecutor(1, "gateway-streams")

    def _parse(self, request_id: str) -> CallLabel | None:
        match = _ID.fullmatch(request_id)
        return CallLabel(*match.groups()) if match and match[1] == self._gateway_id else None

    def inherit(self, recorded: Container[str], only_on: Policy | None) -> None:
        """Let an earlier process's requests wait for a retry, unless their calls are `recorded`."""
        for found in self._durable.inherited:
            request = CallRequest(found.label, already_queued(found))
            is_given_up = only_on and found.label.weights != _digest(only_on)
            if found.request_id in recorded or is_given_up or not self._durable.adopt(found):
                self._durable.keep(found)  # so that no new call adopts it before it is removed
                self.remove([request])
            else:
                self.leave([request])

    def has_left(self, call: str) -> bool:
        return call in self._left

    def begin(
        self, call: str, retry: bool, policy: Policy, rows: list[Any], options: dict[str, Any]
    ) -> CallRequest:
        """Join the request of an earlier try, or queue one. Only a retry joins older weights."""
        content = xxhash.xxh3_64(msgspec.json.encode((options, list(map(len, rows)))))
        for row in rows:
            content.update(row)
        label = CallLabel(self._gateway_id, call, content.hexdigest(), _digest(policy))
        for left in self._left.get(call, ()):
            if left.label == label or (retry and left.label.content == label.content):
                left.rows = rows
                return self._take(left)

        def fields() -> dict[str, Any]:
            return dict(options, **self._fields, prompts=rows, weights_dir=policy.for_requests)

        # `fields` keeps the policy, and so its pin, until the request is queued.
        return CallRequest(label, self._background.start(label, fields, split=True), rows)

    async def result(self, request: CallRequest, on_saved: OnSaved | None) -> Result:
        """The record stays in the spool until `remove`."""
        queued = await self._background.joined(request.queued, again=bool(request.expiry))
        watching = on_saved and asyncio.create_task(self._watch(queued, request.rows, on_saved))
        try:
            await self._durable.ended(queued)
        finally:
            if watching:
                watching.cancel()
        try:
            return await asyncio.to_thread(lambda: completed(queued.result(), request.rows))
        except RolloutError as error:
            if request.saved and error.code == "cancelled":
                return request.saved
            raise

    async def cut_short(self, request: CallRequest) -> None:
        """End it now. Its result is what has been saved, with None as each finish reason."""

        def cancel() -> None:
            with suppress(RolloutError):  # it has ended by itself
                saved = self._durable.partial(request.queued.result())
                request.saved = completed(saved, request.rows)
                self._durable.cancel(request.queued.result())

        if request.saved is None:
            await asyncio.to_thread(cancel)

    async def _watch(
        self, request: DurableRequest[CallLabel], rows: list[Any], on_saved: OnSaved
    ) -> None:
        assert request.submission
        loop, part_ids, seen = asyncio.get_running_loop(), request.submission.part_ids, 0

        def look() -> Result | None:
            nonlocal seen
            with suppress(OSError, RolloutError):  # the request's own end will say what is wrong
                if (size := sum(progress.size(self._spool, part) for part in part_ids)) != seen:
                    seen = size
                    return completed(self._durable.partial(request), rows)
            return None

        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            if saved := await loop.run_in_executor(self._looking, look):
                await on_saved(saved)

    def leave(self, requests: Iterable[CallRequest]) -> None:
        """Let these run on for a while, in case their call is tried again."""
        for request in requests:
            self._left.setdefault(request.label.call, []).append(request)
            expire = partial(self._expire, request)
            request.expiry = asyncio.get_running_loop().call_later(self._retry_wait_s, expire)

    def remove(self, requests: Iterable[CallRequest]) -> None:
        """In the background, cancelling any that has not ended."""
        self._background.remove(request.queued for request in requests)

    def remove_left(self, session_id: str = "") -> None:
        """Those of one session, or all."""
        for call in [call for call in self._left if call.startswith(session_id)]:
            self.remove([self._take(request) for request in list(self._left[call])])

    def close(self) -> None:
        """Returns when the spool has all that was asked of it."""
        self._looking.shutdown()
        self._background.close()

    def _expire(self, request: CallRequest) -> None:
        self.remove([self._take(request)])

    def _take(self, request: CallRequest) -> CallRequest:
        assert request.expiry
        request.expiry.cancel()
        (same_call := self._left[request.label.call]).remove(request)
        if not same_call:
            del self._left[request.label.call]
        return request


def _digest(policy: Policy) -> str:
    return xxhash.xxh32_hexdigest(policy.key.encode())
