"""Streams whose rollouts run in `rollout-spool agent`."""

import math
import shutil
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rollout_client import RequestError, RolloutClient, WorkerError
from tests.support import operations
from tests.support.agent_workers import PLAY, AgentFleet
from tests.support.harness import until
from tests.support.trainers.agents import journals, prompts_drawn
from tests.support.trainers.learner import Crash, Learner, all_groups, restarted

OPTIONS = {"agent": PLAY, "seed": 1}

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(site):
    site.client = RolloutClient(site.root, worker_wait_s=math.inf)
    site.worker()
    return AgentFleet(site)


def finish(site, tasks, checkpoint=None, timeout=60, **options):
    """The groups and the failures of a trainer that goes on to the end."""
    groups, failures = [], {}
    learner = Learner(site.client, site.folder, checkpoint)
    with learner.stream(tasks, **OPTIONS | options) as stream:
        while True:
            groups += (taken := learner.train(stream, timeout=timeout))
            failures |= stream.failures
            if not taken:
                return sorted(groups, key=lambda group: group.index), failures


@contextmanager
def under_way(site, tasks, **options):
    """A stream that has sent its orders."""
    learner = Learner(site.client, site.folder)
    with learner.stream(tasks, **OPTIONS | options) as stream:
        with pytest.raises(TimeoutError):
            learner.train(stream, timeout=0)
        yield stream


def send_and_die(site, tasks, **options):
    with pytest.raises(Crash), under_way(site, tasks, **options):
        raise Crash


def players(groups):
    return Counter(rollout.info["worker"] for group in groups for rollout in group.rollouts)


def test_workers_share_the_load_within_their_limits_and_the_monitors_know_them(site, fleet):
    for name, limit in ("a", 100), ("b", 100), ("c", 1):
        fleet.start(name, f"--max-rollouts={limit}")
    until(lambda: fleet.states() == ["idle"] * 3)
    tasks = fleet.tasks(4, gate=str(site.gate), extra=(1, {2: b"3"}))
    with under_way(site, tasks, group_size=6, groups_per_step=4) as stream:
        until(lambda: sum(status.requests_held for status in fleet.statuses()) == 24)
        line = f"{PLAY}: 3 agent workers serving; 24 rollouts claimed, 0 waiting"
        assert line in operations.run("status", site.root).stdout
        text = operations.run("metrics", site.root).stdout
        assert operations.values(text, "rollout_agent_rollouts_claimed") == [24]
        assert sum(operations.values(text, "rollout_agent_workers")) == 3
        site.gate.touch()
        groups = stream.take(60)
    shares = players(groups)
    assert (shares.total(), shares["c"]) == (24, 1) and min(shares["a"], shares["b"]) >= 6
    assert {r.info["extra"] for group in groups for r in group.rollouts} == {"(1, {2: b'3'})"}
    until(lambda: not site.files() and not fleet.orders())


def test_they_go_on_while_the_trainer_is_dead_and_a_restart_adopts_their_work(site, fleet):
    tasks = fleet.tasks(2)
    tasks[1]["gate"] = str(site.gate)
    send_and_die(site, tasks)
    sent = fleet.orders()
    fleet.start()
    until(lambda: fleet.queue.results.names() and len(fleet.events("waiting")) == 2)
    with under_way(site, tasks) as stream:
        assert len(fleet.orders()) == 1 and fleet.orders() < sent
        site.gate.touch()
        assert len(stream.take(60)) == 2
    assert len(fleet.events("begun")) == 2 and len(prompts_drawn(site)) == 4


def test_a_worker_may_see_the_spool_at_another_path_than_the_trainer(site, fleet):
    (theirs := site.folder / "trainers mount").symlink_to(site.root)
    site.client = RolloutClient(theirs)
    send_and_die(site, fleet.tasks(1))
    theirs.unlink()
    fleet.start()
    until(lambda: [status.served for status in fleet.statuses()] == [1])


def test_a_finished_rollout_from_a_run_that_was_deleted_is_played_again(site, fleet):
    fleet.start()
    site.client.publish(site.b)  # so that the new run's first version has a lower number
    send_and_die(site, tasks := fleet.tasks(1))
    until(lambda: fleet.queue.results.names())
    shutil.rmtree((site.spool.checkpoints / "policy").path)
    learner = restarted(site, {"values": [5], "trained": [], "stream": None})
    assert len(all_groups(learner, tasks, **OPTIONS)) == 1
    assert len(fleet.events("begun")) == 2


