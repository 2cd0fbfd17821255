"""Chains, damage and following, on the scripted engine. Real engines are in the contract suite."""

import json
import random
import shutil
from pathlib import Path

import pytest

from rollout_client import RequestError, ResultError, RolloutClient, WeightsError
from tests.support import scripted
from tests.support.harness import until
from tests.support.interruptions import Actor, interruptible
from tests.support.publishing import flip_a_byte, publish, versions


def value_served(site, weights, **fields):
    return -site.generate(weights_dir=weights, **fields).logprobs[0][0][0]


def chain(site, *values):
    return [publish(site, value, delta=True, keep=None) for value in values]


def test_a_worker_may_join_late_skip_steps_and_go_back(site):
    steps = chain(site, *range(10, 17))
    assert [step.kind for step in steps] == ["full"] + ["delta"] * 6
    site.worker()
    assert [value_served(site, steps[n]) for n in (3, 4, 6, 1, 0, 5)] == [13, 14, 16, 11, 10, 15]


def test_a_worker_that_holds_the_last_step_reads_the_delta_alone_and_ahead_of_need(site, tmp_path):
    site.worker(tmp_dir=tmp_path / "t")
    first, second = chain(site, 1, 2)
    site.submit(site.gated, weights_dir=second)
    site.until_running(site.gated)
    for spent in Path(first, "model.safetensors"), Path(second, "delta.bin"):
        spent.unlink()
    [third] = chain(site, 3)
    [mirror] = (tmp_path / "t").glob("*mirror*/*/*/model.safetensors")
    until(lambda: int(mirror.read_bytes()[:8]) == 3)  # while the engine is still generating
    site.gate.touch()
    assert value_served(site, third) == 3


def test_a_dense_change_or_a_restarted_trainer_writes_a_full_checkpoint(site):
    chain(site, 1, 2)
    noise = random.Random(1).randbytes(100_000)
    assert publish(site, 3, noise, delta=True).kind == "full"
    assert publish(site, 4, noise, delta=True).kind == "delta"
    restarted = publish(site, 5, noise, RolloutClient(site.root), delta=True)
    assert (restarted.kind, restarted.version) == ("full", 5)


def test_a_delta_whose_base_was_deleted_is_written_in_full(site):
    shutil.rmtree(chain(site, 1, 2)[1])
    assert chain(site, 3)[0].kind == "full"


def test_equal_content_has_one_id_however_it_is_stored_and_loads_once(site):
    site.worker()
    full, by_delta = publish(site, 2, run="other"), chain(site, 1, 2)[1]
    assert full.weights_id == by_delta.weights_id
    results = [site.generate(weights_dir=weights) for weights in (full, by_delta)]
    assert [(r.weights_version, r.engine_reloaded) for r in results] == [(1, True), (2, False)]


def swap_in_another_base(site, steps):
    shutil.rmtree(steps[0])
    shutil.move(publish(site, 9, run="other"), steps[0])


def edit_manifest(folder, edit):
    path = Path(folder, "rollout-manifest.json")
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def swap_in_another_delta(site, steps):
    shutil.copy(Path(steps[1], "delta.bin"), steps[2])
    entry = json.loads(Path(steps[1], "rollout-manifest.json").read_text())["delta"]["file"]
    edit_manifest(steps[2], lambda manifest: manifest["delta"].update(file=entry))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda _, s: flip_a_byte(f"{s[0]}/model.safetensors"), "01/model.safetensors is damaged"),
        (lambda _, s: flip_a_byte(f"{s[1]}/delta.bin"), "02/delta.bin is damaged"),
        (lambda _, s: Path(s[1], "delta.bin").unlink(), "02/delta.bin is missing"),
        (lambda _, s: shutil.rmtree(s[1]), "02 is missing, and .*03 is a delta from it"),
        (lambda _, s: flip_a_byte(f"{s[1]}/rollout-manifest.json", 0), "manifest.json is damaged"),
        (lambda _, s: edit_manifest(s[2], lambda m: m.update(format_version=2)), "upgrade"),
        (swap_in_another_base, "01 is not the base that .*02 is a delta from"),
        (swap_in_another_delta, "03/delta.bin does not give"),
    ],
)
def test_a_broken_chain_is_an_error_that_names_the_file(site, damage, named):
    steps = chain(site, 1, 2, 4)
    damage(site, steps)
    site.worker()
    assert value_served(site, site.a) == 1
    with pytest.raises(WeightsError, match=named):
        site.generate(weights_dir=steps[2])
    assert [entry["value"] for entry in site.journal("load")] == [1]


