"""The examples' task, and their GRPO step. The reward: the reply's last number is the sum."""

import random
import re

import torch

from rollout_client import mismatch, to_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, MAX_TOKENS = 8, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Most CPUs only emulate bfloat16, slowly.
WORKER = {"gpu_mem_util": 0.3, "dtype": "bfloat16" if DEVICE == "cuda" else "float32"}

_pairs = [(a, b) for a in range(1, 21) for b in range(a, 21)]
random.Random(0).shuffle(_pairs)
HELD_OUT, TRAIN = _pairs[:64], _pairs[64:]


def prompt(pair):
    return "<|im_start|>user\nWhat is {}+{}?<|im_end|>\n<|im_start|>assistant\n".format(*pair)


def reward(pair, text):
    return float(re.findall(r"\d+", text)[-1:] == [str(sum(pair))])


def rewards(pairs, results):
    rows = zip(pairs, [texts for result in results for texts in result.texts], strict=True)
    return torch.tensor([[reward(pair, text) for text in texts] for pair, texts in rows])


def grpo_step(model, optimizer, pairs, results):
    """One update from one batch of groups. Returns the mean reward and the mismatch."""
    scores = rewards(pairs, results)
    advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
    batch = to_tensors(results)
    start = int(batch.completion_mask.argmax(1).min())  # no logits are needed before this
    ids, sampled, mask = (
        tensor[:, start:].to(model.device)
        for tensor in (batch.input_ids, batch.logprobs, batch.completion_mask)
    )
    logits = model(batch.input_ids[:, :-1].to(model.device), logits_to_keep=ids.shape[1]).logits
    logprobs = logits.log_softmax(2).gather(2, ids[..., None])[..., 0]
    # The sampler may be steps behind, or round differently. Truncated ratios correct for both.
    report = mismatch(sampled, logprobs, mask)
    loss = -(report.weights * advantages.reshape(-1, 1).to(model.device) * logprobs).sum()
    optimizer.zero_grad()
    (loss / mask.sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return float(scores.mean()), report
