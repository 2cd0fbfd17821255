"""What the workers say of themselves, in vLLM's terms. A request may go to any of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rollout_client.gateway.policy import Policy
from rollout_client.gateway.vllm_admin.models import MAX_ADAPTERS
from rollout_client.serving.fleet import settings_of
from rollout_spool.queue.heartbeat import WorkerStatus

DIALECT = "0.32.0"  # the release of vLLM whose HTTP format this is

_HIGHEST_RANK = 512  # vLLM's. A worker that was given no limit restarts for a higher rank.


def server_info(workers: list[WorkerStatus], policy: Policy, name: str) -> dict[str, Any]:
    dtypes = {_dtype(worker, policy) for worker in workers}
    sampled = all(worker.logprobs != "raw" for worker in workers)
    ranks = (_engine_args(worker).get("max_lora_rank", _HIGHEST_RANK) for worker in workers)
    config = {
        "model_config": {
            "model": name,
            "dtype": f"torch.{dtypes.pop()}" if len(dtypes) == 1 else "mixed",
            "max_model_len": max_model_len(workers, policy),
            "logprobs_mode": "processed_logprobs" if sampled else "raw_logprobs",
            "return_sampling_mask": keep_ids(workers),
        },
        # Trainers read `max_loras` as how many may be loaded before one is lost. A call for one
        # more than a worker's `max_adapters` only waits.
        "lora_config": {"max_lora_rank": min(ranks), "max_loras": MAX_ADAPTERS},
        # Trainers take more to mean that an adapter reaches only one replica. Ours reach all.
        "parallel_config": {"data_parallel_size": 1},
    }
    engines = {worker.worker_id: worker.engine for worker in workers}
    return {"vllm_config": config, "rollout_spool": {"workers": engines}}


def keep_ids(workers: list[WorkerStatus]) -> bool:
    return all("return_kept_ids" not in worker.unsupported for worker in workers)


def world_size(workers: list[WorkerStatus]) -> int:
    return sum(int(settings_of(worker).get("tp", 1)) for worker in workers)


def max_model_len(workers: list[WorkerStatus], policy: Policy) -> int | None:
    """The least that a worker has reported for these weights, or has been told to allow."""

    def length(worker: WorkerStatus) -> int | None:
        if worker.max_model_len and _holds(worker, policy):
            return worker.max_model_len
        told = settings_of(worker).get("max_model_len") or 0
        return told if told > 0 else policy.context

    return min(filter(None, map(length, workers)), default=policy.context)


def _holds(worker: WorkerStatus, policy: Policy) -> bool:
    """The runs of a base's adapters have names that begin with that of its own."""
    in_its_run = policy.run is not None and policy.run in (worker.weights_dir or "")
    return in_its_run or worker.weights_id == policy.weights_id


def _engine_args(worker: WorkerStatus) -> dict[str, Any]:
    return dict(settings_of(worker).get("engine_args") or {})


def _dtype(worker: WorkerStatus, policy: Policy) -> str:
    if (told := settings_of(worker).get("dtype", "auto")) != "auto":
        return str(told)
    own = policy.config.get("dtype") or policy.config.get("torch_dtype") or "float32"
    return "bfloat16" if own == "float32" and worker.engine == "vllm" else str(own)


@dataclass
class Metrics(Collector):
    """Each worker is an `engine`. One more, `queue`, has the calls that no worker has taken."""

    workers: list[WorkerStatus]
    queued: int
    model: str

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            names = ["engine", "model_name", *labels]
            return GaugeMetricFamily(f"vllm:{name}", meaning, labels=names)

        running = gauge("num_requests_running", "Sequences that are being drawn.")
        waiting = gauge("num_requests_waiting", "Sequences and calls that wait for their turn.")
        usage = gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        size = gauge("cache_config_info", "The size of the KV cache.", "kv_cache_size_tokens")
        waiting.add_metric(["queue", self.model], self.queued)
        for worker in self.workers:
            labels, held, load = [worker.worker_id, self.model], worker.sequences_left, worker.load
            drawing = min(held, load.running if load else held) if worker.state == "busy" else 0
            running.add_metric(labels, drawing)
            waiting.add_metric(labels, held - drawing)
            if load:
                usage.add_metric(labels, load.cache_used if drawing else 0)
                size.add_metric([*labels, str(load.cache_tokens)], 1)
        yield from (running, waiting, usage, size)
