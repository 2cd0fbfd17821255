"""A request does not disturb the whole fleet, and yet reaches the worker that should have it."""

import sys

import psutil
import pytest

from rollout_spool.fs import watch
from rollout_spool.queue import claims, progress
from rollout_spool.queue.roster import Roster
from rollout_worker.supervisor.intake import sessions
from rollout_worker.supervisor.intake.intake import Intake
from rollout_worker.supervisor.jobs.result_writer import ResultWriter
from tests.support import FakeClock, plant_worker, until

linux = pytest.mark.skipif(sys.platform != "linux", reason="only inotify can pause")


def listening(site, workers):
    """Those for which the kernel reports files moved into the queue."""
    queue = f"ino:{(site.root / 'requests').stat().st_ino:x} "

    def listens(pid):
        for fd in range(psutil.Process(pid).num_fds() + 8):
            try:
                with open(f"/proc/{pid}/fdinfo/{fd}") as info:
                    masks = [line.split(" mask:")[1].split()[0] for line in info if queue in line]
            except OSError:
                continue
            if masks:
                return bool(int(masks[0], 16) & 0x80)
        raise AssertionError("it has no watch on the queue")

    return [worker.worker_id for worker in workers if listens(worker.pid)]


@linux
def test_workers_that_are_not_needed_stop_listening_and_still_get_their_share(site):
    workers = [site.worker() for _ in range(4)]
    until(lambda: site.generate() and len(listening(site, workers)) == 1)
    for _ in range(16):
        site.submit(site.gated, n_samples_per_prompt=8)
    until(lambda: not site.files("requests"))
    assert all(claims.held_by(site.spool, worker.worker_id) for worker in workers)


@linux
def test_a_pause_holds_back_arrivals_but_not_a_ring(site):
    heard, bell = [], site.spool.claimed / "w"
    bell.make()
    events = watch.on_arrival(site.spool.requests, heard.append, bell=bell)
    events.pause()
    site.spool.put(site.spool.requests, "unheard", b"")
    bell.touch()
    events.resume()
    site.spool.put(site.spool.requests, "heard", b"")
    until(lambda: "heard" in heard)
    events.stop()
    assert heard == ["", "heard"]


@linux
@pytest.mark.parametrize("left", ["a turn of its session", "more than a share"])
def test_a_worker_rings_for_the_peer_that_it_leaves_a_request_to(site, left):
    plant_worker(site.spool, "peer", lease_s=600, state="idle", room=512)
    (bell := site.spool.claimed / "peer").make()
    sessions.take(site.spool, "s", "peer")
    site.worker()
    unrung = bell.stamp()
    site.submit(site.gated, n_samples_per_prompt=100)
    site.until_running(site.gated)
    assert bell.stamp() == unrung
    site.generate(session="s" if "session" in left else None)  # nobody comes, so it serves it
    assert bell.stamp() != unrung


def test_a_worker_among_hundreds_reads_ahead_and_serves_all(site):
    for number in range(200):
        plant_worker(site.spool, f"far{number}", lease_s=600, state="sleeping")
        (site.spool.claimed / f"far{number}").make()
    site.worker()
    for request_id in [site.submit(f"slow 0.0{n}") for n in range(50)]:
        assert site.collect(request_id).completions


def test_a_waiting_client_watches_one_worker_of_many(site, monkeypatch):
    for number in range(50):
        plant_worker(site.spool, f"far{number}", lease_s=600, state="idle")
        (site.spool.claimed / f"far{number}").make()
    looked_at, real = [], Roster._look_at
    monkeypatch.setattr(
        Roster, "_look_at", lambda self, name, *a: looked_at.append(name) or real(self, name, *a)
    )
    worker = site.worker()
    until(lambda: all(w.silent_s > 2 for w in Roster(site.spool).look() if "far" in w.worker_id))
    site.generate("slow 0.6")  # it finds the one that beats
    looked_at.clear()
    site.generate("slow 1.2")
    assert set(looked_at) == {worker.worker_id}


def test_cancelling_a_batch_lists_each_workers_claims_once(site, monkeypatch):
    for number in range(20):
        (site.spool.claimed / f"w{number}").make()
    ids = [site.submit() for _ in range(20)]
    for number, request_id in enumerate(ids[:15]):
        claims.claim(site.spool, request_id, f"w{number}")
    site.client.cancel(ids[0])
    listed, real = [], claims.held_by
    monkeypatch.setattr(claims, "held_by", lambda *a: listed.append(a[1]) or real(*a))
    assert claims.cancel_parts(site.spool, ids)
    assert (len(listed), len(site.files("results")), site.files("claimed")) == (20, 20, [])
    assert not claims.cancel_parts(site.spool, ids)


def test_a_worker_whose_request_was_cancelled_lists_no_other_workers_claims(site, monkeypatch):
    (site.spool.claimed / "w").make()
    claims.claim(site.spool, request_id := site.submit(), "w")
    site.client.cancel(request_id)
    listed, real = [], claims.held_by
    monkeypatch.setattr(claims, "held_by", lambda *a: listed.append(a[1]) or real(*a))
    claims.clear_late_progress(site.spool, request_id)
    assert listed == []
    progress.mark_lost(site.spool, request_id, "0")  # a write that came after the cancel
    claims.clear_late_progress(site.spool, request_id)
    assert (listed, site.spool.progress.names()) == (["w"], [])


def test_a_patient_scan_reads_only_what_is_still_there_at_the_next(site):
    clock = FakeClock()
    intake = Intake(site.spool, "us", ResultWriter(site.spool, clock), lambda _: True, clock)
    taken, left = site.submit(), site.submit()
    intake.scan(patient=True)
    assert not intake.backlog.entries and not intake.is_empty
    (site.spool.claimed / "peer").make()
    claims.claim(site.spool, taken, "peer")
    intake.scan(patient=True)
    assert (set(intake.backlog.entries), intake.glimpsed) == ({left}, set())
