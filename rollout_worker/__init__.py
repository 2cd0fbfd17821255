"""The worker daemon. The names exported here are for writing an engine of your own."""

from rollout_worker.engines.base import Engine, Sample, Sequence
from rollout_worker.model import Adapter, Model

__all__ = ["Adapter", "Engine", "Model", "Sample", "Sequence"]
