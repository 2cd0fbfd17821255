"""Kept ids for the sequences that ask for them, at no cost to the others.

vLLM's `return_sampling_mask` holds for a whole engine. It refuses greedy requests and those with no
`top_k`, since it would send back the whole vocabulary for each of their tokens. So that argument
stays off, and the mask is turned on step by step in the V2 runner's sampler. The sampler and the
scheduler are private to vLLM, so `surface.py` lists what is used.
"""

from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.triton_utils import HAS_TRITON

from rollout_worker.engines.vllm import releases
from rollout_worker.engines.vllm.convert import RETURN_KEPT_IDS


def why_unavailable() -> str | None:
    if reason := releases.why_no("return_kept_ids"):
        return reason
    if not HAS_TRITON or getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", None) is False:
        return (
            "`return_kept_ids` needs vLLM's V2 model runner, which is its default on a GPU, or the "
            "transformers engine; this worker has the V1 runner"
        )
    return None


def enable(llm: Any) -> bool:
    """False if the model has a sampler of its own."""
    if not all(llm.collective_rpc("mask_on_request")):
        return False
    llm.engine_core.engine_core.scheduler.return_sampling_mask = True  # pass on any that come
    return True


def mask_on_request(model_runner: Any) -> bool:
    """In each of vLLM's workers."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    sampler = model_runner.sampler
    if type(sampler) is not Sampler:
        return False
    asked = np.zeros(model_runner.max_num_reqs, dtype=bool)
    add_request = sampler.add_request

    def note_and_add(req_idx: int, sampling_params: Any) -> None:
        add_request(req_idx, sampling_params)
        asked[req_idx] = RETURN_KEPT_IDS in (sampling_params.extra_args or ())

    def call_with_mask(
        self: Any, logits: torch.Tensor, input_batch: Any, *more: Any, **options: Any
    ) -> Any:
        rows = asked[input_batch.idx_mapping_np]
        sampler.return_sampling_mask = bool(rows.any())
        output = super(type(self), self).__call__(logits, input_batch, *more, **options)
        if sampler.return_sampling_mask and not rows.all():
            masks = output.sampling_mask_tensors
            wanted = torch.from_numpy(rows.repeat(masks.rows_per_request))
            masks.counts.mul_(wanted.to(masks.counts.device, non_blocking=True))
        return output

    sampler.add_request = note_and_add
    # A step that has drafts goes through the second, which reads the first one's switch.
    for each in filter(None, (sampler, model_runner.rejection_sampler)):
        each.__class__ = type("MaskOnRequest", (type(each),), {"__call__": call_with_mask})
    return True
