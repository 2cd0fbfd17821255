"""vLLM restarts once to take adapters, so these come after the tests that need no restart."""

from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from rollout_client import RolloutClient, WeightsError
from rollout_spool.launch.environment import SCRATCH_VARIABLE
from tests.support import models
from tests.support import small_models as small
from tests.support.engines.checks import (
    adapted,
    assert_an_agents_turns_come_from_each,
    assert_spans_match_their_versions,
    pid,
)
from tests.support.engines.in_flight import (
    carried_over,
    engine_frozen,
    read_again,
    span_gap,
    versions_of,
    wait_for_tokens,
)
from tests.support.models import INTERPRETED, gap
from tests.support.small_models import LONG_PROMPT

TOLERANCE = 0.05 if models.VLLM_ON_GPU else models.TOLERANCE

if models.VLLM_ON_GPU:  # vLLM's LoRA kernels take no float32, so these tests get another worker

    @pytest.fixture(scope="module")
    def spool(engine, tmp_path_factory):
        return tmp_path_factory.mktemp(f"{engine}-float16")

    @pytest.fixture(scope="module")
    def worker(engine, spool):
        with models.real_worker(spool, engine, dtype="float16") as worker:
            yield worker

    @pytest.fixture(scope="module")
    def client(spool, worker):
        return RolloutClient(spool)


@pytest.mark.v2
def test_adapters_match_peft_and_leave_the_base_as_it_was(client, generate, a):
    results = []
    for model in adapted(a, 1), adapted(a, 2, r=4, use_rslora=True, target_modules=["k_proj"]):
        results.append(generate(LONG_PROMPT, weights_dir=client.publish(model, run="lora")))
        assert gap(results[-1], model) < TOLERANCE < gap(results[-1], a)
        assert results[-1].witness_gap < TOLERANCE
    results.append(generate(LONG_PROMPT))
    assert gap(results[-1], a) < TOLERANCE
    assert len(set(map(pid, results))) == 1


def test_an_agent_moves_from_one_adapter_to_the_next_across_a_restart(client, a):
    trainers = adapted(a, 41), adapted(a, 42)
    assert_an_agents_turns_come_from_each(client, trainers, "adapting", TOLERANCE)


def test_an_adapter_folder_overwritten_under_one_name_gives_new_logprobs(generate, a, tmp_path):
    for seed in 3, 4:
        (model := adapted(a, seed)).save_pretrained(tmp_path)
        assert gap(generate(LONG_PROMPT, weights_dir=tmp_path), model) < TOLERANCE


@pytest.mark.parametrize("route", ["folder", "published", "pairs", "partly"])
def test_an_adapter_whose_keys_lack_pefts_prefix_is_served(client, generate, a, tmp_path, route):
    (model := adapted(a, 30 + len(route))).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    tensors = {
        name if route == "partly" and ".0." in name else name.removeprefix("base_model.model."): t
        for name, t in load_file(file).items()
    }
    save_file(tensors, file)
    weights = tmp_path
    if route == "published":
        weights = client.publish(tmp_path, run="bare")
    elif route == "pairs":
        weights = client.publish(tensors, like=tmp_path, run="bare")
    result = generate(LONG_PROMPT, weights_dir=weights)
    assert gap(result, model) < TOLERANCE < gap(result, a)


@pytest.mark.v2
def test_adapters_swap_in_flight(engine, client, status, a):
    def publish(model):
        return client.publish(model, run="lora-flight")

    trainers = [adapted(a, 5), adapted(a, 6)]
    assert_spans_match_their_versions(engine, client, status, trainers, publish, TOLERANCE)


