import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from watchdog.observers import Observer

from rollout_client import (
    CancelledError,
    CollectTimeoutError,
    EngineError,
    RequestError,
    ResultError,
    RolloutClient,
    SetupError,
    WorkerError,
)
from rollout_client.pools.pending import PendingWorkers
from rollout_spool.queue import claims
from tests.support import scripted
from tests.support.harness import BIN, REPO, Site, until
from tests.support.processes import send


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("served")) as site:
        site.worker()
        yield site


def put(record, path, value):
    *parents, last = path
    for key in parents:
        record = record[key]
    record[last] = value


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["request_id"], "other", "for the request 'other'"),
        (["request_digest"], "0", "another request that had the same id"),
        (["weights_id"], "dir:0", "from the weights dir:0"),
        (["weights_dir"], "/other", "for the weights in /other"),
        (["completions", slice(1, 2)], [], "completions has 1 rows for 2 prompts"),
        (["extras", "prompt_token_ids"], [[1]], "prompt_token_ids"),
        (["texts", 1], [], r"texts\[1\] has 0 samples"),
        (["logprobs", 1, 0], [-1.0], "prompt 1, sample 0 has 3 tokens and 1 logprobs"),
        (["logprobs", 1, 0, 2], None, r"\$.logprobs\[1\]\[0\]\[2\]"),
        (["logprobs", 1, 0, 2], float("nan"), "malformed"),
        (["logprobs", 1, 0, 2], 0.5, r"<= 0.0001 .*logprobs\[1\]\[0\]\[2\]"),
        (["completions", 0, 0, 0], -1, r">= 0 .*completions\[0\]\[0\]\[0\]"),
        (["finish_reasons", 0, 0], "abort", "finish_reasons"),
    ],
)
def test_an_unsound_result_raises_and_is_kept(served, path, value, cause):
    request_id = served.submit("one", "two")
    record, file = served.record(request_id), served.root / f"results/{request_id}.json"
    put(record, path, value)
    file.write_text(json.dumps(record))
    with pytest.raises(ResultError, match=cause):
        served.collect(request_id)
    assert file.exists()


def test_fields_from_a_later_release_are_ignored(served):
    request_id = served.submit()
    record = served.record(request_id) | {"novel": 1}
    (served.root / f"results/{request_id}.json").write_text(json.dumps(record))
    assert served.collect(request_id).logprobs == [[[-1.0] * 3]]


def test_a_result_is_removed_unless_kept(served):
    request_id = served.submit()
    assert served.collect(request_id, keep=True) == served.collect(request_id, timeout=0)
    with pytest.raises(RequestError, match="has been collected") as caught:
        served.collect(request_id)
    assert caught.value.code == "unknown_request"


def test_a_request_outlives_a_timeout(served):
    with pytest.raises(CollectTimeoutError) as caught:
        served.generate(served.gated, timeout=0.05)
    served.gate.touch()
    assert RolloutClient(served.root).collect(caught.value.request_id).completions


def test_waiting_for_a_request_that_was_deleted_ends(site):
    site.worker(engine_args={"on_start": site.gated}, wait=False)
    request_id = site.submit()
    os.remove(site.root / f"requests/{request_id}.json")
    with pytest.raises(RequestError, match="has no request"):
        site.collect(request_id)


def test_a_result_that_cannot_be_removed_is_still_returned(served, monkeypatch):
    def refuse(spool, request_id):
        raise PermissionError

    monkeypatch.setattr(claims, "remove_result", refuse)
    assert served.generate().completions


def test_a_deleted_spool_ends_a_wait_and_is_named_by_later_calls(site):
    client = RolloutClient(site.root, worker_wait_s=float("inf"))
    request_id = site.submit()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.collect, request_id, 60)
        # In one step, or the wait could find its request gone from a spool that is still there.
        shutil.rmtree(site.root.rename(site.folder / "gone"))
        with pytest.raises(SetupError, match="has been deleted"):
            waiting.result()
    for call in site.submit, client.sleep, lambda: client.collect("x"):
        with pytest.raises(SetupError, match="has been deleted"):
            call()


def test_a_refused_part_ends_its_batch_at_once_and_stays_its_cause(site):
    site.worker()
    prompts = [site.gated] * 7 + ["refuse"]
    with pytest.raises(EngineError, match="scripted refusal") as caught:
        site.generate(*prompts, max_tokens=2048)
    assert (site.files("requests", "claimed"), len(site.files("results"))) == ([], 8)
    with pytest.raises(EngineError, match="scripted refusal"):
        list(RolloutClient(site.root).as_completed([caught.value.request_id]))
    assert site.client.discard(caught.value.request_id)
    assert site.files() == []


def test_a_daemon_that_is_slow_to_start_is_waited_for_by_name(site, caplog):
    client, request_id = RolloutClient(site.root, worker_wait_s=0), site.submit()
    script = f"read go; exec {BIN}/rollout-worker --spool spool --engine {scripted.NAME}"
    options = {"cwd": site.folder, "env": os.environ | {"PYTHONPATH": str(REPO)}}
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, **options) as daemon:
        try:
            with ThreadPoolExecutor() as pool:
                waiting = pool.submit(client.collect, request_id, 60)
                reason = f"process {daemon.pid} is starting rollout-worker"
                until(lambda: reason in caplog.text or waiting.done())
                with pytest.raises(CollectTimeoutError, match=reason):
                    client.collect(request_id, timeout=0)
                elsewhere = RolloutClient(site.folder / "other", worker_wait_s=0)
                with pytest.raises(WorkerError):
                    elsewhere.generate(["a"], weights_dir=site.a, max_tokens=1, timeout=60)
                daemon.stdin.close()
                assert waiting.result().completions
        finally:
            daemon.terminate()


