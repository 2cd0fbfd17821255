"""When to read each request that appears in the queue. Decisions only: no I/O and no clock.

If every worker read every request, a request would cost the file server in step with the size of
the fleet. So about `READERS` workers read it at once, and one more for each second that it waits.
A worker that has room and knows of nothing to claim reads ahead of its turn.
"""

import heapq
import random
from collections.abc import Iterable

READERS = 8


class ReadingList:
    def __init__(self, dice: random.Random | None = None) -> None:
        self._dice = dice or random.Random()
        self._due_at: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # cleaned lazily

    def __len__(self) -> int:
        return len(self._due_at)

    def add(self, request_ids: Iterable[str], now: float, fleet_size: int = 1) -> None:
        for request_id in request_ids:
            self._due_at[request_id] = now + max(0.0, self._dice.uniform(0, fleet_size) - READERS)
            heapq.heappush(self._heap, (self._due_at[request_id], request_id))

    def discard(self, request_id: str) -> None:
        self._due_at.pop(request_id, None)

    def is_due(self, now: float) -> bool:
        heap = self._heap
        while heap and self._due_at.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return bool(heap) and heap[0][0] <= now

    def pop(self, now: float) -> str | None:
        """The next request that is due by `now`."""
        if not self.is_due(now):
            return None
        _, request_id = heapq.heappop(self._heap)
        del self._due_at[request_id]
        return request_id
