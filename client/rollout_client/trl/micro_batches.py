"""The asynchronous trainer's batches, each made only when its step asks for it.

TRL tests a sample's age as it leaves the queue. But accelerate's loader reads a batch ahead, and
TRL's batcher holds over the sample that did not fit, so the sample may be used two steps later.
"""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import broadcast_object_list
from torch.utils.data import IterableDataset
from trl.trainer.async_grpo_trainer import TokenBudgetBatcher, TreeRow

from rollout_client.trl.rollout_loop import STEP_METRIC


class FreshBatcher(TokenBudgetBatcher):
    def _place(self, rows: list[TreeRow], sample: dict[str, Any]) -> TreeRow | None:
        queue = self.dataset
        if queue.model_version_fn() - sample["metrics"][STEP_METRIC] <= queue.max_staleness:
            return super()._place(rows, sample)
        self.metrics["sample/dropped_stale_count"].append(1.0)
        return TreeRow()  # which is in no batch


class MicroBatches(IterableDataset[dict[str, Any]]):
    """Only the first rank has a `batcher`. Each rank gets its row of every batch."""

    def __init__(
        self, batcher: FreshBatcher | None, collate: Callable[[list[Any]], Any], rank: int
    ) -> None:
        self._batcher, self._collate, self._rank = batcher, collate, rank

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = None if self._batcher is None else iter(self._batcher)
        while True:
            [batch] = broadcast_object_list([rows and self._collate([next(rows)])])
            yield {name: tensor[self._rank : self._rank + 1] for name, tensor in batch.items()}
