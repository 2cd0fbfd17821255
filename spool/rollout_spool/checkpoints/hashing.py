"""Content hashes of published files, taken as their bytes go by."""

from collections.abc import Iterable, Iterator

import xxhash

from rollout_spool.checkpoints.manifest import FileEntry
from rollout_spool.fs.files import open_for_reading

PIECE_BYTES = 4 * 2**20  # a whole number of blocks
BLOCK_BYTES = 2**18  # part of the manifest's format; see `Delta.blocks`
BLOCK_HASH_BYTES = 16


def pieces_of(path: str) -> Iterator[memoryview]:
    """All but the last have `PIECE_BYTES`."""
    with open_for_reading(path) as file:
        while piece := file.read(PIECE_BYTES):
            yield memoryview(piece)


class Digest:
    def __init__(self) -> None:
        self._state, self._size = xxhash.xxh3_128(), 0

    def add(self, piece: memoryview) -> int:
        """Returns how many bytes there have been."""
        self._state.update(piece)
        self._size += len(piece)
        return self._size

    @property
    def entry(self) -> FileEntry:
        return FileEntry(self._size, self._state.hexdigest())


def digest(pieces: Iterable[memoryview]) -> FileEntry:
    found = Digest()
    for piece in pieces:
        found.add(piece)
    return found.entry


def block_hashes(piece: memoryview) -> bytes:
    """One after another, for a piece that starts where a block does."""
    blocks = (piece[start : start + BLOCK_BYTES] for start in range(0, len(piece), BLOCK_BYTES))
    return b"".join(xxhash.xxh3_128(block).digest() for block in blocks)


def of_blocks(hashes: bytes | bytearray) -> str:
    """A hash of a file that can be taken again from its changed blocks alone."""
    return xxhash.xxh3_128_hexdigest(hashes)
