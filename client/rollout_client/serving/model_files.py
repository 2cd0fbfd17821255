"""What a server reads of some weights: their tokenizer and their config."""

import json
import os
from contextlib import suppress
from typing import Any

from rollout_client.agents.tokenizer import load_tokenizer, stored_whole, tokenizer_source
from rollout_spool.checkpoints import hub
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.prompts import tokenizing


class ModelFiles:
    """The tokenizer of `previous` is kept if its files are the same."""

    def __init__(
        self, found: Weights, trust_remote_code: bool, previous: "ModelFiles | None"
    ) -> None:
        source = tokenizer_source(found)
        self._digest: str = tokenizing.files_digest(source) if os.path.isabs(source) else source
        if previous and previous._digest == self._digest:
            self.tokenizer: Any = previous.tokenizer
        else:
            self.tokenizer = load_tokenizer(source, trust_remote_code)
        self.config = _text_config(stored_whole(found.base or found))
        self.context = _context(self.config)


def _text_config(source: str) -> dict[str, Any]:
    """Empty if it cannot be read. A worker will then say what is wrong with it."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        path = os.path.join(source, "config.json")
        if not os.path.isabs(source):
            from huggingface_hub import hf_hub_download

            name, revision = hub.split(source)
            path = hf_hub_download(name, "config.json", revision=revision)
        with open(path, "rb") as file:
            config = json.load(file)
        return dict(config | (config.get("text_config") or {}))
    return {}


def _context(config: dict[str, Any]) -> int | None:
    """The most tokens that an engine could allow the model."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        length = int(config["max_position_embeddings"])
        first = rope.get("original_max_position_embeddings") or length
        return max(length, int(first * (rope.get("factor") or 1)))
    return None
