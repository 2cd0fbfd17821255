"""Named pools of workers, on this machine, on Slurm or on Ray."""

from rollout_client.pools.pool import Pool

__all__ = ["Pool"]
