"""A script for the engine's Python. It shares no code with the engines whose work it checks.

python reference.py TASK ANSWER_FILE < arguments.json
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_LONG_PROMPT = 300  # tokens: enough to fill many blocks of a prefix cache
_NOISE = 0.5
_LARGEST_SIDE_FILE = 10**8  # a tokenizer is smaller; optimizer state is not needed
_TEXT = (
    "The river rose for three days, and on the fourth the ferryman counted 17 boats on the far "
    "bank. Nobody in the village could say who had moored them there, or why. "
)
_HUB_FILES = ["model*.safetensors", "*.json", "*.model", "*.tiktoken", "*.jinja", "*.txt"]


def gpus(**_: Any) -> list[dict[str, Any]]:
    found = []
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        ones = torch.ones(8, 8, device=f"cuda:{index}")
        (ones @ ones).sum().item()  # raises if this torch has no kernels for this card
        found.append({"name": torch.cuda.get_device_name(index), "free": free, "total": total})
    return found


def prepare(
    model: str, decoy: str, max_model_len: int | None, room: int, trusted: bool
) -> dict[str, Any]:
    """Write a checkpoint like `model` that differs from it in every tensor, and choose prompts."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoTokenizer

    if not Path(model).is_absolute():
        repo, _, revision = model.partition("@")
        wanted = _HUB_FILES + ["*.py"] * trusted
        model = snapshot_download(
            repo, revision=revision or None, allow_patterns=wanted, ignore_patterns=["*/*"]
        )
    config = AutoConfig.from_pretrained(model, trust_remote_code=trusted)
    if getattr(config, "quantization_config", None):
        sys.exit("a quantized checkpoint cannot be varied tensor by tensor")
    Path(decoy).mkdir()
    for path in Path(model).iterdir():
        if path.suffix == ".safetensors":
            varied = {name: _vary(name, tensor) for name, tensor in load_file(path).items()}
            save_file(varied, Path(decoy, path.name), metadata={"format": "pt"})
        elif path.is_file() and path.stat().st_size < _LARGEST_SIDE_FILE:
            shutil.copyfile(path, Path(decoy, path.name))
    tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=trusted)
    context = max_model_len or getattr(config.get_text_config(), "max_position_embeddings", None)
    length = min(_LONG_PROMPT, context - room) if context else _LONG_PROMPT
    ids = tokenizer(_TEXT * 20)["input_ids"][: max(1, length)]
    return {"folder": model, "prompts": [ids, ids[:12]]}


def _vary(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or not tensor.numel():  # masks and indices are not learned
        return tensor
    for seed in range(10):  # by shape alone, so that a stored copy of a tied tensor stays a copy
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
        varied = noise.mul_(_NOISE).add_(1).mul_(tensor) if tensor.any() else noise.mul_(0.02)
        if not torch.equal(varied := varied.to(tensor.dtype), tensor):
            return varied
    sys.exit(f"the tensor {name} cannot be varied")


def score(
    folder: str,
    dtype: str,
    temperature: float,
    overrides: dict[str, Any],
    rows: list[list[list[int]]],
    trusted: bool,
) -> list[list[float]]:
    """The logprob of each completion's tokens, from one plain forward pass over each row."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    _override(config, overrides)
    name, kind = (config.architectures or [""])[0], transformers.AutoModelForCausalLM
    if name.endswith("ForConditionalGeneration"):  # not every vision model has a text-only class
        kind = getattr(transformers, name, kind)
    model: Any = kind.from_pretrained(
        folder, config=config, dtype=dtype, trust_remote_code=trusted, use_safetensors=True
    )
    size = model.get_memory_footprint()
    if torch.cuda.is_available() and 1.2 * size + 2e9 < torch.cuda.mem_get_info()[0]:
        model = model.to("cuda")
    scores = []
    with torch.inference_mode():
        for prompt, completion in rows:
            ids = torch.tensor([prompt + completion], device=model.device)
            kept = len(completion) + 1  # all the logits of a long row would not fit in memory
            logits = model.eval()(ids, use_cache=False, logits_to_keep=kept).logits
            logits = logits[0, -kept:-1].float() / temperature
            chosen = logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])
            scores.append(chosen[:, 0].tolist())
    return scores


def _override(config: Any, overrides: dict[str, Any]) -> None:
    """As docs/engines.md says of `hf_overrides`. `config` may be one of its dictionaries."""
    for key, value in overrides.items():
        key = "rope_parameters" if key == "rope_scaling" else key
        is_dict = isinstance(config, dict)
        old = config.get(key) if is_dict else getattr(config, key, None)
        if key == "rope_parameters" and isinstance(value, dict) and "type" in value:
            value = {"rope_type": value["type"]} | value
        if isinstance(value, dict) and old is not None:
            _override(old, value)
        elif is_dict:
            config[key] = value
        else:
            setattr(config, key, value)


if __name__ == "__main__":
    tasks: dict[str, Callable[..., Any]] = {"gpus": gpus, "prepare": prepare, "score": score}
    Path(sys.argv[2]).write_text(json.dumps(tasks[sys.argv[1]](**json.load(sys.stdin))))
