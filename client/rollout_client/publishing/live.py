"""Reads a model in the middle of training, in whatever it is wrapped. `in_memory.py` writes it."""

import copy
import os
import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel

from rollout_client.publishing import sharding
from rollout_client.publishing.dtypes import cast_rule, dtype_name, main_dtype
from rollout_client.publishing.in_memory import from_memory
from rollout_client.publishing.source import Source
from rollout_client.publishing.tensors import State
from rollout_spool.checkpoints import lora, weights
from rollout_spool.checkpoints.configs import quantization_of
from rollout_spool.checkpoints.manifest import FILE_NAME
from rollout_spool.errors import WeightsError
from rollout_spool.prompts.vision_models import BACKEND_FILE

BITSANDBYTES = "bitsandbytes"

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
_OF_AN_ADAPTER = re.compile(r"\.lora_\w+\.")
_PEFT_PREFIX = "base_model.model."  # absent if transformers' add_adapter added the adapter


@dataclass(frozen=True)
class LiveModel:
    """An unwrapped model, and its tensors as they were found in one pass over it."""

    module: Any
    state: State

    @classmethod
    def read(cls, module: Any) -> "LiveModel":
        """Under FSDP2 this also shards again what a forward pass has left gathered."""
        state = module.state_dict(keep_vars=True)
        return cls(module, {_WRAPPERS.sub("", name): tensor for name, tensor in state.items()})

    @property
    def is_sharded(self) -> bool:
        return any(map(sharding.is_sharded, self.state.values()))

    def checkpoint(self, tokenizer: Any, dtype: torch.dtype | None) -> Source:
        """Its adapter if it has one, or else the whole model. `tokenizer` may be a processor."""
        if is_adapter(self.module):
            return self._adapter(tokenizer, dtype)
        # Not public, but it is how save_pretrained splits fused experts and renames tensors.
        from transformers.core_model_loading import revert_weight_conversion

        state = _to_save(self.module, self.state)
        held_in = _main_dtype(state)
        files = _model_files(self.module, tokenizer, dtype or held_in)
        cast = cast_rule(dtype, held_in, self.module)
        as_saved = partial(revert_weight_conversion, self.module)
        return from_memory(files, weights.SINGLE_FILE, state, cast, as_saved)

    def under_adapter(self) -> "LiveModel":
        """The transformers model, with the tensors that it would save if it had no adapter."""
        is_bare = isinstance(self.module, PreTrainedModel)
        inner = self.module if is_bare else self.module.get_base_model()
        own = {
            name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", "."): tensor
            for name, tensor in self.state.items()
            if not _OF_AN_ADAPTER.search(name)
        }
        return LiveModel(inner, _to_save(inner, own))

    def as_it_is(self, tokenizer: Any) -> Source:
        """The model from `under_adapter`, with the names and dtypes that it has in memory."""
        files = _model_files(self.module, tokenizer, _main_dtype(self.state))
        return from_memory(files, weights.SINGLE_FILE, self.state, lambda _, t: t.dtype)

    def _adapter(self, tokenizer: Any, dtype: torch.dtype | None) -> Source:
        from peft import get_peft_model_state_dict

        name = active_adapter(self.module)
        found = get_peft_model_state_dict(
            self.module, dict(self.state), name, save_embedding_layers=False
        )
        state = {_PEFT_PREFIX + key.removeprefix(_PEFT_PREFIX): t for key, t in found.items()}
        config = self.module.peft_config[name]
        files, cast = _adapter_files(config, tokenizer), cast_rule(dtype, _main_dtype(state), None)
        return from_memory(files, weights.ADAPTER_FILE, state, cast, base=_base_of(config))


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


def require_publishable(model: Any, tokenizer: Any) -> None:
    if tokenizer is None and not is_adapter(model):
        raise WeightsError("a model is published with its tokenizer: publish(model, tokenizer)")
    if not is_adapter(model) and quantization_of(model.config):
        raise WeightsError("a quantized model must be saved first; publish the folder")


def class_of(model: Any) -> Any:
    """FSDP2 gives a model a new class, which derives from its own."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def is_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def has_plain_adapter(model: Any) -> bool:
    return is_adapter(model) and not lora.unserved_option(
        model.peft_config[active_adapter(model)].to_dict()
    )


def active_adapter(model: Any) -> str:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise WeightsError(f"exactly one adapter must be active, not {active}")
    return str(active[0])


def _to_save(model: Any, state: State) -> State:
    tied = [n for n, to in model.all_tied_weights_keys.items() if state.get(n) is state.get(to)]
    skipped = {*tied, *(model._keys_to_ignore_on_save or ())}
    return {name: tensor for name, tensor in state.items() if name not in skipped}


def _main_dtype(state: State) -> torch.dtype:
    return main_dtype(sharding.outlines(state).values())


def _base_of(adapter_config: Any) -> str:
    base, revision = adapter_config.base_model_name_or_path, adapter_config.revision
    location = weights.locate(base, os.getcwd()) if base else ""
    is_pinned = location and revision and not os.path.isabs(location)
    return f"{location}@{revision}" if is_pinned else location


def _adapter_files(config: Any, tokenizer: Any) -> dict[str, bytes]:
    config = copy.deepcopy(config)
    for name, value in vars(config).items():
        if isinstance(value, set):  # in one order, so that equal adapters get equal ids
            setattr(config, name, sorted(value))
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return _with_tokenizer(folder, tokenizer)


def _model_files(model: Any, tokenizer: Any, dtype: torch.dtype) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    for part in config, *(getattr(config, name) for name in config.sub_configs):
        if part is not None:
            part.dtype = dtype_name(dtype)
    config.architectures = [class_of(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():  # its save_pretrained refuses settings that are harmless here
            model.generation_config.to_json_file(os.path.join(folder, "generation_config.json"))
        return _with_tokenizer(folder, tokenizer)


def _with_tokenizer(folder: str, tokenizer: Any) -> dict[str, bytes]:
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
        files[name] = path.read_bytes()
    return files
