"""Runs rollouts in this process: each to its end, through replays and fresh tries.

The host's own event loop runs none of the user's code, so no agent can block it.
"""

import asyncio
import functools
import math
import numbers
import queue
import reprlib
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from rollout_client.agents.journal import Transcript
from rollout_client.agents.tree import Node
from rollout_client.core.waiter import Waiter
from rollout_client.rollouts.endpoint import Endpoint, Patience
from rollout_client.rollouts.failure_log import FailureLog
from rollout_client.rollouts.journal_file import JournalFile, TakenOverError
from rollout_client.rollouts.order import Agent, Order, Outcome
from rollout_client.rollouts.playthrough import Playthrough, RewindError
from rollout_client.rollouts.rollout import Rollout, as_json
from rollout_client.rollouts.spool_access import SpoolAccess, pause_s
from rollout_client.rollouts.threads import RunningAgent
from rollout_client.rollouts.time_limits import TimeLimits
from rollout_spool.checkpoints import manifest
from rollout_spool.errors import AgentError, RolloutError, describe
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.streams import RolloutId, TaskId

_CLEANUP_S = 5.0  # for cancelled agents to close their sandboxes


class RolloutHost:
    """A `Crew` for any thread. `prepare` turns a task into what the agent gets, off its clock."""

    def __init__(
        self,
        spool: Spool,
        new_waiter: Callable[[], Waiter],
        agent: Agent,
        prepare: Callable[[Any], Awaitable[Any]] | None = None,
    ) -> None:
        self._agent, self._prepare = agent, prepare
        self._access, self._limits = SpoolAccess(spool, new_waiter), TimeLimits()
        self._playing: dict[TaskId, dict[int, asyncio.Task[None]]] = {}
        self._outcomes = queue.SimpleQueue[Outcome]()
        self._leaving: set[asyncio.Task[None]] = set()
        self._failures = FailureLog()
        self._loop, self._closing = asyncio.SelectorEventLoop(), asyncio.Event()  # for `Listener`
        self._endpoint = Endpoint(self._access, self._loop)
        self._thread = threading.Thread(target=self._run, name="rollout-host", daemon=True)
        self._thread.start()

    def play(self, order: Order, task: Any, *, rejoin: bool = False) -> None:
        """`rejoin` says that another process may have sent a turn of it since this host began."""
        self._loop.call_soon_threadsafe(self._start, order, task, rejoin)

    def abandon(self, order: Order) -> None:
        """Stop one rollout, and leave its turn in flight for whoever goes on with it."""
        self._loop.call_soon_threadsafe(self._abandon, order)

    def stop(self, task: TaskId) -> None:
        self._loop.call_soon_threadsafe(self._stop, task)

    def next_outcome(self, seconds: float) -> Outcome | None:
        with suppress(queue.Empty):
            return self._outcomes.get(timeout=seconds)
        return None

    def trouble_since(self, moment: float) -> RolloutError | None:
        return self._access.trouble_since(moment)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._access.close()
        self._limits.agents.retire()
        self._limits.agents.thread.join(_CLEANUP_S)

    def _run(self) -> None:
        async def serve() -> None:
            timing = asyncio.create_task(self._limits.run())
            await self._closing.wait()
            timing.cancel()
            self._access.is_closing = True
            playing = [each for task in self._playing.values() for each in task.values()]
            for each in playing:
                each.cancel()
            await asyncio.gather(*playing, return_exceptions=True)
            await self._endpoint.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left
            runner.run(serve())

    def _start(self, order: Order, task: Any, rejoin: bool) -> None:
        playing = self._playing.setdefault(order.rollout.task, {})
        if order.number not in playing:
            playing[order.number] = self._loop.create_task(self._report(order, task, rejoin))

    def _abandon(self, order: Order) -> None:
        if playing := self._remove(order.rollout):
            playing.cancel()
        self._leaving.add(leaving := self._loop.create_task(self._leave(order)))
        leaving.add_done_callback(self._leaving.remove)

    async def _leave(self, order: Order) -> None:
        """Nobody will join the turns of a task that the stream has removed."""
        if not await self._access.run(order.journals.within(self._access.spool).names):
            self._access.requests.release(self._access.requests.of(order.rollout))

    def _remove(self, rollout: RolloutId) -> asyncio.Task[None] | None:
        playing = self._playing.get(rollout.task, {})
        removed = playing.pop(rollout.number, None)
        if not playing:
            self._playing.pop(rollout.task, None)
        return removed

    def _stop(self, task: TaskId) -> None:
        for each in self._playing.pop(task, {}).values():
            each.cancel()
        self._access.requests.release_task(task)

    async def _report(self, order: Order, task: Any, rejoin: bool) -> None:
        try:
            if rejoin:
                await self._access.requests.rejoin(order.rollout, self._access.run)
            outcome = await self._play(order, task)
            self._access.requests.release(self._access.requests.of(order.rollout))
        except TakenOverError:
            await self._leave(order)
            outcome = Outcome(order.rollout)
        except Exception as error:  # such as a process that can start no more threads
            outcome = Outcome(order.rollout, error=_failure(error))
        self._remove(order.rollout)
        self._outcomes.put(outcome)

    async def _play(self, order: Order, task: Any) -> Outcome:
        access, failures, is_prepared = self._access, 0, self._prepare is None
        patience = Patience()
        while True:
            journal = await access.run(functools.partial(self._take_over, order))
            was_run, found = journal.closing is None, list(journal.calls)
            if was_run:
                if self._prepare and not is_prepared:
                    task, is_prepared = await self._prepare(task), True
                try:
                    await self._run_agent(Playthrough(access, order, journal), task, patience)
                except RewindError:
                    continue
                except RolloutError as error:
                    self._failures.show(order.rollout, error)
                    if order.spares_journal and found and journal.calls == found:
                        return Outcome(order.rollout, error=error)
                    access.requests.release(access.requests.of(order.rollout))
                    await access.run(journal.begin_afresh, again=journal.save)
                    if (failures := failures + 1) > order.retries:
                        return Outcome(order.rollout, error=error)
                    await asyncio.sleep(pause_s(failures))
                    continue
            return Outcome(order.rollout, journal.finished(), was_run=was_run)

    def _take_over(self, order: Order) -> JournalFile:
        """Cuts the journal at its first turn from weights that are abandoned or too old."""
        journal = JournalFile(self._access.spool, order.journals, order.number)
        if not journal.exists:
            return journal
        head = None if order.line is None else manifest.head_of(manifest.run_of(order.weights_dir))
        for place, call in enumerate(journal.calls):
            origins = (origin for node in call.nodes for origin in node.turn.origins)
            if not all(order.accepts(origin, head.history if head else None) for origin in origins):
                journal.drop(set(journal.calls[place:]))
                return journal
        if journal.closing is None:
            journal.save()
        return journal

    async def _run_agent(self, play: Playthrough, task: Any, patience: Patience) -> None:
        """Closes the journal, or raises why not."""
        rollout = Rollout(play, self._endpoint)
        call = functools.partial(self._agent, own_copy(task), rollout)
        agent = RunningAgent(call, self._limits.agents)
        returned = asyncio.wrap_future(agent.returned)
        try:
            with self._limits.timing(play, agent):
                await asyncio.wait([returned, play.interruption], return_when="FIRST_COMPLETED")
            await self._endpoint.rewind_if_impatient(play, patience)
            if play.interruption.done():
                raise play.interruption.result()
            await play.close(*_ending(returned, rollout))
        finally:
            returned.add_done_callback(lambda it: it.cancelled() or it.exception())
            play.interrupt(RewindError())
            agent.stop()
            await play.settle()


def _ending(
    returned: asyncio.Future[Any], rollout: Rollout
) -> tuple[bytes, dict[Node, Transcript]]:
    if error := returned.exception():
        raise _failure(error)
    value = returned.result()
    info = dict(value) if isinstance(value, dict) else {"reward": value}
    info["reward"] = finite_reward(info.get("reward"))
    try:
        return as_json(info, "what an agent returns"), rollout.transcripts()
    except TypeError as error:
        raise AgentError(str(error)) from None


def finite_reward(value: Any) -> float:
    number = value.tolist() if hasattr(value, "tolist") else value  # numpy and torch
    if not (isinstance(number, numbers.Real) and math.isfinite(number)):
        raise AgentError(f"the reward is {reprlib.repr(value)}, and must be a finite number")
    return float(number)


def _failure(error: BaseException) -> RolloutError:
    return AgentError(describe(error), detail="".join(traceback.format_exception(error))[-8000:])


def own_copy(task: Any) -> Any:
    """Agents often append to their task's messages, which its other rollouts must not see."""
    if type(task) is dict:
        return {key: own_copy(value) for key, value in task.items()}
    return [own_copy(item) for item in task] if type(task) is list else task
