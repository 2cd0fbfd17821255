"""A checkpoint's processor: the tokens that stand for an image, and the tensors that hold it."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import PIL.Image
from PIL.Image import Image
from transformers import AutoImageProcessor, AutoProcessor, PreTrainedConfig

from rollout_spool.checkpoints.weights import processor_files
from rollout_spool.errors import describe
from rollout_spool.prompts import processing, tokenizing
from rollout_spool.prompts.vision_models import BACKEND_FILE, MODEL_TYPES


class Vision:
    """Its methods may be called from several threads."""

    def __init__(self, folder: str, image_token_id: int, trust_remote_code: bool) -> None:
        self.processor = processing.load(AutoProcessor, folder, trust_remote_code=trust_remote_code)
        self.image_token_id = image_token_id
        self.marker_id: int = self.processor.tokenizer.convert_tokens_to_ids(
            self.processor.image_token  # what a chat template writes for an image
        )
        self.files = {os.path.basename(p): Path(p).read_bytes() for p in processor_files(folder)}
        if BACKEND_FILE in self.files:
            self.processor.image_processor = AutoImageProcessor.from_pretrained(
                folder, backend=json.loads(self.files[BACKEND_FILE])["backend"]
            )
        settings = self.processor.to_dict(), self.processor.image_processor.backend
        self.settings = json.dumps(settings, sort_keys=True, default=str)
        self.placeholders = functools.lru_cache(1024)(self._placeholders)

    def tensors(self, images: Sequence[Image]) -> dict[str, Any]:
        """What the model's forward pass takes for these images, beside a prompt's tokens."""
        inputs = self._process(images)
        return {
            name: tensor
            for name, tensor in inputs.items()
            if name not in ("input_ids", "attention_mask") and "token_type_ids" not in name
        }

    def _placeholders(self, size: tuple[int, int]) -> list[int]:
        """The tokens of an image of this size, from its first image token to its last."""
        ids: list[int] = self._process([PIL.Image.new("RGB", size)])["input_ids"][0].tolist()
        return ids[ids.index(self.image_token_id) : len(ids) - ids[::-1].index(self.image_token_id)]

    def _process(self, images: Sequence[Image]) -> Any:
        text = " ".join([self.processor.image_token] * len(images))
        return processing.process(self.processor, text, images, return_tensors="pt")


_last: dict[str, Vision | str] = {}


def load_vision(folders: list[str], config: PreTrainedConfig, trusted: bool) -> Vision | str:
    """The processor in the first folder that has one, or the reason why no image can be served.

    A model whose images cannot be served still serves text.
    """
    if getattr(config, "vision_config", None) is None:
        return f"these weights are a text model ({config.model_type})"
    if config.model_type not in MODEL_TYPES:
        return f"images are served for {', '.join(MODEL_TYPES)}, and this is {config.model_type}"
    if (folder := next(filter(processor_files, folders), None)) is None:
        return (
            "the checkpoint has no processor files; use publish(model, processor), or call "
            "processor.save_pretrained on its folder"
        )
    files = [Path(path).read_bytes() for path in processor_files(folder)]
    key = f"{config.image_token_id} {files} {tokenizing.files_digest(folder)}"
    if key not in _last:  # building one is slower than a small swap
        _last.clear()
        try:
            _last[key] = Vision(folder, config.image_token_id, trusted)
        except ImportError as error:  # most need torchvision
            _last[key] = f"the engine's venv cannot load the processor: {describe(error)}"
    return _last[key]
