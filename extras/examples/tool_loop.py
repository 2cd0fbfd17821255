"""Agents that call a tool over several turns, all at once, ending as one training batch."""

import asyncio
import re

import typer
from transformers import AutoTokenizer

from rollout_client import Episode, spawn_worker, to_tensors
from rollout_client.aio import AsyncRolloutClient
from sums import MODEL


def guess_checker(secret, text):
    """The tool. Returns None once the guess is right."""
    numbers = re.findall(r"\d+", text)
    if not numbers:
        return "Reply with a number."
    guess = int(numbers[-1])
    return None if guess == secret else "Higher." if guess < secret else "Lower."


async def play(client, tokenizer, weights, secret):
    question = {"role": "user", "content": "Guess my number, from 1 to 9."}
    episode = Episode.start(tokenizer, [question])
    for turn in range(3):
        result = await client.generate(
            [episode.token_ids], weights_dir=weights, max_tokens=16, session=episode.session
        )
        episode.add_sample(result)
        if (hint := guess_checker(secret, result.texts[0][0])) is None or turn == 2:
            break
        episode.add_messages(tokenizer, [{"role": "tool", "content": hint}])
    return episode


async def play_all(spool, weights):
    client, tokenizer = AsyncRolloutClient(spool), AutoTokenizer.from_pretrained(weights)
    episodes = await asyncio.gather(*(play(client, tokenizer, weights, n) for n in (2, 5, 7, 9)))
    print(ascii(tokenizer.decode(episodes[0].token_ids)))
    batch = to_tensors(episodes)
    print(f"batch {list(batch.input_ids.shape)}, {batch.completion_mask.sum()} tokens to train on")


def main(spool: str = "runs/tools", model_name: str = MODEL):
    with spawn_worker(spool):
        asyncio.run(play_all(spool, model_name))


typer.run(main)
