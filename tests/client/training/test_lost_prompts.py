"""A prompt is used up only for a fault of its own."""

import inspect
import itertools
import json
import os
import random
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from rollout_client import (
    CollectTimeoutError,
    EngineError,
    RequestError,
    RolloutClient,
    WeightsError,
)
from rollout_client.core.digests import fingerprint
from rollout_client.core.probe import Probe
from rollout_client.publishing import publisher
from tests.support import scripted
from tests.support.harness import until
from tests.support.operations import age
from tests.support.trainers.learner import Learner, numbered


@pytest.fixture
def learner(site):
    return Learner(site.client, site.folder)


def drain(learner, stream):
    while learner.train(stream):
        assert stream.failures == {}
    return sorted(learner.trained)


def nothing_is_used(stream):
    state = stream.state_dict()
    return len(state["open"]) == state["read"] and stream.failures == {}


@pytest.mark.parametrize("config", [{"value": "nan"}, {"on_load": "raise"}])
def test_bad_weights_and_then_good_ones_for_the_same_step(site, learner, config):
    site.worker()
    with learner.stream(numbered(40), groups_per_step=8) as stream:
        site.client.publish(scripted.save(site.b, **config), step=0)
        for _ in range(2):
            with pytest.raises((WeightsError, EngineError)):
                stream.take(60)
        assert nothing_is_used(stream)
        assert drain(learner, stream) == list(range(40))


def send_with_no_worker(stream):
    with pytest.raises(CollectTimeoutError):
        stream.take(0)


def fail_unseen(site, stream, value, step, count):
    """Publish a step, and have its requests fail after the `take` that sent them has ended."""
    site.client.publish(scripted.save(site.b, value), step=step)
    send_with_no_worker(stream)
    worker = site.worker()
    until(lambda: len(site.files("results")) == count)
    worker.stop()


@pytest.mark.slow
def test_prompts_that_failed_on_two_bad_steps_are_not_judged_by_a_good_one(site, learner):
    with learner.stream(["a", "b"], max_staleness=4) as stream:
        for step in 0, 1:
            fail_unseen(site, stream, "nan", step, 2)
        site.client.publish(site.a, step=2)
        site.worker()
        assert [group.index for group in stream.take(60)] == [0, 1]


@pytest.mark.slow
def test_a_prompt_that_fails_on_any_weights_is_found_though_they_keep_changing(site, learner):
    with learner.stream(["nan"], groups_per_step=1, max_staleness=4) as stream:
        for step in 0, 1:
            fail_unseen(site, stream, step + 2, step, 1)
        site.client.publish(site.a, step=2)
        site.worker()
        with pytest.raises(EngineError, match="the last 1 prompts all failed"):
            stream.take(60)
        assert stream.failures[0].code == "nonfinite_logprob"


@pytest.mark.slow
def test_bad_weights_that_came_and_went_between_two_takes(site, learner):
    with learner.stream(["a", "b"], max_staleness=4) as stream:
        site.client.publish(site.a, step=0)
        send_with_no_worker(stream)
        site.client.publish(scripted.save(site.b, "nan"), step=1)
        site.worker()
        until(lambda: len(site.files("results")) == 2)
        site.client.publish(site.a, step=0)
        assert [group.index for group in stream.take(60)] == [0, 1]


@pytest.mark.slow
def test_good_weights_that_come_just_before_the_test_prompt(site, learner, monkeypatch):
    def run(*args, **options):  # as when one thread trains while another takes
        site.client.publish(site.a, step=1)
        return run_probe(*args, **options)

    run_probe = Probe.run
    monkeypatch.setattr(Probe, "run", run)
    site.worker()
    with learner.stream(["a", "b"], max_staleness=4) as stream:
        site.client.publish(scripted.save(site.b, "nan"), step=0)
        assert [group.index for group in stream.take(60)] == [0, 1]