def test_an_order_from_a_line_that_was_given_up_is_replaced(site, fleet):
    fleet.start()
    send_and_die(site, tasks := fleet.tasks(1, gate=str(site.gate)))
    until(lambda: fleet.events("waiting"))
    sent, learner = fleet.orders(), restarted(site, {"values": [5], "trained": [], "stream": None})
    with learner.stream(tasks, **OPTIONS) as stream:
        with pytest.raises(TimeoutError):
            learner.train(stream, timeout=0)
        assert len(fleet.orders()) == 1 and fleet.orders() != sent
        site.gate.touch()
        [group] = learner.learn(stream.take(60))  # which checks each token's weights
    assert len(group.rollouts[0].episodes) == 2


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_peer_takes_over_and_joins_the_turn_in_flight(site, fleet, ending):
    first = fleet.start("a", "--drain-s=0.2", "--lease-s=1")
    with under_way(site, fleet.tasks(1, second=site.gated), group_size=1) as stream:
        until(lambda: fleet.states() == ["busy"])
        site.until_running(site.gated)
        fleet.start("b")
        until(lambda: "idle" in fleet.states())
        first.send_signal(ending)
        until(lambda: ("task 0", "b") in fleet.events("waiting"))
        site.gate.touch()
        groups = stream.take(60)
        first.send_signal(signal.SIGCONT)
    assert players(groups) == {"b": 1}
    assert len(fleet.events("recorded")) == 1
    if ending != signal.SIGSTOP:  # a frozen worker's player may still collect the turn
        assert prompts_drawn(site) == ["task 0", site.gated]
    if ending == signal.SIGTERM:
        assert first.wait() == 0


def test_a_turn_that_was_sent_after_the_peer_started_is_joined_too(site, fleet):
    first = fleet.start("a")
    tasks = fleet.tasks(1, second=site.gated, gate=str(go := site.folder / "go"))
    with under_way(site, tasks) as stream:
        until(lambda: fleet.events("waiting"))
        fleet.start("b")
        until(lambda: "idle" in fleet.states())
        go.touch()
        site.until_running(site.gated)
        first.kill()
        until(lambda: len(fleet.events("waiting")) == 2)
        site.gate.touch()
        assert players(stream.take(60)) == {"b": 1}
    assert prompts_drawn(site) == ["task 0", site.gated]


def test_sigterm_lets_rollouts_end_and_claims_no_more(site, fleet):
    worker = fleet.start("a", "--max-rollouts=1")
    send_and_die(site, fleet.tasks(2, gate=str(site.gate)))
    until(lambda: fleet.events("waiting"))
    worker.terminate()
    until(lambda: fleet.states() == ["draining"])
    site.gate.touch()
    assert worker.wait(20) == 0
    assert (len(fleet.queue.results.names()), len(fleet.queue.requests.names())) == (1, 1)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("exit", "status 7"), pytest.param("segfault", "signal 11", marks=pytest.mark.wide)],
)
def test_a_rollout_that_kills_its_process_fails_alone(site, fleet, fault, cause):
    worker, tasks = fleet.start(), fleet.tasks(3)
    tasks[1]["fault"] = fault
    groups, failures = finish(site, tasks, retries=0, groups_per_step=3)
    assert [group.index for group in groups] == [0, 2] and list(failures) == [1]
    assert cause in failures[1].message and worker.poll() is None
    assert {error.message for error in fleet.statuses()[0].recent_errors} == {failures[1].message}
    assert prompts_drawn(site).count("task 0") + prompts_drawn(site).count("task 2") <= 4


def test_a_rollout_that_takes_down_whole_workers_fails_alone(site, fleet):
    tasks = fleet.tasks(3, gate=str(site.gate))
    tasks[1]["gate"] = str(site.folder / "never")

    def lose_a_worker(life):
        name = f"life {life}"
        worker = fleet.start(name, "--drain-s=0", "--lease-s=1")
        awaited = {(f"task {n}", name) for n in ([0, 1, 2] if life < 5 else [1])}
        until(lambda: run.done() or awaited <= set(fleet.events("waiting")))
        if life == 5:
            until(lambda: [s.room for s in fleet.statuses() if s.pid == worker.pid] == [0])
            assert fleet.events("begun")[-1] == ("task 1", name)
        worker.send_signal(signal.SIGTERM if life == 6 else signal.SIGKILL)  # a drain is no loss
        worker.wait()

    with ThreadPoolExecutor() as pool:
        run = pool.submit(finish, site, tasks, timeout=300, retries=0, groups_per_step=3)
        for life in range(16):  # seven losses, the drain, seven in its last try, and one that lasts
            lose_a_worker(life)
            if life == 4:  # the other two have shared its losses, until each is to play alone
                site.gate.touch()
        groups, failures = run.result()
    assert [group.index for group in groups] == [0, 2] and list(failures) == [1]
    assert "7 agent workers were lost" in failures[1].message
    assert [task for task, _ in fleet.events("begun")].count("task 1") == 15


@pytest.mark.wide
def test_a_rollout_that_gets_further_on_each_worker_is_blamed_for_no_loss(site, fleet):
    send_and_die(site, tasks := fleet.tasks(1, stages=8))
    for stage in (f"stage {number}" for number in range(8)):
        worker = fleet.start("a", "--lease-s=1")
        until(lambda stage=stage: fleet.events(stage))
        worker.kill()
        worker.wait()
        (site.folder / stage).touch()
    fleet.start()
    groups, failures = finish(site, tasks)
    assert (len(groups), failures, len(fleet.events("recorded"))) == (1, {}, 1)


