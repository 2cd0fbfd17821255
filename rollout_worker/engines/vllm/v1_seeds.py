"""In vLLM's workers: seeded sampling on a CPU, as fast as unseeded.

At each step, 0.32's V1 runner makes three torch calls for each seeded sequence, to get the seed of
that step's noise. Here each generator gives the same numbers many at a time.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.v1.sample.ops import topk_topp_sampler

_SEEDS_AT_ONCE = 128
_SEED_LIMIT = 2**31

_drawn_ahead: WeakKeyDictionary[torch.Generator, list[int]] = WeakKeyDictionary()


def draw_ahead() -> None:
    forward = topk_topp_sampler.TopKTopPSampler.forward_cpu

    def forward_seeded(
        sampler: Any, logits: torch.Tensor, generators: dict[int, torch.Generator], *filters: Any
    ) -> Any:
        if sampler.use_fp64_gumbel:
            return forward(sampler, logits, generators, *filters)
        logits = topk_topp_sampler.apply_top_k_top_p(logits, *filters)
        seeds = torch.randint(_SEED_LIMIT, [len(logits)]).tolist()
        for row, generator in generators.items():
            seeds[row] = _next_seed(generator)
        processed = sampler.logprobs_mode == "processed_logprobs"
        logprobs = logits.log_softmax(-1, dtype=torch.float32) if processed else None
        return torch.ops._C.fused_gumbel_argmax(logits.float(), torch.tensor(seeds)), logprobs

    topk_topp_sampler.TopKTopPSampler.forward_cpu = forward_seeded


def _next_seed(generator: torch.Generator) -> int:
    if not (seeds := _drawn_ahead.get(generator)):
        drawn = torch.randint(_SEED_LIMIT, [_SEEDS_AT_ONCE], generator=generator)
        seeds = _drawn_ahead[generator] = drawn.tolist()[::-1]
    return seeds.pop()
