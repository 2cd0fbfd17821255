"""How many orders an agent worker claims, and who tries one that has failed. No I/O.

A failure may be the worker's own, as when its sandbox service is down. So the order goes on to
peers, and counts against its task only if it failed on a *sound* worker: one whose last rollout
before it had succeeded.

A rollout may also take down its whole worker, as by using up a container's memory. So an order
whose workers keep being lost at one point is played beside ever fewer others, and in the end fails.
"""

import math
import random
import sys
from collections.abc import Sequence

from rollout_spool.queue.orders import AgentStatus
from rollout_spool.queue.streams import TaskId

_SOUND_OPINIONS = 2  # one of them may have broken just now
_OPINIONS = 3  # when no worker that is left is sound
_TASKS_IN_A_ROW = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_CROWDS = sys.maxsize, sys.maxsize, 32, 4, 1, 1, 0


def share(waiting: int, held: int, peers_hold: Sequence[int], peers: int) -> int:
    """How many more to claim, for all to end up level. `peers_hold` is a sample of the peers."""
    theirs = peers * sum(peers_hold) / len(peers_hold) if peers_hold else 0
    return max(0, math.ceil((waiting + held + theirs) / (1 + peers)) - held)


def next_to_try(untried: Sequence[AgentStatus], tried: int, on_sound: int) -> str | None:
    """The peer that gets an order which has failed here. None means that it has failed for good."""
    sound = [peer for peer in untried if peer.is_sound]
    if not untried or on_sound >= _SOUND_OPINIONS or (tried >= _OPINIONS and not sound):
        return None
    working = [peer for peer in untried if peer.state != "failed"]
    return random.choice(sound or working or untried).worker_id


def largest_crowd(fruitless: int) -> int:
    """How many rollouts may be played at once, if one has lost so many workers without progress."""
    return _CROWDS[min(fruitless, len(_CROWDS) - 1)]


class TrackRecord:
    """What this worker's latest rollouts say of it."""

    def __init__(self) -> None:
        self.is_sound = False
        self._failed: set[TaskId] = set()  # since the last success
        self._pause_s, self._next_try_at = _FIRST_PAUSE_S, -math.inf

    @property
    def seems_broken(self) -> bool:
        return len(self._failed) >= _TASKS_IN_A_ROW

    def succeeded(self) -> None:
        self.is_sound, self._failed, self._pause_s = True, set(), _FIRST_PAUSE_S

    def failed(self, task: TaskId) -> None:
        self.is_sound = False
        if not self.seems_broken:
            self._failed.add(task)

    def is_due_a_try(self, now: float) -> bool:
        """One that seems broken takes an order ever more seldom, to see whether it is mended."""
        if is_due := now >= self._next_try_at:
            self._next_try_at = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return is_due
