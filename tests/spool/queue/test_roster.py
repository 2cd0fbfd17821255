import os

import pytest

from rollout_spool.queue.heartbeat import WorkerStatus
from rollout_spool.queue.heartbeat_writer import Heartbeat
from rollout_spool.queue.roster import Roster
from tests.support.harness import FakeClock, plant_worker, until


@pytest.fixture
def watched(site):
    clock = FakeClock()
    roster = Roster(site.spool, clock, server_time=lambda: 0)  # so that no real time counts

    def alive_after(seconds, step=1):
        roster.look()
        for _ in range(seconds // step):
            clock.now += step
            [worker] = roster.look()
        return worker.alive

    return alive_after


def test_a_worker_is_dead_once_its_lease_passes_in_silence(site, watched):
    plant_worker(site.spool, "w", lease_s=10)
    assert watched(9)
    assert not watched(2)


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_any_change_of_the_stamp_is_a_beat_whatever_time_it_shows(site, watched, skew):
    folder = plant_worker(site.spool, "w", lease_s=10)
    assert not watched(11)
    os.utime(folder.path, (folder.stamp() + skew,) * 2)
    assert watched(9)
    assert not watched(2)


def test_an_observer_does_not_take_its_own_stall_for_a_death(site, watched):
    plant_worker(site.spool, "w", lease_s=10)
    assert watched(3600, step=3600)


def test_a_newcomer_knows_a_long_silent_worker_for_dead_at_once(site):
    folder = plant_worker(site.spool, "w", lease_s=10)
    os.utime(folder.path, (folder.stamp() - 60,) * 2)
    assert [worker.alive for worker in Roster(site.spool).look()] == [False]


def test_a_worker_whose_loop_is_stuck_does_not_pass_for_alive(site):
    status = WorkerStatus(worker_id="w", host="h", pid=1, pid_space=None, version="0", lease_s=1)
    heartbeat, roster = Heartbeat(site.spool, status, stuck_s=0.5), Roster(site.spool)
    heartbeat.start()
    until(lambda: not roster.look()[0].alive)
    until(lambda: heartbeat.report(status) or roster.look()[0].alive)
    heartbeat.stop(status)
