"""The delta format: the bytes in which two versions of a file differ, as XOR.

delta.bin is a run of records, one for each changed piece of a file. Each is a little-endian u32
length and that many bytes of MessagePack: [file name, offset, word size, count, zstd frame]. The
frame holds `count` u32 gaps between changed words, then the `count` XORs, each stored as planes of
first bytes, second bytes and so on, which compress far better. A delta is its own inverse, and
several may be applied in any order.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from rollout_spool.checkpoints.parallel import on_all_cores

Bytes = NDArray[np.uint8]

_LENGTH = struct.Struct("<I")


class Change(NamedTuple):
    """A patch, or the part of it that falls in one block of a file."""

    places: NDArray[np.int64]  # in words, from the patch's offset or the block's start
    xors: NDArray[np.unsignedinteger]

    def apply(self, block: Bytes) -> None:
        words = block[: len(block) - len(block) % self.xors.itemsize].view(self.xors.dtype)
        words[self.places] ^= self.xors


class Patch(msgspec.Struct, array_like=True):
    name: str
    offset: int
    word_size: int
    count: int
    frame: bytes

    def encode(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return _LENGTH.pack(len(data)) + data

    def unpack(self) -> Change:
        planes = np.frombuffer(zstandard.decompress(self.frame), np.uint8)
        places = np.cumsum(_from_planes(planes[: 4 * self.count], "<u4"), dtype=np.int64)
        return Change(places, _from_planes(planes[4 * self.count :], f"<u{self.word_size}"))

    def by_block(self, block_bytes: int) -> Iterator[tuple[int, Change]]:
        """The number of each block that it changes, and the change. Blocks have an even size."""
        places, xors = self.unpack()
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


class Difference(NamedTuple):
    """A patch as it is found: not yet compressed, and in the widest words, which are the fewest."""

    name: str
    offset: int
    places: NDArray[np.uint32]
    xors: NDArray[np.unsignedinteger]

    def compress(self) -> Patch:
        xors = self.xors.view(f"<u{min(self.xors.itemsize, 2)}")
        in_a_word = self.xors.itemsize // xors.itemsize
        word, part = np.divmod(changed := np.flatnonzero(xors != 0), in_a_word)
        gaps = np.diff(self.places[word] * in_a_word + part, prepend=0).astype("<u4")
        frame = zstandard.compress(_to_planes(gaps) + _to_planes(xors[changed]), 1)
        return Patch(self.name, self.offset, xors.itemsize, len(changed), frame)


def catch_up(name: str, offset: int, old: Bytes, new: Bytes) -> Difference | None:
    """Make `old` equal to `new`. They are the piece of a file that starts at `offset`."""
    word = f"<u{math.gcd(len(new), 8)}"
    before, after = old.view(word), new.view(word)
    places = np.flatnonzero(before != after)
    if not len(places):
        return None
    xors = before.take(places) ^ (values := after.take(places))
    before[places] = values
    return Difference(name, offset, places.astype(np.uint32), xors)


def apply(patches: list[Patch], files: Mapping[str, Bytes]) -> None:
    """The patches of one delta, no two of which change the same byte."""
    on_all_cores(lambda patch: patch.unpack().apply(files[patch.name][patch.offset :]), patches)


def read_patches(file: BinaryIO) -> Iterator[Patch]:
    while header := file.read(_LENGTH.size):
        yield msgspec.msgpack.decode(file.read(_LENGTH.unpack(header)[0]), type=Patch)


def _to_planes(words: NDArray[np.generic]) -> bytes:
    return words.view(np.uint8).reshape(-1, words.itemsize).T.tobytes()


def _from_planes(planes: Bytes, word: str) -> NDArray[np.unsignedinteger]:
    return np.ascontiguousarray(planes.reshape(np.dtype(word).itemsize, -1).T).view(word).ravel()
