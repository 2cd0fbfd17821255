"""`RolloutClient`: publish weights, submit requests, and collect checked results."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Unpack

from rollout_client import build_request, sleeping
from rollout_client.build_request import Options
from rollout_client.collector import Collector
from rollout_client.publishing.publisher import Published, Publisher, PublishOptions
from rollout_spool import retention, tickets, trainers
from rollout_spool.errors import RequestError, WeightsError
from rollout_spool.layout import Spool
from rollout_spool.request import Request, check_id
from rollout_spool.result import Result
from rollout_spool.roster import Roster
from rollout_spool.tickets import RequestSummary

Path = str | os.PathLike[str]


class RolloutClient:
    """Talks to the workers of one spool. Safe to share between threads.

    A wait raises `WorkerError` once no worker has been alive for `worker_wait_s`. Where workers
    come and go, as on a preemptible cluster, set that higher or to `math.inf`.
    """

    def __init__(self, spool: Path, *, worker_wait_s: float = 2.0) -> None:
        self._spool = Spool(spool)
        self._worker_wait_s = worker_wait_s
        self._collector = Collector(self._spool, worker_wait_s)
        self._publisher = Publisher(self._spool)
        self._roster = Roster(self._spool)
        self._roster_lock = threading.Lock()

    @property
    def spool(self) -> str:
        """The absolute path of the spool."""
        return self._spool.root

    def __getstate__(self) -> tuple[str, float]:
        return self._spool.root, self._worker_wait_s

    def __setstate__(self, state: tuple[str, float]) -> None:
        RolloutClient.__init__(self, state[0], worker_wait_s=state[1])

    def publish(
        self, model: Any, tokenizer: Any = None, **options: Unpack[PublishOptions]
    ) -> Published:
        """Write a model, a PEFT adapter or a saved folder into the spool, as a run's next version.

        Under FSDP2 every rank must call this. Otherwise call it on one.
        """
        return self._publisher.publish(model, tokenizer, **options, background=False).result()

    def publish_in_background(
        self, model: Any, tokenizer: Any = None, **options: Unpack[PublishOptions]
    ) -> Future[Published]:
        """Like `publish`, but returns as soon as the weights may be changed again."""
        return self._publisher.publish(model, tokenizer, **options, background=True)

    def submit(
        self,
        prompts: Sequence[Any],
        *,
        weights_dir: Path,
        max_tokens: int | Sequence[int],
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> str:
        """Queue one request and return its id. The same id and content twice make one request."""
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        return self._queue(fields, request_id, spread=False)

    def generate(
        self,
        prompts: Sequence[Any],
        *,
        weights_dir: Path,
        max_tokens: int | Sequence[int],
        request_id: str | None = None,
        timeout: float | None = None,
        max_staleness: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Submit and collect. A large batch is spread over the live workers."""
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        queued = self._queue(fields, request_id, spread=True)
        try:
            return self.collect(queued, timeout, max_staleness=max_staleness)
        except KeyboardInterrupt:
            if request_id is None:  # nobody knows its id, so nobody will come for it
                self._collector.abandon(queued)
            raise

    def score(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        *,
        weights_dir: Path,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The raw logprobs of given tokens: `completions[prompt][sample]`, or one a prompt."""
        fields: dict[str, Any] = build_request.scoring_fields(completions) | options
        return self.generate(
            prompts, weights_dir=weights_dir, request_id=request_id, timeout=timeout, **fields
        )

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
        return self._collector.collect(request_id, timeout, keep, max_staleness)

    def as_completed(
        self, request_ids: Iterable[str], *, enough: int | None = None, timeout: float | None = None
    ) -> Iterator[Result]:
        """Collect results in the order they finish. With `enough` in, the rest are cancelled."""
        if enough is not None and enough < 1:
            raise RequestError("`enough` must be at least 1")
        left = dict.fromkeys(request_ids)
        for count, request_id in enumerate(self._collector.ended(list(left), timeout), 1):
            result = self.collect(request_id, timeout)
            del left[request_id]
            if count == enough:
                for unwanted in left:
                    self._collector.abandon(unwanted)
                yield result
                return
            yield result

    def cancel(self, request_id: str) -> bool:
        """End a request with a `cancelled` record. False means that it had already ended."""
        return self._collector.cancel(request_id)

    def sleep(self, worker_id: str | None = None, *, timeout: float | None = None) -> None:
        """Have a worker, or all, finish what runs and give up the GPU. Returns when they have."""
        sleeping.switch(self._spool, worker_id, asleep=True, timeout=timeout)

    def wake(self, worker_id: str | None = None, *, timeout: float | None = None) -> None:
        """Have a worker, or all, take requests again."""
        sleeping.switch(self._spool, worker_id, asleep=False, timeout=timeout)

    def heartbeat(self, name: str) -> AbstractContextManager[None]:
        """Within this block, workers with the setting `trainer=name` stay up; then they exit."""
        return trainers.beating(self._spool, check_id(name))

    def _queue(self, fields: dict[str, Any], given_id: str | None, *, spread: bool) -> str:
        request_id = build_request.new_request_id() if given_id is None else check_id(given_id)
        if isinstance(known := fields["weights_dir"], Published) and not fields.get("weights_id"):
            fields["weights_id"] = known.weights_id
        request = build_request.draft(self._spool, fields)
        data = build_request.encode(request)
        if spread and (count := self._parts_for(request)) > 1:
            files = [
                (RequestSummary.of(part_id, part, encoded := build_request.encode(part)), encoded)
                for part_id, part in build_request.split(request, request_id, count).items()
            ]
            tickets.issue(self._spool, request_id, data, files)
        elif given_id is not None:
            tickets.issue(
                self._spool, given_id, data, [(RequestSummary.of(given_id, request, data), data)]
            )
        else:
            self._spool.put(self._spool.requests, self._spool.file_name(request_id), data)
            self._collector.summaries[request_id] = RequestSummary.of(request_id, request, data)
        self._protect_weights(request, request_id)
        return request_id

    def _parts_for(self, request: Request) -> int:
        if (most := build_request.most_parts(request)) < 2:
            return 1
        with self._roster_lock:
            return min(most, sum(worker.serving for worker in self._roster.look()))

    def _protect_weights(self, request: Request, request_id: str) -> None:
        """Foil a pruner that looked at the queue just before this request was in it."""
        if "checkpoints/" not in request.weights_dir:
            return
        location = os.path.join(self._spool.root, request.weights_dir)
        version = retention.version_at(self._spool, location)
        # One that cannot be cancelled has its record, perhaps from long ago under this id.
        if version and not retention.cancel_prune(self._spool, version) and self.cancel(request_id):
            self._collector.abandon(request_id)
            message = f"{location} does not exist: it has been pruned; raise `keep`"
            raise WeightsError(message, "weights_not_found", request_id=request_id)
