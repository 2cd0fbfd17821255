"""The witness gap that rounding alone gives, beside those of wrong weights."""

import copy
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from extras.benchmarks import rivals
from extras.benchmarks.measure import Figure, Setup
from rollout_client import RolloutClient, spawn_worker
from rollout_client.publishing.witness import record_witness


def witness(setup: Setup) -> Iterator[Figure]:
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32)
    tokenizer, spool = AutoTokenizer.from_pretrained(setup.model), setup.scratch / "witness"
    before, ids = copy.deepcopy(model), torch.tensor([tokenizer.encode("Mango is a fruit. " * 4)])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()

    def gap_to(other: torch.nn.Module) -> list[float]:
        ours, theirs = (
            torch.tensor(record_witness(m, tokenizer, None).logprobs) for m in (model, other)
        )
        return [float((ours - theirs).abs().mean())]

    train(1)
    yield Figure("Witness gap, one step of 1e-6 behind", "nats", gap_to(before))
    train(19)
    yield Figure("Witness gap, 20 steps of 1e-6 behind", "nats", gap_to(before))
    before.model.layers[5] = before.model.layers[6]
    yield Figure("Witness gap, one layer wrong", "nats", gap_to(before))
    settings = {"python": setup.python, "env": rivals.ENV, "gpu_mem_util": rivals.MEMORY_SHARE}
    client = RolloutClient(spool)
    for dtype in "float32", "float16", "bfloat16":
        with spawn_worker(spool, engine="vllm", dtype=dtype, witness_limit=100, **settings):
            weights = client.publish(model, tokenizer, dtype=dtype, keep=1)
            gap = client.generate(["a"], weights_dir=weights, max_tokens=1).witness_gap
        yield Figure(f"Witness gap, vLLM in {dtype}", "nats", [gap])
