"""The arguments that vLLM is started with, and those that a user may not give."""

import dataclasses
import os
from typing import Any, get_args

from vllm import EngineArgs
from vllm.config.lora import MaxLoRARanks
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from rollout_spool.errors import SetupError
from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.records.request import MAX_TOP_LOGPROBS, suggest
from rollout_worker.engines.vllm import drafts, quantization, refused
from rollout_worker.model import Adapter


def engine_args(settings: WorkerSettings) -> dict[str, Any]:
    fixed: dict[str, Any] = {
        "tensor_parallel_size": settings.tp,
        "gpu_memory_utilization": settings.gpu_mem_util,
        "dtype": settings.dtype,
        "max_model_len": settings.max_model_len,
        "trust_remote_code": settings.trust_remote_code,
        "logprobs_mode": "raw_logprobs" if settings.logprobs == "raw" else "processed_logprobs",
        "max_logprobs": MAX_TOP_LOGPROBS,
        "generation_config": "vllm",
        "worker_extension_cls": "rollout_worker.engines.vllm.worker_extension.Extension",
    }
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    for name in settings.engine_args:
        if name in fixed or name in refused.SET_FROM_THE_WEIGHTS:
            raise SetupError(f"engine_args cannot set {name!r}: the worker sets it")
        if name not in known:
            raise SetupError(f"vLLM has no engine argument {name!r}; {suggest(name, known)}")
    refused.check_arguments(settings.engine_args, lambda name: getattr(EngineArgs, name, None))
    refused.check_environment(os.environ)
    defaults = {"disable_log_stats": True, "use_tqdm_on_load": False}
    if current_platform.is_cpu():
        defaults["enforce_eager"] = True  # compiling takes minutes there
        if not HAS_TRITON:  # the V1 runner, on which the model table reads each prompt whole
            defaults["enable_chunked_prefill"] = False
    arguments = defaults | settings.engine_args | quantization.engine_args(settings) | fixed
    arguments.pop("return_sampling_mask", None)  # each request asks for itself; see kept_ids.py
    if arguments.get("speculative_config") is not None:
        arguments["speculative_config"] = drafts.checked(arguments["speculative_config"])
    return arguments


def with_lora_args(
    arguments: dict[str, Any], adapter: Adapter | None, max_adapters: int
) -> dict[str, Any]:
    if adapter:
        fitting = [rank for rank in get_args(MaxLoRARanks) if rank >= max(adapter.rank, 8)]
        rank = min(fitting, default=adapter.rank)
        arguments = {"enable_lora": True, "max_lora_rank": rank} | arguments
    if not arguments.get("enable_lora"):
        return arguments
    # On a CPU, vLLM computes a sequence that has no adapter with the one in its last place. So
    # there is a place more than we ever fill, which holds zeros.
    places = max(max_adapters + 1, arguments.get("max_loras") or 0)
    in_memory = max(places, arguments.get("max_cpu_loras") or 0)
    return arguments | {"max_loras": places, "max_cpu_loras": in_memory}
