"""The processes that publish one model together. One writes, and all get the outcome."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Ranks:
    """A single one, as where the model is whole. `sharding.py` has the others."""

    writes = True
    count = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on the writing rank alone."""
        return [value]

    def share(self, work: Callable[[], T]) -> T:
        """Run `work` on the writing rank. Return its value, or raise its error, on every rank."""
        return work()
