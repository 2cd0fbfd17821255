"""The client for asyncio. However many calls wait, one thread watches the spool for them."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

from rollout_client import build_request
from rollout_client.build_request import Options
from rollout_client.client import Path, RolloutClient
from rollout_client.collector import timed_out
from rollout_spool.errors import RolloutError
from rollout_spool.result import Result

__all__ = ["AsyncRolloutClient"]


class AsyncRolloutClient:
    """The calls of `RolloutClient`, as coroutines. `sync` is the client beneath, for the rest."""

    def __init__(self, spool: Path, *, worker_wait_s: float = 2.0) -> None:
        self.sync = RolloutClient(spool, worker_wait_s=worker_wait_s)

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
        return await asyncio.to_thread(self.sync._queue, fields, request_id, spread=False)

    async def generate(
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
        """Cancelling the task cancels the request too, unless it was given an id."""
        fields = dict(options, prompts=prompts, weights_dir=weights_dir, max_tokens=max_tokens)
        queueing = asyncio.ensure_future(
            asyncio.to_thread(self.sync._queue, fields, request_id, spread=True)
        )
        try:
            queued = await asyncio.shield(queueing)
            return await self.collect(queued, timeout, max_staleness=max_staleness)
        except asyncio.CancelledError:
            if request_id is None:
                with suppress(RolloutError):  # it was refused, or had just been collected
                    await asyncio.to_thread(self.sync._collector.abandon, await queueing)
            raise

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
        collector = self.sync._collector
        try:
            async with asyncio.timeout(timeout):
                for part_id in await asyncio.to_thread(collector.parts_of, request_id):
                    await asyncio.wrap_future(collector.watcher.expect(part_id))
        except TimeoutError:
            raise timed_out(request_id, timeout) from None
        return await asyncio.to_thread(collector.collect, request_id, timeout, keep, max_staleness)

    async def cancel(self, request_id: str) -> bool:
        return await asyncio.to_thread(self.sync.cancel, request_id)
