"""In vLLM's workers: four faults in how vLLM 0.32's V1 runner draws on a CPU. A GPU has none.

Without any one of these corrections, a test in tests/worker/drafts or test_vllm.py fails.
"""

from typing import Any

import torch
from vllm.v1.sample import rejection_sampler


def correct_v1_runner() -> None:
    _expand_settings_in_pytorch()
    _filter_nothing_without_drafts()
    _reject_padding()
    _spare_the_noise_of_unfinished_prompts()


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
