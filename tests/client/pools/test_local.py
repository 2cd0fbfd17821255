import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollout_client import Pool, RolloutClient, SetupError, WorkerError
from rollout_client.pools.pending import PendingWorkers
from rollout_spool.queue.heartbeat import read_status
from tests.support import scripted
from tests.support.cluster_rig.node import pool_command
from tests.support.gpus import Cards
from tests.support.harness import FakeClock, all_gone, family, plant_worker, until


@pytest.fixture
def launch(site, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(site.folder / "state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    for name, value in Cards(site.folder, 8).env.items():
        monkeypatch.setenv(name, value)

    def launch(name="gen", engine_args=None, **settings):
        pool = Pool(site.root, name)
        journal = {"journal": str(site.folder / "journal")}
        pool.launch(engine=scripted.NAME, engine_args=journal | (engine_args or {}), **settings)
        return pool

    yield launch
    for pool in Pool.all(site.root):
        pool.stop()


def pids(pool):
    return [int(job.job_id) for job in pool.status().jobs]


def test_each_group_of_gpus_gets_one_worker_however_many_launch_at_once(site, launch):
    with ThreadPoolExecutor(4) as threads:
        pool, *_ = threads.map(lambda _: launch(tp=2), range(4))
    assert site.generate().completions
    until(lambda: len(site.journal("start")) == 2)
    groups = [start["env"]["CUDA_VISIBLE_DEVICES"].split(",") for start in site.journal("start")]
    assert ([len(group) for group in groups], {*groups[0], *groups[1]}) == ([2, 2], set("4567"))
    assert len(site.spool.workers.names()) == len(pids(pool)) == 2


def test_launching_again_replaces_only_a_worker_that_died(site, launch):
    dead, living = pids(launch(size=2))
    until(lambda: len(site.journal("start")) == 2)
    processes = family(dead)
    processes[0].kill()
    until(lambda: all_gone(processes))
    new, kept = pids(launch(size=2))
    assert (new != dead, kept) == (True, living)


@pytest.mark.slow
def test_a_pool_is_resized_and_drained_from_the_command_line(site, launch):
    def command(*arguments):
        return json.loads(subprocess.check_output(pool_command(site, *arguments)))

    (first,) = pids(launch(size=1, drain_s=60))
    request_id = site.submit(site.gated)
    site.until_running(site.gated)
    (worker_id,) = site.spool.workers.names()
    assert len(command("resize", "gen", 2)["jobs"]) == 2
    assert [job["job_id"] for job in command("resize", "gen", 1)["jobs"]] == [str(first)]
    with ThreadPoolExecutor() as threads:
        drained = threads.submit(command, "drain", "gen")
        until(lambda: read_status(site.spool, worker_id).state == "draining")
        site.gate.touch()
    assert site.collect(request_id).completions
    assert command("list") == [drained.result()]
    assert drained.result()["jobs"] == []


def test_stopping_hands_work_back_and_spares_another_pool(site, launch):
    pool = launch(size=1, drain_s=1000)
    site.submit(site.gated)
    site.until_running(site.gated)
    job, *its_worker = family(*pids(pool))
    other = launch("gen-2", gpus=[3])
    spared = pids(other)
    pool.stop()
    assert all_gone(its_worker)
    until(lambda: all_gone([job]))  # it leaves the pool while the kernel is still ending it
    site.until_running(site.gated, times=2)
    assert pids(other) == spared
    assert [pool.name for pool in Pool.all(site.root)] == ["gen-2"]


def test_a_pool_starts_when_a_given_process_has_ended(site, launch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as trainer:
        pool = launch(size=1, after=trainer.pid)
        launch("undelayed", no_gpu=True)
        assert site.generate().completions
        assert [job.state for job in pool.status().jobs] == ["waiting"]
        trainer.communicate(b"\n")
    until(lambda: len(site.journal("start")) == 2)
    assert [start["env"]["CUDA_VISIBLE_DEVICES"] for start in site.journal("start")] == ["", "7"]


def test_a_trainer_can_launch_a_pool_that_starts_after_the_trainer_itself(site, launch):
    settings = f"size=1, after=os.getpid(), engine={scripted.NAME!r}"
    code = f"import os, sys, rollout_client as r; r.Pool(sys.argv[1], 'gen').launch({settings})"
    with subprocess.Popen(
        [sys.executable, "-c", f"{code}; input()", site.root], stdin=subprocess.PIPE
    ) as trainer:
        (job,) = until(psutil.Process(trainer.pid).children)
        launch("undelayed", no_gpu=True)
        until(lambda: site.journal("start"))
        assert job.children() == []
        trainer.communicate(b"\n")
    until(lambda: len(site.spool.workers.names()) == 2)


def worker_of(job):
    (worker,) = until(psutil.Process(job).children)
    return worker


@pytest.mark.slow
def test_a_killed_worker_is_replaced_with_the_time_that_is_left_and_its_request_is_served(
    site, launch
):
    (job,) = pids(pool := launch(size=1, time_limit_s=1000))
    request_id = site.submit(site.gated)
    site.until_running(site.gated)
    worker_of(job).kill()
    site.until_running(site.gated, times=2)
    site.gate.touch()
    assert site.collect(request_id).completions
    assert (pids(pool), site.files("pools")) == ([job], ["pools/gen.json"])
    assert 0 < float(worker_of(job).cmdline()[-1].removeprefix("--time-limit-s=")) < 999


@pytest.mark.slow
def test_a_pool_gives_up_on_workers_that_keep_failing_until_it_is_launched_again(site, launch):
    (broken := site.folder / "broken").touch()
    settings = {"size": 1, "max_restarts": 1, "engine_args": {"broken_while": str(broken)}}
    pool = launch(**settings)
    until(lambda: not pids(pool))
    assert len(site.spool.workers.names()) == 2
    assert PendingWorkers(site.spool).reason() is None
    listing = subprocess.check_output(pool_command(site, "list")[:-1], text=True)
    assert "0  failed   worker " in listing
    assert "the GPU has fallen off the bus (failure 2 in a row)" in listing
    broken.unlink()
    launch(**settings)
    until(lambda: site.journal("start"))
    assert site.generate().completions
    assert pool.status().gave_up == {}


@pytest.mark.slow
def test_a_wait_outlasts_a_pools_restarts_and_fails_with_the_cause_once_it_gives_up(site, launch):
    (broken := site.folder / "broken").touch()
    launch(size=1, max_restarts=2, engine_args={"broken_while": str(broken)})
    client = RolloutClient(site.root, worker_wait_s=0)
    with pytest.raises(WorkerError, match="the GPU has fallen off the bus"):
        client.generate(["hello"], weights_dir=site.a, max_tokens=1, timeout=120)
    assert len(site.spool.workers.names()) == 3


def test_a_job_that_backs_off_says_why_and_stops_when_told(site, launch):
    pool = launch(size=1, max_restarts=100, engine_args={"on_start": "raise"})
    until(lambda: "scripted failure" in (PendingWorkers(site.spool).reason() or ""))
    pool.stop()
    assert site.files("pools") == []


def test_a_worker_that_ends_by_its_own_settings_is_not_replaced(site, launch):
    pool = launch(size=1, idle_exit_s=0.1)
    until(lambda: not pids(pool))
    assert (len(site.spool.workers.names()), pool.status().gave_up) == (1, {})


def test_a_worker_is_not_replaced_once_its_spool_has_been_deleted(site, launch):
    (job,) = pids(launch(size=1))
    until(lambda: site.journal("start"))
    processes = family(job)
    site.root.rename(moved := site.folder / "moved")
    processes[1].kill()
    until(lambda: all_gone(processes))
    assert not site.root.exists()
    shutil.move(moved, site.root)


def test_a_running_job_counts_as_a_worker_to_come_for_two_minutes_of_each_outage(site, launch):
    launch(size=1)
    until(lambda: site.journal("start"))
    pending, coming = PendingWorkers(site.spool, clock := FakeClock()), []
    for _ in range(14):
        coming.append(pending.reason() is not None)
        clock.now += 10
    assert coming == [True] * 12 + [False] * 2
    clock.now += 3600
    assert "its worker is not serving yet" in pending.reason()
    plant_worker(site.spool, "stuck", state="failed", lease_s=600)
    assert PendingWorkers(site.spool).reason() is None


def test_a_pool_that_starts_after_this_process_is_not_waited_for(site, launch):
    launch("never", no_gpu=True, after=os.getpid())
    assert PendingWorkers(site.spool).reason() is None
    launch("later", no_gpu=True, after=os.getppid())
    assert f"later is waiting for process {os.getppid()}" in PendingWorkers(site.spool).reason()


def test_a_running_pool_refuses_other_settings(launch):
    pool = launch(size=1)
    with pytest.raises(SetupError, match="running with other settings"):
        launch(size=1, dtype="float16")
    pool.drain()
    assert len(pids(launch(size=1, dtype="float16"))) == 1


def test_a_pool_whose_private_record_is_lost_can_be_stopped_but_not_grown(site, launch):
    pool = launch(size=1)
    (job,) = pids(pool)
    next(site.folder.glob("state/**/pool.json")).unlink()
    with pytest.raises(SetupError, match="launch it again"):
        pool.resize(2)
    assert pids(pool) == [job]
    pool.stop()
    until(lambda: not psutil.pid_exists(job))
