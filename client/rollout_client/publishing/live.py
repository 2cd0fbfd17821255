"""A model in the middle of training as a source, in whatever it is wrapped."""

import copy
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel

from rollout_client.publishing import sharding, tensors
from rollout_client.publishing.source import Source, Stream
from rollout_client.publishing.spans import find_shards
from rollout_client.publishing.tensors import FileLayout, State
from rollout_client.publishing.witness import record_witness
from rollout_spool.checkpoints import lora, weights
from rollout_spool.checkpoints.configs import quantization_of
from rollout_spool.checkpoints.manifest import FILE_NAME
from rollout_spool.errors import WeightsError
from rollout_spool.prompts.vision_models import BACKEND_FILE

BITSANDBYTES = "bitsandbytes"

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
_BLOCK = re.compile(r".*?\.\d+\.")
_OF_AN_ADAPTER = re.compile(r"\.lora_\w+\.")


def unwrap(model: Any) -> Any:
    while hasattr(model, "_orig_mod") or _wraps_a_module(model):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    if not isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config"):
        raise WeightsError(
            f"cannot publish a {type(model).__name__}: give a transformers model, a folder, or "
            "(name, tensor) pairs with `like`"
        )
    if any("_fsdp_wrapped_module" in name for name, _ in model.named_parameters()):
        raise WeightsError(
            "a model under FSDP1 cannot be published: use FSDP2, or gather its tensors and "
            "publish those with `like`"
        )
    return model


def _wraps_a_module(model: Any) -> bool:
    is_deepspeed = any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)
    return is_deepspeed or isinstance(model, DistributedDataParallel | DataParallel)


def is_sharded(model: Any) -> bool:
    return any(map(sharding.is_sharded, _state(model).values()))


