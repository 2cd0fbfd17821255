"""Which of PEFT's options an adapter may set, and still be served."""

from typing import Any

# Options that are handled, or that have no part in a forward pass. Any other must be off: vLLM
# ignores those that it does not know, and PEFT gains new ones with each release.
_ANY_VALUE = {
    *("r", "lora_alpha", "use_rslora", "fan_in_fan_out", "lora_dropout", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # others alter the base
}


def unserved_option(config: dict[str, Any]) -> str | None:
    for name, value in config.items():
        if name not in _ANY_VALUE and (value not in _ALLOWED[name] if name in _ALLOWED else value):
            return name
    return None
