"""Checks that an adapter is plain LoRA on the base's linear layers: what all engines get right."""

import json
import math
import os
import re

from rollout_spool.errors import WeightsError
from rollout_spool.weights import ADAPTER_CONFIG
from rollout_worker.model import Adapter
from rollout_worker.runner.checkpoints.tensor_check import Shapes, read_tensor_table

TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<half>[AB])\.weight")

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
_NOT_LINEAR = re.compile(r"(^|\.)(lm_head|embed_out|experts)(\.|$)")


def inspect_adapter(folder: str, base: Shapes) -> Adapter:
    with open(os.path.join(folder, ADAPTER_CONFIG), "rb") as file:
        config = json.load(file)
    for name, value in config.items():
        if name not in _ANY_VALUE and (value not in _ALLOWED[name] if name in _ALLOWED else value):
            raise WeightsError(
                f"{folder}/{ADAPTER_CONFIG} sets {name}={value!r}, and only plain LoRA is served; "
                "merge the adapter and publish the whole model"
            )
    rank, shapes = config["r"], read_tensor_table(folder).shapes
    if not shapes:
        raise WeightsError(f"the adapter in {folder} has no tensors")
    for name in shapes:
        match = TENSOR_NAME.fullmatch(name)
        weight = f"{match['module']}.weight" if match else ""
        shape = base.get(weight) or base.get(weight.partition(".")[2])  # saved without its prefix
        if not match or shape is None or len(shape) != 2 or _NOT_LINEAR.search(weight):
            raise WeightsError(
                f"{folder}: {name} matches no linear layer in the base model's blocks"
            )
        outputs, inputs = reversed(shape) if config.get("fan_in_fan_out") else shape
        for half, expected in (("A", (rank, inputs)), ("B", (outputs, rank))):
            part = f"base_model.model.{match['module']}.lora_{half}.weight"
            if shapes.get(part) != expected:
                raise WeightsError(
                    f"{folder}: {part} is missing, or its shape is not {list(expected)}"
                )
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return Adapter(folder, rank, config["lora_alpha"] / divisor)
