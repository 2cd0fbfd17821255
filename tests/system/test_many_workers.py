import math
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_client import (
    CancelledError,
    CollectTimeoutError,
    RequestError,
    RolloutClient,
    WeightsError,
)
from rollout_spool.queue import tickets
from rollout_worker.supervisor.fleet import peers
from tests.support import scripted
from tests.support.harness import all_gone, family, until
from tests.support.processes import send


def workers_of(result):
    return [source.worker_id for source in result.provenance]


@pytest.mark.slow
def test_a_large_batch_is_spread_and_comes_back_as_if_whole(site):
    gates = [site.folder / f"gate{number}" for number in range(11)]
    prompts = [f"until {gate}" for gate in gates]
    workers = [site.worker() for _ in range(3)]
    time.sleep(peers._FRESH_S)  # until then, its peers may remember the last one as starting
    with ThreadPoolExecutor() as pool:  # no worker may end its part, and be idle again
        splitting = pool.submit(site.generate, *prompts, n_samples_per_prompt=8, seed=5)
        until(lambda: len(site.files("claimed")) == len(workers))
        for gate in gates:
            gate.touch()
    split = splitting.result()
    whole = site.collect(site.submit(*prompts, n_samples_per_prompt=8, seed=5))
    assert (len(set(workers_of(whole))), len(set(workers_of(split)))) == (1, 3)
    assert (split.completions, split.prompt_token_ids) == (
        whole.completions,
        whole.prompt_token_ids,
    )
    unseeded = site.generate(*prompts, n_samples_per_prompt=8)
    again = site.collect(site.submit(*prompts, n_samples_per_prompt=8, seed=unseeded.seed))
    assert again.completions == unseeded.completions
    until(lambda: site.files() == [])


def test_an_error_in_one_part_names_the_prompt_by_its_place_in_the_whole(site):
    site.worker(), site.worker()
    with pytest.raises(RequestError, match="prompt 3 has the token id"):
        site.generate([1], [2], [3], [99_999], n_samples_per_prompt=8)


def test_a_worker_claims_only_what_it_has_room_for(site):
    ids = [site.submit(site.gated, n_samples_per_prompt=2) for _ in range(5)]
    site.worker(max_sequences=4)
    site.until_running(site.gated, times=4)
    until(lambda: len(site.files("requests")) == 3)
    site.worker(max_sequences=100)
    site.until_running(site.gated, times=10)
    site.gate.touch()
    served_by = [workers_of(site.collect(request_id))[0] for request_id in ids]
    assert served_by.count(served_by[0]) == 2


def test_each_worker_keeps_to_the_weights_it_holds(site):
    site.worker(), site.worker()
    for weights in site.a, site.b:
        site.submit(site.gated, weights_dir=weights)
    site.until_running(site.gated, times=2)
    for weights in [site.a, site.b] * 5:
        site.generate(weights_dir=weights)
    assert sorted(entry["value"] for entry in site.journal("load")) == [1, 2]


def test_two_trainers_requests_are_served_by_priority_then_age(site):
    site.worker(max_sequences=1)
    site.submit(site.gated)
    site.until_running(site.gated)
    for prompt, priority in [("low", -1), ("old", 0), ("new", 0), ("high", 5)]:
        options = {"weights_dir": site.a, "max_tokens": 1, "priority": priority}
        RolloutClient(site.root).submit([prompt], **options)
    site.record(site.by_hand("read-last", max_tokens=-1))  # even a full worker refuses it
    site.gate.touch()
    site.until_running("low")
    assert [entry["prompt"] for entry in site.journal("add")][1:] == ["high", "old", "new", "low"]


@pytest.mark.slow
def test_a_deadline_ends_a_request_whether_running_or_waiting(site):
    site.worker(max_sequences=1)
    running = site.submit(site.gated, deadline_s=4)
    site.until_running(site.gated)
    waiting = site.submit("never", deadline_s=0.2)
    for request_id in waiting, running:
        with pytest.raises(CancelledError) as caught:
            site.collect(request_id)
        assert caught.value.code == "deadline_exceeded"
    assert [entry["prompt"] for entry in site.journal("add")] == [site.gated]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["collect", "generate"])
def test_a_restarted_trainer_picks_up_a_split_batch_without_running_it_again(site, how):
    site.worker(), site.worker()
    fields = {"weights_dir": site.a, "max_tokens": 1, "n_samples_per_prompt": 16}
    with pytest.raises(CollectTimeoutError):
        site.client.generate([site.gated] * 2, request_id="step-7", timeout=0, **fields)
    assert len(tickets.read(site.spool, "step-7").parts) == 2
    site.worker()  # the pool has changed, and the split stands
    site.gate.touch()
    restarted = RolloutClient(site.root)
    if how == "collect":
        result = restarted.collect("step-7")
    else:
        result = restarted.generate([site.gated] * 2, request_id="step-7", **fields)
    assert (result.request_id, len(result.completions)) == ("step-7", 2)
    assert len(site.journal("add")) == 32


