import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollout_client import Pool, SetupError
from rollout_spool.heartbeat import read_status
from tests import scripted
from tests.cluster_rig.node import pool_command
from tests.support import all_gone, family, until


@pytest.fixture
def launch(site, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(site.folder / "state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")

    def launch(name="gen", **settings):
        pool = Pool(site.root, name)
        journal = {"journal": str(site.folder / "journal")}
        pool.launch(engine=scripted.NAME, engine_args=journal, **settings)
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
    devices = sorted(start["env"]["CUDA_VISIBLE_DEVICES"] for start in site.journal("start"))
    assert devices == ["4,5", "6,7"]
    assert len(site.spool.workers.names()) == len(pids(pool)) == 2


def test_launching_again_replaces_only_a_worker_that_died(site, launch):
    dead, living = pids(launch(size=2))
    until(lambda: len(site.journal("start")) == 2)
    processes = family(dead)
    processes[0].kill()
    until(lambda: all_gone(processes))
    new, kept = pids(launch(size=2))
    assert (new != dead, kept) == (True, living)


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
    processes = family(*pids(pool))
    other = launch("gen-2", gpus=[3])
    spared = pids(other)
    pool.stop()
    assert all_gone(processes)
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
    assert [start["env"]["CUDA_VISIBLE_DEVICES"] for start in site.journal("start")] == ["", "4"]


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
