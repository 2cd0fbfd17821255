"""Agents and environments that fail, and fleets that are away."""

import asyncio
import errno
import math
import sys
import threading
from collections import Counter

import pytest

from rollout_client import AgentError, RequestError, WeightsError, WorkerError
from rollout_client.rollouts import time_limits
from rollout_spool.errors import DiskError
from rollout_spool.fs.files import Folder
from rollout_spool.fs.layout import Spool
from tests.support import scripted
from tests.support.harness import until
from tests.support.trainers.agents import begun, prompts_drawn, three_turns
from tests.support.trainers.learner import Crash, Learner, all_groups, numbered, restarted


@pytest.fixture
def learner(site):
    site.worker()
    return Learner(site.client, site.folder)


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """A pause of this whole process, as for garbage collection, costs a rollout just one tick."""
    monkeypatch.setattr(time_limits, "_LONGEST_TICK_S", time_limits._TICK_S)


def run(learner, tasks, **options):
    """The groups and the failures of a whole stream, by index."""
    groups, failures = {}, {}
    with learner.stream(tasks, **options) as stream:
        while True:
            taken = learner.train(stream)
            groups |= {group.index: group for group in taken}
            failures |= stream.failures
            if not taken:
                return groups, failures


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize("in_a_thread", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        *map(raising, [ValueError("no sandbox"), asyncio.CancelledError(), StopIteration()]),
        sys.exit,
        *(lambda value=value: value for value in [None, math.nan, math.inf, "1", {"score": 1}]),
        lambda: {"reward": 1, "box": object()},
    ],
)
def test_a_rollout_that_fails_is_tried_afresh_and_is_never_a_zero(learner, fault, in_a_thread):
    seeds = []

    def ending(rollout):
        seeds.append(rollout.seed)
        return fault() if len(seeds) == 1 else 0.5

    def plain(task, rollout):
        rollout.sample(begun(task))
        return ending(rollout)

    async def coroutine(task, rollout):
        await rollout.sample(begun(task))
        return ending(rollout)

    [group] = all_groups(learner, ["task"], agent=plain if in_a_thread else coroutine)
    assert group.rewards == [0.5]
    assert len(set(seeds)) == 2 and len(group.rollouts[0].episodes) == 1


@pytest.mark.parametrize("bad", [0, 2, 4])
@pytest.mark.parametrize("in_order", [False, True])
def test_a_bad_task_is_used_up_wherever_it_stands_and_the_user_sees_why(
    learner, caplog, bad, in_order
):
    async def agent(task, rollout):
        if task == bad:
            raise ValueError("no such image \x1b[2J")
        return task

    options = {"groups_per_step": 1, "max_staleness": 0, "in_order": in_order}
    groups, failures = run(learner, range(5), agent=agent, **options)
    assert sorted(groups) == [index for index in range(5) if index != bad]
    assert (list(failures), failures[bad].code) == ([bad], "agent_failed")
    assert "in agent" in failures[bad].detail
    assert caplog.text.count(", in agent\n") == 1 and "\x1b" not in caplog.text


def test_a_bad_last_task_ends_a_restarted_stream_too(site, learner):
    def agent(task, rollout):
        return 1 / (2 - task)

    with learner.stream(range(3), agent=agent, max_staleness=0) as stream:
        learner.train(stream)
        checkpoint = learner.checkpoint(stream)
    groups, failures = run(restarted(site, checkpoint), range(3), agent=agent, max_staleness=0)
    assert (groups, list(failures)) == ({}, [2])


def test_a_group_may_do_with_fewer_rollouts(learner):
    def agent(task, rollout):
        return 1 / (rollout.index >= task)

    groups, failures = run(learner, range(4), agent=agent, group_size=4, min_group_size=2)
    assert [[r.index for r in groups[i].rollouts] for i in range(3)] == [
        *([0, 1, 2, 3], [1, 2, 3], [2, 3])
    ]
    assert list(failures) == [3]


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_outage_that_fails_everything_uses_up_no_task(learner, steps_before):
    is_down = threading.Event()

    async def agent(task, rollout):
        if is_down.is_set():
            raise ConnectionError("the sandboxes are down")
        return await three_turns(task, rollout)

    with learner.stream(numbered(30), agent=agent, max_staleness=0, retries=0) as stream:
        steps_before and learner.train(stream, steps_before)
        is_down.set()
        for _ in range(3):
            with pytest.raises(AgentError, match=r"none of them is used up.*sandboxes") as caught:
                learner.train(stream)
            assert caught.value.code == "all_failed" and "in agent" in caught.value.detail
        is_down.clear()
        while learner.train(stream):
            assert not stream.failures
    assert sorted(learner.trained) == list(range(30))


async def sleeps():
    await asyncio.sleep(3600)


async def will_not_be_cancelled(release):
    while not release.is_set():
        try:
            await asyncio.sleep(0.05)
        except asyncio.CancelledError:
            continue


async def blocks(release):
    release.wait()


