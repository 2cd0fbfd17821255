"""What `status`, waits and `batch` say of a request that is slow."""

import asyncio
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from typer.testing import CliRunner

from rollout_client import CollectTimeoutError
from rollout_client.aio import AsyncRolloutClient
from rollout_client.cli.commands import app
from rollout_client.core import explainer, reasons
from rollout_client.core.submitter import Submitter
from rollout_client.core.survey import Survey
from rollout_client.jsonl_batch import progress_bar
from rollout_spool.fs.files import Folder
from rollout_spool.queue import claims, tickets
from tests.support import scripted
from tests.support.harness import plant_worker, until
from tests.support.operations import HOSTILE, age, run, run_json, tree
from tests.support.publishing import publish


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(explainer, "REVIEW_AFTER_S", 0.1)
    monkeypatch.setattr(explainer, "_SECONDS_A_LOOK", 0)


@pytest.fixture
def reviews(monkeypatch):
    """What each review of a wait has found."""
    found, real = [], Survey.holdup

    def holdup(survey, request_ids):
        found.append(real(survey, request_ids))
        return found[-1]

    monkeypatch.setattr(Survey, "holdup", holdup)
    return found


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def once(condition, action):
    """Does `action` on another thread, when the condition holds or has been given up."""

    def wait():
        try:
            until(condition)
        finally:
            action()

    threading.Thread(target=wait, daemon=True).start()


def claimed_by(site, worker_id, request_id):
    (site.spool.claimed / worker_id).make()
    return claims.claim(site.spool, request_id, worker_id)


def explained(site, request_id):
    survey = Survey(site.spool, site.spool.now)
    survey.find([request_id])
    return survey.explain(request_id)


def test_after_a_trainer_is_killed_between_sleep_and_wake_every_kind_of_wait_says_why(
    site, impatient, reviews, caplog
):
    worker = site.worker()
    script = (
        "import os, sys, rollout_client; rollout_client.RolloutClient(sys.argv[1]).sleep(); "
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, site.root]).returncode == -9
    why = f"{worker.worker_id} has been asleep for .*; call wake()"
    request_id, aio = site.submit(), AsyncRolloutClient(site.root)

    with pytest.raises(CollectTimeoutError, match=f"It is queued .*{why}"):
        site.collect(request_id, timeout=0.5)
    with pytest.raises(CollectTimeoutError, match=why):
        asyncio.run(aio.collect(request_id, timeout=0.5))
    publish(site, 1, step=0)
    options = {"name": "s", "groups_per_step": 1, "max_staleness": 0, "max_tokens": 1}
    with (
        site.client.stream(["a"], **options) as stream,
        pytest.raises(CollectTimeoutError, match=f"{why}.*take again"),
    ):
        stream.take(timeout=0.5)
    assert re.search(f"longest wait .*{why}", run("status", site.root).stdout)

    caplog.clear(), reviews.clear()
    once(lambda: len(reviews) >= 5, site.client.wake)
    site.collect(request_id)
    [warning] = warnings(caplog)
    assert re.match(f"no progress on request {request_id}. It is queued .*{why}", warning)


def test_many_coroutines_that_wait_for_one_thing_give_one_warning(site, impatient, reviews, caplog):
    worker = site.worker(engine_args={"on_load": site.gated})
    aio, request_ids = AsyncRolloutClient(site.root), [site.submit() for _ in range(20)]
    until(lambda: (status := site.status(worker)).state == "loading" and status.requests_held == 20)

    async def collect_all():
        await asyncio.gather(*(aio.collect(request_id, 60) for request_id in request_ids))

    once(lambda: len(reviews) >= 80, site.gate.touch)
    asyncio.run(collect_all())
    [warning] = warnings(caplog)
    assert f"has been loading {site.a} for" in warning


def test_a_long_sample_is_progress_and_a_request_behind_it_is_told_so(
    site, impatient, reviews, caplog
):
    worker = site.worker()
    long = site.submit(site.gated)
    until(lambda: site.status(worker).steps)
    behind = site.submit(weights_dir=site.b)
    with pytest.raises(CollectTimeoutError, match=f"is busy with other weights, {site.a}"):
        site.collect(behind, timeout=0.5)
    with pytest.raises(CollectTimeoutError, match="is drawing it"):
        site.collect(long, timeout=0.5)
    caplog.clear(), reviews.clear()
    once(lambda: len(reviews) >= 3, site.gate.touch)
    site.collect(long)
    assert (reviews[:3], warnings(caplog)) == ([None] * 3, [])


def test_an_engine_that_hangs_is_not_progress(site, monkeypatch):
    monkeypatch.setattr(reasons, "STUCK_S", 0.5)
    site.worker()
    request_id = site.submit("hang")
    until(lambda: explained(site, request_id).waits_for == "engine")


def test_reviews_take_the_place_of_searches_in_a_large_fleet(site, monkeypatch):
    for number in range(200):
        (site.spool.claimed / f"w{number:03}").make()
    plant_worker(site.spool, "w199", state="busy", requests_held=1)
    claimed_by(site, "w199", request_id := site.submit())
    calls, real = Counter(), Folder._open

    def counting(folder, **how):
        if folder.root == site.spool.root:  # an earlier test's watcher may still be polling
            calls[folder.parts[:1]] += 1
        return real(folder, **how)

    monkeypatch.setattr(Folder, "_open", counting)
    reviewer = explainer.Explainer(site.spool)
    reviewer.stalls.add(explainer.Stall({}, [request_id], due=True))
    began = time.monotonic()
    assert reviewer.review(quietly=False) == []
    assert calls["workers",] == 3  # only its holder is read
    assert reviewer.paid_at - began >= calls.total() / 4 - 1  # searches make 8 calls a second
    calls.clear()
    assert reviewer.at_timeout(["other"], [], timeout_s=0.01) is None  # a poll does not look again
    assert not calls