def test_a_full_checkpoint_is_checked_too(site):
    site.worker()
    flipped, added = publish(site, 1), publish(site, 2)
    flip_a_byte(f"{flipped}/model.safetensors", 50_000)
    Path(added, "chat_template.jinja").touch()
    for weights, named in (flipped, "safetensors is damaged"), (added, "jinja is not in"):
        with pytest.raises(WeightsError, match=named):
            site.generate(weights_dir=weights)


@pytest.mark.slow
@pytest.mark.parametrize("delta", [False, True])
def test_a_trainer_killed_at_any_step_of_publishing_leaves_only_whole_versions(site, delta):
    site.worker()
    run = site.root / "checkpoints/policy"
    for step in range(1000):
        shutil.rmtree(run, ignore_errors=True)
        client = RolloutClient(site.root)
        publish(site, 1, client=client, delta=delta)
        with interruptible():
            actor = Actor(lambda c=client: publish(site, 2, client=c, delta=delta, keep=1))
            finished = actor.advance(step).done
            actor.kill()
        assert value_served(site, max(run.glob("0*"))) in ((2,) if finished else (1, 2))
        if finished:
            break
    assert step > 10


def test_a_follower_starts_on_the_newest_and_moves_on_without_a_restart(site):
    site.worker()
    first, _ = chain(site, 1, 2)
    request_id = site.submit(site.gated, "quick", weights_dir=first, follow=True)
    site.until_running("quick")
    chain(site, 3)
    until(lambda: len(site.journal("load")) == 2)
    site.gate.touch()
    result = site.collect(request_id)
    assert [row[0][0] for row in result.logprobs] == [-3, -2]
    assert [row[0][0].weights_version for row in result.weight_spans] == [3, 2]
    assert (result.oldest_version, result.weights_version) == (2, 3)
    assert result.provenance[0].attempt == 1


@pytest.mark.slow
def test_a_request_that_names_its_weights_never_sees_those_that_followers_move_to(site):
    [first] = chain(site, 1)
    named = site.submit("slow 1", weights_dir=first)
    follower = site.submit(site.gated, weights_dir=first, follow=True)
    site.worker()
    site.until_running("slow 1")
    chain(site, 2)
    assert site.collect(named).logprobs[0][0][0] == -1
    until(lambda: site.journal("load")[-1]["value"] == 2)
    site.gate.touch()
    assert site.collect(follower).logprobs[0][0][0] == -2


def test_a_follower_is_told_when_the_newest_version_is_damaged(site):
    site.worker()
    request_id = site.submit(site.gated, weights_dir=publish(site, 1), follow=True)
    site.until_running(site.gated)
    other = [publish(site, value, run="other") for value in (1, 2)][1]
    flip_a_byte(f"{other}/model.safetensors")
    shutil.move(other, site.root / "checkpoints/policy")
    with pytest.raises(WeightsError, match=r"02/model\.safetensors is damaged"):
        site.collect(request_id)


def test_staleness_can_be_bounded_and_a_stale_result_is_kept(site):
    site.worker()
    request_id = site.submit(weights_dir=publish(site, 1), follow=True)
    site.record(request_id)
    chain(site, 2, 3)
    with pytest.raises(ResultError, match="2 behind version 3") as caught:
        site.collect(request_id, max_staleness=1)
    assert caught.value.code == "stale_result"
    assert site.collect(request_id, max_staleness=2).oldest_version == 1
    assert versions(site) == [1, 2, 3]


def test_only_published_weights_can_be_followed(site):
    site.worker()
    with pytest.raises(RequestError, match="`follow` needs published weights"):
        site.generate(follow=True)


def test_a_copy_of_a_version_is_a_plain_folder_that_may_be_overwritten(site):
    site.worker()
    latest = shutil.copytree(publish(site, 1), site.folder / "latest")
    assert value_served(site, latest) == 1
    assert value_served(site, scripted.save(latest, 2)) == 2


def test_a_link_to_a_version_follows_its_run_and_can_go_stale(site):
    site.worker()
    (link := site.folder / "current").symlink_to(chain(site, 1, 2, 3)[1])
    assert (value_served(site, link), value_served(site, link, follow=True)) == (2, 3)
    with pytest.raises(ResultError, match="1 behind"):
        site.generate(weights_dir=link, max_staleness=0)
