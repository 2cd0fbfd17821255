"""One file of a mirror. It knows the hash of each block, so a patch reads only what it changes."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from rollout_spool.checkpoints import hashing
from rollout_spool.checkpoints.delta import Change, Patch
from rollout_spool.checkpoints.hashing import BLOCK_BYTES
from rollout_spool.checkpoints.manifest import FileEntry

_COARSEST_TICK_NS = 2 * 10**9  # of any filesystem's timestamps


class MirroredFile:
    def __init__(self, path: str, entry: FileEntry, block_hashes: list[bytes]) -> None:
        """For a file that has just been written, with these hashes."""
        self._path = path
        self._block_hashes = block_hashes
        self.entry: FileEntry | None = entry  # None once it has changed without being read whole
        self._seal()

    @property
    def blocks_hash(self) -> str:
        return hashing.of_blocks(self._block_hashes)

    def patch(self, patches: list[Patch], *, need_entry: bool) -> None:
        """Apply these in one pass, and bring the hashes up to date.

        Not through a memory map: that faults on every page, which is dear in some sandboxes.
        """
        if self._stamp() != self._sealed or (need_entry and (patches or not self.entry)):
            self._block_hashes = []
            blocks = self._patched_blocks(patches, every_block=True)
            pieces = hashing.noting_blocks((block for _, block in blocks), self._block_hashes)
            self.entry = hashing.digest(pieces)
        elif patches:
            self.entry = None
            for number, block in self._patched_blocks(patches, every_block=False):
                self._block_hashes[number] = hashing.of_block(block)
        else:
            return
        self._seal()

    def _patched_blocks(
        self, patches: list[Patch], *, every_block: bool
    ) -> Iterator[tuple[int, memoryview]]:
        """Each block is valid only until the next is asked for."""
        waiting = deque(sorted(patches, key=lambda patch: patch.offset))
        changes: dict[int, list[Change]] = defaultdict(list)
        buffer = np.empty(BLOCK_BYTES, np.uint8)
        with open(self._path, "r+b") as file:
            for number, start in enumerate(range(0, file.seek(0, os.SEEK_END), BLOCK_BYTES)):
                while waiting and waiting[0].offset < start + BLOCK_BYTES:
                    for reached, change in waiting.popleft().by_block(BLOCK_BYTES):
                        changes[reached].append(change)
                if not (every_block or number in changes):
                    continue
                file.seek(start)
                block = buffer.data[: file.readinto(buffer.data)]
                if number in changes:
                    for change in changes.pop(number):
                        change.apply(buffer)
                    file.seek(start)
                    file.write(block)
                yield number, block

    def _seal(self) -> None:
        """Date the file back, so that another's write shows even within one tick of the clock."""
        os.utime(self._path, ns=(now := time.time_ns(), now - _COARSEST_TICK_NS))
        self._sealed = self._stamp()

    def _stamp(self) -> tuple[int, ...]:
        info = os.stat(self._path)
        return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
