import shutil
import signal

import pytest

import rollout_worker
from rollout_client import EngineError, WeightsError, WorkerError
from rollout_worker.supervisor.clock import AwakeClock
from tests.support import scripted
from tests.support.harness import REPO, FakeClock, all_gone, family, until
from tests.support.processes import kill_descendant, send


def engine_pid(site, worker):
    return until(lambda: site.status(worker).engine_pid)


def test_a_killed_engine_is_replaced_with_its_children_gone_and_the_request_retried(site):
    worker = site.worker(engine_args={"child": True})
    request_id = site.submit(site.gated, "quick")
    site.until_running(site.gated)
    old = family(engine_pid(site, worker))
    kill_descendant(old[0].pid, worker.pid)
    site.until_running(site.gated, times=2)
    site.gate.touch()
    assert site.collect(request_id).provenance[0].attempt == 2
    until(lambda: all_gone(old))


@pytest.mark.slow
def test_a_hung_engine_has_its_stacks_dumped_and_is_replaced(site):
    worker = site.worker(stall_s=0.5)
    site.generate()
    site.submit("hang", request_id="x")
    site.until_running("hang", times=2)
    site.client.cancel("x")
    assert site.generate().completions
    assert " in act" in worker.log_path.read_text()


def test_sigusr1_dumps_the_stacks_of_both_processes_and_harms_neither(site):
    worker = site.worker()
    send(worker, signal.SIGUSR1)
    until(
        lambda: all(
            name in worker.log_path.read_text() for name in ("supervisor/loop.py", "runner/loop.py")
        )
    )
    assert site.generate().completions
    assert len(site.journal("start")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poison", "cause"), [("crash", "signal 9"), ("raise", "scripted failure")]
)
def test_a_request_that_kills_every_engine_fails_and_its_batch_is_served(site, poison, cause):
    innocent = [site.submit("slow 0.1") for _ in range(3)]
    culprit = site.submit(poison)
    innocent += [site.submit("slow 0.1") for _ in range(4)]
    site.worker()
    with pytest.raises(EngineError, match=f"3 times with no other running.*{cause}") as caught:
        site.collect(culprit)
    assert caught.value.code == "engine_crashed"
    assert all(site.collect(request_id).completions for request_id in innocent)


def test_nan_is_an_error_that_names_its_place(site):
    site.worker()
    with pytest.raises(EngineError, match="prompt 1, sample 0, token 2 is nan"):
        site.generate("fine", "nan")


def test_nan_after_a_swap_gets_a_fresh_engine_before_the_weights_are_blamed(site):
    site.worker()
    site.generate()
    result = site.generate(weights_dir=scripted.save(site.b, 2, spoiled_by_a_swap=True))
    assert set(result.logprobs[0][0]) == {-2}
    assert result.provenance[0].restart_cause == "logprobs after a swap were not finite"
    with pytest.raises(EngineError, match="hold NaN"):
        site.generate("nan")
    assert len(site.journal("start")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "crash", "hang"])
def test_after_a_failed_load_only_a_fresh_engine_serves(site, fault):
    site.worker(load_timeout_s=3 if fault == "hang" else 60)  # it limits each start too
    before = site.generate()
    with pytest.raises(WeightsError, match="cannot load") as caught:
        site.generate(weights_dir=scripted.save(site.b, 2, on_load=fault))
    assert caught.value.code == "load_failed"
    after = site.generate()
    assert after.logprobs == before.logprobs
    assert after.provenance[0].engine_pid != before.provenance[0].engine_pid


def test_another_architecture_gets_a_new_engine(site):
    site.worker()
    site.generate()
    assert site.generate(weights_dir=scripted.save(site.b, 2, architecture="other")).engine_reloaded
    assert len(site.journal("start")) == 2


@pytest.mark.slow
def test_an_engine_that_cannot_restart_hands_back_its_work_and_keeps_trying(site):
    broken = site.folder / "broken"
    worker = site.worker(engine_args={"broken_while": str(broken)})
    request_id = site.submit(site.gated)
    site.until_running(site.gated)
    broken.touch()
    kill_descendant(engine_pid(site, worker), worker.pid)
    with pytest.raises(WorkerError, match="fallen off the bus"):
        site.collect(request_id)
    assert site.files() == [f"requests/{request_id}.json"]
    broken.unlink()
    site.gate.touch()
    assert site.record(request_id)["completions"]


def test_an_upgrade_under_a_live_worker_is_noticed(site, tmp_path):
    code = tmp_path / "code"
    shutil.copytree(rollout_worker.__path__[0], code / "rollout_worker")
    worker = site.worker(env={"PYTHONPATH": f"{code}:{REPO}"})
    with open(code / "rollout_worker/ipc.py", "a") as source:
        source.write("# upgraded")
    kill_descendant(engine_pid(site, worker), worker.pid)
    assert "changed on disk" in until(lambda: site.status(worker).cause)


def test_a_freeze_of_the_worker_is_not_time_that_the_engine_wasted():
    source = FakeClock()
    clock = AwakeClock(longest_gap_s=1, source=source)
    source.now += 0.5
    assert clock() == 0.5
    source.now += 3600
    assert clock() == 1.5
