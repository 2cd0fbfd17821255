"""Fetches a model from the Hugging Face Hub."""

import os

from rollout_spool.errors import WeightsError, describe

_WANTED = ["model*.safetensors", "*.json", "*.model", "*.tiktoken", "*.jinja", "*.txt"]

_fetched: dict[str, tuple[str, str]] = {}


def from_hub(hub_id: str, trust_remote_code: bool) -> tuple[str, str]:
    """The local folder of `org/name[@revision]`, and an id that names its commit."""
    from huggingface_hub import snapshot_download

    if hub_id not in _fetched:
        repo, _, revision = hub_id.partition("@")
        try:
            folder = snapshot_download(
                repo,
                revision=revision or None,
                allow_patterns=_WANTED + ["*.py"] * trust_remote_code,
                ignore_patterns=["*/*"],
            )
        except Exception as error:
            raise WeightsError(
                f"{hub_id} is no folder, and fetching it from the Hub failed: {describe(error)}",
                "weights_not_found",
            ) from error
        _fetched[hub_id] = folder, f"hub:{repo}@{os.path.basename(folder)}"
    return _fetched[hub_id]
