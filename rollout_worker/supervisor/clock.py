"""The worker's sense of time."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_ASK_SERVER_EVERY_S = 60.0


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


class ServerClock:
    """Tells the age of a file's stamp. It asks the server seldom, and counts on from the answer."""

    def __init__(
        self, ask: Callable[[], float], source: Callable[[], float] = time.monotonic
    ) -> None:
        self._ask = ask
        self._source = source
        self._offset = self._asked_at = -math.inf

    def age(self, stamp: float) -> float:
        if (now := self._source()) - self._asked_at > _ASK_SERVER_EVERY_S:
            with suppress(OSError):
                told = self._ask()
                self._asked_at = now = self._source()
                self._offset = told - now
        return max(0.0, now + self._offset - stamp)


class Downtime:
    """Running totals of an engine's time in restarts and in loads.

    Two readings tell what a request met in between, so no event has to visit every request.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self._last = source(), 0.0, 0.0
        self._restarting = self._loading = False

    def read(self) -> tuple[float, float, float]:
        """The time, and the two totals."""
        now, (then, restarts_s, loads_s) = self._source(), self._last
        gap_s = now - then
        return now, restarts_s + gap_s * self._restarting, loads_s + gap_s * self._loading

    def switch(self, *, restarting: bool, loading: bool) -> None:
        self._last, self._restarting, self._loading = self.read(), restarting, loading


class Acceptance:
    """How many tokens were drafted and accepted, in all and of late."""

    _RECENT_TOKENS = 10_000

    def __init__(self) -> None:
        self.drafted = self.accepted = 0
        self._recent_drafted = self._recent_accepted = 0.0

    def add(self, drafted: int, accepted: int) -> None:
        """The past fades with tokens rather than time, so the share stands while a worker idles."""
        self.drafted += drafted
        self.accepted += accepted
        fade = math.exp(-drafted / self._RECENT_TOKENS)
        self._recent_drafted = fade * self._recent_drafted + drafted
        self._recent_accepted = fade * self._recent_accepted + accepted

    @property
    def recent_share(self) -> float | None:
        return round(self._recent_accepted / self._recent_drafted, 3) if self.drafted else None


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
