"""Logits to a sampled token, for the transformers engine."""

import math

import numpy as np
import torch
from torch.nn.functional import pad

from rollout_spool.request import Sampling


def sampling_logprobs(logits: torch.Tensor, options: list[Sampling]) -> torch.Tensor:
    """The distribution that each row samples from. A greedy row's is unscaled."""
    temperatures = torch.tensor([[o.temperature or 1.0] for o in options], device=logits.device)
    logprobs = (logits.float() / temperatures).log_softmax(1)
    if rows := [row for row, o in enumerate(options) if o.temperature and o.top_p < 1]:
        top_p = torch.tensor([[options[row].top_p] for row in rows], device=logits.device)
        ordered, order = logprobs[rows].sort(1)
        dropped = ordered.exp().cumsum(1) <= 1 - top_p
        dropped[:, -1] = False
        kept = logprobs[rows].masked_fill(dropped.scatter(1, order, dropped), -math.inf)
        logprobs[rows] = kept.log_softmax(1)
    return logprobs


def draw(logprobs: torch.Tensor, streams: list[np.random.Generator | None]) -> torch.Tensor:
    """One token a row, each from its own random stream; the likeliest where there is none.

    Gumbel-max, so that the rounding differences between batch shapes hardly ever change a draw.
    Drawing a block of tokens and then one within it takes 2 sqrt(V) random numbers, not V.
    """
    count, vocabulary = logprobs.shape
    side = math.isqrt(vocabulary - 1) + 1
    noise = np.zeros((count, 2, side), np.float32)
    for row, stream in enumerate(streams):
        if stream:
            noise[row] = stream.gumbel(size=(2, side))
    gumbel = torch.from_numpy(noise).to(logprobs.device)
    blocks = pad(logprobs, (0, side * side - vocabulary), value=-math.inf).view(count, side, side)
    block = (blocks.logsumexp(2) + gumbel[:, 0]).argmax(1)
    within = (blocks[torch.arange(count), block] + gumbel[:, 1]).argmax(1)
    tokens = block * side + within
    if greedy := [row for row, stream in enumerate(streams) if stream is None]:
        tokens[greedy] = logprobs[greedy].argmax(1)
    return tokens
