import json

import pytest

from rollout_client import WeightsError
from rollout_spool import retention
from tests.publishing import publish, versions
from tests.spool.interruptions import Actor, interruptible
from tests.support import Site


def publish_adapter(site, base):
    folder = site.folder / "adapter"
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (folder / "adapter_model.safetensors").write_text("x")
    return site.client.publish(folder, run="adapter", keep=1)


def test_the_last_few_of_each_run_are_kept(site):
    for value in range(5):
        publish(site, value, keep=2)
        publish(site, value, run="all", keep=None)
    assert (versions(site), versions(site, "all")) == ([4, 5], [1, 2, 3, 4, 5])
    assert len(retention.prune(site.spool, 1, dry_run=True)) == 5
    assert retention.prune(site.spool, 1, older_than_s=1000) == []
    assert versions(site, "all") == [1, 2, 3, 4, 5]


def test_a_version_stays_while_a_request_waits_for_it_or_runs_on_it(site):
    request_id = site.submit(site.gated, weights_dir=publish(site, 1))
    site.by_hand("x", weights_dir=f"checkpoints/policy/{publish(site, 2).version:08d}/")
    for value in 3, 4:
        publish(site, value, keep=1)
    assert versions(site) == [1, 2, 4]
    site.worker()
    site.until_running(site.gated)
    publish(site, 5, keep=1)
    assert versions(site) == [1, 2, 5]
    site.gate.touch()
    assert [site.collect(i).logprobs[0][0][0] for i in (request_id, "x")] == [-1, -2]
    publish(site, 6, keep=1)
    assert versions(site) == [6]


def test_a_chain_stays_as_long_as_its_last_delta(site):
    kinds = [publish(site, v, delta=True, full_every=3, keep=1).kind for v in range(3)]
    assert (kinds, versions(site)) == (["full", "delta", "delta"], [1, 2, 3])
    assert publish(site, 3, delta=True, full_every=3, keep=1).kind == "full"
    assert versions(site) == [4]


def test_a_base_stays_as_long_as_an_adapter_on_it(site):
    publish_adapter(site, publish(site, 1))
    second = publish(site, 2, keep=1)
    assert versions(site) == [1, 2]
    publish_adapter(site, second)
    publish(site, 3, keep=1)
    assert versions(site) == [2, 3]


def race_a_submit_with_a_prune(folder):
    """Stop the pruner at each step in turn, and submit then. Returns how each submit fared."""
    fates = []
    for step in range(1000):
        with Site(folder / str(step)) as site, interruptible():
            chain = [publish(site, v, delta=True, full_every=2, keep=None) for v in (1, 2, 3)]
            pruner = Actor(lambda site=site: retention.prune(site.spool, 1)).advance(step)
            finished = pruner.done
            try:
                site.submit(weights_dir=chain[1])
            except WeightsError:
                pruner.advance()
                fates.append("refused" if site.files("requests") == [] else "left queued")
            else:
                pruner.advance()
                fates.append("kept" if versions(site) == [1, 2, 3] else "lost")
        if finished:
            break
    return set(fates)


def test_a_submit_that_races_a_prune_keeps_its_whole_chain_or_is_refused(tmp_path):
    assert race_a_submit_with_a_prune(tmp_path) == {"kept", "refused"}


def test_that_race_is_lost_without_the_rescue(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "cancel_prune", lambda spool, version: True)
    assert "lost" in race_a_submit_with_a_prune(tmp_path)


def test_a_version_that_was_pruned_is_refused_at_submit(site):
    first = publish(site, 1)
    publish(site, 2, keep=1)
    with pytest.raises(WeightsError, match="does not exist"):
        site.submit(weights_dir=first)
    assert site.files() == []


def test_a_result_outlives_its_weights_for_a_trainer_that_submits_it_again(site):
    site.worker()
    first = publish(site, 1)
    site.record(site.submit(weights_dir=first, request_id="x"))
    publish(site, 2, keep=1)
    assert versions(site) == [2]
    assert site.generate(weights_dir=first, request_id="x").logprobs == [[[-1.0] * 3]]
