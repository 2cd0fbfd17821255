"""Real NFS with default mount options. The trainer is on host a; the hosts' mount paths differ."""

import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from rollout_client import CancelledError
from tests.support.harness import until
from tests.support.nfs_cluster import wide_on_v3
from tests.support.trainers import trainer

pytestmark = pytest.mark.nfs

only_v4 = pytest.mark.parametrize("cluster", ["4.2"], indirect=True)


@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.wide)])
def test_no_cache_hides_a_request_or_a_result(cluster, rig, count):
    cluster.worker(rig.b)
    assert cluster.as_trainer(trainer.one_by_one, count) == list(range(count))
    until(lambda: cluster.files() == [])


def test_a_checkpoint_saved_on_one_host_is_served_at_once_on_another(cluster, rig):
    cluster.worker(rig.b)
    assert cluster.as_trainer(trainer.save_and_use, range(10, 28)) == list(range(10, 28))


def test_racing_hosts_serve_each_request_once(cluster, rig):
    for guest in rig.a, rig.b:
        cluster.worker(guest, "--max-sequences", "2")
    assert set(cluster.as_trainer(trainer.all_at_once, 100)) == {"a", "b"}
    until(lambda: sum(worker.served for worker in cluster.workers()) >= 100)
    assert sum(worker.served for worker in cluster.workers()) == 100
    until(lambda: cluster.files() == [])


def test_a_cancel_reaches_a_worker_on_another_host(cluster, rig):
    cluster.worker(rig.b)
    request_id = cluster.submit(cluster.gated)
    cluster.until_running("b")
    assert cluster.as_trainer(trainer.call, "cancel", request_id)
    until(lambda: cluster.workers()[0].state == "idle", timeout=20)
    with pytest.raises(CancelledError):
        cluster.collect(request_id)


@wide_on_v3
def test_a_host_that_crashes_after_reading_requests_and_heartbeats_blocks_nobody(cluster, rig):
    cluster.worker(rig.b, "--lease-s", "3", "--max-sequences", "1")
    running = cluster.submit(cluster.gated)
    cluster.until_running("b")
    rig.a.sh(f"touch {cluster.gate}")
    cluster.worker(rig.a)  # whose heartbeat b now reads
    cluster.collect(cluster.submit("slow 2"))
    rig.b.crash()
    assert cluster.collect(running, timeout=45).provenance[0].host == "a"  # a block lasts 103 s
    until(lambda: any(w.host == "a" and w.served == 2 for w in cluster.workers()), timeout=30)


@only_v4
def test_our_reads_take_no_delegation_where_a_plain_read_does(cluster, rig):
    def delegated():
        locks = rig.server.sh("cat /proc/locks")
        inodes = rig.server.sh(f"find {rig.export / cluster.name} -type f -printf ':%i \\n'")
        return [inode for inode in inodes.split() if f"{inode} " in locks]

    cluster.worker(rig.b, "--max-sequences", "1")
    cluster.submit(cluster.gated)
    cluster.until_running("b")
    waiting = cluster.submit()
    cluster.as_trainer(trainer.workers)
    # The scripted engine reads its config plainly, as real engines do.
    assert len(delegated()) <= 1
    before = delegated()
    rig.b.sh(
        f"ls {cluster.root(rig.b)}/requests; cat {cluster.root(rig.b)}/requests/{waiting}.json"
    )
    assert len(delegated()) == len(before) + 1


@wide_on_v3
def test_a_worker_back_from_a_partition_adds_no_result_and_blames_nobody(cluster, rig):
    cut_off = cluster.worker(rig.b, "--lease-s", "3")
    first = cluster.submit(cluster.gated)
    cluster.until_running("b")
    rig.a.sh(f"touch {cluster.gate}")
    healthy = cluster.worker(rig.a, "--lease-s", "3")
    with rig.partition(rig.b):
        rig.b.sh(f"touch {cluster.gate}")  # it finishes, and blocks on writing the result
        assert cluster.collect(first).provenance[0].host == "a"
        rig.a.sh(f"rm {cluster.gate}")
        second = cluster.submit(cluster.gated)
        cluster.until_running("a")
    until(lambda: "no longer ours" in cut_off.output() or "taken over" in cut_off.output())
    rig.a.sh(f"touch {cluster.gate}")
    assert cluster.collect(second).provenance[0].host == "a"
    until(lambda: cluster.files() == [])
    assert "is dead" not in cut_off.output()
    healthy.signal(signal.SIGTERM)
    healthy.wait()
    assert cluster.collect(cluster.submit()).provenance[0].host == "b"


