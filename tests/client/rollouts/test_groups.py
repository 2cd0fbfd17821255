"""Agents in a stream, when nothing goes wrong."""

import asyncio
import copy
import functools
import resource
import threading

import pytest

from rollout_client import RequestError
from tests.support.harness import until
from tests.support.trainers.agents import begun, journals, prompts_drawn, three_turns, wait_for
from tests.support.trainers.learner import Learner, all_groups, numbered


@pytest.fixture
def learner(site):
    site.worker()
    return Learner(site.client, site.folder)


def test_each_task_gets_a_group_of_exact_episodes(site, learner):
    groups = all_groups(learner, numbered(7), agent=three_turns, group_size=3)
    assert [group.task for group in groups] == numbered(7)
    for group in groups:
        assert (group.rewards, group.result) == ([0, 1, 2], None)
        for rollout in group.rollouts:
            [episode] = rollout.episodes
            assert rollout.info == {"tokens": episode.token_ids}
            assert episode.mask == [0] * 8 + [1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1]
            assert [learner.values[turn.step] for turn in episode.turns] == [
                -episode.logprobs[turn.start] for turn in episode.turns
            ]
    assert len({tuple(r.episodes[0].token_ids[8:]) for g in groups for r in g.rollouts}) == 21
    assert site.files() == site.files("streams") == []


def plain(task, rollout):
    assert threading.current_thread() is not threading.main_thread()
    result = rollout.sample(episode := begun(task), max_tokens=5)
    assert result.completions == [[episode.token_ids[-5:]]]
    return rollout.record(len, task) + rollout.record(asyncio.sleep, 0, result=0.5)


async def with_a_bonus(task, rollout, bonus):
    await rollout.sample(begun(task))
    return await rollout.record(len, task) + bonus


class Callable:
    async def __call__(self, task, rollout):
        return await with_a_bonus(task, rollout, 0.5)


@pytest.mark.parametrize(
    "agent",
    [
        plain,
        functools.partial(with_a_bonus, bonus=0.5),
        lambda task, rollout: with_a_bonus(task, rollout, 0.5),
        lambda task, rollout: asyncio.run(with_a_bonus(task, rollout, 0.5)),
        Callable(),
    ],
)
def test_any_kind_of_function_is_an_agent(learner, agent):
    groups = all_groups(learner, numbered(2), agent=agent)
    assert [group.rewards for group in groups] == [[8.5], [8.5]]


def test_rollouts_go_on_while_the_trainer_trains(site, learner):
    ended = []

    async def agent(task, rollout):
        if task != "prompt 0":
            await wait_for(site.gate)
        reward = await three_turns(task, rollout)
        ended.append(task)
        return reward

    with learner.stream(numbered(9), agent=agent, groups_per_step=1) as stream:
        learner.train(stream)
        site.gate.touch()
        until(lambda: len(ended) == 3)


def test_a_long_rollout_is_waited_for_and_never_dropped(site, learner):
    async def agent(task, rollout):
        await rollout.sample(begun(task))
        if task == "prompt 0":
            await wait_for(site.gate)
        return 1

    with learner.stream(numbered(20), agent=agent) as stream:
        learner.train(stream, 2)
        learner.publish()
        with pytest.raises(TimeoutError, match="still running"):
            stream.take(timeout=0.3)
        site.gate.touch()
        assert 0 in [group.index for group in learner.learn(stream.take(60))]
    assert prompts_drawn(site).count("prompt 0") == 1


def test_an_episode_that_forks_trains_each_token_once(learner):
    async def agent(task, rollout):
        await rollout.sample(trunk := begun(task))
        trunk.add_tokens([7])
        await asyncio.gather(*(rollout.sample(copy.deepcopy(trunk)) for _ in range(2)))
        await rollout.sample(begun("another"))
        return 1

    [group] = all_groups(learner, ["task"], agent=agent)
    left, right, other = group.rollouts[0].episodes
    assert left.token_ids[:8] == right.token_ids[:8] and left.token_ids != right.token_ids
    assert [sum(episode.mask) for episode in (left, right, other)] == [6, 3, 3]


