"""What a sharded model asks of a TRL trainer that publishes it."""

import os
from typing import Any

from accelerate.utils import parse_flag_from_env

from rollout_spool.errors import SetupError

_USE_FSDP2 = (
    "set fsdp=True and fsdp_config={\"version\": 2} in the trainer's config, or in accelerate's "
    "set `distributed_type: FSDP` and `fsdp_version: 2`"
)


def check_sharding(args: Any) -> None:
    """Either the trainer's config chooses, or `accelerate launch` does, through the environment."""
    version = (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version")
    if version is None and parse_flag_from_env("ACCELERATE_USE_FSDP"):
        version = int(os.environ.get("FSDP_VERSION", "1"))
    if version == 1:
        raise SetupError(f"weights that FSDP1 has sharded cannot be published: {_USE_FSDP2}")


def forget_the_probe(trainer: Any) -> None:
    """ZeRO-3 prefetches for each forward pass what the last one used, as the witness used the head.

    TRL's fused loss gathers the head itself, and its backward pass then fails. DeepSpeed 0.20 has
    no public call for this. TRL's test under ZeRO-3 fails without it.
    """
    if offload := getattr(getattr(trainer.deepspeed, "optimizer", None), "parameter_offload", None):
        prefetcher = offload.get_param_coordinator()
        if not prefetcher.is_invalid_trace():
            prefetcher._invalidate_trace()
