"""A worker whose device has gone bad costs no request its answer, and no prompt the blame."""

import math
import shutil
import time

import pytest

from rollout_client import EngineError, RolloutClient, RolloutError, WorkerError
from rollout_worker.supervisor.jobs.job import sequence_seed
from tests.support import scripted, sick
from tests.support.harness import until
from tests.support.publishing import publish

pytestmark = pytest.mark.slow


def cases(*default, wide=()):
    return [*default, *(pytest.param(case, marks=pytest.mark.wide) for case in wide)]


def start(site, symptom=None, engine=sick.SCRIPTED, name="card", **engine_args):
    """A worker, and the file that makes it sick."""
    card = site.folder / name
    if symptom:
        sick.infect(card, symptom)
    stall_s = 2 if symptom == "hang" else 300
    return site.worker(
        {"sick_while": str(card), **engine_args}, engine=engine, stall_s=stall_s
    ), card


def state(site, worker):
    return site.status(worker).state


def error_of(site, request_id):
    with pytest.raises(RolloutError) as caught:
        RolloutClient(site.root, worker_wait_s=math.inf).collect(request_id, timeout=90)
    return caught.value


def rising_peer(site, **options):
    """A healthy peer that is still starting, and so claims nothing, until `site.gate.touch()`."""
    peer = site.worker({"on_start": site.gated}, wait=False, **options)
    until(lambda: (site.root / "claimed" / peer.worker_id).exists())
    return peer


@pytest.mark.parametrize("symptom", cases("add", "nan", "step", wide=("crash", "hang", "load")))
def test_a_peer_serves_all_while_a_sick_worker_shows_as_failed_until_it_is_well(site, symptom):
    healthy = rising_peer(site)
    worker, card = start(site, symptom)
    ids = [site.submit(f"prompt {number}") for number in range(40)]
    until(lambda: state(site, worker) == "failed" and len(site.files("requests")) == 40)
    assert "known good request" in site.status(worker).cause
    site.gate.touch()
    ids += [site.submit(f"prompt {number}") for number in range(160)]
    assert {site.collect(each).provenance[0].worker_id for each in ids} == {healthy.worker_id}
    assert (state(site, worker), site.status(worker).errors) == ("failed", 0)

    sick.cure(card)
    until(lambda: (state(site, worker), site.status(worker).cause) == ("idle", None))
    healthy.stop()
    assert site.generate().provenance[0].worker_id == worker.worker_id


@pytest.mark.parametrize("symptom", cases("nan", wide=("step", "add")))
def test_a_worker_that_goes_bad_midway_passes_on_its_tokens_before_it_restarts(site, symptom):
    stuck = site.folder / "stuck"
    worker, card = start(site, engine=sick.SIMULATED, broken_while=str(stuck), step_s=0.01)
    site.generate([3, 0])
    peer = rising_peer(site, engine=sick.SIMULATED)
    long = site.submit([600, 0], max_tokens=600, seed=5)
    until(lambda: site.files("progress"))
    stuck.touch()  # it gets no new engine
    sick.infect(card, symptom)
    short = site.submit([3, 0])
    until(lambda: len(site.files("requests")) == 2)
    site.gate.touch()
    result = site.collect(long)
    assert result.completions == [[scripted.tokens_for(sequence_seed(5, 0, 0), 600)]]
    assert result.logprobs == [[[-1.0] * 600]]
    source = result.provenance[0]
    assert (source.worker_id, source.earlier_workers) == (peer.worker_id, [worker.worker_id])
    assert site.collect(short).completions


@pytest.mark.parametrize("symptom", cases("add", wide=("step", "nan", "load")))
def test_a_lone_worker_that_is_sick_for_a_while_loses_nothing(site, symptom):
    worker, card = start(site)
    site.generate()
    sick.infect(card, symptom)
    began, ids = time.monotonic(), [site.submit(weights_dir=site.b) for _ in range(32)]
    with pytest.raises(WorkerError, match="fails on a known good request") as caught:
        site.collect(ids[0])
    assert (caught.value.code, caught.value.fault) == ("worker_failed", "fleet")
    if symptom == "step":
        time.sleep(max(0, began + 12 - time.monotonic()))
    assert len(site.files("requests")) == 32
    sick.cure(card)
    until(lambda: state(site, worker) != "failed")
    assert {site.collect(each).logprobs[0][0][0] for each in ids} == {-2}


