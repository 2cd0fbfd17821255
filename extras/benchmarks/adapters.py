"""Four runs' adapters on one vLLM worker: sharing its batch, beside taking turns."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from extras.benchmarks.engines import checkpoints, fresh_prompts, served
from extras.benchmarks.measure import Figure, Setup, interleaved, ratio, seconds

_RUNS = 4


def _adapters(setup: Setup) -> list[Path]:
    config = LoraConfig(r=8, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoints(setup)[0]), config)
    folders = [setup.scratch / f"adapter-{run}" for run in range(_RUNS)]
    for folder in folders:
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        model.save_pretrained(folder)
    return folders


def adapters(setup: Setup) -> Iterator[Figure]:
    """Each run asks for one group of samples. Taking turns costs no load: all four are resident.

    The prompts are one token long, so that decoding takes nearly all the time, as in long samples.
    """
    folders = _adapters(setup)
    with served(setup, "vllm", folders[0]) as client:

        def submit(folder: Path, group: int, tokens: int) -> str:
            options = {"n_samples_per_prompt": group, "max_tokens": tokens, "ignore_eos": True}
            return client.submit(fresh_prompts(1, 1), weights_dir=folder, **options)

        def together(group: int, tokens: int) -> None:
            for request_id in [submit(folder, group, tokens) for folder in folders]:
                client.collect(request_id)

        def in_turn(group: int, tokens: int) -> None:
            for folder in folders:
                client.collect(submit(folder, group, tokens))

        together(8, 2)  # to load them, and warm up
        for group in 4, 8:
            raw = interleaved(
                min(setup.repeats, 3),
                shared=partial(seconds, partial(together, group, 16 * setup.scale)),
                turns=partial(seconds, partial(in_turn, group, 16 * setup.scale)),
            )
            name = f"Four adapters at once / in turn, {group} samples each"
            yield ratio(name, raw, "turns", "shared", at_least=2)
