"""A set-up proves its swaps once. The scripted engine's logprobs tell which weights it holds."""

import json
from pathlib import Path

import pytest

from rollout_client import RolloutError, WeightsError
from rollout_spool.checkpoints import pins
from rollout_spool.queue import verdicts
from rollout_spool.queue.verdicts import Verdict
from rollout_spool.upkeep.cleanup import sweep
from tests.support import scripted
from tests.support.engines import unproved
from tests.support.harness import until
from tests.support.operations import run
from tests.support.processes import kill_descendant

pytestmark = pytest.mark.slow


def start(site, settings=None, **script):
    worker = site.worker(engine=unproved.NAME, env={"SCRIPT": json.dumps(script)}, **settings or {})
    assert site.generate().logprobs == [[[-1] * 3]]
    return worker


def starts_for(site, *values):
    """How many engines each of these versions took to serve, each with the right logprobs."""
    counts = []
    for value in values:
        before = len(site.journal("start"))
        result = site.generate(weights_dir=scripted.save(site.folder / f"v{value}", value))
        assert result.logprobs == [[[-value] * 3]]
        counts.append(len(site.journal("start")) - before)
    return counts


def begin_a_proof_that_waits(site, weights=None, **script):
    worker = start(site, on_noise=site.gated, **script)
    request_id = site.submit(weights_dir=weights or site.b)
    until(lambda: site.journal("noise"))
    return worker, request_id


def test_a_proof_takes_two_starts_and_is_never_repeated(site):
    worker = start(site)
    assert starts_for(site, 2, 3, 4) == [2, 0, 0]
    assert site.status(worker).why_no_swaps is None
    worker.stop()
    sweep(site.spool, 0, max_bytes=0)
    worker = start(site, card="another")
    assert starts_for(site, 5, 6) == [0, 0]
    worker.stop()
    start(site, driver="newer")
    assert starts_for(site, 7, 8) == [2, 0]


@pytest.mark.parametrize(
    "fault",
    [
        {"stale": "decodes"},
        pytest.param({"stale": "scores"}, marks=pytest.mark.wide),
        pytest.param({"swap_error": "it moved a tensor"}, marks=pytest.mark.wide),
    ],
)
def test_after_a_failed_proof_each_version_gets_one_start_and_status_says_why(site, fault):
    worker = start(site, **fault)
    assert starts_for(site, 2, 3) == [2, 1]
    why = until(lambda: site.status(worker).why_no_swaps)
    assert why.startswith("a swap in place failed its proof: ")
    assert ("proof: it moved a tensor" if "swap_error" in fault else "swapped from noise is") in why
    assert site.generate().provenance[0].restart_cause == why
    assert site.status(worker).errors == 0
    assert why[:60] in " ".join(run("status", site.root).stdout.split())
    worker.stop()
    start(site, **fault)
    assert starts_for(site, 4) == [1]
    assert len(site.journal("swap")) == 1


@pytest.mark.wide
@pytest.mark.parametrize(("stale", "starts"), [(None, [2, 0]), ("decodes", [2, 1])])
def test_other_draws_are_judged_by_their_logprobs(site, stale, starts):
    start(site, tipped=True, stale=stale)
    assert starts_for(site, 2, 3) == starts


def test_noise_that_is_like_the_weights_proves_nothing(site):
    start(site, noise=2, stale="scores")
    assert starts_for(site, 2) == [2]
    assert verdicts.read_all(site.spool) == []


def test_a_set_up_that_is_known_to_be_wrong_is_not_even_tried(site):
    worker = start(site, known="it frees a tensor")
    assert starts_for(site, 2, 3) == [1, 1]
    assert until(lambda: site.status(worker).why_no_swaps).endswith("wrong: it frees a tensor")
    assert not site.journal("noise")


def test_a_swap_that_fails_its_cheap_checks_later_restarts_and_fails_nothing(site):
    worker = start(site)
    assert starts_for(site, 2) == [2]
    worker.stop()
    worker = start(site, swap_error="it moved a tensor")
    assert starts_for(site, 3, 4, 5, 6) == [1] * 4
    assert "it moved a tensor" in site.generate().provenance[0].restart_cause
    assert site.status(worker).errors == 0


def test_one_faulty_card_does_not_make_the_fleet_restart(site):
    for card, script, counts in [
        ("sick", {"stale": "scores"}, [2, 1]),
        ("sound", {}, [2, 0]),
        ("sick", {"stale": "scores"}, [1, 1]),
    ]:
        worker = start(site, card=card, **script)
        assert starts_for(site, 2, 3) == counts
        worker.stop()


