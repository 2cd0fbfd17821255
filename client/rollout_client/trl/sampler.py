"""The requests of one `train()` of the asynchronous trainer, which follow its run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from rollout_client.aio import AsyncRolloutClient
from rollout_client.core.submission import forget
from rollout_client.core.submitter import Submitter
from rollout_client.publishing.ownership import this_process
from rollout_client.publishing.publisher import Published
from rollout_client.training.position import fingerprint
from rollout_spool.checkpoints import manifest
from rollout_spool.errors import ResultError, SetupError, WeightsError
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue import claims
from rollout_spool.records.result import Result

_SUBMITTING_THREADS = 4


@dataclass(frozen=True)
class SamplerPlan:
    """Made in the trainer's process, and sent to the one that samples."""

    spool: str
    worker_wait_s: float
    run: str
    options: dict[str, Any]
    publisher: str = field(default_factory=this_process)
    attempt: str = field(default_factory=nonce)

    @property
    def run_prefix(self) -> str:
        """The start of the request ids of every trainer that this run has had."""
        return f"trl.{fingerprint(self.run)}."

    @property
    def prefix(self) -> str:
        return f"{self.run_prefix}{self.attempt}."

    def remove_requests(self, prefix: str) -> None:
        with spool_errors(spool := Spool(self.spool)):
            found = [name for name in claims.all_ids(spool) if name.startswith(prefix)]
            claims.cancel_parts(spool, found)
            for request_id in found:
                forget(spool, request_id)


class RunSampler:
    def __init__(self, plan: SamplerPlan) -> None:
        self.plan = plan
        self._client = AsyncRolloutClient(plan.spool, worker_wait_s=plan.worker_wait_s)
        self._spool = Spool(plan.spool)
        self._submitter = Submitter(self._spool)
        self._submitting = ThreadPoolExecutor(_SUBMITTING_THREADS)
        self._weights = self._read_newest()

    async def draw(self, prompt: list[int], step: int, session: str | None) -> Result:
        """One sample, all of whose tokens are from the trainer's weights of `step` or later."""
        if (self._weights.step or 0) < step:
            self._weights = self._read_newest()
        while True:
            weights = self._weights
            try:
                result = await self._request(prompt, weights, session)
                break
            except WeightsError as error:  # the trainer may just have pruned that version
                self._weights = self._read_newest()
                if error.code != "weights_not_found" or self._weights.version == weights.version:
                    raise
        if (result.weights_version or 0) > self._weights.version:  # it may be another trainer's
            self._weights = self._read_newest()
        if result.abandoned:
            message = f"a rollback of the run {self.plan.run} abandoned the weights of a sample"
            raise ResultError(message, "stale_result", request_id=result.request_id)
        return result

    def close(self) -> None:
        self._submitting.shutdown(cancel_futures=True)
        self.plan.remove_requests(self.plan.prefix)

    async def _request(self, prompt: list[int], weights: Published, session: str | None) -> Result:
        fields = self.plan.options | {"prompts": [prompt], "weights_dir": weights, "follow": True}
        fields["session"], request_id = session, self.plan.prefix + nonce()
        await asyncio.get_running_loop().run_in_executor(
            self._submitting,
            lambda: self._submitter.submit(fields, None, split=False, fresh_id=request_id),
        )
        return await self._client.collect(request_id)

    def _read_newest(self) -> Published:
        run = self._spool.checkpoints / self.plan.run
        with spool_errors(self._spool):
            head = manifest.head_of(run.path)
        if head is None:
            raise WeightsError(f"the run {self.plan.run} has been removed", "weights_not_found")
        if head.publisher != self.plan.publisher:
            raise SetupError(
                f"another trainer has published version {head.version} of the run {self.plan.run}; "
                "give each trainer its own `run`",
                "superseded",
            )
        return Published((run / manifest.version_name(head.version)).path, head)
