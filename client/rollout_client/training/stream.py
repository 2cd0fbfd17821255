"""`client.stream`: a group of samples for each prompt, drawn ahead of the trainer that takes them.

A checkpoint says which prompts have been used, and the spool holds what has been drawn. Neither
depends on the other, so the trainer may die at any instant.
"""

import logging
import os
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from rollout_client.core import build_request, staleness
from rollout_client.core.deadline import Deadline
from rollout_client.core.submission import Submission
from rollout_client.core.waiter import Waiter
from rollout_client.publishing.ownership import this_process
from rollout_client.publishing.publisher import Published, Publisher
from rollout_client.training import schedule
from rollout_client.training.position import Position, StreamState, fingerprint, read_state
from rollout_client.training.requests import GroupRequests
from rollout_spool.checkpoints import manifest
from rollout_spool.checkpoints.history import REMEMBERED, History
from rollout_spool.errors import (
    CancelledError,
    CollectTimeoutError,
    EngineError,
    RequestError,
    ResultError,
    RolloutError,
    SetupError,
    WeightsError,
    printable,
)
from rollout_spool.fs import leases
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue import streams
from rollout_spool.records.request import check_id
from rollout_spool.records.result import Result

log = logging.getLogger(__name__)

_CHECKPOINTS_KEPT = 2  # the last `state_dict` may never have reached the disk
_LEAST_STREAK = 32
_STREAKS_OF_DROPS_ALLOWED = 8


@dataclass(frozen=True)
class Group:
    index: int  # its prompt's place in `prompts`
    result: Result


@dataclass
class _Finished:
    group: Group
    oldest_step: int
    kept: bool = False  # whether `keep_if` has passed it


@dataclass
class _Checkpoint:
    """The records that were used soon after a `state_dict`, which a restart from it can reuse."""

    takes: int = 0
    request_ids: list[str] = field(default_factory=list)


