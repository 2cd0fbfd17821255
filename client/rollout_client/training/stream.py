"""`client.stream`: schedules a group for each task, ahead of the trainer that takes them.

A checkpoint says which tasks have been used, and the spool holds what has been drawn. Neither
depends on the other, so the trainer may die at any instant. A `Maker` makes the groups.
"""

import heapq
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import msgspec

from rollout_client.core import staleness
from rollout_client.core.deadline import Deadline
from rollout_client.core.waiter import Waiter
from rollout_client.publishing.publisher import Publisher
from rollout_client.training import schedule
from rollout_client.training.groups import DrawFrom, Ended, Failed, Group, Made, Maker, start_tasks
from rollout_client.training.lease import StreamLease
from rollout_client.training.line import Standing, TrainerLine
from rollout_client.training.position import Position
from rollout_client.training.recipe import Recipe
from rollout_client.training.record.recorder import Recorder
from rollout_client.training.retained import Retained
from rollout_client.training.state import label, new_state, read_state
from rollout_client.training.tally import Tally
from rollout_spool.checkpoints.history import REMEMBERED
from rollout_spool.errors import RequestError, RolloutError
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue import streams
from rollout_spool.records.request import check_id

log = logging.getLogger(__name__)


@dataclass
class _Finished:
    made: Made
    oldest_step: int | None  # None until its weights are known to be on the line
    kept: bool = False  # whether `keep_if` has passed it


class _Take(NamedTuple):
    indexes: list[int]
    step: int
    stride: int
    number: int  # how many came before it


