"""A group, and what a stream asks of whatever makes its groups."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from rollout_client.agents.episode import Episode
from rollout_client.core import staleness
from rollout_client.core.deadline import Deadline
from rollout_client.rollouts.finished import FinishedRollout
from rollout_client.training.position import Position, Task
from rollout_spool.checkpoints.history import History, Origin, Point
from rollout_spool.errors import RolloutError
from rollout_spool.records.result import Result


@dataclass(frozen=True)
class Group:
    """The samples or the rollouts of one task."""

    index: int  # its task's place in `tasks`
    result: Result | None  # None if agents made it
    task: Any = None  # as it was given
    rewards: list[float] | None = None  # one for each of `rollouts`, if the stream has rewards
    error: RolloutError | None = None  # only from `evaluate`: why this task has no rollouts
    _played: tuple[FinishedRollout, ...] = field(default=(), repr=False)
    _hashed: str = field(default="", repr=False)  # of its task
    _snapshot: str = field(default="", repr=False, compare=False)  # likewise

    @staticmethod
    def of(task: Task, result: Result | None = None, **rest: Any) -> "Group":
        rest |= {"_hashed": task.hashed, "_snapshot": task.snapshot}
        return Group(task.index, result, task.item, **rest)

    @cached_property
    def rollouts(self) -> list[FinishedRollout]:
        """Without agents, each sample is a rollout with one episode of one turn."""
        if self.result is None:
            return list(self._played)
        rollouts = []
        for index in range(len(self.result.completions[0])):
            (episode := Episode()).add_sample(self.result, 0, index)
            reward = None if self.rewards is None else self.rewards[index]
            rollouts.append(FinishedRollout(index, [episode], reward))
        return rollouts

    def place_on(self, line: History) -> None:
        """Mark its tokens by the trainer's line, which may know more than the run's history."""
        if self.result:
            staleness.place_on_line(self.result, line)
        for episode in (episode for rollout in self._played for episode in rollout.episodes):
            episode.turns = [turn.placed_on(line) for turn in episode.turns]


class DrawFrom(NamedTuple):
    """The weights that new work begins on."""

    weights_dir: str | os.PathLike[str]
    weights_id: str
    short_id: str  # twelve hexadecimal digits, for a request's id
    step: int = 0
    version: int | None = None
    fresh: list[Point] | None = None  # those whose tokens can be used. None if they are fixed


@dataclass(eq=False)
class Made:
    """A finished group. Its maker keeps what a restart needs of it, until `release`."""

    group: Group
    origins: set[Origin]  # of its tokens
    stored: object  # for its maker alone
    errors: dict[int, RolloutError] = field(default_factory=dict)  # of the rollouts that it lacks


@dataclass(frozen=True)
class Failed:
    """A task that was shown to fail for a cause of its own."""

    index: int
    error: RolloutError


@dataclass(frozen=True)
class Again:
    """A task's work came to nothing. The task stays open."""

    index: int


Ended = Made | Failed | Again


class Maker(Protocol):
    """Turns tasks into groups. Any call may be cut short by Ctrl-C, and `recover` follows then."""

    @property
    def under_way(self) -> Mapping[int, int]:
        """For each task that it is working on, the oldest step that its tokens can have."""

    @property
    def set_aside(self) -> Set[int]:
        """Tasks that failed, and wait for others to show whose fault that was. `Again` follows."""

    def start(self, task: Task, source: DrawFrom) -> Failed | None:
        """Begin on a task, or go on with what is left of an earlier start."""

    def next_ended(self, source: DrawFrom, deadline: Deadline, *, wait: bool) -> Ended | None:
        """Raises, and leaves the task open, if the cause is the fleet, the weights or an option."""

    def drop_unusable(self, line: History, is_used: Callable[[int], bool]) -> None:
        """Stop the work that began on weights off the line, or whose task has been used."""

    def reject(self, stored: object) -> None:
        """A group has tokens that can't be used, and its task will be started again."""

    def release(self, groups: Iterable[object]) -> None:
        """Remove what is `stored` of these."""

    def recover(self, error: BaseException) -> None: ...

    def close(self) -> None:
        """What is under way stays in the spool, for a restart to find."""

    def remove_all(self) -> None:
        """Call after `close`."""


def start_tasks(
    maker: Maker, position: Position, source: DrawFrom, busy: Set[int], room: int
) -> Iterator[Failed]:
    """Start the open tasks that are not `busy`, and then new ones, until `room` have started."""
    idle = deque(sorted(position.open.keys() - busy))
    while room > 0 and (task := position.open[idle.popleft()] if idle else position.advance()):
        if failed := maker.start(task, source):
            yield failed
        else:
            room -= 1