@pytest.mark.v2
def test_four_runs_and_their_base_share_the_engine_and_swap_apart(
    engine, client, generate, status, a
):
    """Four is all that a worker holds, which is when vLLM would give the base an adapter."""
    runs = "keeps", "exact", "fixed", "brief"
    old = {run: adapted(a, seed) for seed, run in enumerate(runs, 10)}
    new = {run: adapted(a, seed, r=4) for seed, run in enumerate(runs[:2], 20)}
    first = {run: client.publish(old[run], run=run) for run in runs}
    prompt, length = LONG_PROMPT[:130], 40 if engine in INTERPRETED else 380
    for weights in first["keeps"], a, first["exact"], first["fixed"]:
        generate(weights_dir=weights, max_tokens=1)

    def submit(weights, **options):
        options |= {"max_tokens": length, "ignore_eos": True}
        return client.submit([prompt], weights_dir=weights, **options)

    with engine_frozen(status):
        ids = [
            submit(first["keeps"], follow=True, keep_kv=True),
            submit(first["exact"], follow=True),
            submit(first["fixed"]),
            submit(a),
        ]
    wait_for_tokens(client, ids)
    with engine_frozen(status):
        second = {run: client.publish(model, run=run) for run, model in new.items()}
        brief_id = client.submit([prompt], weights_dir=first["brief"], max_tokens=1)
    brief = client.collect(brief_id)
    assert all(len(client.partial(each).completions[0][0]) < length for each in ids)
    keeps, exact, fixed, base = results = [client.collect(each) for each in ids]

    # Had the other runs' loads made the first read its tokens again, its cache would be all new.
    for run, result, reference in ("keeps", keeps, carried_over), ("exact", exact, read_again):
        versions = {first[run].version: old[run], second[run].version: new[run]}
        assert versions_of(result) == {tuple(versions)}
        assert span_gap(result, versions, reference) < TOLERANCE
    for result, model in (fixed, old["fixed"]), (brief, old["brief"]), (base, a):
        assert gap(result, model) < TOLERANCE
    adapters = keeps, exact, fixed, brief
    named = second["keeps"], second["exact"], first["fixed"], first["brief"]
    assert [result.weights_id for result in adapters] == [each.weights_id for each in named]
    assert len({result.witness_gap for result in adapters}) > 1
    assert max(result.witness_gap for result in adapters) < TOLERANCE
    assert base.witness_gap is None
    assert {result.provenance[0].attempt for result in results} == {1}

    later = generate(prompt + keeps.completions[0][0][:-1], weights_dir=second["keeps"])
    assert gap(later, new["keeps"]) < TOLERANCE
    assert not later.engine_reloaded


def test_an_adapter_that_fails_its_witness_fails_its_own_followers_alone(client, status, a):
    good, spoilt = adapted(a, 30), adapted(a, 31)
    options = {"max_tokens": 500, "ignore_eos": True, "follow": True}
    # The two runs start from equal weights, and must still be able to part.
    published = [client.publish(good, run=run) for run in ("sound", "spoilt")]
    ids = [client.submit(["a"], weights_dir=weights, **options) for weights in published]
    wait_for_tokens(client, ids)
    with engine_frozen(status):
        # The hook is in the trainer's forward pass, and so in the witness, but in no file.
        spoilt.get_output_embeddings().register_forward_hook(lambda _m, _i, logits: logits * 3)
        client.publish(spoilt, run="spoilt")
    with pytest.raises(WeightsError, match="witness") as raised:
        client.collect(ids[1])
    assert raised.value.code == "witness_mismatch"
    sound = client.collect(ids[0])
    assert gap(sound, good) < TOLERANCE
    assert sound.provenance[0].attempt == 1


def test_an_adapter_that_matches_no_module_or_is_not_plain_lora_is_refused(
    generate, status, a, tmp_path
):
    adapted(a, 1, target_modules=["q_proj"]).save_pretrained(tmp_path)
    models.edit_tensors(
        tmp_path,
        lambda tensors: {name.replace("q_proj", "query"): t for name, t in tensors.items()},
        "adapter_model.safetensors",
    )
    with pytest.raises(WeightsError, match=f"{tmp_path}: .*query.* matches no linear layer"):
        generate(weights_dir=tmp_path)
    adapted(a, 1, alpha_pattern={"q_proj": 1}).save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match="sets alpha_pattern"):
        generate(weights_dir=tmp_path)
    scratch = Path(psutil.Process(status().engine_pid).environ()[SCRATCH_VARIABLE])
    copies = {path.read_bytes() for path in scratch.glob("adapter-*/adapter_config.json")}
    assert (tmp_path / "adapter_config.json").read_bytes() not in copies


def test_an_adapter_whose_base_has_changed_is_refused(client, generate, copy):
    adapter = client.publish(adapted(copy, 1), run="lora")
    small.save(small.tiny(9), copy)
    with pytest.raises(WeightsError, match=f"{copy} now holds"):
        generate(weights_dir=adapter)