@pytest.mark.parametrize("option", [{"regex": "a+"}, {"stop_token_ids": [10**6]}])
def test_an_option_that_the_fleet_cannot_serve(site, learner, option):
    worker = site.worker({"unsupported": {"regex": "no grammars"}})
    with learner.stream(numbered(40), groups_per_step=8, **option) as stream:
        with pytest.raises(RequestError):
            learner.train(stream)
        assert nothing_is_used(stream)
        if "regex" in option:
            worker.stop()
            site.worker()
            assert drain(learner, stream) == list(range(40))


def test_a_load_fault_that_has_cleared_is_raised_once(site, learner):
    worker = site.worker({"on_load": "raise"})
    with learner.stream(numbered(12), groups_per_step=4) as stream:
        with pytest.raises(WeightsError):
            learner.train(stream)
        until(lambda: not site.files("requests", "claimed"))
        worker.stop()
        site.worker()
        assert drain(learner, stream) == list(range(12))


def test_deadlines_that_pass_while_the_fleet_is_away(site, learner):
    with learner.stream(numbered(6), deadline_s=600) as stream:
        with pytest.raises(CollectTimeoutError):
            learner.train(stream, timeout=0)
        age(site.root / "requests", 3600)
        site.worker()
        until(lambda: len(site.files("results")) == 6)
        assert all(site.record(name[8:-5])["error"] for name in site.files("results"))
        assert drain(learner, stream) == list(range(6))


@pytest.mark.parametrize("count", [1, 24])
def test_a_stream_whose_prompts_all_fail_does_not_end_quietly(site, learner, count):
    site.worker()
    with learner.stream([[10**6]] * count, groups_per_step=4) as stream:
        with pytest.raises(RequestError, match=f"the last {count} prompts all failed"):
            learner.train(stream)
        assert stream.take(60) == [] and sorted(stream.failures) == list(range(count))


def test_a_bad_prompt_is_found_by_a_trainer_that_only_polls(site, learner):
    site.worker()
    learner.publish()

    def poll():
        with suppress(CollectTimeoutError):
            return stream.take(0)

    with learner.stream(["a", [10**6], "b"], max_staleness=0) as stream:
        assert [group.index for group in until(poll)] == [0, 2]
        assert list(stream.failures) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("bad", [[10**6], "nan"])
def test_a_bad_prompt_is_found_though_each_poll_publishes_the_step_again(site, learner, bad):
    site.worker()
    with learner.stream(["a", bad, "b"], max_staleness=0) as stream:
        for _ in range(8):
            with suppress(CollectTimeoutError):
                learner.train(stream, timeout=0)
                break
            until(lambda: not site.files("requests", "claimed", "settling"))
        assert (learner.trained, list(stream.failures)) == ([0, 2], [1])


@pytest.mark.slow
def test_a_test_prompt_that_older_weights_served_judges_no_failure_on_newer_ones(site, learner):
    with learner.stream(["nan"], groups_per_step=1, max_staleness=0) as stream:
        fail_unseen(site, stream, 1, 0, 1)
        fail_unseen(site, stream, 1, 0, 2)  # the test prompt has passed, and nobody has read that
        site.client.publish(scripted.save(site.b, "nan"), step=1)
        site.worker()
        with pytest.raises(EngineError, match="a test prompt fails too"):
            stream.take(60)
        assert nothing_is_used(stream)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, ValueError])
def test_a_generator_that_raised_never_seems_to_have_ended(site, learner, kind):
    def prompts():
        yield from numbered(8)
        raise kind

    site.worker()
    with learner.stream(prompts()) as stream:
        with pytest.raises(kind):
            drain(learner, stream)
        with pytest.raises(ValueError if kind is ValueError else RequestError):
            learner.train(stream)
        learner.state = stream.state_dict()
    with learner.stream(iter(numbered(12))) as stream:
        assert drain(learner, stream) == list(range(12))


def test_a_state_that_lacks_a_key_that_it_needs_is_refused(site, learner):
    site.worker()
    with learner.stream(numbered(20)) as stream:
        learner.train(stream)
        state = stream.state_dict()
    for key in state.keys() - {"basis", "dropped", "failed", "source", "takes", "openings"}:
        learner.state = {name: value for name, value in state.items() if name != key}
        with pytest.raises(RequestError, match="not what `state_dict"):
            learner.stream(numbered(20))


