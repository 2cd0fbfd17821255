"""Images for vLLM: which models get their towers, and a prompt's images in vLLM's form."""

import os
import threading
from pathlib import Path
from typing import Any

import cachetools  # type: ignore[import-not-found]  # vLLM brings it
import torch
from vllm.multimodal.inputs import PlaceholderRange
from vllm.platforms import current_platform
from vllm.v1.core.sched import output as scheduler_output

from rollout_spool.checkpoints.weights import is_processor_file, tokenizer_files
from rollout_spool.errors import RequestError, describe
from rollout_spool.fs.files import list_names
from rollout_spool.launch.environment import scratch_folder
from rollout_worker.checkpoints.vision import Vision
from rollout_worker.engines.base import PromptImage
from rollout_worker.engines.vllm.releases import uses_v2_runner
from rollout_worker.model import Model

_CACHE_BYTES = 2**30  # of prepared pixels, so that each turn of an episode reuses the earlier ones'


def why_no_images(engine_args: dict[str, Any], model: Model) -> str | None:
    reason = _why_no_towers(engine_args, model)
    if not reason and model.adapter and (layers := model.adapter.tower_layers):
        return (
            f"the adapter adapts the vision tower ({layers[0]}), where vLLM would not apply it; "
            "leave the tower out of `target_modules`, merge the adapter, or use the transformers "
            "engine"
        )
    return reason


def _why_no_towers(engine_args: dict[str, Any], model: Model) -> str | None:
    """Why vLLM would run this model for text alone."""
    if model.vision is None:
        return model.why_no_vision
    limit = (engine_args.get("limit_mm_per_prompt") or {}).get("image")
    if engine_args.get("language_model_only") or limit in (0, {"count": 0}):
        return "this worker's engine_args turn images off"
    if engine_args.get("mm_processor_kwargs"):
        return (
            "with mm_processor_kwargs in this worker's engine_args, vLLM would not prepare it as "
            "the trainer does; put those settings in the processor"
        )
    if model.signature_parts["model_type"] == '"gemma3"' and current_platform.is_cpu():
        return (
            "on a CPU, vLLM cannot let the tokens of an image attend to each other as Gemma 3 "
            "needs; use the transformers engine"
        )
    return None


def with_image_args(arguments: dict[str, Any], model: Model) -> dict[str, Any]:
    if _why_no_towers(arguments, model):
        return arguments | {"language_model_only": True}  # or vLLM would need a processor
    return arguments | {
        "model": _with_processor(arguments["model"], arguments["tokenizer"], model),
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        "mm_processor_cache_gb": 0,  # its two halves must see images in one order; we have our own
    }


def _with_processor(folder: str, tokenizer_folder: str, model: Model) -> str:
    """Links to the checkpoint, beside copies of its processor, which may be an adapter's.

    vLLM reads a processor from its first model's folder whenever it needs another instance, and by
    then that version may be pruned.
    """
    assert model.vision
    own = Path(scratch_folder("vision-"))
    small = [os.path.join(folder, "config.json"), *tokenizer_files(tokenizer_folder)]
    files = {os.path.basename(path): Path(path).read_bytes() for path in small}
    for name, data in (files | model.vision.files).items():
        (own / name).write_bytes(data)
    for name in list_names(folder):
        if not (is_processor_file(name) or (own / name).exists()):
            (own / name).symlink_to(os.path.join(folder, name))
    return str(own)


class ImageInputs:
    """vLLM takes a prompt with one marker for each image, and would expand ours a second time.

    So its processor gets each image alone, and the result is pointed at our placeholders.
    """

    def __init__(self, llm: Any) -> None:
        self._processor = llm.renderer.get_mm_processor()
        self._lock = threading.Lock()
        self._cache = cachetools.LRUCache(_CACHE_BYTES, getsizeof=_size)
        if not uses_v2_runner(llm.vllm_config):
            _send_pixels_after_cache_hits()

    def prepare(self, model: Model, prompt: list[int], images: list[PromptImage]) -> dict[str, Any]:
        """What makes a prompt of token ids a multimodal one. vLLM's caches go by the hashes."""
        assert model.vision
        items, places = [], []
        for number, image in enumerate(images):
            item, tokens, is_embed = self._process(image, model.vision)
            ours = prompt[image.start : image.end]
            if tokens != ours or is_embed != [t == model.vision.image_token_id for t in ours]:
                raise RequestError(
                    f"vLLM gives image {number} other placeholders than the checkpoint's processor "
                    f"does ({len(tokens)} tokens against {len(ours)}); use the transformers engine",
                    "unsupported",
                )
            items.append(item)
            mask = None if all(is_embed) else torch.tensor(is_embed)
            places.append(PlaceholderRange(image.start, len(ours), mask))
        return {
            "type": "multimodal",
            "mm_kwargs": {"image": items},
            "mm_hashes": {"image": [image.key for image in images]},
            "mm_placeholders": {"image": places},
        }

    def _process(self, image: PromptImage, vision: Vision) -> tuple[Any, list[int], list[bool]]:
        """Its tensors, its tokens from the first that it fills to the last, and which it fills."""
        with self._lock:
            if found := self._cache.get(image.key):
                return found  # type: ignore[no-any-return]
            # vLLM's own instance would resize with torchvision, whatever the trainer does.
            self._processor.info.get_hf_processor = lambda **_: vision.processor
            try:
                items = self._processor.info.parse_mm_data({"image": [image.pixels]})
                output = self._processor([vision.marker_id], items, {"image": [image.key]})
            except ValueError as error:
                raise RequestError(f"vLLM refuses an image: {describe(error)}") from error
            (place,), (item,) = output["mm_placeholders"]["image"], output["mm_kwargs"]["image"]
            tokens = output["prompt_token_ids"][place.offset : place.offset + place.length]
            fills = [True] * place.length if place.is_embed is None else place.is_embed.tolist()
            filled = slice(fills.index(True), len(fills) - fills[::-1].index(True))
            found = item, tokens[filled], fills[filled]
            if _size(found) <= _CACHE_BYTES:
                self._cache[image.key] = found
            return found


def _send_pixels_after_cache_hits() -> None:
    """vLLM 0.32's scheduler sends no pixels for an image that is in the prefix cache.

    The V1 runner is sent a sequence only once, so it would crash on reading that image again after
    a swap or a preemption. The contract test of followers with images fails without this.
    """
    scheduler_output.strip_covered_mm_data = lambda features, *_, **__: features


def _size(processed: tuple[Any, ...]) -> int:
    return sum(field.data.nbytes for field in processed[0].values())
