"""All that the engine can call in vLLM's workers."""

from typing import Any

import torch

from rollout_worker.engines.vllm import kept_ids
from rollout_worker.engines.vllm.worker_extension import Extension


class WorkerCalls(Extension):
    def check_device(self: Any) -> None:
        """Compute on the device and read the answer. vLLM's own health check never touches it."""
        torch.ones(2, device=self.device).sum().item()

    def mask_on_request(self: Any) -> bool:
        return kept_ids.mask_on_request(self.model_runner)
