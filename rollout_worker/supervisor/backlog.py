"""Which waiting request to claim next. Decisions only: no I/O and no clock."""

import heapq
from collections.abc import Container
from dataclasses import dataclass, field

# How long requests for the loaded weights may keep overtaking an older one for other weights.
PATIENCE_S = 10.0
# How long a worker that holds one part of a batch leaves the other parts to other workers.
COURTESY_S = 1.0


@dataclass(frozen=True, order=True, slots=True)
class Waiting:
    """What is known of a request in the queue. The least is first in line."""

    rank: int  # minus its priority
    written_at: float  # by the file server's clock
    request_id: str
    location: str = field(compare=False)
    batch: str | None = field(compare=False)
    seen_at: float = field(compare=False)  # by the worker's clock


class Backlog:
    def __init__(self) -> None:
        self.entries: dict[str, Waiting] = {}
        self._lines: dict[str, list[Waiting]] = {}  # a heap for each location, cleaned lazily
        self._turn_began_at = 0.0

    def add(self, entry: Waiting) -> None:
        self.entries[entry.request_id] = entry
        heapq.heappush(self._lines.setdefault(entry.location, []), entry)

    def discard(self, request_id: str) -> None:
        self.entries.pop(request_id, None)

    def begin_turn(self, now: float) -> None:
        """New weights are loaded. They get their time, however long the load took."""
        self._turn_began_at = now

    def pick(
        self, location: str | None, *, busy: bool, held_batches: Container[str], now: float
    ) -> Waiting | None:
        """The request to claim, for a worker that has room and works on `location`.

        A busy worker takes nothing for other weights, so that a free one can.
        """
        heads = {}
        for where in list(self._lines):
            if head := self._head(where, held_batches, now):
                heads[where] = head
        if not heads:
            return None
        first = min(heads.values())
        ours = heads.get(location or "")
        overdue = now - max(first.seen_at, self._turn_began_at) > PATIENCE_S
        if ours and (ours is first or (ours.rank == first.rank and not overdue)):
            return ours
        return None if busy else first

    def _head(self, location: str, held_batches: Container[str], now: float) -> Waiting | None:
        line, passed, head = self._lines[location], [], None
        while line and head is None:
            entry = line[0]
            if self.entries.get(entry.request_id) is not entry:
                heapq.heappop(line)
            elif entry.batch and entry.batch in held_batches and now - entry.seen_at < COURTESY_S:
                passed.append(heapq.heappop(line))
            else:
                head = entry
        for entry in passed:
            heapq.heappush(line, entry)
        if not line:
            del self._lines[location]
        return head
