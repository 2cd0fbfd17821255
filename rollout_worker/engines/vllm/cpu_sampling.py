"""In vLLM's workers: two faults in how the V1 runner draws on a CPU. A GPU has neither.

tests/worker/drafts and tests/worker/test_vllm.py each fail without one of these.
"""

from typing import Any

import torch


def correct_v1_runner() -> None:
    _expand_settings_in_pytorch()
    _spare_the_noise_of_unfinished_prompts()


def _expand_settings_in_pytorch() -> None:
    """Give each drafted token its sequence's temperature, top-k and top-p.

    vLLM's kernel writes them into a temporary copy, so drafts are judged by uninitialised memory.
    """
    from vllm.v1.sample import rejection_sampler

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
