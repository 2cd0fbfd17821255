"""`client.stream`, within one trainer's life."""

import itertools
import os

import datasets
import numpy as np
import pytest

from rollout_client import (
    CollectTimeoutError,
    EngineError,
    RequestError,
    RolloutClient,
    SetupError,
    WeightsError,
    WorkerError,
)
from rollout_spool.upkeep.cleanup import MIN_AGE_S, sweep
from tests.support import scripted, simulated
from tests.support.harness import until
from tests.support.image_files import noise, showing
from tests.support.operations import age
from tests.support.trainers.learner import Learner


@pytest.fixture
def learner(site):
    return Learner(site.client, site.folder)


def endless():
    return (f"prompt {number}" for number in itertools.count())


def in_spool(site):
    return site.files("requests", "claimed", "settling", "results")


@pytest.mark.parametrize("bound", [0, 1, 3])
@pytest.mark.parametrize("follow", [True, False])
def test_each_prompt_is_taken_once_and_in_time_long_ones_too(site, learner, bound, follow):
    site.worker({"slowness": 0.3}, engine=simulated.NAME), site.worker(engine=simulated.NAME)
    prompts = [[150 if number % 7 == 0 else 3, 0] for number in range(23)]
    options = {"max_staleness": bound, "max_tokens": 200, "follow": follow}
    with learner.stream(prompts, groups_per_step=3, **options) as stream:
        steps = [learner.train(stream) for _ in range(9)]
    assert [len(groups) for groups in steps] == [3] * 7 + [2, 0]
    for group in itertools.chain(*steps):
        assert len(group.result.completions[0][0]) == prompts[group.index][0]
    assert sorted(learner.trained) == list(range(23))
    assert bool(max(learner.ages)) == bool(bound)
    assert site.files() == [] and site.spool.streams.names() == []


@pytest.mark.parametrize("kind", ["column", "array", "generator"])
def test_prompts_of_any_kind_and_options_for_each(site, learner, kind):
    site.worker()
    rows = [[number, 1] for number in range(4)]
    prompts = {
        "column": lambda: datasets.Dataset.from_dict({"ids": rows})["ids"],
        "array": lambda: np.array(rows),
        "generator": lambda: iter(rows),
    }[kind]()
    options = {"max_tokens": [1, 2, 3, 4], "n_samples_per_prompt": 2, "logit_bias": {5: 1.0}}
    with learner.stream(prompts, groups_per_step=4, arrays=True, **options) as stream:
        results = [group.result for group in learner.train(stream)]
    assert [list(result.prompt_token_ids[0]) for result in results] == rows
    assert [list(map(len, r.completions[0])) for r in results] == [[n, n] for n in range(1, 5)]
    assert len({result.seed for result in results}) == 4


def test_keep_if_drops_groups_and_others_take_their_place(site, learner):
    site.worker()
    with learner.stream(list("abcdefghijkl"), keep_if=lambda group: group.index % 3 == 0) as stream:
        assert [len(learner.train(stream)) for _ in range(3)] == [2, 2, 0]
    assert (sorted(learner.trained), stream.dropped) == ([0, 3, 6, 9], 8)


def test_a_filter_that_drops_everything_is_heard_of(site, learner, caplog):
    site.worker()
    with learner.stream(endless(), keep_if=lambda _: False) as stream:
        with pytest.raises(RequestError, match="`keep_if` has dropped the last 256 groups"):
            learner.train(stream)
        assert "dropped the last 32 groups" in caplog.text
    with learner.stream(["a", "b"], keep_if=lambda _: False) as stream:
        assert learner.train(stream) == []
    assert "the prompts have ended, and `keep_if` dropped the last 2" in caplog.text


def test_no_single_prompt_wedges_the_run(site, learner, caplog):
    site.worker()
    prompts = ["a", "refuse", "", "nan", site.gated, [99_999], object(), "b", "c", "d"]
    codes = {}
    with learner.stream(prompts, deadline_s=4, max_staleness=1) as stream:
        for _ in range(3):
            learner.train(stream)
            codes |= {index: error.code for index, error in stream.failures.items()}
    assert sorted(learner.trained) == [0, 7, 8, 9]
    assert (codes[3], codes[4], sorted(codes)) == (
        "nonfinite_logprob",
        "deadline_exceeded",
        [*range(1, 7)],
    )
    assert all(f"going on without prompt {index} " in caplog.text for index in codes)


def test_prompts_that_all_fail_end_the_take(site, learner):
    site.worker()
    stream = learner.stream(itertools.repeat("refuse"))
    with stream, pytest.raises(EngineError, match="the last 32 prompts all failed"):
        learner.train(stream)


