import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from rollout_client import RolloutClient
from rollout_spool import claims, tickets
from rollout_spool.cleanup import MIN_AGE_S, sweep
from rollout_spool.files import Folder
from tests.ops.support import age, run, run_json
from tests.publishing import publish, versions
from tests.support import plant_worker

HOUR, DAY = 3600, 86400
EVERYWHERE = ("tmp", "tickets", "results", "settling", "refused", "workers", "logs")


def finish(site, request_id, record=b"{}"):
    stem = claims.settle(site.spool, claims.waiting(site.spool, request_id), record)
    claims.deliver(site.spool, [stem])


def split_batch(site, request_id):
    """The ids of the two parts of a new batch."""
    with (
        mock.patch.object(RolloutClient, "_parts_for", return_value=2),
        pytest.raises(TimeoutError),
    ):
        site.generate("a", "b", n_samples_per_prompt=16, request_id=request_id, timeout=0)
    return [part.request_id for part in tickets.read(site.spool, request_id).parts]


def litter(site):
    finish(site, site.submit(request_id="named"))
    finish(site, site.by_hand("plain"))
    site.spool.stage(b"half a file")
    (site.root / "tickets/damaged.json").write_text("{")
    (site.root / "settling/ended.0123.record").touch()
    (site.root / "refused/folder.0123/inside").mkdir(parents=True)
    plant_worker(site.spool, "dead", exited=True)
    for name in ("dead.log", "dead.log.1", "unrecorded.log"):
        (site.root / "logs" / name).write_text("a line")
    (site.root / "trainers/dead").mkdir()


def test_each_kind_of_leftover_goes_once_it_is_old_and_a_dry_run_only_lists_it(site):
    litter(site)
    age(site.root, 2 * HOUR)
    assert run("gc", site.root).stdout == "removed nothing\n"
    before = site.files(*EVERYWHERE)
    _, plan = run_json("gc", site.root, "--older-than=1h", "--dry-run")
    assert site.files(*EVERYWHERE) == before
    assert len(plan["removals"]) == 9
    assert run("gc", site.root, "--older-than=1h").stdout.startswith(
        "removed 1 log, 1 refused file, 2 results, 1 stray record, 1 temp file, 1 ticket, "
        "1 trainer, 1 worker: "
    )
    assert [path.name for path in site.root.glob("*/*")] == []


def test_nothing_young_goes_whatever_the_limits(site):
    litter(site)
    age(site.root, MIN_AGE_S - 60)
    assert sweep(site.spool, 0, max_bytes=0) == []
    assert "at least 10m" in run("gc", site.root, "--older-than=1m").stderr
    assert "write it like" in run("gc", site.root, "--older-than=7").stderr


def test_a_size_limit_takes_the_oldest_first(site):
    for hours in (1, 2, 3):
        finish(site, site.by_hand(f"r{hours}"), bytes(1000))
        age(site.root / f"results/r{hours}.json", hours * HOUR)
    run("gc", site.root, "--max-size=1.5kB")
    assert site.files() == ["results/r1.json"]


def test_old_checkpoints_go_only_if_asked_and_never_the_last_or_a_needed_one(site):
    published = [publish(site, value, keep=None) for value in range(4)]
    site.submit(weights_dir=published[1])
    (site.root / "checkpoints/policy/partial.0123").mkdir()
    age(site.root, 2 * DAY)
    assert run("gc", site.root).stdout == "removed nothing\n"
    _, plan = run_json("gc", site.root, "--keep-checkpoints=1", "--dry-run")
    assert [gone["name"] for gone in plan["removals"]] == ["policy/00000001", "policy/00000003"]
    assert versions(site) == [1, 2, 3, 4]
    assert "removed 2 checkpoints: 20" in run("gc", site.root, "--keep-checkpoints=1").stdout
    assert versions(site) == [2, 4]


def test_checkpoints_count_towards_the_size_limit(site):
    for value in range(4):
        publish(site, value, keep=None)
        age(site.root / "checkpoints", HOUR)
    assert sweep(site.spool, DAY, keep_checkpoints=1) == []
    sweep(site.spool, DAY, keep_checkpoints=1, max_bytes=150_000)
    assert versions(site) == [3, 4]


