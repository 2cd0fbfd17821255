"""Reads a checkpoint with transformers, before any engine is given it."""

import hashlib
import json
import os
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from rollout_spool.errors import WeightsError
from rollout_spool.files import list_names
from rollout_spool.launch.settings import WorkerSettings
from rollout_spool.weights import tokenizer_files
from rollout_worker.model import Model
from rollout_worker.runner.checkpoints.adapter_check import inspect_adapter
from rollout_worker.runner.checkpoints.tensor_check import check_tensors, read_tensor_table
from rollout_worker.runner.checkpoints.tokenizer import load_tokenizer

# Every other key of a config is taken to affect the output.
_HARMLESS_KEYS = {"_name_or_path", "transformers_version", "use_cache", "eos_token_id"}

_checked: set[str] = set()


def inspect_checkpoint(folder: str, adapter_folder: str | None, settings: WorkerSettings) -> Model:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    table = read_tensor_table(folder)
    signature = _signature(folder, config, table.shapes, settings)
    if signature not in _checked:
        check_tensors(table, config, settings.trust_remote_code)
        _checked.add(signature)
    if getattr(config, "tie_word_embeddings", False):
        table.check_tied_head()
    speaks = adapter_folder if adapter_folder and tokenizer_files(adapter_folder) else folder
    tokenizer = load_tokenizer(speaks, config.model_type, settings.trust_remote_code)
    return Model(
        folder=folder,
        signature=signature,
        vocab_size=config.get_text_config().vocab_size,
        eos_ids=_eos_ids(folder, config) | tokenizer.eos_ids,
        encode=tokenizer.encode,
        decode=tokenizer.decode,
        tokenizer_folder=speaks,
        vocabulary_id=tokenizer.vocabulary_id,
        adapter=inspect_adapter(adapter_folder, table.shapes) if adapter_folder else None,
    )


def require_transformers_5() -> None:
    if int(transformers.__version__.split(".")[0]) < 5:
        raise RuntimeError(
            f"transformers {transformers.__version__} would silently ignore the rotary settings "
            "in a config written by transformers 5; the engine needs version 5"
        )


def _signature(
    folder: str,
    config: PreTrainedConfig,
    shapes: dict[str, tuple[int, ...]],
    settings: WorkerSettings,
) -> str:
    ignored = _HARMLESS_KEYS | (set() if settings.dtype == "auto" else {"dtype"})

    def relevant(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(k): relevant(v) for k, v in value.items() if k not in ignored}
        return value

    text = json.dumps([relevant(config.to_dict()), shapes], sort_keys=True, default=str)
    state = hashlib.sha256(text.encode())
    if settings.trust_remote_code:
        for name in sorted(name for name in list_names(folder) if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb") as code:
                state.update(code.read())
    return state.hexdigest()


def _eos_ids(folder: str, config: PreTrainedConfig) -> frozenset[int]:
    """The only part of generation_config.json that counts."""
    path = os.path.join(folder, "generation_config.json")
    ids = None
    if os.path.exists(path):
        with open(path, "rb") as file:
            try:
                ids = json.load(file).get("eos_token_id")
            except ValueError as error:
                raise WeightsError(f"{path} is damaged: {error}") from None
    if ids is None:
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    return frozenset([ids] if isinstance(ids, int) else ids or [])
