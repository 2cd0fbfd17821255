"""A copy of a checkpoint's bytes in memory: the base of the next delta, or a background write."""

import numpy as np

from rollout_client.publishing.source import Stream
from rollout_spool.checkpoints import delta

_DENSE = 0.25  # of the checkpoint's size: past this, a delta saves too little to be worth a chain


class WeightsCopy:
    def __init__(self) -> None:
        self._files: dict[str, delta.Bytes] = {}

    def take(self, files: dict[str, Stream], *, compare: bool) -> list[bytes] | None:
        """Overwrite the copy. With `compare`, return the change as patches, unless it is dense."""
        sizes = {name: stream.size for name, stream in files.items()}
        if sizes != {name: len(content) for name, content in self._files.items()}:
            self._files.clear()
            self._files = {name: np.empty(size, np.uint8) for name, size in sizes.items()}
            compare = False
        patches: list[bytes] = []
        budget = _DENSE * sum(sizes.values())
        for name, stream in files.items():
            offset = 0
            for piece in stream.pieces:
                new = np.frombuffer(piece, np.uint8)
                old = self._files[name][offset : offset + len(new)]
                if compare and (patch := delta.difference(name, offset, old, new)):
                    patches.append(patch.encode())
                    budget -= len(patches[-1])
                    compare = budget > 0
                old[:] = new
                offset += len(new)
        return patches if compare else None

    def streams(self) -> dict[str, Stream]:
        return {name: Stream(len(data), [data.data]) for name, data in self._files.items()}
