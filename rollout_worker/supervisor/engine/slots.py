"""What the engine holds: one base model, and in each slot an adapter of it or the base itself."""

from collections.abc import Collection
from dataclasses import dataclass, field

from rollout_spool.checkpoints.weights import Weights
from rollout_worker import ipc


def base_id(weights: Weights) -> str:
    return (weights.base or weights).weights_id


@dataclass(frozen=True)
class Resident:
    weights: Weights
    loaded: ipc.Loaded


@dataclass
class Slots:
    """An engine that cannot hold several weights at once has slot 0 alone."""

    held: dict[int, Resident] = field(default_factory=dict)  # the least recently used first
    unfit: set[str] = field(default_factory=set)  # ids of weights that need the engine alone

    @property
    def latest(self) -> Resident | None:
        return next(reversed(self.held.values()), None)

    @property
    def max_adapters(self) -> int:
        return self.latest.loaded.max_adapters if self.latest else 0

    def touch(self, slot: int) -> None:
        self.held[slot] = self.held.pop(slot)

    def fits(self, weights: Weights) -> bool:
        """Whether they can be loaded into one slot while the others run on."""
        return bool(
            self.latest
            and self.max_adapters
            and base_id(weights) == base_id(self.latest.weights)
            and weights.weights_id not in self.unfit
        )

    def of_the_kind(self, weights: Weights) -> list[int]:
        """The slots that hold adapters or, if `weights` are the base, the one that holds it."""
        is_adapter = bool(weights.base)
        return [slot for slot, held in self.held.items() if bool(held.weights.base) == is_adapter]

    def free_for(self, weights: Weights, busy: Collection[int]) -> int | None:
        """An empty slot or, when there is none, the one that has been idle for longest."""
        if not self.fits(weights):
            return None
        taken = self.of_the_kind(weights)
        if len(taken) < (self.max_adapters if weights.base else 1):
            return min(set(range(len(self.held) + 1)) - self.held.keys())
        return next((slot for slot in taken if slot not in busy), None)
