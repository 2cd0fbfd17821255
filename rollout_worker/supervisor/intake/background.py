"""Background work, of the lowest priority, gives way to any other. Decisions only: no I/O."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from rollout_spool.queue.heartbeat import BACKGROUND_PRIORITY, WorkerStatus
from rollout_worker.supervisor.intake.backlog import Waiting
from rollout_worker.supervisor.jobs.job import Job

# The gaps between an agent's turns are not worth a swap to other weights and back.
QUIET_S = 2.0


def is_background(work: Job | Waiting) -> bool:
    priority = -work.rank if isinstance(work, Waiting) else work.request.priority
    return priority == BACKGROUND_PRIORITY


def without_background(status: WorkerStatus) -> WorkerStatus:
    """A peer as other work finds it: one that holds only background work is as good as idle."""
    return replace(status, requests_held=0, sequences_left=0) if status.background else status


class RightOfWay:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._needed_at = -math.inf

    def note(self, jobs: list[Job]) -> None:
        if not all(map(is_background, jobs)):
            self._needed_at = self._clock()

    @property
    def needed(self) -> bool:
        """Whether the worker has other work, or has just had."""
        return self._clock() - self._needed_at < QUIET_S
