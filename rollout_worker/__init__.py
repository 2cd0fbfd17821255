"""The worker daemon. The names exported here are for writing an engine of your own."""

from rollout_worker.engines.base import Engine, Model, Sample, Sequence

__all__ = ["Engine", "Model", "Sample", "Sequence"]
