"""For how long a delta in the background holds the trainer, on a model of 1 GB."""

import time
from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from extras.benchmarks.measure import Figure, Setup, interleaved, ratio, seconds
from rollout_client import RolloutClient, restore_rotary
from tests.support import small_models

_CHANGED_SHARE = 0.01  # of each tensor's weights, spread evenly, as AdamW changes bfloat16
_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}


@torch.no_grad()
def publishing(setup: Setup) -> Iterator[Figure]:
    """The rival copies each tensor into memory that it has used before, on all cores."""
    config = AutoConfig.for_model("llama", vocab_size=4096, num_hidden_layers=7, **_SHAPE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    words = [p.data.view(torch.int16).view(-1) for p in model.to_empty(device="cpu").parameters()]
    restore_rotary(model)  # `to_empty` leaves its table unset
    copies = [tensor.random_(2**14).clone() for tensor in words]
    client, whole_s = RolloutClient(setup.scratch / "publishing"), []

    def held() -> float:
        for tensor in words:
            tensor[torch.randint(len(tensor), [int(len(tensor) * _CHANGED_SHARE)])] += 1
        began = time.perf_counter()
        options = {"delta": True, "witness": False}
        pending = client.publish_in_background(model, small_models.tokenizer(), **options)
        held_s = time.perf_counter() - began
        pending.result()
        whole_s.append(time.perf_counter() - began)
        return held_s

    def copy() -> float:
        return seconds(lambda: [to.copy_(tensor) for to, tensor in zip(copies, words, strict=True)])

    held()
    raw = interleaved(2 * setup.repeats, held=held, copy=copy)
    gigabytes = sum(tensor.nbytes for tensor in words) / 1e9
    yield ratio(
        "A delta in the background holds the trainer / one copy", raw, "held", "copy", at_most=3
    )
    yield Figure("Weights read while it is held", "GB/s", [gigabytes / s for s in raw["held"]])
    yield Figure("Until the version is on disk", "s", whole_s[1:])
