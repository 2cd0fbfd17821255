"""The tokenizer of some weights, on the trainer's side."""

import os
from typing import Any

from rollout_spool.checkpoints import weights
from rollout_spool.errors import WeightsError, describe
from rollout_spool.prompts import tokenizing


def tokenizer_source(found: weights.Weights) -> str:
    """An adapter that has no tokenizer of its own uses its base's, as in a worker."""
    if found.base and not weights.tokenizer_files(found.location):
        return found.base.location
    return found.location


def load_tokenizer(source: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    name, _, revision = (source, "", "") if os.path.isabs(source) else source.partition("@")
    try:
        return tokenizing.load(
            AutoTokenizer, name, revision=revision or None, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise WeightsError(f"cannot load the tokenizer of {source}: {describe(error)}") from error
