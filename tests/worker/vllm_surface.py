"""Checks that an installed vLLM has every call, argument and field that the engine uses.

It needs no GPU, so it also serves for releases that cannot be run here:

    PYTHONPATH=.:spool VENV/bin/python -m tests.worker.vllm_surface
"""

import inspect

from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.records.request import Sampling
from rollout_worker.engines.base import Sequence
from rollout_worker.engines.vllm import (
    adapters,
    arguments,
    convert,
    engine,
    kept_ids,
    scheduling,
    worker_extension,
)
from rollout_worker.model import Adapter


def check(owner, *fields, **calls):
    source = "".join(inspect.getsource(cls) for cls in owner.__mro__ if "vllm" in cls.__module__)
    for name in fields:
        declared = hasattr(owner, name) or name in getattr(owner, "__annotations__", ())
        assert declared or f"self.{name}" in source, f"{owner.__name__} has no {name}"
    for name, parameters in calls.items():
        inspect.signature(getattr(owner, name)).bind_partial(**dict.fromkeys(parameters))


def check_kept_ids():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.outputs import SamplingMaskLists
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.output import SamplerOutput, SamplingMaskTensors
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    check(GPUModelRunner, "sampler", "max_num_reqs")
    check(Sampler, "return_sampling_mask")
    inspect.signature(Sampler.add_request).bind("self", "req_idx", "sampling_params")
    inspect.signature(Sampler.__call__).bind("self", "logits", "input_batch")
    check(SamplerOutput, "sampling_mask_tensors")
    check(Scheduler, "return_sampling_mask")
    check(EngineCoreOutput, "new_sampling_mask")
    assert "counts" in SamplingMaskTensors._fields
    assert "token_ids" in SamplingMaskLists._fields


def check_scheduling():
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.request_queue import RequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    check(EngineCore, "scheduler", "batch_queue")
    check(Scheduler, "requests", "running", "waiting", "set_pause_state")
    check(Scheduler, "kv_cache_manager", "max_num_running_reqs", "cache_config")
    inspect.signature(Scheduler._preempt_request).bind("self", "request", "timestamp")
    if hasattr(VllmConfig, "use_v2_model_runner"):  # it still has the V1 runner
        check(Scheduler, "prev_step_scheduled_req_ids")
    check(RequestQueue, "remove_request", "prepend_request")
    check(KVCacheManager, "block_pool", "usage")
    check(BlockPool, "get_num_free_blocks")
    check(Request, "request_id", "status", "is_prefill_chunk", "lora_request", "cache_salt")
    check(Request, "block_hashes", "update_block_hashes")
    check(scheduling.PauseState, "PAUSED_ALL", "UNPAUSED")
    check(scheduling.RequestStatus, "RUNNING")


def check_adapters():
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager

    check(WorkerLoRAManager, "_adapter_manager")
    check(LoRAModelManager, "get_adapter", "modules")
    check(LoRAModel, "loras")


def main():
    from vllm import EngineArgs
    from vllm.config import CacheConfig, LoRAConfig, ModelConfig, VllmConfig
    from vllm.v1.engine import EngineCoreOutput, FinishReason
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.engine.output_processor import OutputProcessor
    from vllm.v1.outputs import LogprobsLists, LogprobsTensors
    from vllm.v1.worker.gpu_worker import Worker

    given = arguments.with_lora_args(arguments.engine_args(WorkerSettings()), Adapter("", 4, 1), 2)
    assert set(given) | {"tokenizer", "enable_sleep_mode"} <= set(EngineArgs.__annotations__)
    check(EngineArgs, create_engine_config=["usage_context"])
    for sampling, score_from in (
        (Sampling(regex="a"), None),
        (Sampling(json_schema={}), None),
        (Sampling(), 1),
    ):
        convert.sampling_params(Sequence(0, [1, 2], 1, frozenset([2]), 0, sampling, score_from))
    adapters.LoRARequest("policy", 1, "/adapter")
    check(
        engine.LLMEngine,
        *("model_config", "vllm_config", "output_processor", "engine_core", "log_stats"),
        *("step", "abort_request", "add_lora", "remove_lora", "wake_up"),
        *("renderer", "reset_encoder_cache"),
        from_vllm_config=["usage_context", "disable_log_stats"],
        add_request=["lora_request"],
        collective_rpc=["args", "timeout"],
        sleep=["level"],
    )
    check(ModelConfig, "dtype", "max_model_len", "enforce_eager", "is_moe", "is_hybrid")
    check(ModelConfig, "is_attention_free")
    check(ModelConfig, "served_model_name", "registry", "get_num_layers", "get_and_verify_max_len")
    check(CacheConfig, "num_gpu_blocks", "num_gpu_blocks_override", "kv_cache_memory_bytes")
    check(VllmConfig, "lora_config")
    for config in VllmConfig, ModelConfig:
        assert hasattr(config, "compute_hash") or hasattr(config, "compile_factors")
    check(convert.StructuredOutputsParams, "_backend")
    check(LoRAConfig, "max_lora_rank")
    check(InprocClient, "shutdown")
    check(OutputProcessor, "process_outputs")
    check(EngineCoreOutput, "request_id", "new_token_ids", "finish_reason")
    check(EngineCoreOutput, "new_logprobs", "new_prompt_logprobs_tensors")
    assert [str(FinishReason.STOP), str(FinishReason.LENGTH)] == ["stop", "length"]
    assert len(LogprobsLists._fields) == 4
    for rows in LogprobsLists, LogprobsTensors:
        assert rows._fields[:2] == ("logprob_token_ids", "logprobs")
    check(Worker, "get_model", "device", "model_runner", reload_weights=["weights_path"])
    if engine.VllmEngine.version.startswith(kept_ids._RELEASES):
        check_kept_ids()
    check_scheduling()
    check_adapters()
    check(worker_extension.LogitsProcessorWithLoRA, "base_layer")
    check(worker_extension.UnquantizedEmbeddingMethod, "process_weights_after_loading")
    print(f"vLLM {engine.VllmEngine.version} has all that the engine uses")


if __name__ == "__main__":
    main()
