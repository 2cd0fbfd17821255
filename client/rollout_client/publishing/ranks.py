"""Publishing a sharded model: every rank helps to gather it, one writes, all get the outcome."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@functools.cache
def _side_channel(_world: Any) -> Any:
    """A group of our own, so that a background thread never meets the trainer's collectives."""
    return dist.new_group(backend="gloo")


class Ranks:
    def __init__(self) -> None:
        self.writes = dist.get_rank() == 0
        self._group = _side_channel(dist.group.WORLD)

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
