"""GRPO on an unmodified agent, through the gateway. Prints a line of JSON for each step."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import torch
import typer
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

import memory_agent
from rollout_client import RolloutClient, mismatch, spawn_worker, to_tensors
from rollout_client.gateway import Gateway
from sums import DEVICE, GROUP, MODEL, WORKER


def rollout(gateway, word):
    with gateway.session() as session:
        with OpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            reward = memory_agent.run(client, word)
        return reward, session.episodes()


def update(model, optimizer, rollouts):
    rewards = torch.tensor([reward for reward, _ in rollouts]).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    # A rollout whose history forked has several episodes, which share its advantage.
    advantages = advantages.flatten().repeat_interleave(torch.tensor([len(e) for _, e in rollouts]))
    batch = to_tensors([episode for _, episodes in rollouts for episode in episodes])
    ids, mask = batch.input_ids.to(DEVICE), batch.completion_mask[:, 1:].to(DEVICE)
    logprobs = model(ids[:, :-1]).logits.log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    report = mismatch(batch.logprobs[:, 1:].to(DEVICE), logprobs, mask)
    loss = -(report.weights * advantages[:, None].to(DEVICE) * logprobs).sum() / mask.sum()
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return {"reward": float(rewards.mean()), "kl": report.kl}


def main(
    spool: str = "runs/agent",
    model_name: str = MODEL,
    python: str | None = None,
    steps: int = 12,
    prompts: int = 2,
    learning_rate: float = 3e-5,
):
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    client = RolloutClient(spool)
    with (
        spawn_worker(spool, python=python, **WORKER),
        Gateway(client, weights_dir=client.publish(model, tokenizer)) as gateway,
        ThreadPoolExecutor(prompts * GROUP) as agents,
    ):
        for step in range(steps):
            words = random.Random(step).sample(memory_agent.WORDS.split(), prompts)
            tasks = [word for word in words for _ in range(GROUP)]
            rollouts = list(agents.map(lambda word: rollout(gateway, word), tasks))
            print(json.dumps({"step": step} | update(model, optimizer, rollouts)), flush=True)
            gateway.weights_dir = client.publish(model, tokenizer)


typer.run(main)
