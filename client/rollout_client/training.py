"""Rollouts as tensors, and how far the sampler is from the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rollout_client.episode import Episode
from rollout_spool.result import Result


@dataclass(frozen=True)
class Batch:
    """One row for each sample, prompt first, padded on the right: arrays of [row, token].

    `logprobs[r, t]` is that of `input_ids[r, t]`, which a model predicts at position `t - 1`.
    """

    input_ids: Any
    attention_mask: Any
    completion_mask: Any
    logprobs: Any
    prompt_index: Any  # [row]: which prompt, or which episode


@dataclass(frozen=True)
class Mismatch:
    """Over the sampled tokens, of ratio = trainer's probability / sampler's."""

    kl: float  # of the trainer from the sampler, per token, estimated as ratio - 1 - log(ratio)
    min_ratio: float
    max_ratio: float
    effective_sample_size: float  # as a share of the tokens: 1 if every ratio is the same
    weights: Any  # the ratios, truncated; 0 where masked; with no gradient


def to_tensors(
    rollouts: Result | Sequence[Episode],
    pad_token_id: int = 0,
    framework: Literal["torch", "numpy"] = "torch",
) -> Batch:
    import numpy as np

    if framework not in ("torch", "numpy"):
        raise ValueError(f"framework is {framework!r}; choose torch or numpy")
    rows = _episodes(rollouts) if isinstance(rollouts, Result) else list(enumerate(rollouts))
    shape = len(rows), max((len(episode.token_ids) for _, episode in rows), default=0)
    input_ids = np.full(shape, pad_token_id, np.int64)
    attention, sampled = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    logprobs = np.zeros(shape, np.float32)
    for row, (_, episode) in enumerate(rows):
        used = row, slice(len(episode.token_ids))
        input_ids[used], attention[used] = episode.token_ids, 1
        sampled[used], logprobs[used] = episode.mask, episode.logprobs
    arrays = input_ids, attention, sampled, logprobs, np.array([i for i, _ in rows], np.int64)
    if framework == "numpy":
        return Batch(*arrays)
    import torch

    return Batch(*map(torch.from_numpy, arrays))


def _episodes(result: Result) -> list[tuple[int, Episode]]:
    rows = []
    for prompt, samples in enumerate(result.completions):
        for sample in range(len(samples)):
            rows.append((prompt, episode := Episode()))
            episode.add_sample(result, prompt, sample)
    return rows


def mismatch(sampler_logprobs: Any, trainer_logprobs: Any, mask: Any, cap: float = 2.0) -> Mismatch:
    """Compare two arrays or tensors of logprobs where `mask` is set. Weights stop at `cap`."""
    if not sampler_logprobs.shape == trainer_logprobs.shape == mask.shape:
        shapes = [tuple(each.shape) for each in (sampler_logprobs, trainer_logprobs, mask)]
        raise ValueError(f"the logprobs and the mask must have one shape, not {shapes}")
    xp: Any
    if hasattr(trainer_logprobs, "detach"):
        import torch as xp

        trainer_logprobs = trainer_logprobs.detach().float()
    else:
        import numpy as xp
    mask = mask != 0
    if not mask.any():
        raise ValueError("the mask selects no token")
    log_ratios = xp.where(mask, trainer_logprobs - sampler_logprobs, 0.0)
    chosen = log_ratios[mask]
    scaled = xp.exp(chosen - chosen.max())
    return Mismatch(
        kl=float((xp.expm1(chosen) - chosen).mean()),
        min_ratio=float(xp.exp(chosen.min())),
        max_ratio=float(xp.exp(chosen.max())),
        effective_sample_size=float(scaled.mean() ** 2 / (scaled**2).mean()),
        weights=xp.exp(log_ratios).clip(max=cap) * mask,
    )
