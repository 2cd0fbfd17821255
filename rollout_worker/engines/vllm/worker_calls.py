"""All that the engine can call in vLLM's workers."""

from typing import Any

import torch

from rollout_worker.engines.vllm import expert_capture, expert_layout, kept_ids
from rollout_worker.engines.vllm.worker_extension import Extension

# Each worker imports this before it builds the model.
expert_capture.attach_after_loading()
expert_layout.accept_both()


class WorkerCalls(Extension):
    def check_device(self: Any) -> None:
        """Compute on the device and read the answer. vLLM's own health check never touches it."""
        torch.ones(2, device=self.device).sum().item()

    def mask_on_request(self: Any) -> bool:
        return kept_ids.mask_on_request(self.model_runner)

    def why_no_routed_experts(self: Any) -> Any:
        return self.no_expert_capture

    def send_routed_experts(self: Any) -> None:
        """From now on, the V2 runner sends them with each step that asks."""
        self.model_runner.aux_output_connector = self.expert_capture

    def read_routed_experts(self: Any, tokens: int) -> Any:
        return self.expert_capture.read(tokens)
