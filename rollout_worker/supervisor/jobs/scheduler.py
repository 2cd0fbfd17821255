"""What the engine should do next with the claimed requests. Decisions only: no I/O."""

import math
from dataclasses import dataclass, field

from rollout_worker.supervisor.engine.slots import Slots
from rollout_worker.supervisor.jobs.job import Job, JobState

_Users = dict[int, list[Job]]  # the jobs that run in each slot


@dataclass
class Plan:
    start: dict[Job, int] = field(default_factory=dict)  # each with its slot
    load_for: Job | None = None
    load_into: int | None = None  # a slot; None replaces all that the engine holds


def plan(jobs: list[Job], slots: Slots) -> Plan:
    """Jobs start in the order they were claimed, so none is overtaken for ever."""
    running = [job for job in jobs if job.in_engine]
    users: _Users = {}
    for job in running:
        users.setdefault(job.slot, []).append(job)
    next_steps = Plan()
    closed = _move_followers(next_steps, running, users, slots)
    if closed is None:
        return next_steps
    count, limit = len(running), min((job.max_concurrent_jobs for job in running), default=math.inf)
    for job in jobs:
        if job.state is not JobState.READY:
            continue
        assert job.weights
        count, limit = count + 1, min(limit, job.max_concurrent_jobs)
        if count > limit:
            break
        fit = [
            slot
            for slot, held in slots.held.items()
            if slot not in closed and job.can_use(held.weights)
        ]
        # Jobs that will want different weights later get a slot each, while there are enough.
        alike = [slot for slot in fit if slot not in users or _move_together(job, users[slot][0])]
        free = None if alike else slots.free_for(job.weights, busy=users)
        if free is not None or not fit:
            if not next_steps.load_for and (free is not None or not users):
                next_steps.load_for, next_steps.load_into = job, free
            break
        slot = next_steps.start[job] = (alike or fit)[0]
        users.setdefault(slot, []).append(job)
    return next_steps


def _move_followers(
    next_steps: Plan, running: list[Job], users: _Users, slots: Slots
) -> set[int] | None:
    """Plan a load for followers that have newer weights. Returns where no job may start.

    A request that named its weights must never see others, so until such requests have finished,
    their slot stays as it is and takes no new job. None says this of the whole engine.
    """
    closed, whole_engine = set(), False
    for slot, sharing in users.items():
        held = slots.held[slot].weights
        if (behind := next((job for job in sharing if not job.can_use(held)), None)) is None:
            continue
        assert behind.weights
        in_slot = slots.fits(behind.weights) and slot in slots.of_the_kind(behind.weights)
        closed.add(slot)
        whole_engine |= not in_slot
        if not next_steps.load_for and all(
            job.request.follow and job.can_use(behind.weights)
            for job in (sharing if in_slot else running)
        ):
            next_steps.load_for, next_steps.load_into = behind, slot if in_slot else None
    return None if whole_engine else closed


def _move_together(one: Job, other: Job) -> bool:
    if one.request.follow and other.request.follow:
        return one.weights_key == other.weights_key
    return one.request.follow == other.request.follow