def test_requests_claimed_by_a_worker_that_loads_for_minutes_fail_max_wait(site):
    request_ids = [site.submit() for _ in range(64)]
    age(site.root / "requests", 240)
    worker = site.worker(engine_args={"on_load": site.gated})
    until(lambda: site.status(worker).requests_held == 64)
    code, report = run_json("status", site.root, "--max-wait", "30s")
    assert (code, report["waiting"], report["claimed"]) == (3, 0, 64)
    assert report["longest_wait"]["request"]["waits_for"] == "weights"

    long = site.submit(site.gated + "-too")
    site.gate.touch()
    assert len(list(site.client.as_completed(request_ids, timeout=60))) == 64
    until(lambda: site.status(worker).requests_held == 1)
    until(lambda: explained(site, long).waits_for is None)
    code, report = run_json("status", site.root, "--max-wait", "0s")
    assert (code, report["longest_wait"]) == (0, None)  # drawing is not waiting


@pytest.mark.parametrize(
    ("fields", "status_age", "waits_for", "says"),
    [
        ({"state": "busy"}, 0, None, "is drawing it"),
        ({"state": "busy"}, 240, "engine", "no step from its engine for 4m"),
        ({"state": "stopped", "exited": True}, 0, "worker", "is gone"),
    ],
)
def test_a_request_is_explained_by_its_workers_state_and_the_age_of_that(
    site, fields, status_age, waits_for, says
):
    plant_worker(site.spool, "old", requests_held=1, **fields)
    age(site.root / "workers/old/state.json", status_age)
    claimed_by(site, "old", request_id := site.submit())
    found = explained(site, request_id)
    assert (found.place, found.worker_id, found.waits_for) == ("claimed", "old", waits_for)
    assert says in found.why


def test_status_explains_each_part_of_a_split_batch_and_writes_nothing(site):
    for name in "abcd":
        (site.spool.claimed / name).make()
    texts = dict.fromkeys(["loading_dir", "restart_cause"], HOSTILE)
    plant_worker(site.spool, "a", state="loading", requests_held=1, **texts)
    fields = {"prompts": ["hi"] * 512, "weights_dir": site.a, "max_tokens": 3}
    Submitter(site.spool).submit(fields, "big", split=True)  # a wait's thread could write late
    first, second, third, *rest = tickets.read(site.spool, "big").parts
    claimed_by(site, "a", first.request_id)
    claims.cancel(site.spool, second.request_id)
    site.spool.requests.move(f"{third.request_id}.json", site.spool.tmp, third.staged)
    before = tree(site.root)

    code, report = run_json("status", site.root, "big", "--patience=1s")
    places = [part["place"] for part in report["parts"]]
    assert (code, places) == (0, ["claimed", "ended", "staged", *["queued"] * len(rest)])
    assert report["parts"][1]["error_code"] == "cancelled"
    shown = run("status", site.root, "big", "--patience=1s").stdout
    assert shown.startswith(f"big  {len(places)} parts: 1 claimed, 1 ended, 1 staged")
    assert shown.replace("\n", "").isprintable() and "\nforged" not in shown
    assert tree(site.root) == before


def test_status_marks_an_age_as_a_bound_unless_a_heartbeat_tells_the_time(site):
    done, waiting = site.submit(), site.submit()
    site.client.cancel(done)
    for path in site.root.rglob("*"):
        os.utime(path, (time.time() - 540,) * 2)
    assert "ended at least " in run("status", site.root, done).stdout
    assert "(written at least " in run("status", site.root, waiting).stdout
    site.worker()
    [part] = run_json("status", site.root, done)[1]["parts"]
    assert part["age_exact"] and part["age_s"] >= 539


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nobody"], "unknown_request"),
        (["../x"], "invalid_request"),
        (["x", "--this-host"], "no ID"),
    ],
)
def test_status_of_a_mistaken_id_gets_one_line(site, arguments, complaint):
    done = CliRunner().invoke(app, ["status", "--spool", str(site.root), *arguments])
    assert (done.exit_code, done.stderr.count("\n"), complaint in done.stderr) == (1, 1, True)


def test_a_float32_batch_beside_a_bfloat16_run_says_what_it_waits_for_and_how_to_avoid_it(
    site, impatient, reviews, caplog, monkeypatch
):
    monkeypatch.setattr(progress_bar, "_LOG_EVERY_S", 0)
    site.gate.touch()
    site.worker(engine_args={"on_start": site.gated})
    site.generate(weights_dir=site.client.publish(scripted.save(site.a, dtype="bfloat16")))
    site.gate.unlink()
    rows, output = site.folder / "in.jsonl", site.folder / "out.jsonl"
    rows.write_text(f"{json.dumps({'prompt': 'hi'})}\n" * 40)
    weights = scripted.save(site.b, dtype="float32")

    once(lambda: sum(bool(r and r.waits_for == "restart") for r in reviews) >= 3, site.gate.touch)
    words = "batch", rows, output, "--spool", site.root, "--weights-dir", weights, "--max-tokens=3"
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    advice = "differs in dtype; to avoid such restarts, save or publish all weights in one dtype"
    assert re.search(f"0 of 40 rows, 0 failed; waiting: .* restarting .*{advice}", done.stderr)
    assert (
        sum(f"held up this batch, since the new checkpoint {advice}" in w for w in warnings(caplog))
        == 1
    )
    assert len(output.read_text().splitlines()) == 40
