"""TRL's online trainers, generating through a spool.

Only this package reaches into TRL's private parts, hence the bound on its version.
"""

from rollout_client.trl.asynchronous import AsyncGRPOTrainer
from rollout_client.trl.synchronous import DistillationTrainer, GRPOTrainer, RLOOTrainer

__all__ = ["AsyncGRPOTrainer", "DistillationTrainer", "GRPOTrainer", "RLOOTrainer"]
