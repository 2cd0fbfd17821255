"""The spool with a real model, beside the alternatives."""

import itertools
import random
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from extras.benchmarks import rivals
from extras.benchmarks.measure import Figure, Setup, interleaved, ratio, seconds
from rollout_client import RolloutClient, spawn_worker

_dice = random.Random(0)


def fresh_prompts(count: int, length: int, vocabulary: int = 20_000) -> list[list[int]]:
    """Never seen before, so that no contender finds them in a cache."""
    return [[_dice.randrange(100, vocabulary) for _ in range(length)] for _ in range(count)]


def checkpoints(setup: Setup) -> tuple[Path, Path]:
    """The model in bfloat16, and the same with every tensor changed."""
    folders = setup.scratch / "a", setup.scratch / "b"
    if not folders[1].exists():
        model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.bfloat16)
        for folder in folders:
            model.save_pretrained(folder)
            AutoTokenizer.from_pretrained(setup.model).save_pretrained(folder)
            for parameter in model.parameters():
                parameter.data *= 1.01
    return folders


@contextmanager
def served(
    setup: Setup,
    engine: str,
    model: Path | None = None,
    context: int = rivals.CONTEXT,
    name: str = "spool",
    **more: Any,
) -> Iterator[RolloutClient]:
    spool, python = setup.scratch / name, setup.python if engine == "vllm" else None
    settings = {"dtype": setup.dtype, "max_model_len": context, "env": rivals.ENV} | more
    with spawn_worker(
        spool, engine=engine, python=python, gpu_mem_util=rivals.MEMORY_SHARE, **settings
    ):
        client = RolloutClient(spool)
        weights = model or checkpoints(setup)[0]
        client.generate(fresh_prompts(2, 16, 200), weights_dir=weights, max_tokens=2)
        yield client
    shutil.rmtree(spool)


def small_requests(client: RolloutClient, model: Path, tokens: int) -> None:
    options = {"weights_dir": model, "max_tokens": tokens, "ignore_eos": True}
    for request_id in [client.submit([prompt], **options) for prompt in fresh_prompts(64, 8)]:
        client.collect(request_id)


def throughput(setup: Setup) -> Iterator[Figure]:
    """A GRPO batch, the same number of sequences as small requests, and one token."""
    model, _ = checkpoints(setup)
    tokens = 16 * setup.scale
    options = {"weights_dir": model, "max_tokens": tokens, "ignore_eos": True}
    with served(setup, "vllm") as client, rivals.bare(setup, model) as bare:

        def batch() -> None:
            client.generate(fresh_prompts(8, 8), n_samples_per_prompt=8, **options)

        contenders = {
            "bare": lambda: bare("generate", fresh_prompts(8, 8), 8, tokens),
            "spool": lambda: seconds(batch),
            "spool, small": lambda: seconds(lambda: small_requests(client, model, tokens)),
        }
        interleaved(1, **contenders)  # to warm up
        raw = interleaved(4 * setup.repeats + 1, **contenders)
        yield ratio("GRPO batch / LLM.generate", raw, "bare", "spool", at_least=0.97)
        yield ratio("64 requests / one bare batch", raw, "bare", "spool, small", at_least=0.95)
        yield one_token(
            client, model, "LLM.generate", lambda: bare("generate", fresh_prompts(1, 1), 1, 1)
        )


def http_server(setup: Setup) -> Iterator[Figure]:
    """Small requests, beside a server that is given all their prompts in one call."""
    model, _ = checkpoints(setup)
    tokens = 16 * setup.scale
    with served(setup, "vllm") as client, rivals.server(setup, model) as connect:

        def over_http(prompts: list[list[int]], tokens: int) -> float:
            return seconds(lambda: connect().complete(prompts, tokens))

        contenders = {
            "http": lambda: over_http(fresh_prompts(64, 8), tokens),
            "spool": lambda: seconds(lambda: small_requests(client, model, tokens)),
        }
        interleaved(1, **contenders)
        raw = interleaved(3 * setup.repeats, **contenders)
        yield ratio("64 requests / HTTP server", raw, "http", "spool", at_least=1.0)
        kept_open = connect()
        yield one_token(
            client,
            model,
            "the HTTP server",
            lambda: seconds(lambda: kept_open.complete(fresh_prompts(1, 1), 1)),
        )


def one_token(client: RolloutClient, model: Path, name: str, rival: Callable[[], float]) -> Figure:
    def ours() -> None:
        client.generate(fresh_prompts(1, 1), weights_dir=model, max_tokens=1)

    raw = interleaved(200, rival=rival, spool=lambda: seconds(ours))
    added = [1000 * (a - b) for a, b in zip(raw["spool"], raw["rival"], strict=True)]
    return Figure(f"One token: the spool's time less that of {name}", "ms", added)