class Stream:
    """Made by `RolloutClient.stream`. Use it from one thread, inside its `with` block."""

    def __init__(
        self,
        spool: Spool,
        publisher: Publisher,
        new_waiter: Callable[[], Waiter],
        prompts: Iterable[Any],
        settings: dict[str, Any],
        options: dict[str, Any],
        state: Any,
        keep_if: Callable[[Group], object] | None,
    ) -> None:
        self.dropped = 0  # by `keep_if`, in this process
        self.failures: dict[int, RolloutError] = {}  # of the latest `take`, by the prompt's index
        self._spool, self._publisher, self._new_waiter = spool, publisher, new_waiter
        self._name, self._run = check_id(settings["name"]), check_id(settings["run"])
        self._size, self._bound = settings["groups_per_step"], settings["max_staleness"]
        self._keep_if = keep_if
        _check_settings(self._name, self._size, self._bound)
        self._options, columns = _split_options({"follow": True} | options)
        settings |= {name: _label(value) for name, value in self._options.items()}
        self._resumed = self._resumable = state is not None
        self._state = read_state(state, settings) if self._resumed else self._new_state(settings)
        self._state.settings = settings
        self._position = Position(prompts, columns, self._state)
        self._finished: dict[int, _Finished] = {}
        self._checkpoints = deque([_Checkpoint()])
        self._used: list[str] = []  # records that are to be removed
        self._drops = self._failures = 0  # in a row
        self._warned_of_age = False
        self._owner, self._pid, self._exits = nonce(), os.getpid(), ExitStack()
        self._requests: GroupRequests | None = None

    def __enter__(self) -> Self:
        spool, lease = self._spool, streams.folder(self._spool, self._name)
        with spool_errors(spool), ExitStack() as exits:
            spool.streams.make()
            exits.enter_context(leases.renewing(lease))
            record = streams.StreamRecord(self._owner, self._state.seed, self._state.settings)
            spool.put(lease, streams.RECORD_FILE, msgspec.json.encode(record))
            self._requests = GroupRequests(spool, self._name, self._new_waiter)
            exits.callback(self._requests.close)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Workers go on with what is under way, unless nobody can come back for it."""
        requests, self._requests = self._requests, None
        if requests is None or os.getpid() != self._pid:  # a forked data loader is unwinding
            return
        self._exits.close()
        at_the_end = self._position.exhausted and not self._position.open
        if kind is None and (at_the_end or not self._resumable) and self._is_ours():
            with suppress(OSError):  # then gc clears it
                requests.remove_all()
                self._spool.streams.remove_tree(self._name)

    def take(self, timeout: float | None = None) -> list[Group]:
        """The next step's groups. At the end of the prompts, what is left, and then nothing.

        Call it after the step's `publish`. If it raises, no prompt is lost: call it again.
        """
        if (requests := self._requests) is None:
            raise RequestError("call `take` inside the stream's `with` block")
        self.failures = {}
        try:
            with spool_errors(self._spool):
                return self._take(requests, Deadline(timeout))
        except BaseException as error:
            requests.wait_afresh()
            if isinstance(error, CollectTimeoutError):
                error.message = error.message.replace(
                    "collect it again, or cancel it", "take again"
                )
            raise

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON for the trainer's checkpoint. It counts every group taken so far as used."""
        position, self._resumable = self._position, True
        if self._checkpoints[-1].takes:
            self._checkpoints.append(_Checkpoint())
        if len(self._checkpoints) > _CHECKPOINTS_KEPT:
            self._used += self._checkpoints.popleft().request_ids
        state = msgspec.structs.replace(
            self._state,
            length=position.length,
            read=position.read,
            digest=position.digest,
            open={str(index): hashed for index, hashed in position.hashes.items()},
        )
        return dict(msgspec.to_builtins(state))

    def _new_state(self, settings: dict[str, Any]) -> StreamState:
        """A trainer that died before its first checkpoint left its seed, and groups that fit it."""
        seed, earlier = self._options.get("seed"), streams.read(self._spool, self._name)
        if seed is None:
            seed = (
                earlier.seed if earlier and earlier.settings == settings else secrets.randbits(53)
            )
        return StreamState(settings=settings, seed=int(seed))

    def _take(self, requests: GroupRequests, deadline: Deadline) -> list[Group]:
        if not self._is_ours():
            raise SetupError(
                f"another trainer has opened the stream {self._name}; give each its own `name`",
                "superseded",
            )
        requests.remove(self._used, ended=True)
        self._used.clear()
        known, chosen, stride = None, None, self._state.stride
        while True:  # until the run is still as it was when the choice was made
            head, history, step = self._head(deadline)
            if chosen is not None and known == (head.path, head.weights_id, step):
                break
            known = head.path, head.weights_id, step
            if self._state.step is not None and step > self._state.step:
                stride = step - self._state.step
            self._drop_unusable(requests, history, step)
            chosen = self._draw(requests, head, step, stride, deadline)
        groups = [self._finished[index].group for index in chosen]
        for index in chosen:
            self._use(index)
        self._state.step, self._state.stride = step, stride
        for checkpoint in self._checkpoints:
            checkpoint.takes += 1
        if not groups and self._drops:
            log.warning("the prompts have ended, and `keep_if` dropped the last %d", self._drops)
        return groups

    def _draw(
        self, requests: GroupRequests, head: Published, step: int, stride: int, deadline: Deadline
    ) -> list[int] | None:
        """Keep as many groups under way as can be used in time, until a step's worth is ready.

        None means that a group came back unusable, so the run may have changed.
        """

        def slack(oldest_step: int) -> int:
            return max(0, schedule.slack(oldest_step, step, self._bound, stride))

        limit, position = (1 + slack(head.step or 0)) * self._size, self._position
        while True:
            idle = iter(sorted(position.open.keys() - self._finished - requests.under_way.keys()))
            while len(requests.under_way) + len(self._finished) < limit:
                if (index := next(idle, None)) is None and (index := position.advance()) is None:
                    break
                self._start(requests, index, head)
            ended = requests.next_ended(None)
            if not ended and self._judge():
                finished = {i: slack(each.oldest_step) for i, each in self._finished.items()}
                unfinished = Counter(slack(group.step) for group, _ in requests.under_way.values())
                if (chosen := schedule.choose(finished, unfinished, self._size)) is not None:
                    return chosen
                ended = requests.next_ended(deadline)
            while ended:
                if not self._receive(requests, *ended, step):
                    return None
                ended = requests.next_ended(None)

    def _head(self, deadline: Deadline) -> tuple[Published, History, int]:
        """The run's newest version, and the trainer's step, whose version may be on its way."""
        run, step = self._spool.checkpoints / self._run, None
        if latest := self._publisher.latest(self._run):
            step, outcome = latest
            written = manifest.head_of(run.path) if not outcome.done() else None
            ahead = step - written.step if step and written and written.step is not None else 0
            if not 0 < ahead <= self._bound:  # the newest will not do meanwhile
                deadline.run(outcome.result)
                step = None
        if not ((head := manifest.head_of(run.path)) and head.history):
            raise RequestError(
                f"the newest version of the run {self._run} has no step; call "
                f"publish(..., run={self._run!r}, step=...) before `take`"
            )
        last, theirs = self._state.step, head.publisher != this_process() and step is None
        if (
            self._resumed
            and theirs
            and last is not None
            and head.history.step > last + self._state.stride
        ):
            raise RequestError(
                f"`state` is from step {last}, and an earlier trainer left the run {self._run} at "
                f"step {head.history.step}; publish the restored weights before `take`"
            )
        self._resumed = False
        published = Published((run / manifest.version_name(head.version)).path, head)
        return published, head.history, head.history.step if step is None else step

    def _drop_unusable(self, requests: GroupRequests, history: History, step: int) -> None:
        position = self._position
        requests.drop_unusable(history, lambda i: i < position.read and i not in position.open)
        for index, each in list(self._finished.items()):
            if self._oldest_usable(each.group.result, history, step) is None:
                del self._finished[index]
                requests.remove([each.group.result.request_id], ended=True)

    def _oldest_usable(self, result: Result, history: History, step: int) -> int | None:
        """The step of its oldest token. None means that the prompt must be drawn again."""
        oldest = staleness.oldest_step(result, history)
        if oldest is not None and step - oldest > self._bound:
            if not self._warned_of_age:
                self._warned_of_age = True
                log.warning(
                    "a group from step %d is too old for step %d, and is drawn again. That happens "
                    "when the step rises by more between two takes than it did before",
                    *(oldest, step),
                )
            return None
        return oldest

    def _start(self, requests: GroupRequests, index: int, head: Published) -> None:
        # A group that is drawn again gets the same seed, so a long one is not traded for a short.
        seed = int(fingerprint([self._state.seed, index]), 16) >> 11
        content = fingerprint([self._position.hashes[index], self._state.settings, seed])
        try:
            requests.start(
                index, content, self._options | self._position.open[index] | {"seed": seed}, head
            )
        except RequestError as error:
            self._fail(index, error)

    def _receive(self, requests: GroupRequests, index: int, ended: Submission, step: int) -> bool:
        """Take in a request that has ended. False means that its prompt must be drawn again."""
        try:
            result = ended.result(None)
            if result.skipped_prompts:
                raise RequestError("it is too long for the context", "prompt_too_long")
        except (RequestError, EngineError, CancelledError, WeightsError, ResultError) as error:
            inherited = requests.done(index)
            requests.remove([ended.request_id], ended=True)
            if inherited or error.code == "unknown_request":  # its cause may be past
                return False
            if isinstance(error, WeightsError | ResultError):  # no fault of the prompt's
                raise
            self._fail(index, error)
            return True
        oldest = self._oldest_usable(result, ended.history, step) if ended.history else None
        if oldest is None:
            requests.remove([ended.request_id], ended=True)
        else:
            self._finished[index], self._failures = _Finished(Group(index, result), oldest), 0
        requests.done(index)
        return oldest is not None

    def _judge(self) -> bool:
        """Ask `keep_if` of each new group. False means that it dropped one."""
        dropped, streak = self.dropped, self._streak()
        for index, each in list(self._finished.items()) if self._keep_if else ():
            if each.kept:
                continue
            if self._keep_if and self._keep_if(each.group):
                each.kept, self._drops = True, 0
                continue
            self._use(index)
            self.dropped, self._drops = self.dropped + 1, self._drops + 1
            if self._drops % streak == 0:
                message = f"`keep_if` has dropped the last {self._drops} groups"
                if self._drops % (streak * _STREAKS_OF_DROPS_ALLOWED) == 0:
                    raise RequestError(f"{message}; take again to go on")
                log.warning("%s", message)
        return dropped == self.dropped

    def _fail(self, index: int, error: RolloutError) -> None:
        self._position.close(index)
        self.failures[index], self._failures = error, self._failures + 1
        log.warning(
            "going on without prompt %d (%s): %s", index, error.code, printable(error.message)
        )
        if self._failures % self._streak() == 0:  # it is hardly the prompts' fault
            error.message = f"the last {self._failures} prompts all failed; last, {error.message}"
            raise error

    def _streak(self) -> int:
        return max(_LEAST_STREAK, 2 * int(self._size))

    def _use(self, index: int) -> None:
        """Count a group as used. Its record stays while a recent checkpoint could reuse it."""
        request_id = self._finished.pop(index).group.result.request_id
        self._position.close(index)
        recent = [each for each in self._checkpoints if each.takes <= self._bound]
        (recent[-1].request_ids if recent else self._used).append(request_id)

    def _is_ours(self) -> bool:
        record = streams.read(self._spool, self._name)
        return record is None or record.owner == self._owner


