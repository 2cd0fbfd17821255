"""Content hashes of published files, taken as their bytes go by."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import xxhash

from rollout_spool.checkpoints.manifest import FileEntry
from rollout_spool.fs.files import open_for_reading

PIECE_BYTES = 4 * 2**20
BLOCK_BYTES = 2**18  # part of the manifest's format; see `Delta.blocks`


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


def of_block(block: memoryview) -> bytes:
    return xxhash.xxh3_128_digest(block)


def of_blocks(block_hashes: list[bytes]) -> str:
    """A hash of a file that can be taken again from its changed blocks alone."""
    return xxhash.xxh3_128_hexdigest(b"".join(block_hashes))


def noting_blocks(pieces: Iterable[memoryview], block_hashes: list[bytes]) -> Iterator[memoryview]:
    """The same bytes, while the hash of each block is added to `block_hashes`."""
    state, room = xxhash.xxh3_128(), BLOCK_BYTES
    for piece in pieces:
        while piece:
            part, piece = piece[:room], piece[room:]
            state.update(part)
            room -= len(part)
            if not room:
                block_hashes.append(state.digest())
                state, room = xxhash.xxh3_128(), BLOCK_BYTES
            yield part
    if room < BLOCK_BYTES:
        block_hashes.append(state.digest())
