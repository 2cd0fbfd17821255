"""The witness gap that rounding alone gives, beside those of wrong weights."""

import copy
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from extras.benchmarks import rivals
from extras.benchmarks.measure import Figure, Setup
from rollout_client import RolloutClient, mismatch, spawn_worker, to_tensors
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
            torch.tensor(record_witness(m, tokenizer, None, str(spool)).logprobs)
            for m in (model, other)
        )
        return [float((ours - theirs).abs().mean())]

    train(1)
    yield Figure("Witness gap, one step of 1e-6 behind", "nats", gap_to(before))
    train(19)
    yield Figure("Witness gap, 20 steps of 1e-6 behind", "nats", gap_to(before))
    before.model.layers[5].load_state_dict(before.model.layers[6].state_dict())
    yield Figure("Witness gap, one layer wrong", "nats", gap_to(before))
    settings = {"python": setup.python, "env": rivals.ENV, "gpu_mem_util": rivals.MEMORY_SHARE}
    client = RolloutClient(spool)
    chat = [{"role": "user", "content": "Tell me a story about a fruit."}]
    draw = {"max_tokens": 64, "n_samples_per_prompt": 8, "ignore_eos": True, "seed": 0}
    engines = {dtype: {"dtype": dtype} for dtype in ("float32", "float16", "bfloat16")}
    engines["FP8"] = {"dtype": "bfloat16", "quantization": "fp8_per_channel"}
    for name, precision in engines.items():
        with spawn_worker(spool, engine="vllm", witness_limit=100, **precision, **settings):
            weights = client.publish(model, tokenizer, dtype=precision["dtype"], keep=1)
            result = client.generate([chat], weights_dir=weights, **draw)
            weights = client.publish(before, tokenizer, dtype=precision["dtype"], keep=1)
            probe = record_witness(model, tokenizer, None, str(spool))
            wrong = client.score([probe.token_ids[:1]], [probe.token_ids[1:]], weights_dir=weights)
        gap = (torch.tensor(wrong.logprobs[0][0]) - torch.tensor(probe.logprobs)).abs().mean()
        yield Figure(f"Witness gap, vLLM in {name}", "nats", [result.witness_gap])
        yield Figure(f"Witness gap, vLLM in {name}, one layer wrong", "nats", [float(gap)])
        yield Figure(f"KL from the trainer, vLLM in {name}", "nats", [_kl(result, model)])


@torch.no_grad()
def _kl(result, model) -> float:
    batch = to_tensors(result)
    logits = model(batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
    ours = logits.log_softmax(2).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    return mismatch(batch.logprobs[:, 1:], ours, batch.completion_mask[:, 1:]).kl
