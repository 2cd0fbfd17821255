"""Refuses the kinds of sharding whose weights cannot be published, before a model is loaded."""

import os
from typing import Any

from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env

from rollout_spool.errors import SetupError

_USE_FSDP2 = (
    "set fsdp=True and fsdp_config={\"version\": 2} in the trainer's config, or in accelerate's "
    "set `distributed_type: FSDP` and `fsdp_version: 2`"
)


def check_sharding(args: Any) -> None:
    """Either the trainer's config chooses, or `accelerate launch` does, through the environment."""
    deepspeed = getattr(args, "deepspeed_plugin", None)
    if deepspeed is None and parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        deepspeed = DeepSpeedPlugin()
    if deepspeed is not None and deepspeed.hf_ds_config.is_zero3():
        raise SetupError(
            "weights that ZeRO-3 has sharded cannot be published. Use ZeRO stage 2, or to shard "
            f"the weights too, use FSDP2 in place of DeepSpeed: {_USE_FSDP2}"
        )
    version = (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version")
    if version is None and parse_flag_from_env("ACCELERATE_USE_FSDP"):
        version = int(os.environ.get("FSDP_VERSION", "1"))
    if version == 1:
        raise SetupError(f"weights that FSDP1 has sharded cannot be published: {_USE_FSDP2}")
