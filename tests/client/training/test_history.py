"""Steps and rollbacks: what a run remembers, and what becomes of samples from abandoned weights."""

import random
import shutil
import subprocess
import sys

import pytest

from rollout_client import Episode, RequestError, ResultError, RolloutClient, SetupError, to_tensors
from rollout_spool.checkpoints import history
from rollout_spool.checkpoints.history import Origin, Point
from tests.support import scripted, simulated
from tests.support.harness import until

ENDLESS = {"max_tokens": 40_000, "follow": True}


def publish(site, value, step=None, client=None, **options):
    folder = scripted.save(site.folder / "next", value)
    return (client or site.client).publish(folder, step=step, **options)


def line_of(*points):
    line = None
    for version, (step, weights_id) in enumerate(points, 1):
        line = history.extended(line, Point(step, weights_id, version), same_trainer=True)
    return line


def values_in(result):
    return list(dict.fromkeys(-logprob for logprob in result.logprobs[0][0]))


def test_a_rollback_abandons_later_steps_and_other_weights_of_its_own():
    line = line_of((0, "a"), (1, "b"), (2, "c"), (1, "x"))
    fates = [
        line.abandons(Origin(*each))
        for each in [("a", 0, 1), ("b", 1, 2), ("c", 2, 3), ("x", 1, 4)]
    ]
    assert (fates, line.step) == ([False, True, True, False], 1)


def test_the_same_weights_for_the_same_step_are_the_same_point():
    line = line_of((0, "a"), (1, "b"), (2, "c"), (1, "b"), (2, "c"))
    assert not any(line.abandons(Origin(*each)) for each in [("a", 0, 1), ("b", 1, 2), ("c", 2, 3)])


def test_a_long_run_forgets_its_oldest_steps_and_does_not_call_them_abandoned():
    line = line_of(*((step, f"w{step}") for step in range(1000)))
    assert len(line.points) == history.REMEMBERED
    assert (line.step_of(old := Origin("w3", 3, 4)), line.abandons(old)) == (None, False)


@pytest.mark.parametrize("follow", [False, True])
def test_after_a_restart_staleness_counts_steps_on_the_surviving_line(site, follow):
    site.worker()
    ids = {}
    for step in range(1, 5):
        weights = publish(site, step, step, keep=1)
        site.record(ids.setdefault(step, site.submit(weights_dir=weights, follow=follow)))
    restarted = RolloutClient(site.root)
    assert publish(site, 1, 1, restarted, keep=1).version == 5
    good = restarted.collect(ids[1], 60, max_staleness=0)
    assert (good.step, good.oldest_step, good.abandoned) == (1, 1, False)
    for step in range(2, 5):  # the steps are reached again, with other weights
        publish(site, 10 * step, step, restarted, keep=1)
        with pytest.raises(ResultError, match="a rollback has abandoned") as caught:
            restarted.collect(ids[4], 60, max_staleness=2)
        assert caught.value.code == "stale_result"
    unchecked = restarted.collect(ids[4], 60)
    assert unchecked.abandoned and set(to_tensors(unchecked, 0, "numpy").steps[0]) == {-1}


def test_staleness_is_in_steps_however_many_versions_there_are(site):
    site.worker()
    site.record(request_id := site.submit(weights_dir=publish(site, 1, 10)))
    publish(site, 2, 14)
    with pytest.raises(ResultError, match="step 10, which is 4 behind step 14"):
        site.collect(request_id, max_staleness=3)
    assert site.collect(request_id, max_staleness=4).step == 10


@pytest.mark.parametrize("meanwhile", ["runs on", "is stopped"])
@pytest.mark.parametrize("delta", [False, True])
def test_a_running_follower_loses_every_token_from_abandoned_weights(site, meanwhile, delta):
    settings = {"engine": simulated.NAME, "progress_every_s": 0.2, "drain_s": 0}
    worker = site.worker(**settings)
    request_id = site.submit([40_000, 0], weights_dir=publish(site, 1, 0, delta=delta), **ENDLESS)

    def drawn_by():
        return values_in(site.client.partial(request_id))

    until(lambda: drawn_by() == [1])
    publish(site, 2, 1, delta=delta)
    until(lambda: drawn_by() == [1, 2])
    if meanwhile == "is stopped":
        worker.stop()
    publish(site, 3, 1, delta=delta)
    if meanwhile == "is stopped":
        assert site.client.partial(request_id).abandoned
        site.worker(**settings)
    until(lambda: drawn_by() == [3])
    [span] = site.client.partial(request_id).weight_spans[0][0]
    assert (span.start, span.step, span.abandoned) == (0, 1, False)


