"""The client for asyncio. However many calls wait, one thread watches the spool for them."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

from rollout_client.client import Path, RolloutClient
from rollout_client.core import build_request
from rollout_client.core.build_request import Options
from rollout_client.core.deadline import Deadline
from rollout_client.core.submission import Submission
from rollout_client.core.submitter import Submitter
from rollout_spool.errors import RolloutError
from rollout_spool.fs.layout import Spool
from rollout_spool.records.result import Result

__all__ = ["AsyncRolloutClient"]


class AsyncRolloutClient:
    """The calls of `RolloutClient`, as coroutines. `sync` is a plain client, for the rest."""

    def __init__(self, spool: Path, *, worker_wait_s: float = 2.0) -> None:
        self.sync = RolloutClient(spool, worker_wait_s=worker_wait_s)
        self._spool = Spool(spool, create=False)
        self._submitter = Submitter(self._spool)

    async def submit(
        self,
        prompts: Sequence[Any],
        *,
        weights_dir: Path,
        max_tokens: int | Sequence[int],
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> str:
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        return await asyncio.to_thread(self._submitter.submit, fields, request_id, split=False)

    async def generate(
        self,
        prompts: Sequence[Any],
        *,
        weights_dir: Path,
        max_tokens: int | Sequence[int],
        request_id: str | None = None,
        timeout: float | None = None,
        keep: bool = False,
        max_staleness: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Cancelling the task cancels the request too, unless it was given an id."""
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        queueing = asyncio.get_running_loop().run_in_executor(
            None, lambda: self._submitter.submit(fields, request_id, split=True)
        )
        try:
            queued = await asyncio.shield(queueing)
            return await self.collect(queued, timeout, keep, max_staleness=max_staleness)
        except asyncio.CancelledError:
            if request_id is None:  # nobody knows its id, so nobody will come for it
                await asyncio.shield(self._discard_once_queued(queueing))
            raise

    async def _discard_once_queued(self, queueing: "asyncio.Future[str]") -> None:
        with suppress(RolloutError):  # it was refused
            await self.discard(await queueing)

    async def score(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        *,
        weights_dir: Path,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Result:
        fields: dict[str, Any] = build_request.scoring_fields(completions) | options
        return await self.generate(
            prompts, weights_dir=weights_dir, request_id=request_id, timeout=timeout, **fields
        )

    async def collect(
        self,
        request_id: str,
        timeout: float | None = None,
        keep: bool = False,
        *,
        max_staleness: int | None = None,
    ) -> Result:
        """A call that is cancelled leaves the result in the spool."""
        deadline = Deadline(timeout)
        with self.sync._waiter() as waiter, waiter.naming_timeouts(request_id, deadline):
            waiter.add(await deadline.run_async(Submission, self._spool, request_id))
            ended = await waiter.wait_async(deadline)
            result = await deadline.run_async(ended.result, max_staleness)
        try:
            if not keep:
                with suppress(TimeoutError):
                    await deadline.run_async(ended.remove_collected)
        except asyncio.CancelledError:
            await asyncio.shield(asyncio.to_thread(ended.restore))
            raise
        return result

    async def partial(self, request_id: str) -> Result:
        return await asyncio.to_thread(self.sync.partial, request_id)

    async def cancel(self, request_id: str) -> bool:
        return await asyncio.to_thread(self.sync.cancel, request_id)

    async def discard(self, request_id: str) -> bool:
        return await asyncio.to_thread(self.sync.discard, request_id)