def test_a_request_that_has_not_ended_stays_however_old_it_is(site):
    site.submit(request_id="waiting")
    (site.spool.claimed / "dead").make()
    claims.claim(site.spool, site.submit(request_id="claimed"), "dead")
    with mock.patch.object(claims, "deliver"):  # the worker dies before it delivers
        finish(site, site.submit(request_id="settled"))
    finish(site, split_batch(site, "half-done")[0])
    with mock.patch.object(tickets, "enqueue_staged"):  # the submitter dies before it queues
        site.submit(request_id="staged")
    age(site.root, 30 * DAY)
    assert sweep(site.spool, HOUR, max_bytes=0) == []
    site.worker()
    assert site.collect("staged").completions


def test_a_record_stays_while_its_stalled_writer_could_still_make_it_the_answer(site):
    site.submit(request_id="x")
    move = Folder.move

    def stall_then_move(*arguments):
        age(site.root, DAY)
        sweep(site.spool, HOUR)
        return move(*arguments)

    with mock.patch.object(Folder, "move", stall_then_move):
        finish(site, "x")
    assert site.files("results") == ["results/x.json"]


def test_a_batch_goes_whole_once_its_last_part_is_old_and_its_ticket_goes_first(site):
    first, second = split_batch(site, "batch")
    finish(site, first)
    age(site.root, DAY)
    finish(site, second)
    assert sweep(site.spool, HOUR) == []
    age(site.root, DAY)
    with mock.patch.object(claims, "remove_result", side_effect=PermissionError("denied")):
        assert [removal.error for removal in sweep(site.spool, HOUR)] == ["denied"]
    assert (site.files("tickets"), len(site.files("results"))) == ([], 2)
    sweep(site.spool, HOUR)
    assert site.files() == []


def test_an_id_that_is_used_again_during_a_sweep_keeps_its_new_result(site):
    finish(site, site.by_hand("x"))
    age(site.root, DAY)

    def collect_and_use_again():
        claims.remove_result(site.spool, "x")
        finish(site, site.by_hand("x"), b"new")
        return []

    with mock.patch("rollout_spool.cleanup.Roster") as roster:  # asked after results are listed
        roster().look = collect_and_use_again
        assert sweep(site.spool, HOUR) == []
    assert (site.root / "results/x.json").read_bytes() == b"new"


def test_ages_are_those_of_the_file_server(site):
    litter(site)
    age(site.root, DAY)
    with mock.patch.object(site.spool, "now", return_value=site.spool.now() - DAY):
        assert sweep(site.spool, HOUR) == []


def test_a_symlink_goes_and_its_target_stays(site):
    for name in ("refused/x", "tmp/x", "results/x.json", "tickets/y.json", "logs/x.log"):
        (site.root / name).symlink_to(site.a)
    age(site.root, DAY)
    assert len(sweep(site.spool, HOUR)) == 5
    assert sorted(os.listdir(site.a)) == ["config.json", "model.safetensors"]


def test_two_sweeps_at_once_disturb_no_live_worker_trainer_or_client(site):
    litter(site)
    age(site.root, DAY)
    worker = site.worker()
    age(worker.log_path, DAY)
    done, removals = threading.Event(), []

    def keep_sweeping():
        while not done.wait(0.005):
            removals.extend(sweep(site.spool, 0, max_bytes=0))

    with ThreadPoolExecutor() as pool, site.client.heartbeat("live"):
        sweepers = [pool.submit(keep_sweeping) for _ in range(2)]
        try:
            results = [site.generate(request_id=f"r{index % 3}") for index in range(30)]
        finally:
            done.set()
        assert [sweeper.result() for sweeper in sweepers] == [None, None]
        assert os.listdir(site.root / "trainers") == ["live"]
    assert all(result.completions for result in results)
    assert removals and not any(removal.error for removal in removals)
    assert os.listdir(site.root / "workers") == [worker.worker_id]
    assert site.files("logs") == [f"logs/{worker.worker_id}.log"]
