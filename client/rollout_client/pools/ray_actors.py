"""The two actors of a Ray pool. Neither is detached, so Ray ends them with their driver."""

import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import jobs as ray_jobs  # the public listing needs Ray's dashboard
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout_client.pools.backend import PoolJob
from rollout_client.pools.identity import Identity
from rollout_client.pools.runner import DRAIN, STOP, WorkerKeeper

_POLL_S = 0.2


def job_has_ended(job_id: str) -> bool | None:
    """None if Ray knows no such job."""
    return next((bool(job["IsDead"]) for job in ray_jobs() if job["JobID"] == job_id), None)


class WorkerActor(WorkerKeeper):
    """Holds one worker's GPUs, and is its parent process."""

    def ping(self) -> None:
        """Returns once Ray has placed this actor."""

    def order(self, signum: int) -> None:
        self.orders.add(signum)


def worker_actor(arguments: list[str], group: PlacementGroup) -> Any:
    (bundle,) = group.bundle_specs
    actor = ray.remote(WorkerActor).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        max_concurrency=2,
        max_restarts=-1,  # on another node, if this one is lost
        max_task_retries=-1,
        # Or Ray would SIGKILL the worker, which hands its work back once it sees its parent gone.
        runtime_env={"env_vars": {"RAY_kill_child_processes_on_worker_exit": "0"}},
    )
    return actor.remote(arguments)


@dataclass
class _Slot:
    arguments: list[str]
    bundle: dict[str, float]
    after: str | None
    order: int | None = None
    group: PlacementGroup | None = None
    actor: Any = None
    placed: Any = None
    finished: Any = None


class PoolActor:
    """Owns a pool's placement groups, one for each worker, since a group cannot be resized.

    Ray gives its name to one actor only, and any process may call it. So there is one list of
    slots however many launchers race, and workers added from elsewhere belong to the first driver.
    """

    def __init__(self, pool: Identity) -> None:
        self._pool = pool
        self._slots: dict[int, _Slot] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._tend, daemon=True).start()

    def start(
        self, number: int, flags: list[str], bundle: dict[str, float], after: str | None
    ) -> None:
        arguments = [self._pool.job_name(number), *flags]
        with self._lock:
            self._slots.setdefault(number, _Slot(arguments, bundle, after))

    def end(self, number: int, drain: bool) -> None:
        with self._lock:
            if slot := self._slots.get(number):
                slot.order = DRAIN if drain else STOP

    def jobs(self) -> list[PoolJob]:
        with self._lock:
            return [_job(number, slot) for number, slot in self._slots.items()]

    def _tend(self) -> None:
        while True:
            with self._lock:
                self._slots = {n: slot for n, slot in self._slots.items() if _advance(slot)}
            time.sleep(_POLL_S)


def _is_ready(reference: Any) -> bool:
    return reference is not None and bool(ray.wait([reference], timeout=0)[0])


def _advance(slot: _Slot) -> bool:
    """Take the slot's next step. Returns whether it lives on."""
    if _is_ready(slot.finished) or (slot.order and not _is_ready(slot.placed)):
        if slot.group:
            ray.kill(slot.actor)
            remove_placement_group(slot.group)
        return False
    if slot.order:
        slot.actor.order.remote(slot.order)
    elif slot.group is None and (slot.after is None or job_has_ended(slot.after) is not False):
        slot.group = placement_group([slot.bundle])
        slot.actor = worker_actor(slot.arguments, slot.group)
        slot.placed, slot.finished = slot.actor.ping.remote(), slot.actor.run.remote()
    return True


def _job(number: int, slot: _Slot) -> PoolJob:
    if slot.group is None:
        return PoolJob(number, "-", "waiting", f"for job {slot.after}" if slot.after else "")
    group_id = slot.group.id.hex()
    if not _is_ready(slot.placed):
        return PoolJob(number, group_id, "waiting", f"for {slot.bundle}")
    return PoolJob(number, group_id, "ending" if slot.order else "running")