def test_cancelling_a_split_batch_ends_every_part(site):
    site.worker(), site.worker()
    with pytest.raises(CollectTimeoutError):
        site.generate(site.gated, site.gated, n_samples_per_prompt=16, request_id="x", timeout=0)
    assert site.client.cancel("x")
    assert site.files("requests", "claimed") == []
    with pytest.raises(CancelledError):
        site.collect("x")


@pytest.mark.slow
def test_no_number_of_preemptions_condemns_a_request(site):
    request_id = site.submit(site.gated)
    for round_, signum in enumerate([signal.SIGKILL, signal.SIGTERM] * 3, 1):
        worker = site.worker(drain_s=0)
        site.until_running(site.gated, times=round_)
        processes = family(worker.pid)
        send(worker, signum)
        until(lambda processes=processes: all_gone(processes))
    site.gate.touch()
    site.worker()
    assert site.collect(request_id).completions


@pytest.mark.slow
def test_a_frozen_worker_that_wakes_adds_nothing_and_blames_nobody(site):
    frozen = site.worker(lease_s=1)
    first = site.submit(site.gated)
    site.until_running(site.gated)
    healthy = site.worker(lease_s=2)
    send(frozen, signal.SIGSTOP)
    try:
        site.until_running(site.gated, times=2)
        site.gate.touch()  # both engines finish
        assert workers_of(site.collect(first)) == [healthy.worker_id]
        second = site.submit("slow 3")
        site.until_running("slow 3")
    finally:
        send(frozen, signal.SIGCONT)
    assert workers_of(site.collect(second)) == [healthy.worker_id]
    until(lambda: re.search("no longer ours|taken over", frozen.log_path.read_text()))
    until(lambda: site.files() == [])
    healthy.stop()
    assert workers_of(site.generate()) == [frozen.worker_id]


def test_a_worker_that_cannot_load_leaves_requests_to_one_that_can(site):
    healthy = site.worker(engine_args={"on_start": site.gated}, wait=False)
    broken = site.worker(engine_args={"on_load": "raise"})
    request_id = site.submit()
    until(lambda: site.status(broken).unloadable and site.files("requests"))
    site.gate.touch()
    assert workers_of(site.collect(request_id)) == [healthy.worker_id]
    assert workers_of(site.generate(weights_dir=site.b)) == [healthy.worker_id]


def test_weights_that_no_worker_can_load_end_in_an_error(site):
    workers = site.worker(), site.worker()
    request_id = site.submit(weights_dir=scripted.save(site.b, on_load="raise"))
    # If they fail at the same moment, both count as sick until one has checked itself again.
    with pytest.raises(WeightsError, match="scripted failure"):
        RolloutClient(site.root, worker_wait_s=math.inf).collect(request_id, timeout=60)
    until(lambda: any(site.status(worker).state != "failed" for worker in workers))
    assert site.generate().completions


@pytest.mark.slow
def test_a_patient_client_waits_for_a_pool_to_come_back(site):
    patient = RolloutClient(site.root, worker_wait_s=math.inf)
    request_id = site.submit()
    with pytest.raises(CollectTimeoutError):
        patient.collect(request_id, timeout=3)
    site.worker()
    assert patient.collect(request_id).completions


def test_symlinks_lead_a_worker_nowhere(site, tmp_path):
    secret, target = tmp_path / "secret", tmp_path / "target"
    secret.write_text('{"password": 1}')
    target.write_text("untouched")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/file.abc").write_text("untouched")
    (site.root / "requests/x.json").symlink_to(secret)
    (site.root / "results/y.json").symlink_to(target)
    (site.root / "claimed/dead").symlink_to(tmp_path / "private")
    (site.root / "workers/dead").symlink_to(tmp_path / "private")
    site.by_hand("y")
    site.worker()
    assert site.record("x")["error"] == "the request is a symbolic link; copy the file instead"
    until(lambda: site.files("refused"))
    assert site.generate("slow 1.5").completions  # long enough for a patrol
    assert (target.read_text(), secret.read_text()) == ("untouched", '{"password": 1}')
    assert os.listdir(tmp_path / "private") == ["file.abc"]


def test_a_sleeping_worker_is_no_reason_to_put_off_an_error(site):
    site.client.sleep(site.worker().worker_id)
    site.worker(engine_args={"on_load": "raise"})
    with pytest.raises(WeightsError, match="scripted failure"):
        site.generate()
