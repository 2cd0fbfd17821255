"""Logits to a sampled token, for the transformers engine."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from rollout_spool.records.request import Sampling
from rollout_worker.engines.base import Sequence, empty_sample


class SampleRow:
    """A sequence, and its sample so far."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence, self.sample = sequence, empty_sample(sequence)
        greedy = not sequence.sampling.temperature
        self.stream = None if greedy else np.random.default_rng(sequence.seed)
        self.to_skip = sequence.resumed  # the draws that an earlier engine made from this stream
        self.experts: list[NDArray[np.integer]] = []  # see routed_experts.py

    @property
    def context(self) -> list[int]:
        drawn = self.sample.token_ids
        return self.sequence.prompt + drawn if drawn else self.sequence.prompt

    @property
    def drawn(self) -> list[int]:
        """The whole sample so far, with the tokens that it was resumed from."""
        prompt = self.sequence.prompt
        return prompt[len(prompt) - self.sequence.resumed :] + self.sample.token_ids


def advance(rows: list[SampleRow], logits: torch.Tensor, *, raw: bool) -> list[bool]:
    """Draw a token for each row. Returns which rows have ended."""
    logits = logits.float()
    reported = logits.log_softmax(1) if raw else None
    logprobs = _sampling_logprobs(rows, logits)
    reported = logprobs if reported is None else reported
    for row in rows:
        while row.stream and row.to_skip:
            _noise(row.stream, logprobs.shape[1])
            row.to_skip -= 1
    tokens = draw(logprobs, [row.stream for row in rows])
    chosen = reported.gather(1, tokens[:, None])[:, 0].tolist()
    ended = []
    for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
        sequence, sample = row.sequence, row.sample
        sample.token_ids.append(token)
        sample.logprobs.append(chosen[index])
        if sample.top is not None:
            sample.top += likeliest(reported[index : index + 1], sequence.sampling.top_logprobs)
        if sample.kept_ids is not None:
            sample.kept_ids.append(logprobs[index].isfinite().nonzero()[:, 0].tolist())
        find_stop = sequence.find_stop
        if token in sequence.stop_ids or (find_stop and find_stop(sample.token_ids)):
            sample.finish_reason = "stop"
        ended.append(sample.finish_reason == "stop" or len(sample.token_ids) >= sequence.max_tokens)
    return ended


def likeliest(logprobs: torch.Tensor, count: int) -> list[list[tuple[int, float]]]:
    values, token_ids = logprobs.topk(min(count, logprobs.shape[1]))
    return [
        [(token, value) for token, value in zip(*row, strict=True) if value > -math.inf]
        for row in zip(token_ids.tolist(), values.tolist(), strict=True)
    ]


def _sampling_logprobs(rows: list[SampleRow], logits: torch.Tensor) -> torch.Tensor:
    """The distribution that each row draws from, built in vLLM's order. It overwrites `logits`."""
    for row, scores in zip(rows, logits, strict=True):
        options = row.sequence.sampling
        if len(row.sample.token_ids) < options.min_tokens:
            scores[[t for t in row.sequence.stop_ids if t < len(scores)]] = -math.inf
        if bias := options.logit_bias:
            scores[list(bias)] += scores.new_tensor(list(bias.values()))
        if (penalty := options.repetition_penalty) != 1:
            seen = scores[row.context]
            scores[row.context] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if options.presence_penalty or options.frequency_penalty:
            drawn = torch.tensor(row.drawn, dtype=torch.long, device=scores.device)
            counts = drawn.bincount(minlength=len(scores))
            scores -= options.frequency_penalty * counts + options.presence_penalty * (counts > 0)
        if options.temperature:  # a greedy row stays unscaled and unfiltered
            if options.temperature != 1:
                scores /= options.temperature
            _filter(scores, options)
    return logits.log_softmax(1)


def _filter(scores: torch.Tensor, options: Sampling) -> None:
    if options.min_p:
        scores.masked_fill_(scores < scores.max() + math.log(options.min_p), -math.inf)
    if 0 < options.top_k < len(scores):
        scores.masked_fill_(scores < scores.topk(options.top_k).values[-1], -math.inf)
    if options.top_p < 1:
        ordered, order = scores.sort()
        dropped = ordered.softmax(0).cumsum(0) <= 1 - options.top_p
        dropped[-1] = False
        scores.masked_fill_(dropped.scatter(0, order, dropped), -math.inf)


def draw(logprobs: torch.Tensor, streams: list[np.random.Generator | None]) -> torch.Tensor:
    """One token a row, each from its own random stream; the likeliest where there is none.

    Gumbel-max, so that the rounding differences between batch shapes hardly ever change a draw.
    Drawing a block of tokens and then one within it takes 2 sqrt(V) random numbers, not V.
    """
    count, vocabulary = logprobs.shape
    side = _block_size(vocabulary)
    noise = np.zeros((count, 2, side), np.float32)
    for row, stream in enumerate(streams):
        if stream:
            noise[row] = _noise(stream, vocabulary)
    gumbel = torch.from_numpy(noise).to(logprobs.device)
    blocks = pad(logprobs, (0, side * side - vocabulary), value=-math.inf).view(count, side, side)
    block = (blocks.logsumexp(2) + gumbel[:, 0]).argmax(1)
    within = (blocks[torch.arange(count), block] + gumbel[:, 1]).argmax(1)
    tokens = block * side + within
    if greedy := [row for row, stream in enumerate(streams) if stream is None]:
        tokens[greedy] = logprobs[greedy].argmax(1)
    return tokens


def _block_size(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def _noise(stream: np.random.Generator, vocabulary: int) -> NDArray[np.float64]:
    """All that one draw takes from a stream."""
    return stream.gumbel(size=(2, _block_size(vocabulary)))
