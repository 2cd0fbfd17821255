"""In vLLM's workers: faults in how 0.32's V1 runner draws. All but one are the CPU's alone.

Without any one of these corrections, a test in tests/worker/drafts or test_vllm.py fails.
"""

import copy
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler


def correct() -> None:
    _count_drafts_towards_min_tokens()
    if current_platform.is_cpu():
        _expand_settings_in_pytorch()
        _filter_nothing_without_drafts()
        _reject_padding()
        _spare_the_noise_of_unfinished_prompts()


def _count_drafts_towards_min_tokens() -> None:
    """For the token after a step's drafts, vLLM forgets them, and so forbids EOS for too long."""
    forward = rejection_sampler.RejectionSampler.forward

    def forward_counting(sampler: Any, metadata: Any, odds: Any, logits: Any, options: Any) -> Any:
        # With drafts, vLLM has no other processor. The sampler's `apply` serves only that token.
        rule = next(iter(options.logitsprocs.non_argmax_invariant), None)  # a warm-up has none
        if not (rule and rule.min_toks):
            return forward(sampler, metadata, odds, logits, options)
        drafts, after = metadata.num_draft_tokens, copy.copy(rule)
        after.min_toks = {
            row: (least - drafts[row], *rest) for row, (least, *rest) in rule.min_toks.items()
        }
        rule.apply = lambda rows: after.apply_with_spec_decode(rows, [1] * len(drafts))
        try:
            return forward(sampler, metadata, odds, logits, options)
        finally:
            del rule.apply

    rejection_sampler.RejectionSampler.forward = forward_counting


def _expand_settings_in_pytorch() -> None:
    """Give each drafted token its sequence's temperature, top-k and top-p.

    vLLM's kernel writes them into a temporary copy, so drafts are judged by uninitialised memory.
    """

    def expand(
        values: torch.Tensor,
        ends: torch.Tensor,
        total: int,
        replace_from: int = 0,
        replace_to: int = 0,
    ) -> torch.Tensor:
        counts = ends.diff(prepend=ends.new_zeros(1))
        replaced = values.masked_fill(values == replace_from, replace_to)
        return replaced.repeat_interleave(counts, output_size=total)

    rejection_sampler.expand_batch_to_tokens = expand


def _filter_nothing_without_drafts() -> None:
    """In a step with no drafted token, vLLM's top-k filter would crash on its empty input."""
    constrain = rejection_sampler.apply_sampling_constraints

    def constrain_any(logits: torch.Tensor, *arguments: Any) -> Any:
        return constrain(logits, *arguments) if len(logits) else logits

    rejection_sampler.apply_sampling_constraints = constrain_any


def _reject_padding() -> None:
    """A sequence that joins with one token to read gets drafts of -1, which must be rejected.

    vLLM's kernel looks up the odds of token -1 instead, and so may skip a position unseen.
    """
    judge = rejection_sampler._rejection_random_sample

    def judge_real_drafts(*arguments: Any, **options: Any) -> Any:
        output, ends, drafts, *odds_and_tokens, thresholds = arguments[:8]
        thresholds = thresholds.masked_fill(drafts < 0, torch.inf)
        return judge(
            output,
            ends,
            drafts.clamp(min=0),
            *odds_and_tokens,
            thresholds,
            *arguments[8:],
            **options,
        )

    judge_real_drafts.register_warmup = judge.register_warmup  # type: ignore[attr-defined]
    rejection_sampler._rejection_random_sample = judge_real_drafts


def _spare_the_noise_of_unfinished_prompts() -> None:
    """vLLM draws a token after each chunk of a prompt, and then rewinds the sequence's generator.

    Only CUDA's can be rewound. So the generator is taken away for that draw, which is discarded.
    """
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    sample_tokens = CPUModelRunner.sample_tokens

    def sample_finished_prompts(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators
        rows = runner.discard_request_mask.np[: runner.input_batch.num_reqs].nonzero()[0].tolist()
        spared = {row: generators.pop(row) for row in rows if row in generators}
        try:
            return sample_tokens(runner, *arguments, **options)
        finally:
            generators.update(spared)

    CPUModelRunner.sample_tokens = sample_finished_prompts
