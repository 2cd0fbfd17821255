"""The worker daemon. The names exported here are for writing an engine of your own."""

from rollout_worker.engines.base import Adapter, Engine, Model, Sample, Sequence

__all__ = ["Adapter", "Engine", "Model", "Sample", "Sequence"]
