"""Checks that an installed vLLM has every call, argument and field that the engine uses.

It needs no GPU, so it also serves for releases that cannot be run here:

    PYTHONPATH=.:spool VENV/bin/python -m tests.worker.vllm_surface
"""

import inspect

from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.request import Sampling
from rollout_worker.engines.base import Sequence
from rollout_worker.engines.vllm import convert, engine, worker_extension
from rollout_worker.model import Adapter


def check(owner, *fields, **calls):
    source = "".join(inspect.getsource(cls) for cls in owner.__mro__ if "vllm" in cls.__module__)
    for name in fields:
        declared = hasattr(owner, name) or name in getattr(owner, "__annotations__", ())
        assert declared or f"self.{name}" in source, f"{owner.__name__} has no {name}"
    for name, arguments in calls.items():
        inspect.signature(getattr(owner, name)).bind_partial(**dict.fromkeys(arguments))


def main():
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig
    from vllm.logprobs import FlatLogprobs
    from vllm.outputs import CompletionOutput, RequestOutput
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState
    from vllm.v1.worker.gpu_worker import Worker

    arguments = engine.lora_args(Adapter("", 4, 1)) | engine.engine_args(WorkerSettings())
    assert set(arguments) | {"tokenizer", "enable_sleep_mode"} <= set(
        engine.EngineArgs.__annotations__
    )
    for sampling, score_from in (
        (Sampling(regex="a"), None),
        (Sampling(json_schema={}), None),
        (Sampling(), 1),
    ):
        convert.sampling_params(Sequence(0, [1, 2], 1, frozenset([2]), 0, sampling, score_from))
    engine.LoRARequest("policy", 1, "/adapter")
    check(
        engine.LLMEngine,
        *("model_config", "vllm_config", "output_processor", "engine_core", "from_engine_args"),
        *("step", "abort_request", "add_lora", "remove_lora", "wake_up"),
        add_request=["lora_request"],
        collective_rpc=["args", "timeout"],
        reset_prefix_cache=["reset_running_requests", "reset_connector"],
        sleep=["level"],
    )
    check(ModelConfig, "dtype", "max_model_len", "enforce_eager", "is_moe")
    check(VllmConfig, "lora_config")
    check(LoRAConfig, "max_lora_rank")
    check(InprocClient, "shutdown")
    check(OutputProcessor, "request_states")
    check(RequestState, "external_req_id", "detokenizer")
    check(IncrementalDetokenizer, "num_output_tokens")
    check(RequestOutput, "request_id", "finished", "outputs", "prompt_logprobs")
    check(CompletionOutput, "token_ids", "logprobs", "finish_reason")
    if "return_sampling_mask" in engine.EngineArgs.__annotations__:
        check(CompletionOutput, "sampling_mask")
    check(FlatLogprobs, "start_indices", "token_ids", "logprobs")
    check(Worker, "get_model", "check_health", reload_weights=["weights_path"])
    check(worker_extension.LogitsProcessorWithLoRA, "base_layer")
    check(worker_extension.UnquantizedEmbeddingMethod, "process_weights_after_loading")
    print(f"vLLM {engine.VllmEngine.version} has all that the engine uses")


main()
