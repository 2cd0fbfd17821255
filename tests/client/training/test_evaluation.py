"""`client.evaluate`."""

import math
import os
import subprocess
import sys

import pytest

from rollout_client import AgentError, RequestError, RolloutClient, WeightsError
from rollout_client.core import explainer
from tests.support import scripted
from tests.support.harness import REPO, until
from tests.support.trainers.agents import begun, prompts_drawn, three_turns, wait_for
from tests.support.trainers.learner import Learner, numbered


def values(groups):
    episodes = [episode for g in groups for rollout in g.rollouts for episode in rollout.episodes]
    return {-logprob for episode in episodes for logprob in episode.logprobs if logprob}


@pytest.mark.parametrize("maker", [{}, {"reward": lambda *_: [1, 2]}, {"agent": three_turns}])
def test_each_task_gets_its_group_in_order(site, maker):
    site.worker()
    tasks, options = ["slow 0.2", *numbered(5)], {"group_size": 2, "max_tokens": 3}
    tasks = tasks[1:] if "agent" in maker else tasks
    groups = site.client.evaluate(tasks, weights_dir=site.b, name="e", **options, **maker).result(
        60
    )
    assert [(group.task, len(group.rollouts)) for group in groups] == [(task, 2) for task in tasks]
    assert values(groups) == {2}
    assert site.files() == site.files("streams") == []


def test_its_weights_outlast_training_pruning_and_a_rollback(site):
    site.worker()

    async def agent(task, rollout):
        await rollout.sample(episode := begun(task))
        await wait_for(site.gate)
        await rollout.sample(episode)
        return 1

    learner = Learner(site.client, site.folder)
    with learner.stream(numbered(20)) as stream:
        learner.train(stream, keep=1)
        weights, value = learner.publish(keep=1), learner.values[-1]
        future = site.client.evaluate(
            numbered(3), weights_dir=weights, name="e", agent=agent, max_tokens=3
        )
        learner.train(stream, 4, keep=1)
    site.client.publish(site.b, step=0, keep=1)
    site.gate.touch()
    assert values(future.result(60)) == {value}
    site.client.publish(site.b, step=1, keep=1)
    assert not os.path.exists(weights)


KILLED = """
import sys, time
from rollout_client import RolloutClient
spool, weights, *tasks = sys.argv[1:]
RolloutClient(spool).evaluate(tasks, weights_dir=weights, name="e", max_tokens=3).result()
"""


@pytest.mark.parametrize(("value", "drawn"), [(1, 3), (5, 6)])
def test_a_restart_goes_on_with_it_only_for_the_same_weights(site, value, drawn):
    site.worker()
    tasks, weights = ["a", "b", site.gated], site.client.publish(site.a, step=0)
    command = [sys.executable, "-c", KILLED, site.root, weights, *tasks]
    with subprocess.Popen(command, cwd=REPO) as trainer:
        until(lambda: len(prompts_drawn(site)) == 3)
        trainer.kill()
    site.gate.touch()
    weights = site.client.publish(scripted.save(site.folder / "restored", value), step=0)
    groups = site.client.evaluate(tasks, weights_dir=weights, name="e", max_tokens=3).result(60)
    assert (values(groups), len(prompts_drawn(site))) == ({value}, drawn)


def test_a_bad_task_has_its_error_and_an_outage_fails_the_future(site):
    site.worker()
    options = {"weights_dir": site.a, "name": "e", "retries": 0}
    good, bad = site.client.evaluate([1, 0], agent=lambda task, _: 1 / task, **options).result(60)
    assert (good.rewards, good.error, bad.rewards, bad.error.code) == (
        [1],
        None,
        [],
        "agent_failed",
    )
    with pytest.raises(AgentError, match="no task succeeds"):
        site.client.evaluate([0, 0], agent=lambda task, _: 1 / task, **options).result(60)


def test_a_mistake_shows_at_once(site):
    with pytest.raises(RequestError, match="can't `follow`"):
        site.client.evaluate(["a"], weights_dir=site.a, name="e", max_tokens=3, follow=True)
    with pytest.raises(WeightsError, match="does not exist"):
        site.client.evaluate(["a"], weights_dir=site.folder / "no", name="e", max_tokens=3)


def test_an_agent_cannot_follow_the_run_away_from_its_weights(site):
    site.worker()
    weights = site.client.publish(site.b)
    site.client.publish(site.a)

    async def agent(task, rollout):
        await rollout.sample(begun(task), follow=True)
        return 1

    options = {"name": "e", "agent": agent, "max_tokens": 3, "retries": 0}
    with pytest.raises(AgentError, match="can't `follow`"):
        site.client.evaluate(["task"], weights_dir=weights, **options).result(60)


@pytest.mark.parametrize("maker", [{}, {"reward": lambda *_: [1]}, {"agent": three_turns}])
def test_cancelling_ends_it_though_no_group_ever_finishes(site, maker, monkeypatch):
    monkeypatch.setattr(explainer, "REVIEW_AFTER_S", 0.1)
    client = RolloutClient(site.spool.root, worker_wait_s=math.inf)
    future = client.evaluate(numbered(3), weights_dir=site.b, name="e", max_tokens=3, **maker)
    until(lambda: len(site.files("requests")) == 3)
    assert future.cancel()
    until(lambda: site.files() == site.files("streams") == [])
