"""N-gram drafts on work that repeats its prompt, beside bare vLLM with them, and beside none."""

import itertools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from extras.benchmarks import rivals
from extras.benchmarks.engines import checkpoints, served
from extras.benchmarks.measure import Figure, Setup, interleaved, ratio, seconds
from rollout_client import RolloutClient
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import read_status

_NGRAMS = {"method": "ngram", "num_speculative_tokens": 4}
_NGRAMS |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
_PROMPTS, _TOKENS, _CUE = 4, 48, 8


def _batches(text: list[int], tokens: int) -> Iterator[list[list[int]]]:
    """Each prompt is a passage and then its first words, which the model goes on to copy."""
    length = tokens + _CUE
    passages = (
        text[at : at + length] for at in itertools.cycle(range(0, len(text) - length, length))
    )
    while True:
        yield [passage + passage[:_CUE] for passage in itertools.islice(passages, _PROMPTS)]


def drafts(setup: Setup) -> Iterator[Figure]:
    """It is greedy, so that all draw the same tokens, and bare vLLM meets no fault on a CPU."""
    model, tokens = checkpoints(setup)[0], _TOKENS * setup.scale
    text = AutoTokenizer.from_pretrained(model).encode("".join(topics.values()), verbose=False)
    arguments, theirs = {"speculative_config": _NGRAMS}, _batches(text, tokens)
    options = {"weights_dir": model, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}

    def through(client: RolloutClient) -> Callable[[], float]:
        batches = _batches(text, tokens)
        return lambda: seconds(lambda: client.generate(next(batches), **options))

    with (
        served(setup, "vllm") as plain,
        served(setup, "vllm", name="drafting", engine_args=arguments) as drafting,
        rivals.bare(setup, model, **arguments) as bare,
    ):
        contenders = {
            "bare": lambda: bare("generate", next(theirs), 1, tokens, {"temperature": 0}),
            "drafts": through(drafting),
            "none": through(plain),
        }
        interleaved(1, **contenders)  # to warm up
        raw = interleaved(2 * setup.repeats, **contenders)
        [source] = drafting.generate([[5]], weights_dir=model, max_tokens=1).provenance
        status = read_status(Spool(setup.scratch / "drafting"), source.worker_id)
    yield ratio("With drafts / bare vLLM with drafts", raw, "bare", "drafts", at_least=0.95)
    yield ratio("With drafts / without", raw, "none", "drafts")
    yield Figure(
        "Drafted tokens accepted", "%", [100 * status.accepted_tokens / status.drafted_tokens]
    )
