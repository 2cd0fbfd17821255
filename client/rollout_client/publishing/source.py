"""What there is to publish: files as streams of bytes, from wherever they come."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rollout_spool.checkpoints import hashing, weights
from rollout_spool.checkpoints.manifest import Witness

Piece = tuple[int, memoryview]  # an offset, and the bytes there


@dataclass(frozen=True)
class ByteStream:
    """Bytes of known size, to be read once. The pieces may come in any order."""

    size: int
    pieces: Iterable[Piece]

    @classmethod
    def of_bytes(cls, data: bytes | memoryview) -> "ByteStream":
        return cls(len(data), [(0, memoryview(data))])


class Region(NamedTuple):
    """Where a run of bytes starts in a checkpoint."""

    file: str
    offset: int = 0


@dataclass(frozen=True)
class Shards:
    """Another way to read a sharded model, in which ranks keep to their own values."""

    own: dict[Region, ByteStream]
    bytes_on_all_ranks: int
    rest: dict[str, ByteStream]  # the files that hold those, less those bytes


@dataclass
class Source:
    files: dict[str, ByteStream] = field(default_factory=dict)
    base: str | None = None  # where the base model is, if this is an adapter
    witness: Witness | None = None
    check_unchanged: Callable[[], None] = lambda: None
    shards: Callable[[], Shards] | None = None

    def exhaust(self) -> None:
        """Other ranks block in each gather until this one joins it, even with no use for it."""
        for stream in self.files.values():
            deque(stream.pieces, maxlen=0)


def end_to_end(parts: Iterable[bytes | memoryview]) -> Iterator[Piece]:
    offset = 0
    for part in parts:
        yield offset, memoryview(part)
        offset += len(part)


def from_folder(folder: str, root: str) -> Source:
    before = weights.identify(folder, root)

    def check_unchanged() -> None:
        if (found := weights.identify(folder, root)) != before:
            raise weights.changed_error(folder, before.weights_id, found.weights_id)

    def stream(path: str) -> ByteStream:
        return ByteStream(os.path.getsize(path), end_to_end(hashing.pieces_of(path)))

    files = {name: stream(os.path.join(folder, name)) for name in weights.model_files(folder)}
    return Source(files, before.base.location if before.base else None, None, check_unchanged)