@wide_on_v3
def test_collect_keeps_its_timeout_on_a_hung_mount_and_loses_nothing(cluster, rig):
    cluster.worker(rig.b)
    request_id = cluster.submit()
    with rig.partition(rig.a):
        assert cluster.as_trainer(trainer.seconds_until_timeout, request_id, 1) is not None
    assert cluster.collect(request_id).completions


@wide_on_v3
def test_a_server_restart_longer_than_the_lease_loses_nothing_and_kills_nobody(cluster, rig):
    workers = [cluster.worker(g, "--lease-s", "10", "--max-sequences", "1") for g in (rig.a, rig.b)]
    batch = rig.a.start(trainer.all_at_once, cluster.root(rig.a), 150)
    until(lambda: sum(worker.served for worker in cluster.workers()) > 5)
    rig.server.crash()
    assert not batch.done()
    time.sleep(8)  # not in a guest, where a new process may block on closing an inherited NFS file
    rig.server.boot()
    assert len(batch.result(180)) == 150
    until(lambda: cluster.files() == [])
    assert [worker.poll() for worker in workers] == [None, None]


@wide_on_v3
def test_clocks_hours_apart_change_nothing(cluster, rig):
    rig.a.shift_clock(-3 * 3600)
    rig.b.shift_clock(5 * 3600)
    try:
        doomed = cluster.worker(rig.b, "--lease-s", "3")
        request_id = cluster.submit(cluster.gated, deadline_s=600)
        cluster.until_running("b")
        rig.a.sh(f"touch {cluster.gate}")
        watcher = cluster.worker(rig.a, "--lease-s", "3")
        with pytest.raises(CancelledError, match="deadline"):
            cluster.collect(cluster.submit("slow 100", deadline_s=5))  # longer than the lease
        assert "is dead" not in watcher.output() + doomed.output()
        doomed.signal(signal.SIGKILL)
        assert cluster.collect(request_id).provenance[0].host == "a"
    finally:
        rig.a.shift_clock(3 * 3600)
        rig.b.shift_clock(-5 * 3600)


@wide_on_v3
def test_a_full_disk_delays_a_result_and_loses_nothing(cluster, rig):
    worker = cluster.worker(rig.b, user=1234, group=99)
    request_id = cluster.submit(cluster.gated, max_tokens=500_000)
    cluster.until_running("b")
    ballast = rig.export / "ballast"
    rig.server.sh(f"fallocate -l $(($(stat -f -c '%a * %S' {rig.export}) - 500000)) {ballast}")
    try:
        rig.b.sh(f"touch {cluster.gate}")
        until(lambda: "No space left" in worker.output())
    finally:
        rig.server.sh(f"rm {ballast}")
    result = cluster.collect(request_id)
    assert (len(result.completions[0][0]), result.provenance[0].attempt) == (500_000, 1)


@wide_on_v3
def test_three_users_of_one_group_share_a_spool(cluster, rig):
    def as_trainer(*arguments):
        command = [sys.executable, "-m", "rollout_client", *arguments]
        process = rig.a.spawn([*command, "--spool", cluster.root(rig.a)], user=1001, group=99)
        assert process.wait() == 0, process.output()
        return process.output()

    first = cluster.worker(rig.b, "--lease-s", "2", user=1002, group=99)
    weights = f"{cluster.root(rig.a)}/checkpoints/a"
    as_trainer(
        "submit", cluster.gated, "--request-id=x", "--max-tokens=1", "--weights-dir", weights
    )
    cluster.until_running("b")
    first.signal(signal.SIGKILL)
    rig.a.sh(f"touch {cluster.gate}")
    cluster.worker(rig.a, user=1003, group=99)
    assert "1 tokens" in as_trainer("collect", "x")
    until(lambda: cluster.files() == [])
    assert rig.server.sh(f"find {rig.export / cluster.name} -perm -o+w") == ""