def test_a_follower_keeps_its_tokens_when_the_same_weights_come_again(site):
    site.worker(engine=simulated.NAME, progress_every_s=0.2)
    request_id = site.submit([40_000, 0], weights_dir=publish(site, 1, 5), **ENDLESS)
    until(lambda: site.client.partial(request_id).completions[0][0])
    publish(site, 1, 5, RolloutClient(site.root))
    until(lambda: len(site.client.partial(request_id).weight_spans[0][0]) == 2)
    spans = site.client.partial(request_id).weight_spans[0][0]
    assert [(span.weights_version, span.step) for span in spans] == [(1, 5), (2, 5)]


def test_weights_that_were_deleted_never_serve_under_their_number(site):
    site.worker(engine=simulated.NAME, progress_every_s=0.2)
    running = site.submit([40_000, 0], weights_dir=publish(site, 1), **ENDLESS)
    deleted = publish(site, 2)
    until(lambda: 2 in values_in(site.client.partial(running)))
    shutil.rmtree(deleted)
    assert (other := publish(site, 3)).version == deleted.version
    assert values_in(site.generate([5, 0], weights_dir=other, follow=True)) == [3]
    until(lambda: values_in(site.client.partial(running))[-1] == 3)


def test_a_named_request_is_adopted_if_it_is_still_good_and_else_drawn_again(site):
    site.worker(engine=simulated.NAME, progress_every_s=0.2)

    def ask(name, weights, length=5):
        fields = {"weights_dir": weights, "max_tokens": length, "follow": True}
        return site.generate([length, 0], request_id=name, keep=True, **fields)

    first = publish(site, 1, 0)
    good = ask("good", first)
    second = publish(site, 2, 1)
    assert values_in(ask("followed", first)) == values_in(ask("named", second)) == [2]
    again = publish(site, 1, 0)
    assert ask("good", again) == good
    assert values_in(ask("followed", again)) == [1]
    assert values_in(ask("named", publish(site, 3, 1))) == [3]
    with pytest.raises(RequestError, match="other content"):
        ask("good", again, length=6)


OTHER_TRAINER = """
import sys
from rollout_client import RolloutClient
RolloutClient(sys.argv[1]).publish(sys.argv[2], step=eval(sys.argv[3]))
"""


@pytest.mark.parametrize("step", [None, 7])
def test_a_second_trainer_is_never_blocked_and_the_first_is_told(site, caplog, step):
    publish(site, 1, step)
    publish(site, 1, step, RolloutClient(site.root))  # another client of the same trainer
    publish(site, 2, step)
    assert caplog.text == ""
    subprocess.run([sys.executable, "-c", OTHER_TRAINER, site.root, site.b, str(step)], check=True)
    with pytest.raises(SetupError, match="another trainer") as caught:
        publish(site, 3, step and step + 1)
    assert caught.value.code == "superseded"
    assert sorted((site.spool.checkpoints / "policy").names())[-1] == "00000004"


@pytest.mark.parametrize("step", [-1, 1.5, "3"])
def test_a_step_is_a_whole_number(site, step):
    with pytest.raises(SetupError, match="`step` must be"):
        publish(site, 1, step)


def test_tensors_of_many_results_and_of_episodes_give_each_tokens_step(site):
    site.worker({"gate": str(site.gate)}, engine=simulated.NAME, progress_every_s=0.2)
    pinned = site.generate([2, 0], [1, 0], weights_dir=(first := publish(site, 1, 3)))
    request_id = site.submit([40, 0], weights_dir=first, max_tokens=40, follow=True, arrays=True)
    until(lambda: len(site.client.partial(request_id).completions[0][0]))
    publish(site, 2, 4)
    until(lambda: site.journal("load")[-1]["value"] == 2)
    site.gate.touch()
    followed = site.collect(request_id)
    batch = to_tensors([pinned, followed], framework="numpy")
    assert batch.prompt_index.tolist() == [0, 1, 2]
    assert (batch.steps == (batch.completion_mask == 1) * (3 - batch.logprobs) - 1).all()
    assert set(batch.steps[2]) == {-1, 3, 4}
    (episode := Episode()).add_sample(followed)
    assert episode.turns[0].step == 3
    assert to_tensors([episode], framework="numpy").steps.tolist() == batch.steps[2:].tolist()
    assert "steps" not in vars(to_tensors(site.generate([2, 0]), framework="numpy"))


def test_deltas_that_keep_coming_out_full_are_warned_of(site, caplog):
    for value in range(4):
        (site.a / "model.safetensors").write_bytes(random.Random(value).randbytes(10_000))
        assert site.client.publish(site.a, delta=True).kind == "full"
    assert caplog.text.count("deltas keep coming out as full") == 1