@pytest.mark.parametrize("how", ["sleeps", "stays", "blocks", "blocks in a subtask", "thread"])
def test_a_rollout_that_hangs_wedges_nothing(learner, caplog, how):
    release, tries = threading.Event(), Counter()

    def hangs(task):
        tries[task] += 1
        return task == "prompt 1" and tries[task] == 1

    def plain(task, rollout):
        if hangs(task):
            release.wait()
        return asyncio.run(three_turns(task, rollout))

    async def coroutine(task, rollout):
        if hangs(task):
            await {
                "sleeps": sleeps,
                "stays": lambda: will_not_be_cancelled(release),
                "blocks": lambda: blocks(release),
                "blocks in a subtask": lambda: asyncio.create_task(blocks(release)),
            }[how]()
        return await three_turns(task, rollout)

    options = {"agent": plain if how == "thread" else coroutine, "rollout_timeout_s": 0.5}
    with learner.stream(numbered(4), **options) as stream:
        try:
            while learner.train(stream):
                assert not stream.failures
        finally:
            release.set()
    assert sorted(learner.trained) == [0, 1, 2, 3]
    failed = [record.getMessage() for record in caplog.records if "failed" in record.msg]
    assert len(failed) == 1 and "task 1 failed: it took over 0.5 s" in failed[0]
    assert "test_failures.py" in failed[0]


def test_waiting_for_a_turn_is_not_on_the_clock(learner, caplog):
    async def agent(task, rollout):
        await rollout.sample(begun("slow 1"))
        return 1

    assert len(all_groups(learner, ["task"], agent=agent, rollout_timeout_s=0.5)) == 1
    assert "failed" not in caplog.text


def test_a_fleet_that_is_away_is_never_the_agents_to_see(site):
    runs, site.client._worker_wait_s = Counter(), 0.1

    async def agent(task, rollout):
        runs[task] += 1
        return await three_turns(task, rollout)

    learner = Learner(site.client, site.folder)
    with learner.stream(numbered(2), agent=agent, rollout_timeout_s=0.5) as stream:
        with pytest.raises(WorkerError, match="no worker serves"):
            learner.train(stream)
        site.worker()
        until(lambda: len(prompts_drawn(site)) == 6)
        assert len(learner.train(stream)) == 2
    assert set(runs.values()) == {1}


@pytest.mark.slow
def test_weights_that_cannot_be_loaded_raise_and_cost_no_rollout(site, learner):
    runs = []

    async def agent(task, rollout):
        runs.append(task)
        return await three_turns(task, rollout)

    with learner.stream(["task"], agent=agent) as stream:
        site.client.publish(scripted.save(site.folder / "bad", on_load="raise"), step=0)
        with pytest.raises(WeightsError):
            stream.take(60)
        learner.publish()
        until(lambda: len(prompts_drawn(site)) >= 3)
        assert len(learner.learn(stream.take(60))) == len(runs) == 1


def test_a_turns_own_fault_reaches_the_agent(learner):
    async def agent(task, rollout):
        (episode := begun(task)).add_tokens([10**6])
        with pytest.raises(RequestError) as of_the_prompt:
            await rollout.sample(episode)
        with pytest.raises(RequestError, match="temperature"):
            await rollout.sample(begun(task), temperature=-1)
        with pytest.raises(RequestError, match="a recorded function can't call `sample`"):
            await rollout.record(lambda: rollout.sample(begun(task)))
        with pytest.raises(TypeError, match="must be JSON"):
            await rollout.record(lambda: math.nan)
        return {"reward": 0, "code": of_the_prompt.value.code}

    [group] = all_groups(learner, ["task"], agent=agent, retries=0)
    assert group.rollouts[0].info == {"code": "invalid_prompt"}


def test_a_full_disk_is_waited_out_and_leaves_a_whole_journal(site, learner, monkeypatch):
    append, calls = Folder.append, []

    def half_of_the_first(folder, name, data):
        calls.append(name)
        append(folder, name, data[: len(data) // 2] if len(calls) == 1 else data)
        if len(calls) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Folder, "append", half_of_the_first)
    with pytest.raises(Crash), learner.stream(["task"], agent=three_turns) as stream:
        checkpoint = learner.checkpoint(stream)
        with pytest.raises(TimeoutError):
            learner.train(stream, timeout=0)
        until(lambda: len(calls) == 3)
        [group] = stream.take(60)
        raise Crash
    [again] = all_groups(restarted(site, checkpoint), ["task"], agent=three_turns)
    assert again.rollouts[0].episodes == group.rollouts[0].episodes
    assert len(prompts_drawn(site)) == 3


def test_a_disk_that_stays_full_does_not_hold_up_the_exit(learner, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def agent(task, rollout):
        await rollout.record(monkeypatch.setattr, Spool, "put_new", refuse)

    def train():
        with pytest.raises(DiskError), learner.stream(["task"], agent=agent) as stream:
            learner.train(stream)
        has_left.set()

    has_left = threading.Event()
    threading.Thread(target=train, daemon=True).start()
    assert has_left.wait(15)
