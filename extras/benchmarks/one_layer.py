"""Beside bare vLLM on a model so small that Python sets the pace, as it can on a fast GPU."""

from collections.abc import Iterator
from pathlib import Path

from extras.benchmarks import rivals
from extras.benchmarks.engines import fresh_prompts, served
from extras.benchmarks.measure import Figure, Setup, interleaved, ratio, seconds
from tests import small_models

_CONTEXT = 4096
_STOPS = ["</answer>", "\n\nQuestion:"]


def _model(setup: Setup) -> Path:
    model = small_models.tiny(0, num_hidden_layers=1, max_position_embeddings=_CONTEXT)
    return small_models.save(model, setup.scratch / "one-layer")


def _prompts(count: int) -> list[list[int]]:
    return fresh_prompts(count, 16, small_models.VOCAB_SIZE)


def one_layer(setup: Setup) -> Iterator[Figure]:
    """256 sequences, and then long samples with stop strings that never come."""
    model, tokens = _model(setup), 128 * setup.scale
    with (
        served(setup, "vllm", model, _CONTEXT) as client,
        rivals.bare(setup, model, _CONTEXT) as bare,
    ):

        def spool(prompts: int, tokens: int, **options: object) -> float:
            options |= {"n_samples_per_prompt": 8, "max_tokens": tokens, "ignore_eos": True}
            return seconds(lambda: client.generate(_prompts(prompts), weights_dir=model, **options))

        contenders = {
            "bare": lambda: bare("generate", _prompts(32), 8, tokens),
            "seeded": lambda: bare("generate", _prompts(32), 8, tokens, {"seed": 0}),
            "spool": lambda: spool(32, tokens),
        }
        interleaved(1, **contenders)
        raw = interleaved(6 * setup.repeats, **contenders)
        yield ratio("One layer, 256 sequences / LLM.generate", raw, "bare", "spool", at_least=0.97)
        yield ratio("One layer, LLM.generate with seeds / without", raw, "bare", "seeded")
        stopping = {"stop": _STOPS, "detokenize": True}
        raw = interleaved(
            3,
            bare=lambda: bare("generate", _prompts(8), 8, 4000, stopping),
            spool=lambda: spool(8, 4000, stop=_STOPS),
        )
        yield ratio("Stop strings, 4,000 tokens / LLM.generate", raw, "bare", "spool", at_least=1)