def _check_settings(name: str, groups_per_step: Any, max_staleness: Any) -> None:
    if len(name) > streams.MAX_NAME:
        raise RequestError(f"`name` may have up to {streams.MAX_NAME} characters")
    if not (isinstance(groups_per_step, int) and groups_per_step >= 1):
        raise RequestError("`groups_per_step` must be a whole number from 1 on")
    if not (isinstance(max_staleness, int) and 0 <= max_staleness < REMEMBERED):
        raise RequestError(f"`max_staleness` must be a whole number from 0 to {REMEMBERED - 1}")


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for all prompts, and those with a value for each. A mistake in the first shows now."""
    for name in options.keys() & {"weights_dir", "weights_id", "request_id", "part"}:
        raise RequestError(f"a stream sets `{name}` itself; name the weights with `run`")
    per_prompt = options.keys() & {"images", "completions", "max_tokens"}
    columns = {name: options[name] for name in per_prompt if hasattr(options[name], "__len__")}
    shared = {name: value for name, value in options.items() if name not in columns}
    stand_ins: dict[str, Any] = {"weights_dir": "-", "prompts": [[{"role": "user"}]]}
    stand_ins |= {"max_tokens": 2**30} if "max_tokens" in columns else {}
    build_request.validated(shared | stand_ins)
    return shared, columns


def _label(value: Any) -> Any:
    """What a state keeps of an option."""
    return value if type(value) in (bool, int, float, str, type(None)) else fingerprint(value)
