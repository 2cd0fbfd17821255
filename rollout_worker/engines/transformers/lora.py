"""LoRA for the transformers engine, as hooks that leave the base model's weights as they are."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear

from rollout_spool.weights import ADAPTER_FILE
from rollout_worker.model import Adapter
from rollout_worker.runner.checkpoints.adapter_check import TENSOR_NAME


def attach(model: Any, adapter: Adapter | None) -> Callable[[], None]:
    """Returns the function that takes the adapter off again."""
    hooks = ExitStack()
    if adapter:
        tensors = load_file(os.path.join(adapter.folder, ADAPTER_FILE))
        for name, down in tensors.items():
            if (match := TENSOR_NAME.fullmatch(name)) and match["half"] == "A":
                up = tensors[name.replace(".lora_A.", ".lora_B.")].float() * adapter.scale
                down, up = [t.to(model.device, model.dtype, copy=True) for t in (down, up)]
                layer = model.get_submodule(match["module"])
                hooks.enter_context(layer.register_forward_hook(partial(_add, down, up)))
    return hooks.close


def _add(
    down: torch.Tensor, up: torch.Tensor, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return output + linear(linear(inputs[0], down), up)
