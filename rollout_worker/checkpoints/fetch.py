"""Fetches a model from the Hugging Face Hub."""

import os
from functools import cache

from rollout_spool.checkpoints import hub
from rollout_spool.errors import WeightsError, WorkerError, describe
from rollout_worker.faults import Fault, PassingError, fault_of


@cache
def from_hub(hub_id: str, trust_remote_code: bool) -> tuple[str, str]:
    """The local folder of `org/name[@revision]`, and an id that names its commit."""
    try:
        folder = hub.download(hub_id, hub.MODEL_FILES + ["*.py"] * trust_remote_code)
    except Exception as error:
        if fault_of(error) is Fault.WORKER:
            raise WorkerError(f"cannot store {hub_id} on this host: {error}") from error
        raise (WeightsError if _is_refusal(error) else PassingError)(
            f"{hub_id} is no folder, and fetching it from the Hub failed: {describe(error)}",
            "weights_not_found",
        ) from error
    return folder, f"hub:{hub.split(hub_id)[0]}@{os.path.basename(folder)}"


def _is_refusal(error: BaseException | None) -> bool:
    """A bad name, or a 4xx other than "too many requests". All else is trouble on the way."""
    from huggingface_hub.errors import HFValidationError

    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return bool(response.status_code < 500 and response.status_code != 429)
        if isinstance(error, HFValidationError):
            return True
        error = error.__cause__
    return False
