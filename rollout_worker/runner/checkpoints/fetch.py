"""Fetches a model from the Hugging Face Hub."""

import os

from rollout_spool.errors import WeightsError, describe
from rollout_worker.faults import PassingError

_WANTED = ["model*.safetensors", "*.json", "*.model", "*.tiktoken", "*.jinja", "*.txt"]
# Of what lies in subfolders, only chat templates are the model's own.
_IN_SUBFOLDERS = [
    f"*/*.{kind}" for kind in ("safetensors", "json", "model", "tiktoken", "txt", "py")
]

_fetched: dict[str, tuple[str, str]] = {}


def from_hub(hub_id: str, trust_remote_code: bool) -> tuple[str, str]:
    """The local folder of `org/name[@revision]`, and an id that names its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    if hub_id not in _fetched:
        repo, _, revision = hub_id.partition("@")
        try:
            folder = snapshot_download(
                repo,
                revision=revision or None,
                allow_patterns=_WANTED + ["*.py"] * trust_remote_code,
                ignore_patterns=_IN_SUBFOLDERS,
            )
        except Exception as error:
            # A 4xx is the Hub's answer, but for "too many requests". All else is the way there.
            status = getattr(getattr(error, "response", None), "status_code", 500)
            answered = isinstance(error, HFValidationError) or (status < 500 and status != 429)
            raise (WeightsError if answered else PassingError)(
                f"{hub_id} is no folder, and fetching it from the Hub failed: {describe(error)}",
                "weights_not_found",
            ) from error
        _fetched[hub_id] = folder, f"hub:{repo}@{os.path.basename(folder)}"
    return _fetched[hub_id]