@only_v4
def test_a_request_that_cannot_be_read_waits_until_it_can(cluster, rig):
    request_id = cluster.submit()
    path = Path(cluster.root(rig.a), "requests", f"{request_id}.json")
    rig.a.call(path.chmod, 0o600)
    worker = cluster.worker(rig.b, user=1234, group=99)
    assert cluster.collect(cluster.submit()).completions
    until(lambda: "stays queued" in worker.output())
    rig.a.call(path.chmod, 0o660)
    assert cluster.collect(request_id).completions


@only_v4
@pytest.mark.model
@pytest.mark.wide
def test_a_real_model_across_two_hosts(cluster, rig, tmp_path):
    from tests.support import models

    cluster.worker(rig.b, engine="transformers")
    latest = f"{cluster.root(rig.a)}/checkpoints/latest"
    for seed in 1, 2:
        model = models.tiny(seed)
        source = models.save(model, tmp_path / str(seed))
        rig.a.call(shutil.copytree, source, latest, dirs_exist_ok=True)
        result = cluster.collect(cluster.submit("Hello", weights_dir=latest, max_tokens=8), 200)
        assert models.gap(result, model) < models.TOLERANCE


@only_v4
def test_a_host_that_crashes_after_a_load_does_not_stall_the_next_publishes(cluster, rig):
    run = rig.export / cluster.name / "checkpoints/policy"
    cluster.worker(rig.b)
    _, loaded = cluster.as_trainer(trainer.seconds_to_publish, 1)
    assert cluster.collect(cluster.submit(weights_dir=loaded)).weights_version == 1
    inode = rig.server.sh(f"stat -c %i {run}/00000001/config.json").strip()
    assert f":{inode} " in rig.server.sh("cat /proc/locks")  # b holds a delegation
    rig.b.crash()
    seconds = [cluster.as_trainer(trainer.seconds_to_publish, v, keep=1)[0] for v in (2, 3, 4)]
    assert max(seconds) < 20  # the default lease; a blocked deletion lasts 103 s
    assert rig.server.sh(f"cd {run}; ls -d 0*").split() == ["00000004"]
    assert rig.server.sh(f"find {run} -inum {inode}")  # its deletion is indeed blocked


@only_v4
def test_a_host_of_two_workers_that_keep_up_reads_only_the_deltas(cluster, rig):
    def bytes_read():
        """By host b, from the server, through the page cache or around it."""
        stats = rig.b.sh("cat /proc/self/mountstats").partition("/v4.2 ")[2]
        return int(stats.partition("\tbytes:")[2].split()[4])

    for _ in range(2):
        cluster.worker(rig.b, "--max-sequences", "1")
    kinds, read = {}, {}
    for value, event in enumerate(["first", "delta", "full_every", "restart", "rollback"], 1):
        before, step = bytes_read(), {"restart": 2, "rollback": 1}.get(event, value)
        kinds[event], path = cluster.as_trainer(
            trainer.publish_a_step, value, step, restarted=event == "restart"
        )
        ids = [cluster.submit("slow 0.5", weights_dir=path) for _ in range(2)]
        assert [cluster.collect(each).logprobs[0][0][0] for each in ids] == [-value] * 2
        read[event] = bytes_read() - before
    print(read)
    assert list(kinds.values()) == ["full", "delta", "full", "full", "delta"]
    assert 1 <= read.pop("first") / trainer.CHECKPOINT_BYTES < 1.1
    assert max(read.values()) < 0.02 * trainer.CHECKPOINT_BYTES


@wide_on_v3
def test_doctors_on_two_hosts_pass_nfs(cluster, rig):
    command = [sys.executable, "-m", "rollout_client", "doctor", "--meet=nfs", "--min-free=0"]
    doctors = [guest.spawn([*command, "--spool", cluster.root(guest)]) for guest in (rig.a, rig.b)]
    cluster.processes += doctors
    assert [doctor.wait(300) for doctor in doctors] == [0, 0]
    assert "met the doctor of b" in doctors[0].output()
