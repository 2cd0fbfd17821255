"""What a training loop does with rollouts."""

from rollout_client.training.tensors import Mismatch, Tensors, mismatch, to_tensors

Batch = Tensors  # its name in earlier releases

__all__ = ["Batch", "Mismatch", "mismatch", "to_tensors"]
