"""Publishing a sharded model: every rank helps to gather it, one writes, all get the outcome."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@functools.cache
def _side_channel(_world: Any, _purpose: str) -> Any:
    """A group of our own, so that a background thread never meets the trainer's collectives."""
    return dist.new_group(backend="gloo")


class Ranks:
    def __init__(self, purpose: str) -> None:
        """Each purpose has a channel of its own, since two threads may be at work at once."""
        self.writes = dist.get_rank() == 0
        self._group = _side_channel(dist.group.WORLD, purpose)

    def gather(self, value: T) -> list[T]:
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values

    def share(self, work: Callable[[], T]) -> T:
        """Run `work` on the writing rank. Return its value, or raise its error, on every rank."""
        outcome: list[Any] = [None, None]
        if self.writes:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        value: T = outcome[0]
        return value


class OneRank:
    """Stands in for `Ranks` where the model is whole."""

    writes = True

    def gather(self, value: T) -> list[T]:
        return [value]

    def share(self, work: Callable[[], T]) -> T:
        return work()
