"""The requests of agents' turns. Each outlives its caller, until its turn is in the journal."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from rollout_client.core.background_requests import (
    GATHER_S,
    BackgroundRequests,
    Queued,
    already_queued,
)
from rollout_client.core.durable import DurableRequest, DurableRequests
from rollout_client.core.staleness import RecentHeads
from rollout_client.core.waiter import Waiter
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import streams
from rollout_spool.queue.streams import RolloutId, TaskId, TurnId
from rollout_spool.records.result import Result

_ByRollout = dict[RolloutId, list[DurableRequest[TurnId]]]
_Run = Callable[[Callable[[], Any]], Awaitable[Any]]  # makes a blocking call, until the disk works


class TurnRequests:
    """For one event loop."""

    def __init__(self, spool: Spool, new_waiter: Callable[[], Waiter], threads: int) -> None:
        self._durable = DurableRequests(spool, new_waiter, streams.parse_turn)
        self._background, self._heads = BackgroundRequests(self._durable, threads), RecentHeads()
        self._sent: dict[TaskId, dict[TurnId, Queued[TurnId]]] = {}
        self._listing: asyncio.Task[_ByRollout] | None = None  # until it begins
        self._inherit(self._durable.inherited)

    async def rejoin(self, rollout: RolloutId, run: _Run) -> None:
        """Find the turns that another process has sent. Those who ask together share a listing."""
        self._listing = self._listing or asyncio.create_task(self._list_again(run))
        found = await asyncio.shield(self._listing)
        for turn in self.of(rollout):
            self._forget(turn)
        self._inherit(found.get(rollout, []))

    def of(self, rollout: RolloutId) -> list[TurnId]:
        return [turn for turn in self._sent.get(rollout.task, ()) if turn.rollout == rollout]

    def has(self, turn: TurnId) -> bool:
        return turn in self._sent.get(turn.rollout.task, ())

    async def result(self, turn: TurnId, fields: Callable[[], dict[str, Any]]) -> Result:
        """Join the turn's request, or else queue one. Its record stays until `release`."""
        sent = self._sent.setdefault(turn.rollout.task, {})
        if not (again := turn in sent):
            sent[turn] = self._background.start(turn, fields)
        await self._durable.ended(request := await self._background.joined(sent[turn], again=again))
        return await asyncio.to_thread(request.result, self._heads)

    def release(self, turns: list[TurnId]) -> None:
        """In the background, cancelling any that has not ended."""
        self._background.remove(map(self._forget, filter(self.has, turns)))

    def release_task(self, task: TaskId) -> None:
        self.release(list(self._sent.get(task, ())))

    def close(self) -> None:
        self._background.close()

    def _inherit(self, requests: list[DurableRequest[TurnId]]) -> None:
        for request in requests:
            turn = request.label
            self._sent.setdefault(turn.rollout.task, {})[turn] = already_queued(request)

    def _forget(self, turn: TurnId) -> Queued[TurnId]:
        queued = (sent := self._sent[turn.rollout.task]).pop(turn)
        if not sent:
            del self._sent[turn.rollout.task]
        return queued

    async def _list_again(self, run: _Run) -> _ByRollout:
        await asyncio.sleep(GATHER_S)
        self._listing, found = None, _ByRollout()
        for request in await run(lambda: list(self._durable.in_spool())):
            found.setdefault(request.label.rollout, []).append(request)
        return found
