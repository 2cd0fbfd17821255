"""How a host's rollouts use the spool. They wait out any fault of the fleet or of the disk."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rollout_client.core.waiter import Waiter
from rollout_client.rollouts.turn_requests import TurnRequests
from rollout_spool.errors import DiskError, RolloutError
from rollout_spool.fs.layout import Spool, spool_errors

T = TypeVar("T")

_THREADS = 8  # NFS answers that many calls in little more than the time of one
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


def pause_s(failures: int) -> float:
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures, 16), _LONGEST_PAUSE_S)


class SpoolAccess:
    """For the host's event loop, apart from `trouble_since`."""

    def __init__(self, spool: Spool, new_waiter: Callable[[], Waiter]) -> None:
        self.spool = spool
        self.is_closing = False  # from then on, a disk that fails is not waited for
        self._threads = ThreadPoolExecutor(_THREADS, "rollout-io")
        self.requests = TurnRequests(spool, new_waiter, _THREADS)
        self._trouble: tuple[float, RolloutError | None] = -math.inf, None

    def trouble_since(self, moment: float) -> RolloutError | None:
        at, error = self._trouble
        return error if at > moment else None

    async def endure(self, error: RolloutError, failures: int) -> None:
        """Tell the stream of a fault that is no rollout's own, and pause before the next try."""
        self._trouble = time.monotonic(), error
        await asyncio.sleep(pause_s(failures))

    async def run(self, call: Callable[[], T], again: Callable[[], Any] | None = None) -> T:
        """Make a blocking call. While the disk fails, go on making it, or `again` in its place."""

        def guarded(call: Callable[[], T]) -> T:
            with spool_errors(self.spool):
                return call()

        for failures in itertools.count():
            try:
                return await asyncio.wrap_future(self._threads.submit(guarded, call))
            except DiskError as error:
                if self.is_closing:
                    raise asyncio.CancelledError from None
                call = again or call
                await self.endure(error, failures)
        raise AssertionError

    def close(self) -> None:
        """Returns when the spool has all that was asked of it."""
        self.requests.close()
        self._threads.shutdown()
