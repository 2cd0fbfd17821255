import pytest

from rollout_client import CollectTimeoutError, EngineError, WorkerError
from tests.support.harness import plant_worker, until


def test_results_come_as_they_finish(site):
    site.worker()
    slow, quick = site.submit(site.gated), site.submit()
    results = site.client.as_completed([slow, quick], timeout=60)
    assert next(results).request_id == quick
    site.gate.touch()
    assert [result.request_id for result in results] == [slow]


def test_once_enough_are_in_the_rest_are_cancelled_and_cleared(site):
    site.worker()
    stragglers = [site.submit(site.gated) for _ in range(3)]
    site.until_running(site.gated, times=3)
    quick = {site.submit(), site.submit()}
    results = site.client.as_completed([*stragglers, *quick], enough=2, timeout=60)
    assert {result.request_id for result in results} == quick
    until(lambda: len(site.journal("abort")) == 3 and site.files() == [])


def test_the_rest_can_run_on_into_the_next_step(site):
    site.worker()
    slow, quick = site.submit(site.gated), site.submit()
    [first] = site.client.as_completed([slow, quick], enough=1, cancel_rest=False, timeout=60)
    site.until_running(site.gated)
    site.gate.touch()
    [second] = site.client.as_completed([slow], timeout=60)
    assert (first.request_id, second.request_id) == (quick, slow)
    assert (len(site.journal("add")), site.journal("abort"), site.files()) == (2, [], [])


def test_an_error_or_a_timeout_leaves_the_other_requests_alone(site):
    site.worker()
    slow = site.submit(site.gated)
    with pytest.raises(EngineError):
        list(site.client.as_completed([slow, site.submit("refuse")], enough=1))
    with pytest.raises(CollectTimeoutError):
        list(site.client.as_completed([slow], timeout=0.1))
    site.gate.touch()
    assert site.collect(slow).completions


@pytest.mark.slow
def test_a_worker_finishes_its_work_before_it_sleeps_and_takes_none_until_woken(site):
    running = site.submit(site.gated)
    worker = site.worker(idle_exit_s=2)
    site.until_running(site.gated)
    with pytest.raises(CollectTimeoutError, match="not asleep"):
        site.client.sleep(worker.worker_id, timeout=1)
    site.gate.touch()
    site.client.sleep(timeout=60)
    assert site.collect(running).provenance[0].attempt == 1
    waiting = site.submit()
    with pytest.raises(CollectTimeoutError):
        site.collect(waiting, timeout=2.5)
    assert site.status(worker).state == "sleeping"
    site.client.wake(timeout=60)
    assert site.collect(waiting).completions


def test_the_trainers_cached_memory_is_freed_before_a_worker_wakes(site, monkeypatch):
    worker, asleep_when_freed = site.worker(), []
    flag = site.root / "sleep" / worker.worker_id
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: asleep_when_freed.append(flag.exists()))
    site.client.sleep(timeout=60)
    site.client.wake(timeout=60)
    assert asleep_when_freed == [True]


def test_a_failed_worker_is_named_once_the_others_sleep(site):
    healthy = site.worker()
    plant_worker(site.spool, "broken", state="failed", cause="no GPU", lease_s=1000)
    with pytest.raises(WorkerError, match="broken cannot sleep, since it has failed: no GPU"):
        site.client.sleep(timeout=60)
    assert site.status(healthy).state == "sleeping"
    site.client.wake(timeout=60)
    with pytest.raises(WorkerError, match="broken cannot wake"):
        site.client.wake("broken", timeout=60)


def test_there_must_be_a_worker_to_put_to_sleep(site):
    with pytest.raises(WorkerError, match="no live worker w"):
        site.client.sleep("w")
