"""What was written against the first release, or by it, keeps working."""

import json

import pytest

from rollout_client import EngineError, Pool, RolloutClient, spawn_worker
from rollout_spool.fs.layout import Spool
from rollout_spool.upkeep.cleanup import sweep
from tests.models import TOLERANCE, gap
from tests.ops.support import age
from tests.support import until


def run_trainer(client, worker, folder):
    """Both releases' workers run an engine that was written against the first."""
    spool = folder / "spool"
    with worker.worker(spool, folder / "one"), worker.worker(spool, folder / "two"):
        return client.run("trainer", spool, folder)


@pytest.fixture(scope="module")
def as_released(first, tmp_path_factory):
    seen = run_trainer(first, first, tmp_path_factory.mktemp("as_released"))
    assert seen["delta 3"]["logprobs"] == [[[-5.0] * 3]]
    assert seen["split"]["first_prompts"] == [0, 2]
    return seen


@pytest.mark.parametrize(
    ("client", "worker"), [("first", "today"), ("today", "first"), ("today", "today")]
)
def test_a_trainer_gets_the_same_answers_from_any_mix_of_releases(
    request, as_released, tmp_path, client, worker
):
    seen = run_trainer(*map(request.getfixturevalue, (client, worker)), tmp_path)
    for call, answer in as_released.items():
        assert (call, seen[call]) == (call, answer)


def test_gc_clears_what_it_wrote(first, tmp_path):
    run_trainer(first, first, tmp_path)
    root = tmp_path / "spool"
    age(root, 3600)
    removals = sweep(Spool(root, create=False), 600, keep_checkpoints=1)
    assert {removal.kind for removal in removals if not removal.error} == {"result", "worker"}
    assert list(root.glob("*/*")) == [root / "checkpoints/policy"]


def test_no_public_name_argument_flag_or_field_has_gone(first, today, tmp_path):
    then, now = first.run("surface", tmp_path / "then"), today.run("surface", tmp_path / "now")
    assert {
        "rollout_client.RolloutClient.collect(keep at 3)",
        "rollout_client.RolloutClient.publish(full_every=)",
        "rollout_client.trl.GRPOTrainer.__init__(spool=)",
        "rollout-spool pool launch --time-min",
        "rollout-worker --lease-s",
        "Provenance.first_prompt in JSON",
    } <= set(then["offers"])
    assert sorted(set(then["offers"]) - set(now["offers"])) == []
    newly_required = {
        name: added
        for name, required in then["demands"].items()
        if (added := set(now["demands"].get(name, ())) - set(required))
    }
    assert newly_required == {}


def test_a_pool_that_it_launched_can_be_listed_grown_and_stopped(first, site, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(site.folder / "state"))
    launched = first.run("launch_a_pool", site.root)
    pool = Pool(site.root, "gen")
    try:
        assert [job.job_id for job in pool.status().jobs] == launched["jobs"]
        assert len(pool.resize(2).jobs) == 2
        until(lambda: len(site.spool.workers.names()) == 2)
        assert site.generate().completions
    finally:
        pool.stop()
    assert Pool.all(site.root) == []


@pytest.mark.model
def test_a_spool_that_it_left_is_served_whole(first, tmp_path):
    left = first.run("leave_a_spool", tmp_path)
    published = left["published"]
    assert [kind for _, kind, _ in published.values()] == ["full", "delta", "delta", "adapter"]
    client = RolloutClient(tmp_path / "spool")
    again = {"weights_dir": tmp_path / "fake", "max_tokens": 4, "seed": 7, "timeout": 60}
    assert client.generate(["hello"], request_id="done", **again).completions == left["completions"]
    with pytest.raises(EngineError) as failed:
        client.collect("failed", timeout=60)
    assert failed.value.code == "nonfinite_logprob"

    with spawn_worker(client.spool, engine="transformers", dtype="float32"):
        results = {name: client.collect(name, timeout=300) for name in left["waiting"]}
    for request_id, same_weights in left["waiting"].items():
        assert gap(results[request_id], tmp_path / same_weights) < TOLERANCE
    for name, (path, _, weights_id) in published.items():
        assert (results[name].weights_dir, results[name].weights_id) == (path, weights_id)
        assert results[name].witness_gap < TOLERANCE

    following = client.publish(tmp_path / "full", run="copy")
    assert (following.version, following.weights_id) == (2, left["from_folder"])
    assert json.loads((tmp_path / "spool/spool.json").read_text()) == {"format_version": 1}
