"""The worker's sense of time."""

import time
from collections import deque
from collections.abc import Callable


def backoff_s(failures_before: int) -> float:
    """No wait after a first failure, then ever longer, up to a minute."""
    return min(0.25 * (2.0 ** min(failures_before, 10) - 1), 60.0)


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


class Rate:
    """How fast a growing total has grown of late."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._samples: deque[tuple[float, int]] = deque()

    def __call__(self, total: int, now: float) -> float:
        samples = self._samples
        if not samples or now - samples[-1][0] >= 1:
            samples.append((now, total))
        while now - samples[0][0] > self._window_s and len(samples) > 1:
            samples.popleft()
        (then, before), (now, total) = samples[0], samples[-1]
        return round((total - before) / (now - then), 1) if now > then else 0.0
