"""Samples outlive their workers. Real engines are in the contract suite."""

import json
import signal

import pytest

from rollout_client import CancelledError, EngineError
from rollout_client.core.partial import partial
from rollout_worker.supervisor.jobs import dispatcher
from rollout_worker.supervisor.jobs.checker import PLAIN
from rollout_worker.supervisor.jobs.job import sequence_seed
from tests.support import scripted, simulated
from tests.support.harness import all_gone, family, until
from tests.support.processes import kill_descendant, send
from tests.support.publishing import publish

LONG, SHORT = [1000, 0], [5, 0]
FAST = {"step_s": 0, "sequence_s": 0}


@pytest.fixture
def counts(tmp_path):
    (tmp_path / "counts").mkdir()
    return tmp_path / "counts"


@pytest.fixture
def worker(site, counts):
    """By default so slow that a long sample is still running whenever the test acts."""

    def worker(costs=None, **settings):
        arguments = {"counts": str(counts), "step_s": 0.03} | (costs or {})
        return site.worker(arguments, engine=simulated.NAME, **{"progress_every_s": 0.2} | settings)

    return worker


def submit(site, **options):
    return site.submit(LONG, SHORT, **{"max_tokens": 2000, "n_samples_per_prompt": 2} | options)


def saved(site, request_id):
    return len(partial(site.spool, request_id).completions[0][0])


def assert_whole(result):
    assert result.completions == [
        [scripted.tokens_for(sequence_seed(result.seed, row, n), length) for n in range(2)]
        for row, length in enumerate((1000, 5))
    ]
    assert result.texts == [["1000 tokens"] * 2, ["5 tokens"] * 2]


def test_after_a_drain_not_one_token_is_drawn_again(site, worker, counts):
    first = worker(drain_s=0, progress_every_s=1000)
    request_id = submit(site)
    until(lambda: site.status(first).tokens > 30)
    assert site.files("progress") == []
    first.stop()
    worker(FAST)
    assert_whole(result := site.collect(request_id))
    assert simulated.totals(counts)[0] == 2010
    assert [(p.attempt, p.earlier_workers) for p in result.provenance] == [(2, [first.worker_id])]
    until(lambda: site.spool.progress.names() == [])


def test_after_kill_9_nothing_that_was_saved_is_drawn_again(site, worker, counts):
    first, request_id = worker(), submit(site)
    until(lambda: saved(site, request_id) > 10)
    processes = family(first.pid)
    send(first, signal.SIGKILL)
    until(lambda: all_gone(processes))
    so_far, before = partial(site.spool, request_id), simulated.totals(counts)[0]
    assert so_far.finish_reasons == [[None, None], ["stop", "stop"]]
    worker(FAST)
    assert_whole(result := site.collect(request_id))
    assert simulated.totals(counts)[0] - before == 2000 - sum(map(len, so_far.completions[0]))
    assert result.provenance[0].attempt == 2


@pytest.mark.slow
def test_after_an_engine_crash_the_same_worker_goes_on_from_what_it_has(site, worker, counts):
    only, request_id = worker({"step_s": 0.003}), submit(site)
    kept = until(lambda: saved(site, request_id))
    kill_descendant(pid := until(lambda: site.status(only).engine_pid), only.pid)
    assert_whole(site.collect(request_id))
    (counts / str(pid)).unlink()
    # After a crash, the worker first checks its new engine with a few tokens.
    assert 0 < simulated.totals(counts)[0] - PLAIN.max_tokens <= 2 * (1000 - kept)


@pytest.mark.slow
def test_a_frozen_worker_that_returns_leaves_nothing_behind(site, worker):
    frozen, request_id = worker(lease_s=1), submit(site)
    until(lambda: saved(site, request_id))
    send(frozen, signal.SIGSTOP)
    try:
        worker(FAST)
        assert_whole(site.collect(request_id))
    finally:
        send(frozen, signal.SIGCONT)
    until(lambda: "taken over" in frozen.log_path.read_text())
    until(lambda: site.files() == site.spool.progress.names() == [])


def test_a_cancel_takes_the_progress_with_it(site, worker):
    only, request_id = worker(), submit(site)
    until(lambda: saved(site, request_id) and site.status(only).state == "busy")
    site.client.cancel(request_id)
    with pytest.raises(CancelledError):
        site.collect(request_id)
    until(lambda: site.status(only).state == "idle")
    assert site.spool.progress.names() == []


def test_tokens_from_weights_that_have_been_overwritten_are_not_kept(site, worker):
    first = worker(drain_s=0)
    site.by_hand("x", prompts=[LONG], max_tokens=2000)  # with no stamp, it takes what is there
    until(lambda: saved(site, "x"))
    first.stop()
    scripted.save(site.a, 7)
    worker(FAST)
    result = site.collect("x")
    assert (result.logprobs, result.provenance[0].earlier_workers) == ([[[-7.0] * 1000]], [])


@pytest.mark.slow
def test_a_follower_goes_on_with_the_newest_weights_and_its_spans_say_so(site, worker):
    first = worker(drain_s=0)
    request_id = submit(site, weights_dir=publish(site, 1), follow=True)
    until(lambda: saved(site, request_id) > 5)
    first.stop()
    seam = saved(site, request_id)
    publish(site, 2)
    worker(FAST)
    assert_whole(result := site.collect(request_id))
    spans = [(s.start, s.end, s.weights_version) for s in result.weight_spans[0][0]]
    assert spans == [(0, seam, 1), (seam, 1000, 2)]
    assert result.logprobs[0][0] == [-1] * seam + [-2] * (1000 - seam)


@pytest.mark.slow
def test_an_engine_that_cannot_resume_keeps_finished_samples_and_draws_the_rest_again(site, worker):
    first, request_id = worker(drain_s=0), submit(site, max_tokens=1000)
    until(lambda: saved(site, request_id) > 5)
    first.stop()
    site.worker()
    result = site.collect(request_id)
    assert_whole(result)
    assert len(site.journal("add")) == 2


@pytest.mark.slow
def test_a_request_that_takes_down_every_worker_ends_and_its_neighbour_is_served(site):
    poison, neighbour = site.submit("kill worker"), site.submit("slow 0.5")
    tries = dispatcher.LOSSES_BEFORE_RUNNING_ALONE + dispatcher.LOSSES_ALONE_ALLOWED
    record = site.root / f"results/{poison}.json"
    for _ in range(tries + 1):
        site.gate.unlink(missing_ok=True)  # or it could die before we have seen it start
        processes = family(site.worker({"on_start": site.gated}, wait=False).pid)[:1]
        site.gate.touch()
        until(lambda processes=processes: record.exists() or all_gone(processes))
    with pytest.raises(EngineError, match="taking down their hosts"):
        site.collect(poison)
    assert site.collect(neighbour).completions
    assert json.loads(record.read_text())["error_code"] == "engine_crashed"


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["removed", "a file in its place"])
def test_a_progress_folder_that_cannot_be_used_costs_no_request(site, worker, damage):
    worker({"step_s": 0.001})
    if damage == "removed":
        (site.root / "progress").rmdir()
    else:
        (site.root / "progress/x.saved").touch()
    assert_whole(site.collect(submit(site, request_id="x")))
