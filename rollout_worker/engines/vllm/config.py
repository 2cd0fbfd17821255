"""vLLM's configuration for one model: as wide as `LLM()` runs, and with a stable compile cache."""

import copy
import math
from pathlib import Path
from typing import Any

from vllm import EngineArgs, envs
from vllm.config import ModelConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from rollout_spool.errors import SetupError
from rollout_worker.engines.vllm.releases import config_hash, uses_v2_runner
from rollout_worker.model import Model

_CACHE_SHARE = 0.75  # of the memory beside the weights; activations and graphs take the rest
_FEWEST_SEQUENCES = 16


class _KeyedOnSignature(ModelConfig):  # type: ignore[misc]
    """vLLM keys its compile cache on the model's path, and each version has another path.

    A graph that serves across a swap also serves after a restart, so the key is the signature.
    """

    def compute_hash(self) -> Any:
        return ModelConfig.compute_hash(self._without_path())

    def compile_factors(self) -> Any:  # which takes its place in 0.35
        return ModelConfig.compile_factors(self._without_path())

    def _without_path(self) -> Any:
        pathless = copy.copy(self)
        pathless.model = self.served_model_name
        return pathless


def build_config(arguments: dict[str, Any], model: Model) -> Any:
    config = _create(arguments)
    has_states = config.model_config.is_hybrid or config.model_config.is_attention_free
    if has_states and arguments.get("max_num_seqs") is None:
        limit = _states_that_fit(config, model)
        if limit < config.scheduler_config.max_num_seqs:
            config = _create(arguments | {"max_num_seqs": limit})
    if envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
        _require_known_positions(config.model_config)
    config.model_config.__class__ = _KeyedOnSignature
    config.model_config.served_model_name = model.signature
    return config


def describe_config(config: Any) -> str:
    scheduler = config.scheduler_config
    return (
        f"vLLM runs its V{2 if uses_v2_runner(config) else 1} model runner "
        f"{'with' if scheduler.async_scheduling else 'without'} async scheduling: up to "
        f"{scheduler.max_num_seqs} sequences and {scheduler.max_num_batched_tokens} tokens a step, "
        f"a context of {config.model_config.max_model_len}, {config.cache_config.num_gpu_blocks} "
        f"cache blocks, config hash {config_hash(config)}"
    )


def _create(arguments: dict[str, Any]) -> Any:
    # vLLM writes into the dictionaries that it is given.
    return EngineArgs(**copy.deepcopy(arguments)).create_engine_config(UsageContext.LLM_CLASS)


def _states_that_fit(config: Any, model: Model) -> int:
    """About how many sequences of a hybrid model the cache holds.

    With CUDA graphs, vLLM refuses to start if `max_num_seqs` is over its number of cache blocks,
    which it only knows once the weights are loaded. A sequence takes at least a state's worth of
    memory in every layer, and a block is no larger than that.
    """
    cache, model_config = config.cache_config, config.model_config
    if cache.num_gpu_blocks_override:
        return int(cache.num_gpu_blocks_override)
    kind, _ = model_config.registry.resolve_model_cls(model_config.architectures, model_config)
    shapes = kind.get_mamba_state_shape_from_config(config)
    dtypes = kind.get_mamba_state_dtype_from_config(config)
    state = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, dtypes, strict=True))
    weights = sum(path.stat().st_size for path in Path(model.folder).glob("*.safetensors"))
    allowed = current_platform.get_device_total_memory() * cache.gpu_memory_utilization
    spare = allowed - weights / config.parallel_config.tensor_parallel_size
    memory = _CACHE_SHARE * (cache.kv_cache_memory_bytes or spare)
    layers = model_config.get_num_layers(config.parallel_config)
    return max(int(memory / (state * layers)), _FEWEST_SEQUENCES)


def _require_known_positions(model_config: Any) -> None:
    positions = model_config.get_and_verify_max_len(-1)
    if model_config.max_model_len > positions:
        raise SetupError(
            f"max_model_len is {model_config.max_model_len}, but the model has {positions} "
            "positions. VLLM_ALLOW_LONG_MAX_MODEL_LEN would have vLLM read past its position "
            "table; extend the context in the checkpoint's config.json or in hf_overrides instead"
        )