SAVES_A_STATE = """
import json, sys
from rollout_client import RolloutClient
options = dict(name="train", groups_per_step=2, max_staleness=2, max_tokens=3)
options |= dict(stop={"</a>", "END", "x", "y"}, metadata={"tags": frozenset("abcd")})
state = json.loads(sys.argv[2])
print(json.dumps(RolloutClient(sys.argv[1]).stream(["a"], state=state, **options).state_dict()))
"""


def test_options_that_are_sets_resume_in_another_process(site, learner, caplog):
    state = "null"
    for seed in "12":
        command = [sys.executable, "-c", SAVES_A_STATE, site.root, state]
        state = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})
    learner.state = json.loads(state)
    learner.state["settings"]["stop"] = fingerprint(["y", "END", "x", "</a>"])  # as format 1 had it
    options = {"metadata": {"tags": set("dcba")}}
    learner.stream(["a"], stop={"</a>", "END", "x", "y"}, **options)
    assert not caplog.text
    learner.stream(["a"], stop={"</a>", "END", "x", "z"}, **options)
    assert "`stop` was" in caplog.text


def test_a_timeout_behind_a_slow_publish_is_ours_and_the_take_goes_on(site, learner, monkeypatch):
    write = publisher.write_version
    monkeypatch.setattr(
        publisher, "write_version", lambda *a: until(site.gate.exists) and write(*a)
    )
    site.worker()
    with learner.stream(numbered(2)) as stream:
        site.client.publish_in_background(site.a, step=0)
        with pytest.raises(CollectTimeoutError, match=r"step 0 .* is still being published"):
            stream.take(0.05)
        site.gate.touch()
        assert len(stream.take(60)) == 2


@contextmanager
def ctrl_c_at(event):
    """Python handles a signal when a function starts, and when a C function returns."""
    events = itertools.count()

    def profile(frame, kind, _):
        code = frame.f_code
        is_ours = "rollout_" in code.co_filename and not code.co_flags & inspect.CO_GENERATOR
        if kind in ("call", "c_return") and is_ours and next(events) == event:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.wide) for n in (1, 2, 3))])
def test_any_mix_of_faults_interrupts_and_restarts_trains_each_good_prompt_once(site, seed):
    site.worker()
    rng, bad = random.Random(seed), {3, 17, 18, 40}
    prompts = [[10**6] if index in bad else f"prompt {index}" for index in range(60)]
    checkpoints, ended = [(None, set())], False

    def take(learner, stream):
        """None if it was cut short."""
        fault = rng.choice(["none", "timeout", "nan", "load", *["ctrl-c"] * 12])
        if fault in ("nan", "load"):
            config = {"value": "nan"} if fault == "nan" else {"on_load": "raise"}
            learner.client.publish(scripted.save(site.b, **config), step=learner.step)
        else:
            learner.publish()
        groups, event = None, int(rng.expovariate(1 / 1200)) if fault == "ctrl-c" else -1
        expected = KeyboardInterrupt, CollectTimeoutError, WeightsError, EngineError
        with suppress(*expected), ctrl_c_at(event):
            groups = stream.take(0 if fault == "timeout" else 60)
        return groups

    while not ended:
        checkpoint, failed = rng.choice(checkpoints[-2:])
        client = RolloutClient(site.root)
        client._watchers = site.client._watchers
        learner = Learner(client, site.folder, checkpoint)
        with suppress(InterruptedError), learner.stream(prompts) as stream:
            for _ in range(rng.randrange(10, 40)):
                groups = take(learner, stream)
                failed = failed | stream.failures.keys()
                if ended := groups == []:
                    break
                if groups:
                    learner.learn(groups)
                if rng.random() < 0.3:
                    checkpoints.append((learner.checkpoint(stream), failed))
                    state = checkpoints[-1][0]["stream"]
                    to_come = {*map(int, state["open"]), *range(state["read"], 60)}
                    assert sorted([*learner.trained, *(failed | to_come)]) == list(range(60))
            raise InterruptedError
    assert (sorted(learner.trained), failed) == (sorted(set(range(60)) - bad), bad)
