"""The settings in a model's config that may change what it computes."""

import json
from collections.abc import Iterator
from typing import Any

# Every other key of a config is taken to affect the output. A Trainer rewrites the token ids.
_HARMLESS_KEYS = {
    *("_name_or_path", "transformers_version", "use_cache", "dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("attention_dropout", "initializer_range", "output_router_logits", "router_aux_loss_coef"),
}


def settings_of(config: Any) -> dict[str, str]:
    """Each as JSON, under a name such as `text_config.rope_parameters.factor`."""
    return dict(_flattened(config.to_dict(), ""))


def quantization_of(config: Any) -> str | None:
    """The name of the method, such as `bitsandbytes`."""
    for part in config, config.get_text_config():
        if given := part.to_dict().get("quantization_config"):
            method = given.get("quant_method", "an unnamed method")
            return str(getattr(method, "value", method))
    return None


def _flattened(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key == "type" and "rope_type" in values:  # an older spelling, left beside it
            continue
        elif key not in _HARMLESS_KEYS:
            yield f"{prefix}{key}", json.dumps(value, sort_keys=True, default=str)