def test_bad_weights_a_timeout_and_no_worker_cost_no_prompt(site, learner):
    with learner.stream([site.gated, "b"]) as stream:
        with pytest.raises(WorkerError):
            learner.train(stream)
        site.worker()
        with pytest.raises(CollectTimeoutError, match="take again"):
            stream.take(timeout=0.2)
        site.client.publish(scripted.save(site.b, 2, on_load="raise"), step=0)
        with pytest.raises(WeightsError):
            stream.take(60)
        site.gate.touch()
        assert [group.index for group in learner.train(stream)] == [0, 1]


def test_a_step_that_rises_by_more_than_one_is_learnt(site, learner, caplog):
    site.worker()
    with learner.stream(endless(), max_staleness=4) as stream:
        for _ in range(8):
            learner.train(stream)
            learner.values[-1:-1] = [None, None]  # two steps that are never published
    assert len(set(learner.trained)) == 16
    assert caplog.text.count("is too old for step") <= 1


@pytest.mark.parametrize("bound", [0, 2])
def test_the_bound_counts_from_a_step_that_is_still_being_written(site, learner, bound):
    site.worker()
    with learner.stream(endless(), max_staleness=bound) as stream:
        for _ in range(6):
            folder = scripted.save(site.folder / "weights", learner.values[-1])
            site.client.publish_in_background(folder, step=learner.step)
            learner.learn(stream.take(60))
    assert len(set(learner.trained)) == 12


@pytest.mark.parametrize("saves", [False, True])
def test_the_spool_and_the_state_do_not_grow_with_the_run(site, learner, saves):
    site.worker()
    with learner.stream(endless()) as stream:
        sizes = []
        for step in range(40):
            learner.train(stream)
            if saves and step % 5 == 4:
                assert len(stream.state_dict()["open"]) == 4
            sizes.append(len(site.files("results")))
    assert max(sizes) <= (3 + 3 * (1 + saves) + 1) * 2
    # Nobody can come back for a stream that saved no state. Its worker may be in mid-answer.
    until(lambda: bool(in_spool(site)) == saves)


def test_gc_spares_the_results_of_a_live_stream_and_a_lost_one_is_drawn_again(site, learner):
    site.worker()
    with learner.stream(list("abcdef")) as stream:
        learner.train(stream)
        until(lambda: len(site.files("results")) == len(in_spool(site)) == 6)
        age(site.root / "results", 10 * MIN_AGE_S)
        assert sweep(site.spool, MIN_AGE_S) == []
        checkpoint = learner.checkpoint(stream)
    for folder in "results", "streams":
        age(site.root / folder, 10 * MIN_AGE_S)
    kinds = [removal.kind for removal in sweep(site.spool, MIN_AGE_S)]
    assert sorted(kinds) == ["result"] * 6 + ["stream"]
    learner = Learner(site.client, site.folder, checkpoint)
    with learner.stream(list("abcdef")) as stream:
        learner.train(stream, 2)
    assert sorted(learner.trained) == list(range(6))


def test_a_request_that_somebody_deletes_is_drawn_again(site, learner):
    site.worker({"on_start": site.gated}, wait=False)
    with learner.stream(["a"]) as stream:
        with pytest.raises(CollectTimeoutError):
            learner.train(stream, timeout=0)
        os.remove(site.root / site.files("requests")[0])
        site.gate.touch()
        assert len(learner.train(stream)) == 1


def test_images_are_stored_and_count_among_the_prompts(site, learner):
    chats = [[showing(noise(seed=number))] for number in range(2)]
    with learner.stream(chats) as stream:
        with pytest.raises(CollectTimeoutError):
            learner.train(stream, timeout=0)
        learner.state = stream.state_dict()
    assert len(site.files("images")) == 2
    learner.stream([[showing(noise(seed=number))] for number in range(2)])
    with pytest.raises(RequestError, match="prompt 0 differs"):
        learner.stream(chats[::-1])


def test_a_second_trainer_takes_a_stream_over(site, learner):
    site.worker()
    other = Learner(RolloutClient(site.root), site.folder)
    with learner.stream(endless()) as first, other.stream(endless()) as second:
        with pytest.raises(SetupError, match="another trainer has opened"):
            learner.train(first)
        assert len(other.train(second)) == 2


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature"),
        ({"weights_dir": "/w"}, "a stream sets `weights_dir` itself"),
        ({"groups_per_step": 0}, "`groups_per_step`"),
        ({"max_staleness": -1}, "`max_staleness`"),
        ({"name": "a/b"}, "cannot be a request id"),
        ({"max_tokens": [1]}, "`max_tokens` has 1 values for 2 prompts"),
        ({"prompts": "one text"}, "the tasks must be"),
    ],
)
def test_a_mistake_is_named_before_anything_is_queued(site, learner, mistake, cause):
    with pytest.raises(RequestError, match=cause):
        learner.stream(**{"prompts": ["a", "b"]} | mistake)
    assert site.files() == []


def test_a_run_without_steps_is_refused(site, learner):
    site.client.publish(site.a)
    with learner.stream(["a"]) as stream, pytest.raises(RequestError, match=r"step=\.\.\."):
        stream.take()
