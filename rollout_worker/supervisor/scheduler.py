"""What the engine should do next with the claimed requests. Decisions only: no I/O."""

import math
from dataclasses import dataclass, field

from rollout_spool.weights import Weights
from rollout_worker.supervisor.job import Job, JobState


@dataclass
class Plan:
    start: list[Job] = field(default_factory=list)
    load_for: Job | None = None


def plan(jobs: list[Job], loaded: Weights | None) -> Plan:
    """Jobs start in the order they were claimed, so none is overtaken for ever."""
    running = [job for job in jobs if job.in_engine]
    if behind := [job for job in running if not job.can_use(loaded)]:
        # Followers have newer weights to move to. A request that named its weights must never see
        # those, so until such requests have finished nothing moves, and nothing new starts.
        movable = all(job.request.follow and job.can_use(behind[0].weights) for job in running)
        return Plan(load_for=behind[0] if movable else None)
    count, limit = len(running), min((job.max_concurrent_jobs for job in running), default=math.inf)
    next_steps = Plan()
    for job in jobs:
        if job.state is not JobState.READY:
            continue
        if not job.can_use(loaded):
            next_steps.load_for = None if count else job
            break
        count, limit = count + 1, min(limit, job.max_concurrent_jobs)
        if count > limit:
            break
        next_steps.start.append(job)
    return next_steps