class Stream:
    """Made by `RolloutClient.stream`. Use it from one thread, inside its `with` block."""

    def __init__(
        self,
        spool: Spool,
        publisher: Publisher,
        new_waiter: Callable[[], Waiter],
        tasks: Iterable[Any],
        settings: dict[str, Any],
        recipe: Recipe,
        state: Any,
        keep_if: Callable[[Group], object] | None,
        record_in: str | os.PathLike[str] | None,
    ) -> None:
        name, run = streams.check_name(settings["name"]), check_id(settings["run"])
        self._size, self._bound = settings["groups_per_step"], settings["max_staleness"]
        _check_settings(self._size, self._bound)
        self._in_order, settings = bool(settings.get("in_order")), settings | recipe.settings
        self._spool, self._keep_if, self._lease = spool, keep_if, StreamLease(spool, name)
        self._has_state = state is not None  # whether a restart could come back for its work
        if self._has_state:
            self._state = read_state(state, settings)
        else:
            labels = {name: label(value) for name, value in settings.items()}
            if (seed := settings.get("seed")) is None:
                seed = self._lease.seed_for(labels)
            self._state = new_state(labels, int(seed))
        resumed = msgspec.structs.replace(self._state) if self._has_state else None
        self._line = TrainerLine(spool, publisher, run, name, resumed)
        self._position = Position(tasks, recipe.columns, self._state, saves=True)
        self._new_maker = partial(recipe.maker, spool, name, new_waiter, self._position)
        self._maker: Maker | None = None  # inside the `with` block
        self._finished: dict[int, _Finished] = {}
        self._last_take: _Take | None = None  # until `_count_as_used`
        self._retained = Retained(self._bound)
        self._tally = Tally(self._size, self._state.dropped, self._state.failed)
        self._recorder = Recorder(spool, record_in, name, run, self._state)
        self._failures_were_shown = self._warned_of_age = False
        self._pid, self._exits = os.getpid(), ExitStack()

    @property
    def dropped(self) -> int:
        """How many groups `keep_if` has dropped, before any restarts too."""
        return self._tally.dropped

    @property
    def failures(self) -> dict[int, RolloutError]:
        """The tasks that the latest `take` went on without, and any that raised before it."""
        return self._tally.failures

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of the latest `take`, for a call such as `wandb.log`."""
        return self._recorder.metrics

    def __enter__(self) -> Self:
        with spool_errors(self._spool), ExitStack() as exits:
            exits.enter_context(self._lease.held(self._state, has_state=self._has_state))
            self._line.open()
            exits.callback(self._recorder.flush)
            self._maker = self._new_maker()
            exits.callback(self._maker.close)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Workers go on with what is under way, unless nobody can come back for it."""
        maker, self._maker = self._maker, None
        if maker is None or os.getpid() != self._pid:  # a forked data loader is unwinding
            return
        self._count_as_used()
        self._exits.close()
        at_the_end = self._position.exhausted and not self._position.open
        with suppress(OSError, RolloutError):  # gc clears what stays
            self._line.close()
            if kind is None and (at_the_end or not self._has_state) and self._lease.is_ours():
                maker.remove_all()
                self._lease.remove()

    def take(self, timeout: float | None = None) -> list[Group]:
        """The next step's groups. At the end of the tasks, what is left, and then nothing.

        Call it after the step's `publish`. If it raises, no task is lost: call it again.
        """
        if (maker := self._maker) is None:
            raise RequestError("call `take` inside the stream's `with` block")
        try:
            self._count_as_used()
            self._recorder.waiting()
            if self._failures_were_shown:
                self._tally.failures, self._failures_were_shown = {}, False
            with spool_errors(self._spool):
                take = self._take(maker, Deadline(timeout))
            made = [self._finished[index].made for index in take.indexes]
            self._recorder.took(made, self._tally)
            groups = [each.group for each in made]
        except BaseException as error:
            maker.recover(error)
            raise
        # Nothing is called from here on, so Ctrl-C can't use up groups that the caller never gets.
        self._last_take, self._failures_were_shown = take, True
        return groups

    def state_dict(self, unused: Iterable[Group] = ()) -> dict[str, Any]:
        """Plain JSON for the trainer's checkpoint.

        It counts each group that was taken as used, apart from the `unused`, which a restart gives
        again. Pass those that you have taken ahead, and not yet trained on.
        """
        self._count_as_used()
        groups = {group.index: group for group in unused}
        again = {index: group._hashed for index, group in groups.items()}
        if not all(again.values()) or not all(map(self._position.is_used, again)):
            raise RequestError("`unused` must be groups that this stream's `take` returned")
        source = self._position.saved_source({i: group._snapshot for i, group in groups.items()})
        if self._maker and not self._has_state:
            with suppress(OSError):  # the checkpoint matters more
                if self._lease.is_ours():
                    self._lease.write(self._state, has_state=True)
        self._has_state = True
        self._recorder.flush()  # or a death would lose the record of steps that stay trained
        self._retained.saved(again)
        position, points = self._position, self._line.points
        hashes = {index: task.hashed for index, task in position.open.items()} | again
        state = msgspec.structs.replace(
            self._state,
            format_version=1 if points is None else 2,
            length=position.length,
            read=position.read,
            digest=position.digest,
            open={str(index): hashed for index, hashed in hashes.items()},
            source=source,
            dropped=self._tally.dropped,
            failed=self._tally.failed,
            line=points and [p for p in points if p.step >= points[-1].step - self._bound],
        )
        return msgspec.json.decode(msgspec.json.encode(state), type=dict[str, Any])

    def _take(self, maker: Maker, deadline: Deadline) -> _Take:
        self._lease.check()
        maker.release(self._retained.expired.values())
        self._retained.expired.clear()
        known, chosen, stride = None, None, self._state.stride
        while True:  # until the run is still as it was when the choice was made
            now = self._line.look(self._bound, deadline)
            if chosen is not None and known == now.key:
                break
            if known:
                self._lease.check()  # a trainer that takes the stream over takes its journals
            known = now.key
            self._recorder.stands_at(now)
            if self._state.step is not None and now.step > self._state.step:
                stride = now.step - self._state.step
            self._drop_unusable(maker, now)
            chosen = self._draw(maker, now, stride, deadline)
        if not chosen:
            self._tally.at_the_end(is_first_take=self._state.step is None)
        return _Take(chosen, now.step, stride, self._state.takes)

    def _draw(
        self, maker: Maker, now: Standing, stride: int, deadline: Deadline
    ) -> list[int] | None:
        """Keep as many groups under way as can be used in time, until a step's worth is ready.

        None means that the run may have changed, since a group came to nothing or is off the line.
        """
        source = now.source(self._bound)

        def slack(oldest_step: int | None) -> int:
            return max(0, schedule.slack(oldest_step or 0, now.step, self._bound, stride))

        while True:
            self._admit(maker, source, limit=(1 + slack(source.step)) * self._size)
            ended = maker.next_ended(source, deadline, wait=False)
            if not ended and self._judge():
                if (chosen := self._choose(maker, slack)) is not None:
                    return chosen
                ended = maker.next_ended(source, deadline, wait=True)
            while ended:
                if not self._receive(ended, now):
                    return None
                ended = maker.next_ended(source, deadline, wait=False)

    def _choose(self, maker: Maker, slack: Callable[[int | None], int]) -> list[int] | None:
        if self._in_order:
            return schedule.choose_in_order(self._finished.keys(), self._position.open, self._size)
        finished = {index: slack(each.oldest_step) for index, each in self._finished.items()}
        chosen = schedule.choose(
            finished, Counter(map(slack, maker.under_way.values())), self._size
        )
        return None if maker.set_aside and len(chosen or ()) < self._size else chosen

    def _admit(self, maker: Maker, source: DrawFrom, limit: int) -> None:
        """Start open tasks, and then new ones, until `limit` are under way or finished."""
        position, busy = self._position, {*maker.under_way, *maker.set_aside, *self._finished}
        room = limit + schedule.spare_room(len(maker.set_aside), self._size) - len(busy)
        if self._in_order:  # later tasks must not keep out those that the step waits for
            room = max(room, len(set(heapq.nsmallest(self._size, position.open)) - busy))
        for failed in start_tasks(maker, position, source, busy, room):
            self._fail(failed)

    def _receive(self, ended: Ended, now: Standing) -> bool:
        """False means that the run needs another look."""
        if isinstance(ended, Failed):
            self._fail(ended)
            return True
        if not isinstance(ended, Made):
            return False
        finished = self._finished[ended.group.index] = _Finished(ended, None)
        self._tally.made()
        return self._place(finished, now)

    def _place(self, finished: _Finished, now: Standing) -> bool:
        """Find the step of its oldest token. False means that it can't be used."""
        oldest = staleness.oldest_step(finished.made.origins, now.line)
        if oldest is not None and now.step - oldest > self._bound:
            if not self._warned_of_age:
                self._warned_of_age = True
                log.warning(
                    "a group from step %d is too old for step %d, and is drawn again. That happens "
                    "when the step rises by more between two takes than it did before",
                    *(oldest, now.step),
                )
            return False
        if oldest is not None and finished.oldest_step is None:
            finished.made.group.place_on(now.line)
        finished.oldest_step = oldest
        return oldest is not None

    def _drop_unusable(self, maker: Maker, now: Standing) -> None:
        maker.drop_unusable(now.line, self._position.is_used)
        for index, each in list(self._finished.items()):
            if index not in self._position.open or not self._place(each, now):
                del self._finished[index]
                maker.reject(each.made.stored)

    def _judge(self) -> bool:
        """Ask `keep_if` of each new group. False means that it dropped one."""
        dropped = self.dropped
        for index, each in list(self._finished.items()):
            if each.kept or self._keep_if is None:
                continue
            if self._keep_if(each.made.group):
                each.kept = True
                self._tally.kept()
            else:
                self._recorder.dropped(each.made)
                self._use(index)
                self._tally.drop()
        return dropped == self.dropped

    def _fail(self, failed: Failed) -> None:
        self._lease.check()  # a trainer that takes the stream over cancels this one's requests
        self._tally.fail(failed.index, failed.error)
        self._recorder.failed(self._position.open[failed.index], failed.error)
        self._position.close(failed.index)
        self._tally.check_failures()

    def _count_as_used(self) -> None:
        """The bookkeeping of the last `take`. If it is cut short, it can be done again."""
        if take := self._last_take:
            for index in take.indexes:
                self._use(index)
            self._retained.took()
            self._state.takes = take.number + 1
            self._state.step, self._state.stride, self._last_take = take.step, take.stride, None

    def _use(self, index: int) -> None:
        self._position.close(index)
        if finished := self._finished.pop(index, None):
            self._retained.used(index, finished.made.stored)


def _check_settings(groups_per_step: Any, max_staleness: Any) -> None:
    if not (isinstance(groups_per_step, int) and groups_per_step >= 1):
        raise RequestError("`groups_per_step` must be a whole number from 1 on")
    if not (isinstance(max_staleness, int) and 0 <= max_staleness < REMEMBERED):
        raise RequestError(f"`max_staleness` must be a whole number from 0 to {REMEMBERED - 1}")
