"""What there is to publish: files as streams of bytes, from wherever they come."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from rollout_spool.checkpoints import hashing, weights
from rollout_spool.checkpoints.manifest import Witness


@dataclass(frozen=True)
class Stream:
    """A file of known size, to be read once. A piece is valid until the next is asked for."""

    size: int
    pieces: Iterable[memoryview]

    @classmethod
    def of_bytes(cls, data: bytes) -> "Stream":
        return cls(len(data), [memoryview(data)])


@dataclass
class Source:
    files: dict[str, Stream] = field(default_factory=dict)
    base: str | None = None  # where the base model is, if this is an adapter
    witness: Witness | None = None
    check_unchanged: Callable[[], None] = lambda: None

    def exhaust(self) -> None:
        """Other ranks block in each gather until this one joins it, even with no use for it."""
        for stream in self.files.values():
            deque(stream.pieces, maxlen=0)


def from_folder(folder: str, root: str) -> Source:
    before = weights.identify(folder, root)

    def check_unchanged() -> None:
        if (found := weights.identify(folder, root)) != before:
            raise weights.changed_error(folder, before.weights_id, found.weights_id)

    def pieces(name: str) -> Iterator[memoryview]:
        return hashing.pieces_of(os.path.join(folder, name))

    files = {
        name: Stream(os.path.getsize(os.path.join(folder, name)), pieces(name))
        for name in weights.model_files(folder)
    }
    return Source(files, before.base.location if before.base else None, None, check_unchanged)
