"""Bounds the decoded pixels in the engine's process, by having prompts take turns."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_DECODED_PIXELS = 2**26  # two 8K frames. A prompt that has more is decoded alone


class PixelBudget:
    def __init__(self) -> None:
        self._free = MAX_DECODED_PIXELS
        self._freed = threading.Condition()
        self._next_in_line = threading.Lock()  # so that small prompts cannot starve a large one

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, MAX_DECODED_PIXELS)
        with self._next_in_line, self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()
