"""Workers in Ray placement groups. They last as long as the driver that launched the pool."""

import getpass
import logging
import math
import os
import shlex
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout_client.pools.backend import Backend, PoolJob
from rollout_client.pools.ray_actors import PoolActor, job_has_ended
from rollout_client.pools.spec import PoolSpec
from rollout_spool.errors import SetupError

log = logging.getLogger(__name__)

_owned: dict[str, Any] = {}  # Ray ends an actor when its owner drops the handle


class RayBackend(Backend):
    poll_s = 0.2

    @property
    def held_here(self) -> bool:
        return self.pool.tag in _owned

    def describe(self, spec: PoolSpec, slot: int) -> str:
        command = shlex.join(spec.runner_flags(self.pool.spool))
        after = f", after job {spec.pool.after}" if spec.pool.after else ""
        return f"in a placement group of {_bundle(spec)}{after}, a worker with: {command}"

    def jobs(self) -> list[PoolJob]:
        return self._ask("jobs") or []

    def start(self, spec: PoolSpec, slot: int) -> None:
        after = spec.pool.after
        if after and job_has_ended(after) is None:
            raise SetupError(f"`after` is {after}, but Ray knows no such job")
        if self._pool_actor() is None:
            # Beside the driver, so that the loss of another node does not take the whole pool.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), True)
            actor = ray.remote(PoolActor).options(
                name=self.pool.tag, namespace=_namespace(), num_cpus=0, scheduling_strategy=here
            )
            with suppress(ValueError):  # a racing launcher has taken the name
                _owned[self.pool.tag] = actor.remote(self.pool)
        bundle = _bundle(spec)
        if spec.pool.cpus is None and (share := _cpu_share(spec)) < bundle["CPU"]:
            log.warning("Ray has only %d CPUs for each worker, which may slow them", share)
            bundle["CPU"] = share
        self._ask("start", slot, spec.runner_flags(self.pool.spool), bundle, after)
        if not any(job.slot == slot for job in self.jobs()):
            raise SetupError(
                "Ray did not keep the worker; every node needs rollout-spool installed",
                "setup_failed",
            )

    def end(self, job: PoolJob, *, drain: bool) -> None:
        self._ask("end", job.slot, drain)

    def _pool_actor(self) -> Any:
        _connect()
        with suppress(ValueError):
            return ray.get_actor(self.pool.tag, _namespace())
        return None

    def _ask(self, method: str, *arguments: object) -> Any:
        """None if the pool has no actor, because its driver has ended."""
        if (actor := self._pool_actor()) is not None:
            with suppress(RayActorError):
                return ray.get(getattr(actor, method).remote(*arguments))
        return None


def _namespace() -> str:
    return f"rollout-spool.{getpass.getuser()}"


def _bundle(spec: PoolSpec) -> dict[str, float]:
    gpus = spec.gpus_per_worker
    return {"CPU": spec.cpus_per_worker} | ({"GPU": gpus} if gpus else {})


def _cpu_share(spec: PoolSpec) -> float:
    """The most CPUs that each worker can take without leaving another waiting for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus := spec.gpus_per_worker:
        shares = [n.get("CPU", 0) * gpus // n["GPU"] for n in nodes if n.get("GPU", 0) >= gpus]
    else:
        cpus = [node["CPU"] for node in nodes if node.get("CPU")]
        shares = [*cpus, sum(cpus) // (spec.pool.size or 1)] if cpus else []
    return max(1.0, min(shares, default=math.inf))  # an autoscaler may have no such node yet


def _connect() -> None:
    """Join a running cluster, unless the caller has. Never start one."""
    if ray.is_initialized():
        return
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port:  # Ray itself would keep trying for minutes
            socket.create_connection((place.hostname, place.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise SetupError(
            f"cannot reach Ray at {address!r}: {' '.join(str(error).split()).rstrip('.')}; "
            "start a cluster or set RAY_ADDRESS",
            "setup_failed",
        ) from None
