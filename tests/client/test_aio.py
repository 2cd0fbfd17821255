import asyncio
import gc
import threading

import pytest

from rollout_client import CollectTimeoutError, EngineError
from rollout_client.aio import AsyncRolloutClient
from rollout_client.core import submission
from rollout_client.core.submission import Submission
from rollout_client.core.waiter import Waiter


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("step", ["read", "result", "remove", "remove_collected"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_await_that_is_cancelled_at_any_step_leaves_the_result(site, monkeypatch, step, when):
    fields = {"weights_dir": site.a, "max_tokens": 2048, "request_id": "x"}
    site.worker()
    expected = site.client.generate(["a", "b"], keep=True, timeout=60, **fields)
    client, real = AsyncRolloutClient(site.root), getattr(Submission, step)
    reached, resume = threading.Event(), threading.Event()

    def pausing(*arguments):
        value = real(*arguments) if when == "after" else None
        reached.set()
        resume.wait()
        return value if when == "after" else real(*arguments)

    async def main():
        task = asyncio.create_task(client.collect("x"))
        await asyncio.to_thread(reached.wait)
        task.cancel()
        await asyncio.sleep(0.05)
        resume.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    with monkeypatch.context() as patch:
        patch.setattr(Submission, step, pausing)
        asyncio.run(main())
    assert asyncio.run(client.collect("x", timeout=60)) == expected
    assert site.files() == []


def test_a_timeout_of_zero_takes_a_result_that_is_there(site):
    site.worker()
    client, done, running = AsyncRolloutClient(site.root), site.submit(), site.submit(site.gated)
    site.record(done)
    assert asyncio.run(client.collect(done, timeout=0)).completions
    with pytest.raises(CollectTimeoutError):
        asyncio.run(client.collect(running, timeout=0))
    assert asyncio.run(client.discard(running))
    assert site.files() == []


def test_a_refused_part_ends_its_batch_at_once(site):
    site.worker()
    options = {"weights_dir": site.a, "max_tokens": 2048, "timeout": 60}
    with pytest.raises(EngineError, match="scripted refusal"):
        asyncio.run(AsyncRolloutClient(site.root).generate([site.gated, "refuse"], **options))
    assert site.files("requests", "claimed") == []


@pytest.mark.slow
def test_calls_leave_no_memory_behind_however_they_end(site):
    site.worker()
    client, options = AsyncRolloutClient(site.root), {"weights_dir": site.a, "max_tokens": 1}

    def kept():
        gc.collect()
        return sum(type(each) in (Submission, Waiter) for each in gc.get_objects()), len(
            submission.summaries[site.spool.real_root].by_id
        )

    async def main():
        calls = [client.generate([prompt], **options) for prompt in ["a", "refuse"] * 20]
        calls += [
            asyncio.wait_for(client.generate([site.gated], **options), 0.2) for _ in range(20)
        ]
        return [type(end).__name__ for end in await asyncio.gather(*calls, return_exceptions=True)]

    before = kept()
    assert set(asyncio.run(main())) == {"Result", "EngineError", "TimeoutError"}
    objects, summaries = kept()
    assert (objects - before[0] < 5, summaries) == (True, before[1])
