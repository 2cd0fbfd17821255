"""Has an idle engine draw and score a fixed batch of unequal prompts, so that it can be checked."""

from collections.abc import Iterable, Iterator

from rollout_spool.checkpoints.probes import probe_tokens
from rollout_spool.records.request import Sampling
from rollout_worker.engines.base import Engine, Sample, Sequence
from rollout_worker.model import Model

SHORT_LENGTHS = 3, 21, 10
DRAWN = 8  # tokens for each prompt


def prompts_for(model: Model, context: int, lengths: Iterable[int]) -> list[list[int]]:
    """The same text for the same tokenizer, cut so that the context has room for what is drawn."""
    room = max(1, context - DRAWN - 1)
    return [
        probe_tokens(lambda text: model.encode(text, {}), model.vocab_size, min(length, room), seed)
        for seed, length in enumerate(lengths)
    ]


def draw(engine: Engine, prompts: list[list[int]], ids: Iterator[int]) -> list[Sample]:
    """A seeded sample for each prompt. The last joins a batch that has begun, and leaves last."""
    most = engine.max_model_len - 1
    sequences = [
        Sequence(next(ids), prompt, min(DRAWN, most - len(prompt)), frozenset(), seed, Sampling())
        for seed, prompt in enumerate(prompts)
    ]
    engine.add(sequences[:-1])
    early = engine.step() + engine.step()
    engine.add(sequences[-1:])
    return _finish(engine, sequences, early)


def scoring(sequence_id: int, token_ids: list[int], start: int, images: object) -> Sequence:
    return Sequence(sequence_id, token_ids, 1, frozenset(), 0, Sampling(), start, images=images)


def score(
    engine: Engine,
    prompts: list[list[int]],
    completions: list[list[int]],
    ids: Iterator[int],
    images: object = None,
) -> list[Sample]:
    """The logprobs of each completion, from reading it whole after its prompt."""
    sequences = [
        scoring(next(ids), prompt + completion, len(prompt), images)
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    engine.add(sequences)
    return _finish(engine, sequences, [])


def _finish(engine: Engine, sequences: list[Sequence], samples: list[Sample]) -> list[Sample]:
    while len(samples) < len(sequences):
        samples += engine.step()
    engine.settle()
    for sample in samples:
        if sample.error:
            raise sample.error
    by_id = {sample.id: sample for sample in samples}
    return [by_id[sequence.id] for sequence in sequences]
