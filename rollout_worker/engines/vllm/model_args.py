"""What vLLM needs to be told about a particular model, and what it gets wrong about some."""

from typing import Any

from vllm.platforms import current_platform

from rollout_worker.model import Model


def with_model_args(arguments: dict[str, Any], model: Model) -> dict[str, Any]:
    """The worker's engine arguments, completed for this model."""
    return arguments | {"model": model.folder, "tokenizer": model.tokenizer_folder}


def reloads_in_place(model_config: Any) -> bool:
    # On CPU a reload leaves experts unpacked for kernels that read them as packed, and a
    # compiled graph may hold on to the packed weights that it was traced with.
    return not current_platform.is_cpu() or (model_config.enforce_eager and not model_config.is_moe)
