"""Content hashes of published files, taken as their bytes go by."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import xxhash

from rollout_spool.files import open_for_reading
from rollout_spool.manifest import FileEntry

PIECE_BYTES = 4 * 2**20


def pieces_of(path: str) -> Iterator[memoryview]:
    """Each piece is valid only until the next is asked for."""
    buffer = memoryview(bytearray(PIECE_BYTES))
    with open_for_reading(path) as file:
        while count := file.readinto(buffer):  # type: ignore[attr-defined]
            yield buffer[:count]


def digest(pieces: Iterable[memoryview], copy_to: BinaryIO | None = None) -> FileEntry:
    state, size = xxhash.xxh3_128(), 0
    for piece in pieces:
        state.update(piece)
        size += len(piece)
        if copy_to:
            copy_to.write(piece)
    return FileEntry(size, state.hexdigest())
