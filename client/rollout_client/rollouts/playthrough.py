"""One run of an agent's function: its calls are answered from the journal, or made and added."""

import asyncio
import functools
import itertools
import operator
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rollout_client.agents.journal import Answered, Closing, Transcript
from rollout_client.agents.tree import Node, TurnTree
from rollout_client.core.digests import fingerprint, seed_from
from rollout_client.rollouts.journal_file import JournalFile, TakenOverError
from rollout_client.rollouts.order import Order
from rollout_client.rollouts.playback import Playback, Ruling
from rollout_client.rollouts.spool_access import SpoolAccess, pause_s
from rollout_spool.checkpoints import manifest
from rollout_spool.checkpoints.history import History, Origin
from rollout_spool.errors import EngineError, RequestError, RolloutError, WorkerError
from rollout_spool.queue.streams import TurnId
from rollout_spool.records.result import Result

T = TypeVar("T")

_OF_A_TURN = {"durable": False, "echo_ids": False}  # one that a power cut loses is drawn again
_BRANCH_GRACE_S = 1.0  # beyond the time that a branch took to get there before


class RewindError(Exception):
    """The run must end, and be replayed. It is nobody's failure."""


@dataclass(eq=False)
class OpenCall:
    key: str
    after: int
    at_s: float
    found: Answered | None = None  # if the journal answers it
    is_served: bool = False  # whether it came over HTTP

    @property
    def seed(self) -> int:
        return seed_from(self.key)


