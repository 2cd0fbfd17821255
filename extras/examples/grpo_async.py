"""Asynchronous GRPO: workers sample while the trainer steps, and take new weights in flight."""

import json
import random
from collections import deque

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_client import ResultError, RolloutClient, spawn_worker
from sums import DEVICE, GROUP, MAX_TOKENS, MODEL, TRAIN, WORKER, grpo_step, prompt


def main(
    spool: str = "runs/grpo-async",
    model_name: str = MODEL,
    steps: int = 30,
    prompts: int = 6,
    ahead: int = 2,
    max_staleness: int = 3,
):
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model.to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    client, in_flight = RolloutClient(spool), deque()

    with spawn_worker(spool, **WORKER):
        publishing = client.publish_in_background(model, tokenizer, dtype="bfloat16", delta=True)
        for step in range(steps):
            weights = publishing.result()
            while len(in_flight) < min(ahead + 1, steps - step):
                pairs = random.sample(TRAIN, prompts)
                options = {"n_samples_per_prompt": GROUP, "max_tokens": MAX_TOKENS, "follow": True}
                request_id = client.submit(list(map(prompt, pairs)), weights_dir=weights, **options)
                in_flight.append((pairs, request_id))
            pairs, request_id = in_flight.popleft()
            try:
                result = client.collect(request_id, max_staleness=max_staleness)
            except ResultError as error:
                if error.code != "stale_result":
                    raise
                continue
            reward, report = grpo_step(model, optimizer, pairs, result)
            publishing = client.publish_in_background(
                model, tokenizer, dtype="bfloat16", delta=True
            )
            behind = weights.version - result.oldest_version
            print(json.dumps({"step": step, "reward": reward, "kl": report.kl, "behind": behind}))


typer.run(main)
