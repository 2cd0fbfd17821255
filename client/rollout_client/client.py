"""`RolloutClient`: submit a request, wait for its record, and check it."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import Any, Unpack

from rollout_client import checking, drafting
from rollout_client.deadline import Deadline
from rollout_client.drafting import Options
from rollout_client.inbox import Inbox, unknown_request
from rollout_client.publishing.publisher import Published, Publisher, PublishOptions
from rollout_spool import claims, retention, tickets, trainers, weights
from rollout_spool.errors import CollectTimeoutError, WeightsError
from rollout_spool.layout import Spool
from rollout_spool.request import Request, check_id
from rollout_spool.result import Result
from rollout_spool.roster import Roster
from rollout_spool.tickets import Stub

Path = str | os.PathLike[str]


class RolloutClient:
    """Talks to the workers of one spool. Safe to share between threads.

    A wait raises `WorkerError` once no worker has been alive for `worker_wait_s`. Where workers
    come and go, as on a preemptible cluster, set that higher or to `math.inf`.
    """

    def __init__(self, spool: Path, *, worker_wait_s: float = 2.0) -> None:
        self._spool = Spool(spool)
        self._worker_wait_s = worker_wait_s
        self._stubs: dict[str, Stub] = {}  # of our uncollected requests that have no ticket
        self._inboxes: dict[int, Inbox] = {}  # by pid: a fork keeps no threads
        self._roster = Roster(self._spool)
        self._publisher = Publisher(self._spool)
        self._roster_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spool.root,), {"_worker_wait_s": self._worker_wait_s}

    def submit(
        self,
        prompts: Sequence[Any],
        *,
        weights_dir: Path,
        max_tokens: int,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> str:
        """Queue one request and return its id. The same id and content twice make one request."""
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        return self._queue(drafting.draft(self._spool, fields), request_id, parts=1)

    def generate(
        self,
        prompts: Sequence[Any],
        *,
        weights_dir: Path,
        max_tokens: int,
        request_id: str | None = None,
        timeout: float | None = None,
        max_staleness: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Submit and collect. A large batch is spread over the live workers."""
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        request = drafting.draft(self._spool, fields)
        queued = self._queue(request, request_id, self._parts_for(request))
        try:
            return self.collect(queued, timeout, max_staleness=max_staleness)
        except KeyboardInterrupt:
            if request_id is None:  # nobody knows its id, so nobody will come for it
                self.cancel(queued)
            raise

    def collect(
        self,
        request_id: str,
        timeout: float | None = None,
        keep: bool = False,
        *,
        max_staleness: int | None = None,
    ) -> Result:
        """Wait for a request, check its result, and remove a good one unless `keep`.

        With `max_staleness`, a result raises if any token is from weights more than that many
        versions behind the newest of their run.
        """
        check_id(request_id)
        deadline = Deadline(timeout)
        try:
            records = deadline.run(lambda: self._fetch(request_id, deadline))
            parts = [
                checking.check(data, part_id, stub, f"{self._spool.results.path}/{part_id}.json")
                for part_id, stub, data in records
            ]
            result = checking.merge(request_id, parts)
            deadline.run(lambda: self._localise(result, max_staleness))
        except TimeoutError:
            raise CollectTimeoutError(
                f"request {request_id} has no result after {timeout} s; collect it again, or "
                "cancel it",
                request_id=request_id,
            ) from None
        if not keep:
            with suppress(TimeoutError):
                deadline.run(lambda: self._remove(request_id, [p.request_id for p in parts]))
        return result

    def publish(
        self, model: Any, tokenizer: Any = None, **options: Unpack[PublishOptions]
    ) -> Published:
        """Write a model, a PEFT adapter or a saved folder into the spool, as a run's next version.

        Under FSDP2 every rank must call this. Otherwise call it on one.
        """
        return self._publisher.publish(model, tokenizer, **options, background=False).result()

    def publish_in_background(
        self, model: Any, tokenizer: Any = None, **options: Unpack[PublishOptions]
    ) -> "Future[Published]":
        """Like `publish`, but returns as soon as the weights may be changed again."""
        return self._publisher.publish(model, tokenizer, **options, background=True)

    def cancel(self, request_id: str) -> bool:
        """End a request with a `cancelled` record. False means that it had already ended."""
        parts = self._parts_of(check_id(request_id))
        cancelled = [claims.cancel(self._spool, part_id) for part_id in parts]
        self._stubs.pop(request_id, None)
        return any(cancelled)

    def heartbeat(self, name: str) -> AbstractContextManager[None]:
        """Within this block, workers with the setting `trainer=name` stay up; then they exit."""
        return trainers.beating(self._spool, check_id(name))

    def _parts_for(self, request: Request) -> int:
        if (most := drafting.most_parts(request)) < 2:
            return 1
        with self._roster_lock:
            return min(most, sum(worker.serving for worker in self._roster.look()))

    def _queue(self, request: Request, given_id: str | None, parts: int) -> str:
        request_id = drafting.new_request_id() if given_id is None else check_id(given_id)
        data = drafting.encode(request)
        if parts > 1:
            files = [
                (Stub.of(part_id, part, encoded := drafting.encode(part)), encoded)
                for part_id, part in drafting.split(request, request_id, parts).items()
            ]
            tickets.issue(self._spool, request_id, data, files)
        elif given_id is not None:
            tickets.issue(self._spool, given_id, data, [(Stub.of(given_id, request, data), data)])
        else:
            self._spool.put(self._spool.requests, self._spool.file_name(request_id), data)
            self._stubs[request_id] = Stub.of(request_id, request, data)
        self._protect_weights(request, request_id)
        return request_id

    def _protect_weights(self, request: Request, request_id: str) -> None:
        """Foil a pruner that looked at the queue just before this request was in it."""
        if not request.weights_dir.startswith("checkpoints/"):
            return
        location = os.path.join(self._spool.root, request.weights_dir)
        version = retention.version_at(self._spool, location)
        if version and not retention.rescue(self._spool, version):
            self.cancel(request_id)
            message = f"{location} was pruned as this request was submitted; raise `keep`"
            raise WeightsError(message, "weights_not_found", request_id=request_id)

    def _localise(self, result: Result, max_staleness: int | None) -> None:
        result.weights_dir = weights.locate(result.weights_dir or "", self._spool.root)
        if max_staleness is not None:
            checking.check_staleness(result, result.weights_dir, max_staleness)

    def _parts_of(self, request_id: str) -> dict[str, Stub | None]:
        if stub := self._stubs.get(request_id):
            return {request_id: stub}
        if ticket := tickets.read(self._spool, request_id):
            tickets.redeem(self._spool, ticket)
            return {stub.request_id: stub for stub in ticket.parts}
        if claims.find(self._spool, request_id) is None:
            raise unknown_request(self._spool, request_id)
        return {request_id: None}

    def _fetch(self, request_id: str, deadline: Deadline) -> list[tuple[str, Stub | None, bytes]]:
        parts = self._parts_of(request_id)
        return [(part_id, stub, self._wait(part_id, deadline)) for part_id, stub in parts.items()]

    def _wait(self, request_id: str, deadline: Deadline) -> bytes:
        pid = os.getpid()
        inbox = self._inboxes.get(pid) or self._inboxes.setdefault(
            pid, Inbox(self._spool, self._worker_wait_s)
        )
        while True:
            arrival = inbox.expect(request_id)
            try:
                with suppress(TimeoutError):
                    arrival.result(deadline.left)
            finally:
                arrival.cancel()
            if (data := self._spool.results.read(self._spool.file_name(request_id))) is not None:
                return data
            if deadline.left == 0:
                raise TimeoutError

    def _remove(self, request_id: str, part_ids: list[str]) -> None:
        # The ticket goes first: left alone, it would stand for a request that no longer exists.
        if self._stubs.pop(request_id, None) is None:
            tickets.discard(self._spool, request_id)
        for part_id in part_ids:
            claims.remove_result(self._spool, part_id)
