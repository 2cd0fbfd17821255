"""What the engine should do next with the claimed requests. Decisions only: no I/O."""

from dataclasses import dataclass, field

from rollout_spool.weights import Weights
from rollout_worker.supervisor.job import Job

CRASHES_ALLOWED = 3


@dataclass
class Plan:
    start: list[Job] = field(default_factory=list)
    load: Weights | None = None


def plan(jobs: list[Job], loaded: Weights | None) -> Plan:
    """Jobs start in the order they were claimed, so none is overtaken for ever."""
    running = [job for job in jobs if job.run is not None]
    if behind := [job for job in running if not job.can_use(loaded)]:
        # Followers have newer weights to move to. A request that named its weights must never see
        # those, so until such requests have finished nothing moves, and nothing new starts.
        newer = behind[0].weights
        movable = all(job.request.follow and job.can_use(newer) for job in running)
        return Plan(load=newer if movable else None)
    count, company = len(running), min((job.company for job in running), default=float("inf"))
    next_steps = Plan()
    for job in jobs:
        if job.run is not None or job.weights is None:
            continue
        if not job.can_use(loaded):
            next_steps.load = None if count else job.weights
            break
        count, company = count + 1, min(company, job.company)
        if count > company:
            break
        next_steps.start.append(job)
    return next_steps


def after_crash(jobs: list[Job]) -> Job | None:
    """Put the running jobs back in line, and return one that has used up its attempts.

    Any of them may be the cause, so they run again in ever smaller company. Only a crash with no
    other job running counts against one.
    """
    suspects = [job for job in jobs if job.run is not None]
    for job in suspects:
        job.interrupt()
        job.company = max(1, len(suspects) // 4)
    if len(suspects) == 1:
        suspects[0].crashes_alone += 1
        if suspects[0].crashes_alone >= CRASHES_ALLOWED:
            return suspects[0]
    return None
