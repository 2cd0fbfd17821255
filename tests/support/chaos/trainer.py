"""The trainer of a chaos run with `--stream`. Started again, it goes on from its last checkpoint.

    python -m tests.support.chaos.trainer SPOOL PROMPTS [agents]

It exits with an error if a token is past the bound, from abandoned weights, or not the seed's own,
if an agent's episode disagrees with its environment, or if the record is not what it trained on.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

from rollout_client import RolloutClient
from rollout_worker.supervisor.jobs.job import sequence_seed
from tests.support import scripted
from tests.support.chaos import agent
from tests.support.trainers.learner import Learner
from tests.support.trainers.records import tasks_in

GROUPS_PER_STEP, MAX_STALENESS, SAVE_EVERY = 4, 2, 3


def read_checkpoint(root: str) -> dict | None:
    path = Path(root, "trainer/checkpoint.json")
    return json.loads(path.read_text()) if path.exists() else None


def write_checkpoint(root: str, checkpoint: dict) -> None:
    Path(root, "trainer/new.json").write_text(json.dumps(checkpoint))
    os.replace(f"{root}/trainer/new.json", f"{root}/trainer/checkpoint.json")


def check_tokens(group, length: int) -> None:
    seeds = (sequence_seed(group.result.seed, 0, sample) for sample in range(2))
    whole = [scripted.tokens_for(seed, length) for seed in seeds]
    assert group.result.completions == [whole], f"prompt {group.index} is corrupt"


def main(root: str, count: int, *, agents: bool) -> None:
    client, folder = RolloutClient(root, worker_wait_s=math.inf), Path(root, "trainer")
    learner = Learner(client, folder, read_checkpoint(root), padding=100_000)
    prompts = [[32 if number % 9 else 200, 0] for number in range(count)]
    options = {"groups_per_step": GROUPS_PER_STEP, "max_staleness": MAX_STALENESS}
    if agents:
        prompts, options = list(range(count)), options | {"agent": agent.PLAY, "group_size": 2}
    else:
        options |= {"n_samples_per_prompt": 2}
    with learner.stream(prompts, max_tokens=200, log=folder / "log", **options) as stream:
        while True:
            groups = learner.train(stream, timeout=180, delta=True, full_every=5)
            assert not stream.failures, stream.failures
            for group in groups:
                if agents:
                    agent.check(group, f"{root}/ledger")
                else:
                    check_tokens(group, prompts[group.index][0])
            time.sleep(0.05)
            if learner.step % SAVE_EVERY == 0 or not groups:
                write_checkpoint(root, learner.checkpoint(stream))
                assert tasks_in(folder / "log") == learner.trained
            if not groups:
                return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), agents="agents" in sys.argv[3:])
