"""Which waiting request to claim next. Decisions only: no I/O and no clock."""

import heapq
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

# How long requests for the loaded weights may keep overtaking an older one for other weights.
PATIENCE_S = 10.0
# How long a session's turn is left to the worker that served its last.
SESSION_WAIT_S = 1.0


@dataclass(frozen=True, order=True, slots=True)
class Waiting:
    """What is known of a request in the queue. The least is first in line."""

    rank: int  # minus its priority
    written_at: float  # by the file server's clock
    request_id: str
    weights_key: str = field(compare=False)  # equal for requests that can share a batch
    sequences: int = field(compare=False)
    seen_at: float = field(compare=False)  # by the worker's clock
    owner: str | None = field(default=None, compare=False)  # the live worker that has its session

    @property
    def open_at(self) -> float:
        """From when any worker may take it."""
        return self.seen_at + (SESSION_WAIT_S if self.owner else 0)


class Backlog:
    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self.entries: dict[str, Waiting] = {}
        self._open: dict[str, Waiting] = {}
        self._heaps: dict[
            str, list[Waiting]
        ] = {}  # of the open ones by weights key, cleaned lazily
        self._sequences: Counter[str] = Counter()  # likewise
        self._reserved: deque[Waiting] = deque()  # for other workers, oldest first
        self._our_sessions: dict[str, Waiting] = {}
        self._turn_key: str | None = None
        self._turn_began_at = 0.0

    def add(self, entry: Waiting) -> None:
        self.discard(entry.request_id)
        self.entries[entry.request_id] = entry
        if entry.owner == self._worker_id:
            self._our_sessions[entry.request_id] = entry
        if entry.owner in (None, self._worker_id):
            self._open_up(entry)
        else:
            self._reserved.append(entry)

    def discard(self, request_id: str) -> None:
        self.entries.pop(request_id, None)
        self._our_sessions.pop(request_id, None)
        if entry := self._open.pop(request_id, None):
            self._sequences[entry.weights_key] -= entry.sequences

    def sequences(self, weights_key: str) -> int:
        """How many wait for these weights, and are open to this worker."""
        return self._sequences[weights_key]

    def begin_turn(self, weights_key: str, now: float) -> None:
        """Weights are loaded. They get their time, however long the load took.

        A run's next version is no new turn, or its followers would never make way.
        """
        if weights_key != self._turn_key:
            self._turn_key, self._turn_began_at = weights_key, now

    def pick(
        self,
        weights_key: str | None,
        *,
        busy: bool,
        takes: Callable[[str], bool],
        now: float,
        shares: Callable[[str], bool] = lambda _: False,
    ) -> Waiting | None:
        """The request to claim, for a worker that has room and works on `weights_key`.

        A busy worker takes nothing for other weights, so that a free one can, unless it
        `shares` its batch with them.
        """
        while self._reserved and self._reserved[0].open_at <= now:
            if self.entries.get((entry := self._reserved.popleft()).request_id) is entry:
                self._open_up(entry)
        heads = {key: head for key in list(self._heaps) if (head := self._head(key)) and takes(key)}
        if not heads:
            return None
        first = min(heads.values())
        fit = (head for key, head in heads.items() if key == weights_key or shares(key))
        ours = min(fit, default=None)
        overdue = now - max(first.seen_at, self._turn_began_at) > PATIENCE_S
        if ours and (ours is first or (ours.rank == first.rank and not overdue)):
            return ours
        return None if busy else first

    def session_turn(self, beside: Waiting) -> Waiting | None:
        """A turn of one of our own sessions that is as fit to be claimed as `beside`."""
        turns = self._our_sessions.values()
        fit = (e for e in turns if (e.weights_key, e.rank) == (beside.weights_key, beside.rank))
        return next(fit, None)

    def _open_up(self, entry: Waiting) -> None:
        self._open[entry.request_id] = entry
        self._sequences[entry.weights_key] += entry.sequences
        heapq.heappush(self._heaps.setdefault(entry.weights_key, []), entry)

    def _head(self, key: str) -> Waiting | None:
        heap = self._heaps[key]
        while heap and self._open.get(heap[0].request_id) is not heap[0]:
            heapq.heappop(heap)
        if not heap:
            del self._heaps[key], self._sequences[key]
        return heap[0] if heap else None