@pytest.mark.parametrize(
    ("own", "passes", "failures", "allowed"),
    [
        (None, 0, 0, None),
        (None, 1, 0, True),
        (None, 0, 1, None),
        (None, 1, 1, None),
        (None, 0, 2, False),
        (None, 2, 2, False),
        (None, 3, 2, True),
        (False, 5, 0, False),
        (True, 0, 5, True),
    ],
)
def test_a_card_goes_by_its_own_verdict_or_by_the_majority(own, passes, failures, allowed):
    cards = dict(enumerate([True] * passes + [False] * failures))
    cards |= {} if own is None else {"own": own}
    found = [Verdict("s", str(card), passed, "", [], "w") for card, passed in cards.items()]
    ruling = verdicts.ruling(found, "own")
    assert (ruling and ruling.passed) == allowed


def test_peers_only_restart_while_one_worker_proves(site):
    _, request_id = begin_a_proof_that_waits(site, settings={"max_sequences": 1})
    peer = start(site, card="another")
    assert starts_for(site, 3) == [1]
    assert "is still proving" in until(lambda: site.status(peer).restart_cause)
    site.gate.touch()
    assert site.collect(request_id).logprobs == [[[-2] * 3]]
    assert len(site.journal("noise")) == 1


def test_a_worker_killed_in_mid_proof_leaves_no_verdict_and_loses_no_request(site):
    worker, request_id = begin_a_proof_that_waits(site, settings={"lease_s": 1})
    kill_descendant(worker.pid)
    start(site)
    assert site.collect(request_id).logprobs == [[[-2] * 3]]
    assert starts_for(site, 3) == [0]
    assert len(site.journal("noise")) == 2


def test_a_proof_whose_engine_dies_fails_no_request_and_is_tried_only_twice(site):
    worker = start(site, on_noise="crash")
    assert starts_for(site, 2, 3, 4, 5) == [2, 2, 1, 1]
    assert "keep breaking off: the engine was killed" in until(
        lambda: site.status(worker).why_no_swaps
    )
    assert verdicts.read_all(site.spool) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:30],
        pytest.param(lambda text: b"{}", marks=pytest.mark.wide),
        pytest.param(lambda text: text.replace(b"model", b"\xff\xfe"), marks=pytest.mark.wide),
        pytest.param(
            lambda text: text.replace(b'"set_up":"', b'"set_up":"x'), marks=pytest.mark.wide
        ),
    ],
)
def test_a_damaged_verdict_is_proved_again(site, damage):
    worker = start(site)
    starts_for(site, 2)
    worker.stop()
    [path] = (site.root / "swaps").glob("*/*.json")
    path.write_bytes(damage(path.read_bytes()))
    start(site, stale="scores")
    assert starts_for(site, 3, 4) == [2, 1]


def test_a_spool_that_cannot_hold_verdicts_costs_each_worker_one_proof(site):
    (site.root / "swaps").write_text("in the way")
    start(site)
    assert starts_for(site, 2, 3) == [2, 0]


def test_weights_that_are_rewritten_meanwhile_give_no_verdict(site):
    _, request_id = begin_a_proof_that_waits(site)
    scripted.save(site.b, 20)
    site.gate.touch()
    with pytest.raises(WeightsError) as caught:
        site.collect(request_id)
    assert caught.value.code == "weights_changed"
    assert verdicts.read_all(site.spool) == []
    site.generate()
    assert starts_for(site, 3, 4) == [2, 0]


@pytest.mark.wide
def test_weights_that_give_nan_give_no_verdict(site):
    start(site)
    with pytest.raises(RolloutError) as caught:
        site.generate(weights_dir=scripted.save(site.folder / "nan", float("nan")))
    assert caught.value.code == "nonfinite_logprob"
    assert len(site.journal("noise")) == 1
    assert verdicts.read_all(site.spool) == []


def test_a_proof_keeps_its_version_while_the_trainer_publishes_on_and_a_follower_runs(site):
    def publish(value):
        return site.client.publish(scripted.save(site.folder / f"v{value}", value), keep=1)

    site.worker(engine=unproved.NAME, env={"SCRIPT": json.dumps({"on_noise": site.gated})})
    end = site.folder / "end"
    request_id = site.submit(f"until {end}", weights_dir=publish(1), follow=True)
    site.until_running(f"until {end}")
    proved_on = publish(2)
    until(lambda: site.journal("noise"))
    for value in 3, 4, 5:
        publish(value)
    site.gate.touch()
    until(lambda: site.journal("load")[-1]["value"] == 5)
    end.touch()
    assert site.collect(request_id).logprobs == [[[-5] * 3]]
    assert [verdict.passed for verdict in verdicts.read_all(site.spool)] == [True]
    assert len(site.journal("start")) == 3
    assert not pins.held(site.spool.checkpoints / Path(proved_on).parent.name, site.spool.now())


def test_sleep_waits_for_a_proof_and_the_verdict_outlasts_it(site):
    worker, request_id = begin_a_proof_that_waits(site)
    site.spool.put(site.spool.sleep, worker.worker_id, b"")
    site.gate.touch()
    site.client.sleep()
    site.client.wake()
    assert site.collect(request_id).logprobs == [[[-2] * 3]]
    site.generate()
    assert starts_for(site, 3) == [0]
    assert len(site.journal("noise")) == 1