def class_of(model: Any) -> Any:
    """FSDP2 gives a model a new class, which derives from its own."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def has_plain_adapter(model: Any) -> bool:
    configs = getattr(model, "peft_config", None)
    return bool(configs and not lora.unserved_option(configs[_active_adapter(model)].to_dict()))


def under_adapter(model: Any) -> tuple[Any, State]:
    """The transformers model, and its tensors as they would be named without any adapter."""
    inner = model if isinstance(model, PreTrainedModel) else model.get_base_model()
    own = {name: t for name, t in _state(inner).items() if not _OF_AN_ADAPTER.search(name)}
    return inner, _to_save(inner, {n.replace(".base_layer.", "."): t for n, t in own.items()})


def from_base(model: Any, state: State, tokenizer: Any) -> Source:
    """A checkpoint of what `under_adapter` gives, under the names that it has in memory."""
    with tempfile.TemporaryDirectory() as folder:
        _save_config(model, folder, tensors.main_dtype(state.items()))
        source = Source(_with_tokenizer(folder, tokenizer))
    _add_tensors(source, weights.SINGLE_FILE, state, dict, lambda _, tensor: tensor.dtype)
    return source


def from_model(model: Any, tokenizer: Any, dtype: torch.dtype | None, *, witness: bool) -> Source:
    """`tokenizer` may be a processor.

    With a sharded model, every rank must call this and then read the tensors to their end.
    """
    is_adapter = bool(getattr(model, "peft_config", None))
    if tokenizer is None and not is_adapter:
        raise WeightsError("a model is published with its tokenizer: publish(model, tokenizer)")
    if not is_adapter and quantization_of(model.config):
        raise WeightsError("a quantized model must be saved first; publish the folder")
    source = Source(witness=record_witness(model, tokenizer, dtype) if witness else None)
    state = _adapter_state(model) if is_adapter else _to_save(model, _state(model))
    outline = _outline(state).items()
    cast = tensors.cast_rule(dtype, outline, None if is_adapter else model)
    with tempfile.TemporaryDirectory() as folder:
        if is_adapter:
            source.base = _save_adapter_config(model, folder)
        else:
            _save_config(model, folder, dtype or tensors.main_dtype(outline))
        source.files = _with_tokenizer(folder, tokenizer)
    if is_adapter:
        _add_tensors(source, weights.ADAPTER_FILE, state, dict, cast)
    else:
        # Not public, but it is how save_pretrained splits fused experts and renames tensors.
        from transformers.core_model_loading import revert_weight_conversion

        as_saved = partial(revert_weight_conversion, model)
        _add_tensors(source, weights.SINGLE_FILE, state, as_saved, cast)
    return source


def whole_blocks(state: State) -> Iterator[State]:
    """One block at a time is gathered. With a sharded model, every rank must read to the end."""
    return map(sharding.gathered, _blocks(state))


def _with_tokenizer(folder: str, tokenizer: Any) -> dict[str, Stream]:
    """Save the tokenizer into the folder, and return all that the folder then holds."""
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if getattr(getattr(tokenizer, "image_processor", None), "backend", None) == "pil":
        Path(folder, BACKEND_FILE).write_text('{"backend": "pil"}\n')
    files = {}
    for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if not re.match(FILE_NAME, name):
            raise WeightsError(f"the tokenizer saves {name}, which a checkpoint cannot hold")
        files[name] = Stream.of_bytes(path.read_bytes())
    return files


def _add_tensors(
    source: Source, file: str, state: State, as_saved: Callable[[State], State], cast: tensors.Cast
) -> None:
    def named(blocks: Iterable[State]) -> tensors.Named:
        return (item for block in blocks for item in as_saved(block).items())

    layout = FileLayout(named(_blocks(_outline(state))), cast)
    source.files[file] = layout.stream(named(whole_blocks(state)))
    if any(map(sharding.is_sharded, state.values())):
        source.shards = partial(find_shards, file, layout, _blocks(state), as_saved)


def _outline(state: State) -> State:
    return {name: sharding.outline(tensor) for name, tensor in state.items()}


def _blocks(state: State) -> Iterable[State]:
    blocks: dict[str, State] = defaultdict(dict)
    for name, tensor in state.items():
        blocks[match[0] if (match := _BLOCK.match(name)) else name][name] = tensor
    return blocks.values()


def _state(model: Any) -> State:
    return {_WRAPPERS.sub("", n): t for n, t in model.state_dict(keep_vars=True).items()}


def _to_save(model: Any, state: State) -> State:
    tied = [n for n, to in model.all_tied_weights_keys.items() if state.get(n) is state.get(to)]
    skipped = {*tied, *(model._keys_to_ignore_on_save or ())}
    return {name: tensor for name, tensor in state.items() if name not in skipped}


def _adapter_state(model: Any) -> State:
    from peft import get_peft_model_state_dict

    name = _active_adapter(model)
    state = get_peft_model_state_dict(model, _state(model), name, save_embedding_layers=False)
    prefix = "base_model.model."  # absent if the adapter was added with transformers' add_adapter
    return {prefix + key.removeprefix(prefix): tensor for key, tensor in state.items()}


def _active_adapter(model: Any) -> str:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise WeightsError(f"exactly one adapter must be active, not {active}")
    return str(active[0])


def _save_adapter_config(model: Any, folder: str) -> str:
    config = copy.deepcopy(model.peft_config[_active_adapter(model)])
    for name, value in vars(config).items():
        if isinstance(value, set):  # in one order, so that equal adapters get equal ids
            setattr(config, name, sorted(value))
    config.save_pretrained(folder)
    base = config.base_model_name_or_path
    location = weights.locate(base, os.getcwd()) if base else ""
    is_pinned = location and config.revision and not os.path.isabs(location)
    return f"{location}@{config.revision}" if is_pinned else location


def _save_config(model: Any, folder: str, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    for part in config, *(getattr(config, name) for name in config.sub_configs):
        if part is not None:
            part.dtype = tensors.dtype_name(dtype)
    config.architectures = [class_of(model).__name__]
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():  # its save_pretrained refuses sampling settings that are harmless here
        model.generation_config.to_json_file(os.path.join(folder, "generation_config.json"))