def time_a_swap(client: RolloutClient, folders: Iterator[Path]) -> float:
    began = time.perf_counter()
    result = client.generate(fresh_prompts(1, 8), weights_dir=next(folders), max_tokens=1)
    assert result.engine_reloaded
    return time.perf_counter() - began


def swaps(setup: Setup) -> Iterator[Figure]:
    """From a new checkpoint to its first token."""
    a, b = checkpoints(setup)
    with served(setup, "vllm") as client, rivals.bare(setup, a) as bare:
        ours, theirs, sources = (itertools.cycle([b, a]) for _ in range(3))

        swap = partial(time_a_swap, client, ours)

        def rebuild() -> None:
            with rivals.bare(setup, next(sources)) as fresh:
                fresh("generate", fresh_prompts(1, 8), 1, 1)

        contenders = {"spool": swap, "bare": lambda: bare("reload", str(next(theirs)), [5] * 8)}
        interleaved(1, **contenders)
        raw = interleaved(4 * setup.repeats, **contenders)
        yield ratio("Swap time / bare reload", raw, "spool", "bare", at_most=1.2)
        raw = interleaved(2, spool=swap, rebuild=lambda: seconds(rebuild))
        yield ratio("Rebuild time / swap", raw, "rebuild", "spool", at_least=40)


def in_flight(setup: Setup) -> Iterator[Figure]:
    """Steps of 16 samples, one of them 16 times as long as most, with new weights at each step."""
    lengths = [setup.scale * n for n in [128, 32, 16, 16] + [8] * 12]
    steps, sources = 3, itertools.cycle(checkpoints(setup))
    with served(setup, "vllm") as client, ThreadPoolExecutor(len(lengths) * steps) as pool:

        def sample(weights: object, length: int, **options: bool) -> int:
            options |= {"ignore_eos": True}
            client.generate(fresh_prompts(1, 8), weights_dir=weights, max_tokens=length, **options)
            return length

        def draining() -> None:
            for _ in range(steps):
                weights = client.publish(next(sources))
                list(pool.map(lambda length, w=weights: sample(w, length), lengths))

        def following() -> None:
            """The same samples, as many at a time, and a version for each 16 that are started."""
            running = set()
            for _ in range(steps):
                weights = client.publish(next(sources))
                for length in lengths:
                    if len(running) == len(lengths):
                        done, running = wait(running, return_when=FIRST_COMPLETED)
                        for future in done:
                            future.result()
                    running.add(pool.submit(sample, weights, length, follow=True))
            for future in running:
                future.result()

        raw = interleaved(
            2, draining=lambda: seconds(draining), following=lambda: seconds(following)
        )
        yield ratio("In flight / draining", raw, "draining", "following", at_least=1.3)


def transformers_engine(setup: Setup) -> Iterator[Figure]:
    """Eight samples for each of two prompts of 192 tokens."""
    folder, tokens = checkpoints(setup)[0], 16 * setup.scale
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=setup.dtype)
    model.to("cpu" if rivals.ON_CPU else "cuda")

    def plain() -> None:
        ids = torch.tensor(fresh_prompts(2, 192), device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            num_return_sequences=8,
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            output_scores=True,
            return_dict_in_generate=True,
        )
        model.compute_transition_scores(
            output.sequences, output.scores, normalize_logits=True
        ).tolist()

    options = {
        "weights_dir": folder,
        "max_tokens": tokens,
        "n_samples_per_prompt": 8,
        "ignore_eos": True,
    }
    with served(setup, "transformers") as client:
        raw = interleaved(
            3,
            generate=lambda: seconds(plain),
            spool=lambda: seconds(lambda: client.generate(fresh_prompts(2, 192), **options)),
        )
    yield ratio("transformers engine / model.generate", raw, "generate", "spool", at_least=1.5)


def transformers_swaps(setup: Setup) -> Iterator[Figure]:
    """From a new checkpoint to its first token, beside loading it in this process."""
    a, b = checkpoints(setup)
    ours, theirs = itertools.cycle([b, a]), itertools.cycle([b, a])

    @torch.inference_mode()
    def load() -> None:
        model = AutoModelForCausalLM.from_pretrained(next(theirs), dtype=setup.dtype)
        model.to("cpu" if rivals.ON_CPU else "cuda")
        model(torch.tensor(fresh_prompts(1, 8), device=model.device)).logits[0, -1].argmax().item()

    with served(setup, "transformers") as client:
        contenders = {"spool": partial(time_a_swap, client, ours), "load": lambda: seconds(load)}
        interleaved(1, **contenders)
        raw = interleaved(2 * setup.repeats, **contenders)
    yield ratio("transformers swap time / from_pretrained", raw, "spool", "load")
