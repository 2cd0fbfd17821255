"""Asynchronous GRPO that survives its trainer. Prints a line of JSON for each step.

Kill it at any instant and run it again: it goes on from its last checkpoint. With `--no-worker`,
start `rollout-worker` yourself, and that goes on sampling while the trainer is away.
"""

import itertools
import json
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_client import RolloutClient, spawn_worker
from sums import DEVICE, GROUP, MAX_TOKENS, MODEL, TRAIN, WORKER, grpo_step, prompt


def save(path, **checkpoint):
    """A kill leaves either the old checkpoint or the new one."""
    with open(f"{path}.new", "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def restore(path, model, optimizer):
    """Returns the step to go on from, and the stream's state."""
    if not path.exists():
        return 0, None
    checkpoint = torch.load(path, map_location="cpu")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return checkpoint["step"], checkpoint["stream"]


def main(
    spool: Path = Path("runs/grpo-async"),
    model_name: str = MODEL,
    python: str | None = None,
    worker: bool = True,
    steps: int = 30,
    prompts: int = 6,
    max_staleness: int = 1,
    save_every: int = 3,
):
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model.to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    client, checkpoint = RolloutClient(spool), Path(f"{spool}-checkpoint.pt")
    first_step, state = restore(checkpoint, model, optimizer)

    with (
        spawn_worker(spool, python=python, **WORKER) if worker else nullcontext(),
        client.stream(
            map(prompt, itertools.cycle(TRAIN)),
            name="train",
            groups_per_step=prompts,
            max_staleness=max_staleness,
            state=state,
            n_samples_per_prompt=GROUP,
            max_tokens=MAX_TOKENS,
            seed=0,
        ) as stream,
    ):
        for step in range(first_step, steps):
            weights = client.publish(model, tokenizer, step=step, dtype="bfloat16", delta=True)
            groups = stream.take()
            indexes, results = [g.index for g in groups], [g.result for g in groups]
            pairs = [TRAIN[index % len(TRAIN)] for index in indexes]
            reward, report = grpo_step(model, optimizer, pairs, results)
            line = {"step": step, "reward": reward, "kl": report.kl, "prompts": indexes}
            line["behind"] = step - min(span.step for r in results for span in r.sources())
            print(json.dumps(line | {"published": weights.kind}), flush=True)
            if (step + 1) % save_every == 0 or step + 1 == steps:
                states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(checkpoint, step=step + 1, stream=stream.state_dict(), **states)


typer.run(main)