def test_a_pool_that_is_queued_is_waited_for_until_it_leaves_the_queue(site, monkeypatch, caplog):
    queue = ["job 812 of pool gen is waiting (Resources)"]
    monkeypatch.setattr(PendingWorkers, "reason", lambda _: queue[0])
    client, request_id = RolloutClient(site.root, worker_wait_s=0), site.submit()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.collect, request_id, 60)
        until(lambda: queue[0] in caplog.text or waiting.done())
        with pytest.raises(CollectTimeoutError, match="job 812 of pool gen"):
            client.collect(request_id, timeout=1)
        queue[0] = None
        with pytest.raises(WorkerError, match="no worker serves"):
            waiting.result()


@pytest.mark.slow
def test_with_no_worker_collect_raises_and_the_request_stays(site):
    with pytest.raises(WorkerError, match="no worker serves") as caught:
        site.generate()
    site.worker()
    assert site.collect(caught.value.request_id).completions


@pytest.mark.slow
def test_a_killed_worker_is_reported_with_its_log_long_before_its_lease_ends(site):
    worker = site.worker(lease_s=1000)
    request_id = site.submit(site.gated)
    until(lambda: "loaded in" in worker.log_path.read_text())
    send(worker, signal.SIGKILL)
    with pytest.raises(WorkerError, match=f"{worker.worker_id}, died") as caught:
        site.collect(request_id)
    assert f"claimed request '{request_id}'" in caught.value.detail


def test_a_worker_that_failed_to_start_is_reported_with_its_cause(site):
    site.worker(engine_args={"on_start": "raise"}, wait=False)
    with pytest.raises(WorkerError, match="scripted failure") as caught:
        site.generate()
    assert caught.value.code == "worker_failed"
    assert "Traceback" in caught.value.detail


@pytest.mark.slow
def test_a_load_longer_than_the_lease_is_waited_for(site):
    worker = site.worker(engine_args={"on_load": site.gated}, lease_s=1)
    request_id = site.submit()
    until(lambda: site.journal("load"))
    with pytest.raises(CollectTimeoutError):
        RolloutClient(site.root, worker_wait_s=0).collect(request_id, timeout=3)
    assert site.status(worker).state == "loading"
    site.gate.touch()
    assert site.collect(request_id).provenance[0].load_seconds > 2


def test_cancelling_a_waiting_request_needs_no_worker(site):
    request_id = site.submit()
    assert site.client.cancel(request_id)
    assert not site.client.cancel(request_id)
    assert site.files() == [f"results/{request_id}.json"]
    with pytest.raises(CancelledError):
        site.collect(request_id)


def test_cancelling_a_running_request_aborts_it_in_the_engine(site):
    site.worker()
    request_id = site.submit(site.gated)
    site.until_running(site.gated)
    assert site.client.cancel(request_id)
    until(lambda: site.journal("abort"))
    assert site.record(request_id)["error_code"] == "cancelled"


def test_cancelling_a_finished_request_leaves_its_result(served):
    request_id = served.submit()
    served.record(request_id)
    assert not served.client.cancel(request_id)
    assert served.collect(request_id).completions


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("schedule", OSError(errno.EMFILE, "inotify instance limit reached")),
        ("start", OSError(errno.ENOSPC, "inotify watch limit reached")),
        ("start", RuntimeError("can't start new thread")),
    ],
)
def test_polling_goes_on_without_file_events(site, monkeypatch, step, error):
    monkeypatch.setattr(Observer, step, mock.Mock(side_effect=error))
    site.worker()
    assert all(site.generate("slow 0.1").completions for _ in range(2))


_OUT_OF_DESCRIPTORS = """
import os, resource, sys
from contextlib import suppress
from rollout_client import RolloutClient, SetupError
from rollout_client.core import result_watcher

def take_all():  # by the limit, so that one which the watcher closes is not free again
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))

spool, request_id, when = sys.argv[1:]
client = RolloutClient(spool, worker_wait_s=600)
result_watcher._OUT_OF_DESCRIPTORS_S = 1
with suppress(TimeoutError):  # so that all is imported
    client.collect(request_id, timeout=0.01)
if when == "before":
    take_all()
else:
    expect = result_watcher.ResultWatcher.expect
    result_watcher.ResultWatcher.expect = lambda *args: (expect(*args), take_all())
try:
    client.collect(request_id)
except SetupError as error:
    print(error.errno, error, flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_wait_that_is_out_of_descriptors_names_the_cause_and_loses_nothing(site, when):
    request_id = site.submit()
    command = [sys.executable, "-c", _OUT_OF_DESCRIPTORS, site.root, request_id, when]
    said = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, timeout=120)
    assert said.startswith(f"{errno.EMFILE} ")
    assert "Too many open files" in said
    site.worker()
    assert site.collect(request_id).completions


def test_as_completed_can_keep_results_and_bound_their_age(served):
    old = served.client.publish(served.a, run="aging")
    ids = [served.submit(weights_dir=old) for _ in range(2)]
    assert len(list(served.client.as_completed(ids, keep=True, max_staleness=0, timeout=60))) == 2
    served.client.publish(served.b, run="aging")
    with pytest.raises(ResultError, match="max_staleness is 0"):
        list(served.client.as_completed(ids, max_staleness=0, timeout=60))
    assert {result.request_id for result in served.client.as_completed(ids, timeout=60)} == {*ids}