def test_each_rollout_has_its_own_copy_of_the_task(learner):
    def agent(task, rollout):
        task["messages"].append(rollout.index)
        return len(task["messages"])

    [group] = all_groups(learner, [task := {"messages": []}], agent=agent, group_size=3)
    assert (group.rewards, group.task) == ([1, 1, 1], {"messages": []})
    assert group.task is task


def test_keep_if_drops_groups_by_their_rewards(learner):
    async def agent(task, rollout):
        await rollout.sample(begun("hello"))
        return rollout.index * (task % 2)

    options = {"agent": agent, "group_size": 2, "keep_if": lambda g: len(set(g.rewards)) > 1}
    assert [group.task for group in all_groups(learner, range(8), **options)] == [1, 3, 5, 7]


def test_a_groups_turns_go_to_one_worker(site, learner):
    """Two idle workers may claim first turns at the same instant, so one rollout goes ahead."""
    site.worker()
    has_a_worker = {task: asyncio.Event() for task in numbered(6)}

    async def agent(task, rollout):
        episode, served_by = begun(task), set()
        if rollout.index:
            await has_a_worker[task].wait()
        for _ in range(3):
            served_by.add((await rollout.sample(episode)).provenance[0].worker_id)
            has_a_worker[task].set()
        return {"reward": 0, "workers": sorted(served_by)}

    groups = all_groups(learner, numbered(6), agent=agent, group_size=4, groups_per_step=1)
    workers = [{w for rollout in g.rollouts for w in rollout.info["workers"]} for g in groups]
    assert sum(len(each) == 1 for each in workers) >= 5


@pytest.mark.parametrize("forks", [False, True])
def test_a_journal_holds_each_token_once_at_under_twenty_bytes(site, learner, forks):
    lengths = []

    async def agent(task, rollout):
        episode = begun(task)
        for turn in range(60):
            await rollout.sample(episode, max_tokens=20)
            if forks:  # as a template does that drops the last turn's reasoning
                tokens, episode = episode.token_ids[:-1], begun("")
                episode.add_tokens(tokens)
            episode.add_tokens(range(1000 * turn % 49000, 1000 * turn % 49000 + 10))
        lengths.append(len(episode.token_ids))
        return 1

    with learner.stream(["task"], agent=agent) as stream:
        learner.train(stream)
        [journal] = journals(site)
        assert journal.stat().st_size < 20 * lengths[0]


@pytest.mark.slow
def test_many_more_rollouts_than_descriptors_all_end(learner):
    limits, started = resource.getrlimit(resource.RLIMIT_NOFILE), []

    async def agent(task, rollout):
        await rollout.sample(episode := begun(task))
        started.append(task)
        while len(started) < 1200:
            await asyncio.sleep(0.2)
        await rollout.sample(episode)
        return 1

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        groups = all_groups(learner, numbered(150), agent=agent, group_size=8, groups_per_step=150)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sum(sum(group.rewards) for group in groups) == 1200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"agent": 3}, "must be a function"),
        ({"agent": plain, "reward": plain}, "returns its own reward"),
        ({"agent": plain, "group_size": 0}, "`group_size` must be"),
        ({"agent": plain, "min_group_size": 2}, "more than `group_size`"),
        ({"agent": plain, "retries": -1}, "`retries` must be"),
        ({"agent": plain, "rollout_timeout_s": 0}, "above 0"),
        ({"agent": plain, "n_samples_per_prompt": 4}, "`group_size` sets"),
        ({"agent": plain, "temperature": -1}, "temperature"),
        ({"retries": 1}, "no meaning without"),
        ({"max_tokens": None}, "give `max_tokens`"),
        ({"group_size": 2, "n_samples_per_prompt": 3}, "differ"),
    ],
)
def test_a_mistake_in_the_arguments_shows_at_once(site, options, cause):
    with pytest.raises(RequestError, match=cause):
        Learner(site.client, site.folder).stream(["task"], **options)
