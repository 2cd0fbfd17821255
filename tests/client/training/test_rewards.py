"""Rows as tasks, and `reward`."""

import asyncio
import math
import multiprocessing
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import repeat

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset

from rollout_client import AgentError
from tests.support.harness import until
from tests.support.trainers.agents import journals, prompts_drawn, under_an_alarm
from tests.support.trainers.learner import Crash, Learner, all_groups, restarted

ROWS = [{"prompt": f"prompt {number}", "answer": number} for number in range(8)]


@pytest.fixture
def learner(site):
    site.worker()
    return Learner(site.client, site.folder)


def by_first_token(task, result):
    return [task["answer"] + tokens[0] for tokens in result.completions[0]]


async def as_a_coroutine(task, result):
    await asyncio.sleep(0)
    return np.array(by_first_token(task, result))


@pytest.mark.parametrize(
    ("form", "reward"),
    [(list, by_first_token), (Dataset.from_list, as_a_coroutine), (pd.DataFrame, by_first_token)],
)
def test_each_sample_of_each_row_gets_its_reward(site, learner, form, reward):
    groups = all_groups(learner, form(ROWS), reward=reward, group_size=3)
    assert [group.task for group in groups] == ROWS
    for group in groups:
        assert group.rewards == by_first_token(group.task, group.result)
        assert [each.reward for each in group.rollouts] == group.rewards
        sampled = [each.episodes[0].token_ids[-3:] for each in group.rollouts]
        assert sampled == group.result.completions[0]
    assert site.files() == site.files("streams") == []


def test_a_row_needs_a_prompt_and_no_reward(learner):
    with learner.stream([ROWS[0], {"question": "?"}, ROWS[1]]) as stream:
        assert [(g.index, g.rewards) for g in learner.train(stream)] == [(0, None), (2, None)]
        assert "no 'prompt', only 'question'" in str(stream.failures[1])


def test_rewards_run_side_by_side_while_the_trainer_trains(site, learner):
    together, graded = threading.Barrier(2), []

    def reward(task, result):
        if task == site.gated:
            together.wait(30)
        graded.append(task)
        return [1]

    tasks = ["first", site.gated, site.gated]
    with learner.stream(tasks, reward=reward, groups_per_step=1) as stream:
        learner.train(stream)
        site.gate.touch()
        until(lambda: len(graded) == 3)


def test_a_reward_is_kept_for_a_restart_unless_its_function_is_another(site, learner):
    calls = Counter()

    def counted(task, result):
        calls[task["answer"]] += 1
        return [calls[task["answer"]]]

    def first_life(learner, reward):
        with pytest.raises(Crash), learner.stream(ROWS[:6], reward=reward) as stream:
            checkpoint = learner.checkpoint(stream)
            groups = learner.train(stream)
            until(lambda: len(journals(site)) == 6)
            raise Crash
        return checkpoint, groups

    checkpoint, _ = first_life(learner, counted)
    _, groups = first_life(restarted(site, checkpoint), counted)
    assert [group.rewards for group in groups] == [[1], [1]] and set(calls.values()) == {1}
    groups = all_groups(restarted(site, checkpoint), ROWS[:6], reward=by_first_token)
    assert all(group.rewards == by_first_token(group.task, group.result) for group in groups)
    assert len(prompts_drawn(site)) == 6


@pytest.mark.parametrize("bad", [1 / 2, [1], [1, None], [1, math.nan], ZeroDivisionError])
def test_a_reward_that_fails_is_never_a_zero(site, learner, bad):
    def reward(task, result):
        if task["answer"] != 3:
            return [1, 2]
        return 1 / 0 if bad is ZeroDivisionError else bad

    failures = {}
    with learner.stream(ROWS, reward=reward, group_size=2, retries=0) as stream:
        while groups := learner.train(stream):
            assert all(group.rewards == [1, 2] for group in groups)
            failures |= stream.failures
        failures |= stream.failures
    assert (list(failures), len(learner.trained)) == ([3], 7)
    assert len(prompts_drawn(site)) == 16 and site.files() == []


def test_a_verifier_that_is_down_uses_up_no_task_and_loses_no_sample(site, learner):
    is_up = threading.Event()

    def reward(task, result):
        return [1 / is_up.is_set()]

    with learner.stream(ROWS, reward=reward, retries=0) as stream:
        with pytest.raises(AgentError, match="none of them is used up"):
            learner.train(stream)
        is_up.set()
        while learner.train(stream):
            assert not stream.failures
    assert sorted(learner.trained) == list(range(8))
    assert len(prompts_drawn(site)) <= 10  # two were beyond the bound, to show the outage


def test_a_prompt_that_fails_gets_no_reward(learner):
    options = {"reward": lambda task, result: [1], "max_staleness": 0}  # so "b" waits for room
    with learner.stream(["a", [10**6], "b"], **options) as stream:
        assert [group.index for group in learner.train(stream)] == [0, 2]
        assert stream.failures[1].code == "invalid_prompt"


def test_a_bad_last_reward_ends_a_restarted_stream_too(site, learner):
    def reward(task, result):
        return [1 / (2 - task["answer"])]

    options = {"reward": reward, "max_staleness": 0, "retries": 0}
    with learner.stream(ROWS[:3], **options) as stream:
        learner.train(stream)
        checkpoint = learner.checkpoint(stream)
    with (learner := restarted(site, checkpoint)).stream(ROWS[:3], **options) as stream:
        assert (learner.train(stream), list(stream.failures)) == ([], [2])
    assert site.files() == []


def test_a_reward_with_other_settings_is_worked_out_again(site, learner):
    def scaled(task, result, by):
        return [by]

    with pytest.raises(Crash), learner.stream(ROWS, reward=partial(scaled, by=1)) as stream:
        checkpoint = learner.checkpoint(stream)
        learner.train(stream)
        raise Crash
    groups = all_groups(restarted(site, checkpoint), ROWS, reward=partial(scaled, by=2))
    assert [group.rewards for group in groups] == [[2]] * 8


@pytest.mark.slow
def test_a_verifier_that_needs_a_main_thread_runs_in_a_process_pool(learner):
    def in_place(row, result):
        return [under_an_alarm(row["answer"], text) for text in result.texts[0]]

    def pooled(row, result):
        return list(pool.map(under_an_alarm, repeat(row["answer"]), result.texts[0]))

    with (
        learner.stream(ROWS[:1], reward=in_place, retries=0) as stream,
        pytest.raises(AgentError, match="main thread"),
    ):
        learner.train(stream)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        groups = all_groups(learner, ROWS, reward=pooled)
    assert [group.index for group in groups if group.rewards == [1]] == [3]  # "3 tokens"
