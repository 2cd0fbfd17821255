"""The requests of one `train()` of the asynchronous trainer, which follow its run."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from rollout_client.client import RolloutClient
from rollout_client.core.background_requests import BackgroundRequests
from rollout_client.core.digests import fingerprint
from rollout_client.core.durable import DurableRequests
from rollout_client.publishing.ownership import superseded, this_process
from rollout_client.publishing.publisher import Published
from rollout_spool.checkpoints import manifest
from rollout_spool.errors import ResultError, WeightsError
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.records.result import Result


@dataclass(frozen=True)
class TurnLabel:
    """Each `train()` has a stem of its own. TRL cannot resume a rollout, so none adopts a turn."""

    stem: str

    @property
    def work(self) -> str:
        return self.stem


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
    def label(self) -> TurnLabel:
        return TurnLabel(f"{self._run_prefix}{self.attempt}")

    @property
    def _run_prefix(self) -> str:
        return f"trl.{fingerprint(self.run)}."

    def requests(self, *, of_any_trainer: bool = False) -> DurableRequests[TurnLabel]:
        """Those of this `train()`, or of every trainer that the run has had."""
        prefix = self._run_prefix if of_any_trainer else f"{self.label.stem}."

        def parse(request_id: str) -> TurnLabel | None:
            stem = request_id.rpartition(".")[0]
            return TurnLabel(stem) if request_id.startswith(prefix) else None

        client = RolloutClient(self.spool, worker_wait_s=self.worker_wait_s)
        return DurableRequests(Spool(self.spool), client._waiter, parse)


class RunSampler:
    def __init__(self, plan: SamplerPlan) -> None:
        self.plan = plan
        self._spool, self._requests, self._label = Spool(plan.spool), plan.requests(), plan.label
        self._background = BackgroundRequests(self._requests, threads=4)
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
        self._background.close()
        self._requests.sweep_all()

    async def _request(self, prompt: list[int], weights: Published, session: str | None) -> Result:
        fields = self.plan.options | {"prompts": [prompt], "weights_dir": weights, "follow": True}
        queued = self._background.start(self._label, lambda: fields | {"session": session})
        try:
            await self._requests.ended(request := await self._background.joined(queued))
            return await asyncio.to_thread(request.result)
        finally:
            self._background.remove([queued])  # if this fails, `close` tries again

    def _read_newest(self) -> Published:
        run = self._spool.checkpoints / self.plan.run
        with spool_errors(self._spool):
            head = manifest.head_of(run.path)
        if head is None:
            raise WeightsError(f"the run {self.plan.run} has been removed", "weights_not_found")
        if head.publisher != self.plan.publisher:
            raise superseded(self.plan.run, head)
        return Published((run / manifest.version_name(head.version)).path, head)