def test_when_all_workers_are_sick_the_client_is_told_and_the_request_waits(site):
    (_, card), _ = start(site, "add"), start(site, "step", name="other")
    request_id = site.submit()
    with pytest.raises(WorkerError, match="CUDA"):
        site.collect(request_id)
    sick.cure(card)
    assert site.record(request_id)["completions"]


@pytest.mark.wide
def test_a_sick_worker_recovers_though_the_weights_that_it_failed_on_are_pruned(site):
    worker, card = start(site, "step")
    first = publish(site, 1)
    request_id = site.submit(weights_dir=first)
    until(lambda: state(site, worker) == "failed")
    site.client.cancel(request_id)
    newest = publish(site, 2)
    shutil.rmtree(first)
    sick.cure(card)
    request_id = site.submit(weights_dir=newest, follow=True)
    assert site.record(request_id)["logprobs"][0][0][0] == -2


def test_a_worker_that_is_short_of_memory_leaves_large_prompts_to_its_peer(site):
    healthy = rising_peer(site)
    worker, _ = start(site, "large")
    large = site.submit("x" * 100)
    until(lambda: any("failed." in name for name in site.files("progress")))
    assert site.generate().provenance[0].worker_id == worker.worker_id
    site.gate.touch()
    assert site.collect(large).provenance[0].worker_id == healthy.worker_id


@pytest.mark.parametrize("poison", cases("crash", "assert", wide=("raise", "refuse")))
def test_a_poison_request_ends_and_the_fleet_serves_the_others(site, poison):
    workers = [start(site)[0] for _ in range(2 if poison == "assert" else 3)]
    innocent = [site.submit("slow 0.2") for _ in range(6)]
    culprit = site.submit(poison)
    innocent += [site.submit("slow 0.2") for _ in range(6)]
    error = error_of(site, culprit)
    code = "engine_crashed" if poison in ("crash", "raise") else "prompt_failed"
    assert (type(error), error.code, error.fault) == (EngineError, code, "prompt")
    assert all(site.collect(each).completions for each in innocent)
    assert not any("takes no work" in worker.log_path.read_text() for worker in workers)


def test_an_option_that_kills_engines_is_not_the_prompts_fault(site):
    start(site, fails_on_min_p=True)
    error = error_of(site, site.submit(min_p=0.1))
    assert (error.code, error.fault) == ("engine_error", "option")
    assert site.generate().completions


@pytest.mark.parametrize("served_before", [False, True])
def test_nan_weights_on_healthy_workers_are_the_weights_fault(site, served_before):
    workers = [site.worker(), site.worker()]
    while served_before and not all(site.status(worker).served for worker in workers):
        site.generate(*["slow 0.1"] * 8)
    nan = scripted.save(site.b, "nan")
    for request_id in [site.submit("slow 0.1", weights_dir=nan) for _ in range(8)]:
        error = error_of(site, request_id)
        assert (error.code, error.fault) == ("nonfinite_logprob", "weights")
    until(lambda: all(state(site, worker) == "idle" for worker in workers))
    assert site.generate(weights_dir=scripted.save(site.b, 3)).logprobs[0][0][0] == -3


def test_a_request_for_other_weights_lets_the_check_of_nan_weights_end(site):
    """Its load needs a new engine. Were the check cut short for that, it would all begin again."""
    worker = site.worker({"on_load": site.gated})
    nan = site.client.publish(scripted.save(site.b, "nan"))
    first = site.submit(weights_dir=nan, follow=True)
    until(lambda: site.journal("load"))
    second = site.submit(weights_dir=site.client.publish(site.a), follow=True)
    until(lambda: site.status(worker).requests_held == 2)
    site.gate.touch()
    until(lambda: len(site.files("results")) == 2 or len(site.journal("start")) > 8)
    assert len(site.journal("start")) <= 8
    assert site.collect(second).logprobs == [[[-1] * 3]]
    record = site.record(first)  # it may have moved to the newer weights before it drew a token
    assert record.get("error_code") == "nonfinite_logprob" or record["weights_version"] == 2


def test_weights_that_crash_every_engine_do_not_keep_a_worker_out_of_service(site):
    worker = site.worker()
    request_id = site.submit(weights_dir=scripted.save(site.b, "not a number"))
    until(lambda: state(site, worker) == "failed")  # so far, it may as well be sick
    assert site.record(site.submit())["completions"]  # it stays failed until it has a new engine
    error = error_of(site, request_id)
    assert (error.code, error.fault) == ("load_failed", "weights")
    assert site.generate().completions
