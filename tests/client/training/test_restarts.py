"""A stream whose trainer dies, and comes back with a checkpoint."""

import itertools
import subprocess
import sys

import pytest

from rollout_client import RequestError
from tests.support import simulated
from tests.support.harness import until
from tests.support.interruptions import Actor, interruptible
from tests.support.trainers.learner import Crash, Learner, all_groups, numbered, restarted


def finish(learner, prompts, **options):
    all_groups(learner, prompts, **options)
    return sorted(learner.trained)


@pytest.mark.parametrize("saved_at", [None, 2])
def test_what_surviving_weights_drew_is_reused_even_if_it_was_taken_since(site, saved_at):
    site.worker()
    learner, checkpoint, prompts = Learner(site.client, site.folder), None, numbered(20)
    with pytest.raises(Crash), learner.stream(prompts) as stream:
        for step in range(6):
            if step == saved_at:
                checkpoint = learner.checkpoint(stream)
            learner.train(stream)
            until(lambda: not site.files("requests", "claimed"))  # so each has one step's weights
        raise Crash
    drawn = len(site.journal("add"))
    assert finish(restarted(site, checkpoint), prompts) == list(range(20))
    surviving = 2 * (3 + (saved_at or 0))
    again = sorted(entry["prompt"] for entry in site.journal("add")[drawn:])
    assert again == sorted(prompts[surviving:])
    assert site.files() == []


def test_workers_draw_on_while_the_trainer_is_away_and_running_groups_are_adopted(site, tmp_path):
    (counts := tmp_path / "counts").mkdir()
    site.worker({"counts": str(counts), "gate": str(site.gate)}, engine=simulated.NAME)
    learner, prompts = Learner(site.client, site.folder), [[1, 0], [1, 0], [700, 0], [700, 0]]
    with pytest.raises(Crash), learner.stream(prompts, max_tokens=700) as stream:
        learner.train(stream)
        checkpoint = learner.checkpoint(stream)
        raise Crash
    before = simulated.totals(counts)[0]
    site.gate.touch()
    until(lambda: simulated.totals(counts)[0] > before + 20)
    assert finish(restarted(site, checkpoint), prompts, max_tokens=700) == [0, 1, 2, 3]
    assert simulated.totals(counts)[0] == 1402


def test_any_older_state_works_and_so_does_a_generator(site):
    site.worker()
    learner, checkpoints = Learner(site.client, site.folder), []
    keep_if = {"keep_if": lambda group: group.index % 5 != 0}
    with learner.stream(iter(numbered(30)), **keep_if) as stream:
        for _ in range(8):
            learner.train(stream)
            checkpoints.append(learner.checkpoint(stream))
    for checkpoint in checkpoints[1], checkpoints[6], checkpoints[0]:
        trained = finish(restarted(site, checkpoint), iter(numbered(30)), **keep_if)
        assert trained == [index for index in range(30) if index % 5]


def test_a_prompt_that_failed_before_a_restart_fails_again_and_wedges_nothing(site):
    site.worker()
    learner, prompts = Learner(site.client, site.folder), ["a", "b", "c", "crash", "refuse", "d"]
    with pytest.raises(Crash), learner.stream(prompts) as stream:
        checkpoint = learner.checkpoint(stream)
        learner.train(stream)
        until(lambda: not site.files("requests", "claimed"))
        raise Crash
    assert finish(restarted(site, checkpoint), prompts) == [0, 1, 2, 5]


@pytest.fixture
def saved(site):
    site.worker()
    learner = Learner(site.client, site.folder)
    with learner.stream(numbered(10), top_p=0.9) as stream:
        learner.train(stream)
        return learner.checkpoint(stream)


def test_other_prompts_or_names_than_the_states_are_refused(site, saved):
    prompts = numbered(10)
    for other, options, cause in [
        (prompts[:9], {}, "there are 9, and there were 10"),
        (iter(prompts[:3]), {}, "they end before prompt 3"),
        ([*prompts[:5], "other", *prompts[6:]], {}, "prompt 5 differs"),
        (["other", *prompts[1:]], {}, "one of the first 6 differs|prompt 0 differs"),
        (prompts, {"name": "other"}, "`name` was 'train' when `state` was saved, and is 'other'"),
        (prompts, {"run": "other"}, "`run` was 'policy'"),
    ]:
        with pytest.raises(RequestError, match=cause):
            restarted(site, saved).stream(other, **{"top_p": 0.9} | options)
    with pytest.raises(RequestError, match="not what `state_dict"):
        restarted(site, saved | {"stream": {"read": "6"}}).stream(prompts)


def test_taking_before_the_restored_weights_are_published_is_refused(site, saved):
    script = (
        "import sys, rollout_client as r; r.RolloutClient(sys.argv[1]).publish(sys.argv[2], step=5)"
    )
    subprocess.run([sys.executable, "-c", script, site.root, site.b], check=True)
    learner = restarted(site, saved)
    with learner.stream(numbered(10), top_p=0.9) as stream:
        with pytest.raises(RequestError, match="publish the restored weights"):
            stream.take(60)
        assert len(learner.train(stream)) == 2


def killed_at(site, call):
    """Kill a restarted trainer at that filesystem call. False means that it made fewer."""
    names, prompts = {"name": f"s{call}", "run": f"r{call}", "max_staleness": 1}, numbered(5)
    options = names | {"groups_per_step": 1}
    publishing, first = {"run": names["run"], "keep": 1}, Learner(site.client, site.folder)
    with first.stream(prompts, **options) as stream:
        first.train(stream, **publishing)
        checkpoints = [first.checkpoint(stream)]
        first.train(stream, 2, **publishing)  # so that the next has some to adopt and some to drop

    def restart_and_step():
        learner = restarted(site, checkpoints[-1])
        with learner.stream(prompts, **options) as stream:
            learner.train(stream, timeout=None, **publishing)
            checkpoints.append(learner.checkpoint(stream))
            learner.train(stream, timeout=None, **publishing)

    actor = Actor(restart_and_step, writes_only=True).advance(call)
    was_killed = not actor.done
    actor.kill()
    assert finish(restarted(site, checkpoints[-1]), prompts, **options) == list(range(5))
    site.spool.checkpoints.remove_tree(names["run"])
    return was_killed


def test_a_trainer_killed_at_any_filesystem_call_uses_each_prompt_once(site):
    site.worker()
    with interruptible():
        calls = next(call for call in itertools.count() if not killed_at(site, call))
    assert calls > 30
    until(lambda: site.files() == [])
