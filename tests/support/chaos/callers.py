"""The two kinds of load: single requests, and a stream whose trainer is killed too."""

import itertools
import math
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollout_client import CollectTimeoutError, RolloutClient, RolloutError
from rollout_worker.supervisor.jobs.job import sequence_seed
from tests.support import scripted
from tests.support.chaos import trainer as chaos_trainer
from tests.support.harness import REPO


def train(root: str, requests: int, seconds: float) -> dict[str, int]:
    """Spread the requests over `seconds`, on two checkpoints, and judge each result."""
    client, began = RolloutClient(root, worker_wait_s=math.inf), time.monotonic()
    weights = []
    for value in 1, 2:
        folder = scripted.save(f"{root}/trainer", value)
        (folder / "model.safetensors").write_bytes(b"%d" % value + bytes(100_000))
        weights.append(client.publish(folder, delta=True))
    resumed = []

    def one(number: int) -> str:
        time.sleep(max(0, began + seconds * number / requests - time.monotonic()))
        which, length = number // 50 % 2, 64 if number % 25 else 400
        try:
            result = client.generate(
                [[length, 0]],
                weights_dir=weights[which],
                max_tokens=length,
                seed=number,
                request_id=f"named-{number}" if number % 2 else None,
                timeout=180,
            )
        except CollectTimeoutError:
            return "lost"
        except RolloutError as error:
            return f"error {error.code}"
        tokens = scripted.tokens_for(sequence_seed(number, 0, 0), length)
        expected = [[tokens]], [[[-1.0 - which] * length]]
        resumed.append(bool(result.provenance[0].earlier_workers))
        return "correct" if (result.completions, result.logprobs) == expected else "corrupt"

    with ThreadPoolExecutor(128) as pool:
        outcomes = Counter(pool.map(one, range(requests)))
    return {**outcomes, "drawn by several workers": sum(resumed)}


def train_on_stream(
    host: Any, root: str, observer: Any, observed_root: str, prompts: int, seed: int, *flags: str
) -> dict[str, int]:
    """Start the trainer until it ends by itself, and count what became of the prompts and of it.

    Each life lasts until a random moment after its next checkpoint. One in three ends at a random
    moment after its start instead, so that restarts are cut short too.

    One life in five is given up, and the next starts a branch from the checkpoint before. Two lives
    later that branch is given up in turn, and the first line is restored.
    """
    dice, command = (
        random.Random(seed),
        [sys.executable, "-m", chaos_trainer.__name__, root, str(prompts), *flags],
    )

    def checkpoint() -> Any:
        return observer.call(chaos_trainer.read_checkpoint, observed_root)

    rollbacks, first_line = 0, None
    for kills in itertools.count():
        before, trainer = checkpoint(), host.spawn(command, {"PYTHONPATH": str(REPO)})
        while kills % 3 != 2 and checkpoint() == before and trainer.poll() is None:
            time.sleep(0.05)
        if kills != 1:  # or a short run could end before its first rollback
            time.sleep(dice.uniform(0, 1.5))
        trainer.signal(signal.SIGKILL)
        if (status := trainer.wait()) != -signal.SIGKILL:
            break
        if kills % 5 == 1:
            first_line = checkpoint()
        if kills % 5 in (1, 3):
            restored = before if kills % 5 == 1 else first_line
            rollbacks += restored != checkpoint()
            host.call(chaos_trainer.write_checkpoint, root, restored)
    if status:
        raise RuntimeError(f"the trainer failed: {trainer.output()}")
    times = Counter(checkpoint()["trained"])
    outcomes = ({0: "lost", 1: "correct"}.get(times[index], "repeated") for index in range(prompts))
    return {**Counter(outcomes), "trainers killed": kills, "rollbacks": rollbacks}
