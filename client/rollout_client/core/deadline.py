"""A time limit that holds even when the filesystem does not answer."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_GRACE_S = 0.5  # so that a timeout of 0 still has time to read a result that is there
_FOR_EVER_S = 1e9  # a little more overflows the timeout of a lock


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._at = math.inf
        if timeout is not None and timeout < _FOR_EVER_S:
            self._at = time.monotonic() + timeout

    @property
    def left(self) -> float | None:
        return None if self._at == math.inf else max(0.0, self._at - time.monotonic())

    @property
    def left_for_io(self) -> float | None:
        return None if (left := self.left) is None else left + _GRACE_S

    def expire(self) -> None:
        """From any thread. A wait ends at its next look, which is within seconds."""
        self._at = time.monotonic()

    def run(self, call: Callable[..., T], *arguments: object) -> T:
        """Raises TimeoutError if `call` is late. It is then left to finish on its own thread."""
        if (left := self.left_for_io) is None:
            return call(*arguments)
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(call(*arguments))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="rollout-io", daemon=True).start()
        return future.result(left)

    async def run_async(self, call: Callable[..., T], *arguments: object) -> T:
        """`run`, on one of the event loop's threads."""
        import asyncio

        async with asyncio.timeout(self.left_for_io):
            return await asyncio.to_thread(call, *arguments)