def test_a_broken_worker_uses_up_no_task_and_a_bad_task_is_still_found(site, fleet):
    (broken := site.folder / "a.broken").touch()
    fleet.start("a"), fleet.start("b")
    until(lambda: fleet.states() == ["idle"] * 2)
    tasks = fleet.tasks(12)
    tasks[5]["fault"] = "raise"
    groups, failures = finish(site, tasks, retries=0, group_size=2, groups_per_step=4)
    assert players(groups) == {"b": 22} and list(failures) == [5]
    assert "a bad task" in failures[5].message
    assert "failed" in fleet.states()
    assert "the sandbox service is down" in operations.run("status", site.root).stdout
    broken.unlink()
    until(lambda: "a" in players(finish(site, fleet.tasks(4), name="later")[0]))
    until(lambda: "failed" not in fleet.states())


def test_a_broken_worker_leaves_a_journal_that_it_cannot_replay_to_a_peer(site, fleet):
    first = fleet.start("a", "--drain-s=0")
    with under_way(site, fleet.tasks(1, gate=str(site.gate))) as stream:
        until(lambda: fleet.events("waiting"))
        (site.folder / "b.broken").touch()
        fleet.start("b")
        peer = fleet.start("c")
        until(lambda: fleet.states() == ["busy", "idle", "idle"])
        peer.send_signal(signal.SIGSTOP)  # so that the broken one is the first to claim
        first.terminate()
        until(lambda: ("task 0", "b") in fleet.events("begun"))
        peer.send_signal(signal.SIGCONT)
        site.gate.touch()
        assert players(stream.take(60)) == {"c": 1}
    assert len(fleet.events("recorded")) == 1 and len(prompts_drawn(site)) == 2


def test_take_says_that_no_agent_worker_or_no_worker_is_alive(site):
    fleet, site.client = AgentFleet(site), RolloutClient(site.root, worker_wait_s=0.5)
    with under_way(site, fleet.tasks(1)) as stream:
        with pytest.raises(WorkerError, match=f"no agent worker.*rollout-spool agent {PLAY}"):
            stream.take(60)
        fleet.start()
        until(fleet.statuses)
        with pytest.raises(WorkerError, match="no worker serves"):
            stream.take(60)
        site.worker()
        assert len(stream.take(60)) == 1


def test_an_evaluation_runs_on_agent_workers_of_its_own_function_alone(site, fleet):
    fleet.start("other", function="tests.support.trainers.agents:three_turns"), fleet.start()
    future = site.client.evaluate(
        fleet.tasks(3), weights_dir=site.b, name="test", agent=PLAY, max_tokens=2
    )
    groups = future.result(60)
    assert players(groups) == {"a": 3}
    assert set(groups[0].rollouts[0].episodes[0].logprobs) == {0, -2}
    assert not fleet.orders() and not journals(site)


def test_a_stream_that_ends_withdraws_its_orders_and_their_turns(site, fleet):
    fleet.start("a", "--max-rollouts=1")
    with under_way(site, fleet.tasks(2, second=site.gated)):
        site.until_running(site.gated)
    until(lambda: fleet.states() == ["idle"] and not site.files())
    assert not fleet.orders()


def test_a_task_that_is_not_data_is_named_each_time_and_not_used_up(site):
    tasks = [{"name": "x", "tools": [1, object()]}]
    learner = Learner(site.client, site.folder)
    with learner.stream(tasks, **OPTIONS) as stream:
        for _ in range(2):
            with pytest.raises(RequestError, match=r"tasks\[0\]\['tools'\]\[1\] is a"):
                learner.train(stream)
        assert list(stream.state_dict()["open"]) == ["0"]
    with pytest.raises(RequestError, match="module:function"):
        all_groups(learner, tasks, agent="../play")


@pytest.mark.parametrize("function", ["tests.support.absent:play", "os:sep"])
def test_a_function_that_cannot_be_imported_ends_the_command(site, function):
    worker = AgentFleet(site).start(function=function, stderr=subprocess.PIPE, text=True)
    assert f"cannot import {function}" in worker.communicate(timeout=60)[1]
    assert worker.returncode == 1


def test_gc_spares_a_stream_until_its_orders_have_ended_and_it_is_old(site, fleet):
    def removed():
        return Counter(each["kind"] for each in operations.run_json("gc", site.root)[1]["removals"])

    worker, day = fleet.start("a", "--drain-s=0"), 86400
    send_and_die(site, fleet.tasks(1, second=site.gated))
    site.until_running(site.gated)
    worker.terminate(), worker.wait(), site.gate.touch()
    until(lambda: site.files("results"))
    kept = site.files("streams", "results")
    for folder in "streams", "results", "agents":
        operations.age(site.root / folder, 2 * day)
    assert removed() == {"worker": 1} and site.files("streams", "results") == kept
    worker = fleet.start()
    until(fleet.queue.results.names)
    worker.terminate(), worker.wait()
    assert not removed()  # its journal is new, though its trainer is long gone
    (mine := journals(site)[0].parent / "notes.txt").touch()
    for folder in "streams", "agents":
        operations.age(site.root / folder, 2 * day)
    assert removed() == {"stream": 1, "result": 1, "worker": 1}
    assert journals(site) == [mine] and not fleet.orders()
