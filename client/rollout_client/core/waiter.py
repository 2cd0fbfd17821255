"""The one way to wait for requests: on a thread or in a coroutine, for one or for thousands."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from rollout_client.core.deadline import Deadline
from rollout_client.core.result_watcher import ResultWatcher
from rollout_client.core.submission import Submission
from rollout_spool.errors import CollectTimeoutError


class Waiter:
    """Hands out submissions as they end, to one caller. Their records stay in the spool.

    A submission also ends when it can get no record, and its `result` then raises the cause.
    Records are read only while the caller waits, so a slow caller holds none in memory.
    """

    def __init__(self, watcher: ResultWatcher) -> None:
        self._watcher = watcher
        self._awaited: dict[str, Submission] = {}  # by the id of each part that lacks its record
        self._due: deque[tuple[str, Exception | None]] = deque()
        self._news = threading.Event()
        self._wake: Callable[[], object] = self._news.set
        self._last_chance: Deadline | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for submission in set(self._awaited.values()):
            self.drop(submission)

    def add(self, submission: Submission) -> None:
        for part_id in submission.part_ids:
            self._awaited[part_id] = submission
            self._watcher.expect(part_id, self._notify)

    def drop(self, submission: Submission) -> None:
        for part_id in submission.part_ids:
            if self._awaited.pop(part_id, None):
                self._watcher.withdraw(part_id, self._notify)

    def poll(self, seconds: float) -> Submission | None:
        """The next to end, or None after `seconds`."""
        deadline = Deadline(seconds)
        while not (ended := self._step(deadline.left, Deadline(None))):
            if deadline.left == 0 and not self._due:
                break
        return ended

    def wait(self, deadline: Deadline) -> Submission:
        """The next to end. Raises TimeoutError if none has by the deadline."""
        while not (ended := self._step(self._time_left(deadline), deadline)):
            pass
        return ended

    async def wait_async(self, deadline: Deadline) -> Submission:
        import asyncio  # slow to import, and most trainers never need it

        loop, news = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(news.set)
        while True:
            left = self._time_left(deadline)
            if (read := self._next_read()) is None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await news.wait()
                news.clear()
            elif ended := self._take(await deadline.run_async(read)):
                return ended

    @contextmanager
    def naming_timeouts(self, request_id: str, deadline: Deadline) -> Iterator[None]:
        """Turns a TimeoutError into one that names a request, and what it waits for."""
        try:
            yield
        except TimeoutError:
            awaited = self._watcher.availability.awaited
            why = f", and waits for a worker: {awaited}" if awaited else ""
            raise CollectTimeoutError(
                f"request {request_id} has no result after {deadline.timeout} s{why}; "
                "collect it again, or cancel it",
                request_id=request_id,
            ) from None

    def _notify(self, part_id: str, error: Exception | None) -> None:
        self._due.append((part_id, error))
        with suppress(RuntimeError):  # the caller's event loop has closed
            self._wake()

    def _time_left(self, deadline: Deadline) -> float | None:
        """Once time is up, each record is tried once more: a timeout of 0 takes what is there."""
        if (left := deadline.left) == 0:
            if self._last_chance is not deadline:
                self._last_chance = deadline
                self._due.extend((part_id, None) for part_id in self._awaited)
            elif not self._due:
                raise TimeoutError
        return left

    def _step(self, seconds: float | None, for_reading: Deadline) -> Submission | None:
        if read := self._next_read():
            return self._take(for_reading.run(read))
        self._news.wait(seconds)
        self._news.clear()
        return None

    def _next_read(self) -> Callable[[], bytes | None] | None:
        """Reads the first part that is due. The part stays due until `_take` has its record."""
        while self._due:
            part_id, error = self._due[0]
            if submission := self._awaited.get(part_id):
                return (lambda: None) if error else partial(submission.read, part_id)
            self._due.popleft()
        return None

    def _take(self, record: bytes | None) -> Submission | None:
        """Returns the submission of the part that was read, if it has now ended."""
        part_id, error = self._due.popleft()
        submission = self._awaited[part_id]
        if error:
            submission.abandon(error)
        elif record is None:  # not there yet, or NFS lists it and will not yet open it
            self._watcher.expect(part_id, self._notify, just_missed=True)
        else:
            del self._awaited[part_id]
            self._watcher.withdraw(part_id, self._notify)
            submission.check(part_id, record)
        if not submission.ended:
            return None
        self.drop(submission)
        return submission
