"""What a stream gains over whole batches in turn, and what one of its steps costs."""

import itertools
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from extras.benchmarks.fleet import SimulatedFleet
from extras.benchmarks.measure import REPO, Figure, Setup, seconds
from rollout_client import RolloutClient, spawn_worker
from rollout_spool.checkpoints.history import REMEMBERED
from tests.support import scripted
from tests.support.nfs_rig import Rig

BOUNDS = 0, 1, 2, 3, 4, 6, 8
GAIN = "Stream / whole batches in turn, max_staleness={}"
STEPS, GROUPS, TRAINING_S = 16, 32, 1.0
_GROUP = {"n_samples_per_prompt": 8, "max_tokens": 1200, "return_text": False}


def publish(client: RolloutClient, step: int) -> object:
    return client.publish(scripted.save(Path(client.spool, "trainer"), step + 1), step=step)


def _run_s(setup: Setup, max_staleness: int | None) -> float:
    """Lengths are lognormal, with mu 5 and sigma 0.9. None stands for whole batches in turn."""
    dice = random.Random(0)
    prompts = [
        [round(math.exp(5)), 90, *dice.choices(range(50_000), k=126)] for _ in range(STEPS * GROUPS)
    ]

    def train(draw: Callable[[int, object], object]) -> None:
        for step in range(STEPS):
            draw(step, publish(client, step))
            time.sleep(TRAINING_S)

    def batch(step: int, weights: object) -> object:
        rows = prompts[step * GROUPS : (step + 1) * GROUPS]
        return client.generate(rows, weights_dir=weights, seed=step, **_GROUP)

    with SimulatedFleet(setup) as fleet:
        client = fleet.client
        for _ in range(4):
            fleet.start()
        if max_staleness is None:
            return seconds(lambda: train(batch))
        settings = {"name": "bench", "groups_per_step": GROUPS, "max_staleness": max_staleness}
        with client.stream(prompts, seed=0, **settings, **_GROUP) as stream:
            return seconds(lambda: train(lambda *_: stream.take()))


def stream_gain(setup: Setup) -> Iterator[Figure]:
    in_turn = _run_s(setup, None)
    yield Figure("Whole batches in turn", "s", [in_turn])
    for bound in BOUNDS:
        target = 2.4 if bound == 4 else None
        yield Figure(GAIN.format(bound), "x", [in_turn / _run_s(setup, bound)], at_least=target)


def _calls_here() -> float:
    return int(Path("/proc/net/rpc/nfs").read_text().split("rpc ")[1].split()[0])


def step_costs(root: str, first_step: int, on_nfs: bool, steps: int = 5) -> list[float]:
    """The trainer's processor time or NFS calls for a step, with 2,000 groups in flight.

    The run is brought to `first_step` without sampling: its prompts are passed over, and as many
    steps are published as a run remembers.
    """
    client, meter = (
        RolloutClient(root, worker_wait_s=math.inf),
        _calls_here if on_nfs else time.process_time,
    )
    prompts, settings = (
        (f"prompt {n}" for n in itertools.count()),
        {"groups_per_step": 50, "max_staleness": 39},
    )
    for step in range(max(0, first_step - REMEMBERED), first_step):
        publish(client, step)
    with client.stream(prompts, name="cost", max_tokens=16, **settings) as stream:
        for _ in range(first_step * 50):
            stream._position.close(stream._position.advance().index)
        costs = []
        for step in range(first_step, first_step + 2 + steps):
            before = meter()
            publish(client, step), stream.take(), stream.state_dict()
            costs.append(meter() - before)
            while Path(root, "requests").exists() and any(Path(root, "requests").iterdir()):
                time.sleep(0.5)  # the trainer trains
    return costs[2:]  # the first fills the stream, and the second reads what that brought


def stream_step(setup: Setup) -> Iterator[Figure]:
    for step in 10, 10_000:
        root, env = f"{setup.scratch}/step{step}", {"PYTHONPATH": str(REPO)}
        with spawn_worker(root, engine=scripted.NAME, env=env):
            costs = [1000 * cost for cost in step_costs(root, step, on_nfs=False)]
        yield Figure(f"The trainer's processor time for step {step:,}", "ms", costs)


def stream_step_nfs(setup: Setup) -> Iterator[Figure]:
    with Rig(setup.scratch / "rig", client_memory_mb=1024) as rig:
        for step in 10, 10_000:
            flags = [f"--engine={scripted.NAME}", f"--spool={rig.export}/step{step}"]
            rig.server.spawn(
                [sys.executable, "-m", "rollout_worker", *flags], {"PYTHONPATH": str(REPO)}
            )
            root = f"{rig.a.mount('4.2')}/step{step}"
            calls = rig.a.call(step_costs, root, step, True, 3, timeout=1200)
            yield Figure(f"The trainer's NFS calls for step {step:,}", "", calls)
