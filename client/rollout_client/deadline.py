"""A time limit that holds even when the filesystem does not answer."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_GRACE_S = 0.5  # so that a timeout of 0 still has time to read a result that is there


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._at = math.inf if timeout is None else time.monotonic() + timeout

    @property
    def left(self) -> float | None:
        return None if self._at == math.inf else max(0.0, self._at - time.monotonic())

    def run(self, call: Callable[[], T]) -> T:
        """Raises TimeoutError if `call` is late. It is then left to finish on its own thread."""
        if (left := self.left) is None:
            return call()
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="rollout-io", daemon=True).start()
        return future.result(left + _GRACE_S)
