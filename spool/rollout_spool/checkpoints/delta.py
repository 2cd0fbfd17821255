"""The delta format: the bytes in which two versions of a file differ, as XOR.

delta.bin is a run of records, one for each changed piece of a file. Each is a little-endian u32
length and that many bytes of MessagePack: [file name, offset, word size, count, zstd frame]. The
frame holds `count` u32 gaps between changed words, then the `count` XORs, each stored as planes of
first bytes, second bytes and so on, which compress far better. A delta is its own inverse, and
several may be applied in any order.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_LENGTH = struct.Struct("<I")


class Change(NamedTuple):
    """The part of a patch that falls in one block of a file."""

    places: NDArray[np.int64]  # in words, from the block's start
    xors: NDArray[np.unsignedinteger]

    def apply(self, block: Bytes) -> None:
        block.view(self.xors.dtype)[self.places] ^= self.xors


class Patch(msgspec.Struct, array_like=True):
    name: str
    offset: int
    word_size: int
    count: int
    frame: bytes

    def encode(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return _LENGTH.pack(len(data)) + data

    def by_block(self, block_bytes: int) -> Iterator[tuple[int, Change]]:
        """The number of each block that it changes, and the change. Blocks have an even size."""
        planes = np.frombuffer(zstandard.decompress(self.frame), np.uint8)
        places = np.cumsum(_from_planes(planes[: 4 * self.count], "<u4"), dtype=np.int64)
        xors = _from_planes(planes[4 * self.count :], f"<u{self.word_size}")
        if self.offset % self.word_size:  # a word could lie across two blocks, so go by bytes
            places = (places[:, None] * self.word_size + np.arange(self.word_size)).ravel()
            xors = xors.view(np.uint8)
        places += self.offset // xors.itemsize
        words, start = block_bytes // xors.itemsize, 0
        while start < len(places):
            block = int(places[start]) // words
            end = int(places.searchsorted((block + 1) * words))
            yield block, Change(places[start:end] - block * words, xors[start:end])
            start = end


def difference(name: str, offset: int, old: Bytes, new: Bytes) -> Patch | None:
    """The patch between two versions of the piece of a file that starts at `offset`."""
    word_size = 1 if len(new) % 2 else 2
    before, after = old.view(f"<u{word_size}"), new.view(f"<u{word_size}")
    places = np.flatnonzero(before != after)
    if not len(places):
        return None
    gaps = np.diff(places, prepend=0).astype("<u4")
    planes = _to_planes(gaps) + _to_planes(before[places] ^ after[places])
    return Patch(name, offset, word_size, len(places), zstandard.compress(planes, 1))


def read_patches(file: BinaryIO) -> Iterator[Patch]:
    while header := file.read(_LENGTH.size):
        yield msgspec.msgpack.decode(file.read(_LENGTH.unpack(header)[0]), type=Patch)


def _to_planes(words: NDArray[np.generic]) -> bytes:
    return words.view(np.uint8).reshape(-1, words.itemsize).T.tobytes()


def _from_planes(planes: Bytes, word: str) -> NDArray[np.unsignedinteger]:
    return np.ascontiguousarray(planes.reshape(np.dtype(word).itemsize, -1).T).view(word).ravel()
