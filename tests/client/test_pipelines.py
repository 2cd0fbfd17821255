import asyncio
import threading

import pytest

from rollout_client import CollectTimeoutError, EngineError, WorkerError
from rollout_client.aio import AsyncRolloutClient
from tests.support import until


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


def test_an_error_or_a_timeout_leaves_the_other_requests_alone(site):
    site.worker()
    slow = site.submit(site.gated)
    with pytest.raises(EngineError):
        list(site.client.as_completed([slow, site.submit("refuse")], enough=1))
    with pytest.raises(CollectTimeoutError):
        list(site.client.as_completed([slow], timeout=0.1))
    site.gate.touch()
    assert site.collect(slow).completions


def test_a_thousand_waiting_coroutines_share_one_watcher(site):
    site.worker(max_sequences=1000)
    client, before = AsyncRolloutClient(site.root), threading.active_count()

    async def main():
        options = {"weights_dir": site.a, "max_tokens": 1}
        calls = [client.generate([site.gated], metadata={"n": n}, **options) for n in range(1000)]
        everything = asyncio.gather(*calls)
        await asyncio.to_thread(site.until_running, site.gated, 1000)
        threads = threading.active_count() - before
        site.gate.touch()
        return threads, await everything

    threads, results = asyncio.run(main())
    assert threads < 50  # the watcher's few, and asyncio's pool
    assert [result.metadata["n"] for result in results] == list(range(1000))


def test_cancelling_a_task_cancels_its_request_but_a_timeout_does_not(site):
    site.worker()
    client, options = AsyncRolloutClient(site.root), {"weights_dir": site.a, "max_tokens": 1}

    async def main():
        task = asyncio.create_task(client.generate([site.gated], **options))
        await asyncio.to_thread(site.until_running, site.gated)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert site.files() == []
        request_id = await client.submit([site.gated], **options)
        with pytest.raises(CollectTimeoutError):
            await client.collect(request_id, timeout=0.1)
        site.gate.touch()
        return await client.collect(request_id)

    assert asyncio.run(main()).completions


def test_a_worker_finishes_its_work_before_it_sleeps_and_takes_none_until_woken(site):
    worker = site.worker(idle_exit_s=2)
    running = site.submit(site.gated)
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


def test_there_must_be_a_worker_to_put_to_sleep(site):
    with pytest.raises(WorkerError, match="no live worker w"):
        site.client.sleep("w")
