"""TRL's GRPO through a worker: one import changed, one argument added."""

import typer
from datasets import Dataset
from trl import GRPOConfig

from rollout_client import spawn_worker
from rollout_client.trl import GRPOTrainer
from sums import DEVICE, GROUP, MAX_TOKENS, MODEL, TRAIN, WORKER, prompt, reward


def is_the_sum(completions, pair, **_):
    return list(map(reward, pair, completions))


def main(spool: str = "runs/trl", model_name: str = MODEL, steps: int = 30, prompts: int = 6):
    config = GRPOConfig(
        f"{spool}-output",
        max_steps=steps,
        learning_rate=2e-5,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP * prompts,
        max_completion_length=MAX_TOKENS,
        logging_steps=1,
        use_cpu=DEVICE == "cpu",
        bf16=False,
    )
    data = Dataset.from_list([{"prompt": prompt(pair), "pair": pair} for pair in TRAIN])
    with spawn_worker(spool, **WORKER):
        GRPOTrainer(model_name, is_the_sum, config, data, spool=spool).train()


typer.run(main)
