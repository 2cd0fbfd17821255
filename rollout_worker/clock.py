"""The worker's sense of time."""

import time
from collections.abc import Callable


class AwakeClock:
    """Stands still while its reader does, so that a freeze is never blamed on the engine."""

    def __init__(self, longest_gap_s: float, source: Callable[[], float] = time.monotonic) -> None:
        self._longest_gap_s = longest_gap_s
        self._source = source
        self._read_at = source()
        self._now = 0.0

    def __call__(self) -> float:
        before, self._read_at = self._read_at, self._source()
        self._now += min(self._read_at - before, self._longest_gap_s)
        return self._now