class Playthrough:
    """For the host's event loop alone. `interruption` says why the agent must be stopped."""

    def __init__(self, access: SpoolAccess, order: Order, journal: JournalFile) -> None:
        self.order, self.tree = order, TurnTree()
        self.seed = seed_from(fingerprint([order.seed, order.number, journal.attempt]))
        self.interruption: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.turns_awaited = 0
        self._access, self._journal = access, journal
        in_flight = (turn.call for turn in access.requests.of(order.rollout))
        self._playback = Playback(journal.calls, in_flight)
        self._origins = {o for c in journal.calls for n in c.nodes for o in n.turn.origins}
        self._began = time.monotonic()
        self._made = Counter[str]()  # how often each call has been made
        self._unannounced: set[str] = set()  # calls under way that the journal does not name yet
        self._failed: list[str] = []
        self._objects: dict[str, Sequence[object]] = {}  # of the first call with each digest
        self._alike: set[str] = set()
        self._served_at_s = -1.0  # when the latest call over HTTP was made
        self._callers: set[asyncio.Task[Any]] = set()
        self._replayed = asyncio.Event()
        self._writing = asyncio.Lock()

    def interrupt(self, cause: Exception) -> None:
        if not self.interruption.done():
            self.interruption.set_result(cause)
            for caller in self._callers:
                caller.cancel()

    async def until_interrupted(self, call: Coroutine[Any, Any, T]) -> T:
        """Run one of the agent's calls as the present task, which `interrupt` cancels."""
        if self.interruption.done() or not (caller := asyncio.current_task()):
            call.close()
            raise asyncio.CancelledError
        self._callers.add(caller)
        try:
            return await call
        finally:
            self._callers.remove(caller)

    async def begin(
        self, digest: str, objects: Sequence[object] = (), *, is_served: bool = False
    ) -> OpenCall:
        """Unless the call is `found`, make it, and then call `end` or `fail`.

        `objects` are those that it uses and that `digest` can't tell apart, such as two sandboxes.
        """
        if objects and any(
            map(operator.is_not, self._objects.setdefault(digest, objects), objects)
        ):
            self._alike.add(fingerprint([self.seed, digest, 1]))
        if is_served:
            self._served_at_s = time.monotonic() - self._began
        self._made[digest] += 1
        key = fingerprint([self.seed, digest, self._made[digest]])
        playback, ruling = self._playback, await self._ruling(key)
        if ruling is Ruling.ANSWER:
            self.tree.add((found := playback.unused.pop(key)).nodes)
            self._replayed.set()
            return OpenCall(key, found.after, found.at_s, found)
        if ruling is not Ruling.RUN:
            await self._void_the_rest()
        self._unannounced.add(key)
        async with self._writing:  # a call that voids the rest may still be on its way to the disk
            at_s = time.monotonic() - self._began
            return OpenCall(key, len(self._journal.calls), at_s, is_served=is_served)

    async def draw(self, call: OpenCall, fields: dict[str, Any]) -> Result:
        """Raises only for a fault of the turn's own. Any other is waited out."""
        if self.order.line is None and fields.get("follow"):
            raise RequestError("an evaluation stays on its weights, so a turn can't `follow`")
        turn, requests = TurnId(self.order.rollout, call.key), self._access.requests
        fields = {"seed": call.seed, "session": turn.rollout.task.session} | fields | _OF_A_TURN
        with self.awaiting_a_turn():
            for failures in itertools.count():
                joined = requests.has(turn)
                try:
                    result = await requests.result(turn, lambda: fields | self._weights(fields))
                except RolloutError as error:
                    await self._failed_to_draw(turn, error, failures, joined=joined)
                    continue
                if self._may_use(result):
                    return result
                requests.release([turn])
                await asyncio.sleep(pause_s(failures))
        raise AssertionError

    async def end(self, call: OpenCall, answer: bytes, nodes: list[Node]) -> None:
        """Once begun, this ends whether or not the caller stays."""
        await asyncio.shield(self._add(call, answer, nodes))

    def fail(self, call: OpenCall) -> None:
        """The call raised, or its caller gave up. A replay makes it again."""
        self._unannounced.discard(call.key)
        self._failed.append(call.key)

    async def close(self, info: bytes, transcripts: dict[Node, Transcript]) -> None:
        self.interrupt(RewindError())  # calls that the agent left behind must add nothing
        async with self._writing:
            if void := set(self._playback.unused.values()):
                await self._access.run(lambda: self._journal.drop(void), again=self._journal.save)
            nodes = (node for call in self._journal.calls for node in call.nodes)  # as they ended
            leaves = [transcripts.get(node) for node in nodes if not self.tree.children(node)]
            closing = Closing(info, time.monotonic() - self._began, leaves)
            await self._access.run(lambda: self._journal.add(closing), again=self._journal.save)

    async def settle(self) -> None:
        """Call after `interrupt`. Returns once this run writes to the journal no more."""
        async with self._writing:
            pass

    async def _ruling(self, key: str) -> Ruling:
        playback = self._playback
        if (ruling := playback.ruling(key, self.tree)) is Ruling.WAIT:
            with suppress(TimeoutError), self.awaiting_a_turn():
                async with asyncio.timeout(playback.unused[key].at_s + _BRANCH_GRACE_S):
                    while (ruling := playback.ruling(key, self.tree)) is Ruling.WAIT:
                        self._replayed.clear()
                        await self._replayed.wait()
        return ruling

    async def _void_the_rest(self) -> None:
        if void := set(self._playback.unused.values()):
            self._playback.unused.clear()
            self._replayed.set()
            await asyncio.shield(self._write(functools.partial(self._journal.drop, void)))

    async def _add(self, call: OpenCall, answer: bytes, nodes: list[Node]) -> None:
        if self._playback.diverges_by_success(call.key):
            await self._void_the_rest()
        if not (nodes or call.is_served) and call.at_s < self._served_at_s:
            self._unannounced.add(call.key)
            return  # it may have made that call, which a replay must not skip
        self._unannounced.discard(call.key)
        others = sorted(self._unannounced), self._failed, sorted(self._alike)
        self._unannounced, self._failed, self._alike = set(), [], set()
        entry = Answered(call.key, answer, nodes, call.after, call.at_s, *others)
        await self._write(functools.partial(self._journal.add, entry))
        self.tree.add(nodes)  # before any other task can see the journal
        self._access.requests.release([TurnId(self.order.rollout, call.key)])

    async def _write(self, change: Callable[[], None]) -> None:
        async with self._writing:
            if not self.interruption.done():
                try:
                    return await self._access.run(change, again=self._journal.save)
                except TakenOverError as error:
                    self.interrupt(error)
        raise asyncio.CancelledError

    async def _failed_to_draw(
        self, turn: TurnId, error: RolloutError, failures: int, *, joined: bool
    ) -> None:
        """Returns if the turn is to be tried again."""
        if not isinstance(error, WorkerError):  # else the request is still queued
            self._access.requests.release([turn])
        if error.code in ("cancelled", "unknown_request") or (joined and not failures):
            await asyncio.sleep(pause_s(failures))  # the cause may be from before a restart
        elif isinstance(error, RequestError) or error.fault in ("prompt", "caller"):
            raise error
        elif isinstance(error, EngineError):  # an agent that caught it might give a reward of 0
            self.interrupt(error)
            raise asyncio.CancelledError
        else:
            await self._access.endure(error, failures)

    def _may_use(self, result: Result) -> bool:
        """Interrupts the run if a rollback has abandoned one of its earlier turns."""
        history, origins = result.history, {span.origin for span in result.sources()}
        if self.order.line is not None and history and any(map(history.abandons, self._origins)):
            self.interrupt(RewindError())
            raise asyncio.CancelledError
        if not all(self._accepts(origin, history) for origin in origins):
            return False
        self._origins |= origins
        return True

    def _accepts(self, origin: Origin, history: History | None) -> bool:
        """The run's newest weights always do, or a rollout could wait for ever."""
        is_newest = history is not None and history.points[-1].matches(origin)
        return is_newest or self.order.accepts(origin, history)

    def _weights(self, fields: dict[str, Any]) -> dict[str, str]:
        """A follower gets the run's newest version, whichever it names."""
        named = self.order.weights_dir, self.order.weights_id
        path, weights_id = named if fields.get("follow") else newest_weights(self.order)
        return {"weights_dir": path, "weights_id": weights_id}

    @contextmanager
    def awaiting_a_turn(self) -> Iterator[None]:
        self.turns_awaited += 1
        try:
            yield
        finally:
            self.turns_awaited -= 1


def newest_weights(order: Order) -> tuple[str, str]:
    """Their folder and their id."""
    if order.line is not None and (
        head := manifest.head_of(run := manifest.run_of(order.weights_dir))
    ):
        return f"{run}/{manifest.version_name(head.version)}", head.weights_id
    return order.weights_dir, order.weights_id
