"""Each option is exact when a step gives several tokens, with each kind of draft on each runner.

The tests of a set-up share a worker, whose engine must start only once until it takes an adapter.
"""

import copy
import itertools
import math
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rollout_client import RequestError, RolloutClient
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import read_status
from tests.support import models
from tests.support import small_models as small
from tests.support.engines import draft_weights as weights
from tests.support.engines.checks import assert_kept_as_transformers_would, in_bfloat16
from tests.support.engines.draft_weights import CAT, DOG, LAST, PROMPT
from tests.support.engines.in_flight import (
    carried_over,
    engine_frozen,
    read_again,
    span_gap,
    versions_of,
    wait_for_tokens,
)
from tests.support.harness import until
from tests.support.models import CONTEXT, INTERPRETED, TOLERANCE, gap
from tests.support.routing import assert_routed_as
from tests.support.small_models import EOS

pytestmark = [pytest.mark.vllm, pytest.mark.model]

MOST_USED = [("vllm", "ngram"), ("vllm-official", "mtp")]
SET_UPS = [
    pytest.param(pair, id="-".join(pair), marks=[] if pair in MOST_USED else [pytest.mark.wide])
    for pair in itertools.product(["vllm", *INTERPRETED], ["ngram", "draft_model", "eagle3", "mtp"])
]
ODDS = {CAT: 0.6, DOG: 0.3, LAST: 0.07, EOS: 0.03}


@pytest.fixture(scope="module", params=SET_UPS)
def rig(request, tmp_path_factory):
    (engine, method), folder = request.param, tmp_path_factory.mktemp("drafts")
    family = weights.family_for(method)
    model = weights.policy(family, 1)
    base = weights.save_as_its_makers_would(model, folder / "base")
    args = {"speculative_config": weights.speculative_config(method, base, folder / "head")}
    spool = folder / "spool"
    with models.real_worker(spool, engine, engine_args=args, progress_every_s=0.1) as worker:
        yield SimpleNamespace(
            engine=engine,
            method=method,
            family=family,
            model=model,
            base=base,
            odds=small.save(weights.fixed_odds(family, ODDS), folder / "odds"),
            on_v1=engine == "vllm" and not models.VLLM_ON_GPU,
            length=48 if engine in INTERPRETED and not models.VLLM_ON_GPU else 360,
            spool=spool,
            worker=worker,
        )


@pytest.fixture
def spool(rig):
    return rig.spool


@pytest.fixture
def worker(rig):
    return rig.worker


@pytest.fixture
def client(spool):
    return RolloutClient(spool)


@pytest.fixture
def status(spool, worker):
    return lambda: read_status(Spool(spool), worker.worker_id)


@pytest.fixture
def generate(rig, client):
    def generate(*prompts, **fields):
        plain = {"weights_dir": rig.base, "max_tokens": 12, "ignore_eos": True, "seed": 0}
        return client.generate(list(prompts or [PROMPT]), timeout=400, **plain | fields)

    return generate


@pytest.fixture(autouse=True)
def drafts_are_accepted_and_swaps_are_in_place(request, status):
    """Or a test would pass on plain steps, or on an engine that a failed swap had restarted."""
    before = at_rest(status)
    yield
    until(lambda: status().accepted_tokens > before.accepted_tokens, 20)
    assert at_rest(status).engine_restarts - before.engine_restarts == (
        "adapters" in request.node.name
    )


def at_rest(status):
    return until(lambda: (now := status()).state == "idle" and now, 400)


def test_logprobs_and_top_logprobs_are_the_policys_up_to_max_tokens(rig, generate):
    lengths = [2, 7, 41, 50]
    prompts = [PROMPT, PROMPT[:9], [CAT], (PROMPT * 4)[: CONTEXT - 6]]
    result = generate(*prompts, max_tokens=lengths, temperature=0.7, top_logprobs=3)
    assert [len(row[0]) for row in result.completions] == [2, 7, 41, 6]
    assert gap(result, rig.model, lambda logits: logits / 0.7) < TOLERANCE < gap(result, rig.model)
    for prompt, [ids], [top] in zip(prompts, result.completions, result.top_logprobs, strict=True):
        values, tokens = (models.logits_of(rig.model, prompt, ids) / 0.7).log_softmax(1).topk(3)
        assert torch.tensor(top)[..., 0].long().tolist() == tokens.tolist()
        assert (torch.tensor(top)[..., 1] - values).abs().max() < TOLERANCE


def test_tokens_and_pairs_of_them_are_drawn_as_often_as_the_odds_say(rig, generate):
    options = {"max_tokens": 60, "n_samples_per_prompt": 14, "temperature": 0.7, "top_k": 3}
    result = generate(PROMPT[:30], weights_dir=rig.odds, **options)
    kept = {token: ODDS[token] ** (1 / 0.7) for token in (CAT, DOG, LAST)}
    true = {token: odds / sum(kept.values()) for token, odds in kept.items()}
    tokens = [token for ids in result.completions[0] for token in ids]
    logprobs = [value for row in result.logprobs[0] for value in row]
    assert logprobs == pytest.approx([math.log(true[token]) for token in tokens], abs=TOLERANCE)
    for width in 1, 2:
        counts = Counter(zip(*(tokens[at::width] for at in range(width)), strict=True))
        for group in itertools.product(true, repeat=width):
            odds, draws = math.prod(map(true.get, group)), counts.total()
            spread = math.sqrt(draws * odds * (1 - odds))
            assert abs(counts[group] - draws * odds) < 4 * spread + 1, (group, counts)


def test_a_prompt_of_one_token_that_joins_a_batch_is_exact(rig, client, generate):
    """vLLM pads it with drafts of -1, which is one way to name the vocabulary's last token."""
    options = {"weights_dir": rig.base, "max_tokens": rig.length, "ignore_eos": True}
    wait_for_tokens(client, [running := client.submit([PROMPT], **options)])
    joined = generate([CAT], [DOG], [LAST], n_samples_per_prompt=6, max_tokens=2)
    assert max(gap(joined, rig.model), gap(client.collect(running), rig.model)) < TOLERANCE


def test_greedy_penalised_and_scored_requests_are_exact_in_one_batch(rig, client, generate):
    common = {"weights_dir": rig.base, "max_tokens": 16, "ignore_eos": True, "seed": 0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    ids = [client.submit([[CAT]], **common, **o) for o in ({"temperature": 0}, penalties)]
    scored = client.score([PROMPT[:20]], [PROMPT[20:40]], weights_dir=rig.base)
    greedy, penalised = map(client.collect, ids)
    assert max(gap(scored, rig.model), gap(greedy, rig.model)) < TOLERANCE
    [[likeliest]], [[drawn]] = greedy.completions, penalised.completions
    assert models.logits_of(rig.model, [CAT], likeliest).argmax(1).tolist() == likeliest

    def penalise(logits):
        for at, row in enumerate(logits):
            seen = torch.tensor([[CAT, *drawn[:at]]])
            row[:] = RepetitionPenaltyLogitsProcessor(1.3)(seen, row[None])[0]
            for token, count in Counter(drawn[:at]).items():
                row[token] -= 0.3 + 0.2 * count
        return logits

    assert gap(penalised, rig.model, penalise) < TOLERANCE
    alone = generate(temperature=0, max_tokens=24)  # vLLM has a path for a batch that is all greedy
    assert gap(alone, rig.model) < TOLERANCE


def test_min_tokens_holds_eos_back_for_exactly_that_long(rig, generate):
    """The first token that may stop is the one after the first three drafts."""
    options = {"min_tokens": 4, "max_tokens": 16, "n_samples_per_prompt": 6, "ignore_eos": False}

    def held_back(logits):
        logits[:4, [EOS, DOG]] = -math.inf
        return logits

    for folder in rig.base, rig.odds:
        result = generate([CAT] * 9, weights_dir=folder, stop_token_ids=[DOG], **options)
        assert gap(result, folder, held_back) < TOLERANCE
        assert not any({EOS, DOG} & set(ids[:-1]) for ids in result.completions[0])
    assert "stop" in result.finish_reasons[0]


def test_a_stop_string_inside_a_step_ends_every_field_there(rig, generate):
    options = {"stop": ["cat cat"], "min_tokens": 2, "max_tokens": 60, "n_samples_per_prompt": 10}
    options |= {"top_logprobs": 2, "return_routed_experts": True, "return_kept_ids": not rig.on_v1}
    result = generate([CAT] * 9, weights_dir=rig.odds, top_k=2, ignore_eos=False, **options)
    assert result.stop_reasons == [["cat cat"] * 10]
    for at, ids in enumerate(result.completions[0]):
        assert list(itertools.pairwise(ids)).index((CAT, CAT), 1) == len(ids) - 2
        assert len(result.top_logprobs[0][at]) == len(ids)
        assert len(result.routed_experts[0][at]) == 9 + len(ids) - 1
        assert rig.on_v1 or len(result.kept_token_ids[0][at]) == len(ids)
    assert gap(result, rig.odds, lambda logits: TopKLogitsWarper(2)(None, logits)) < TOLERANCE


def test_kept_ids_are_exact_beside_a_request_without_them(rig, client, generate, status):
    beside = client.submit([PROMPT], weights_dir=rig.base, max_tokens=24, ignore_eos=True, seed=0)
    options = {"top_p": 0.8, "n_samples_per_prompt": 2, "return_kept_ids": True}
    if rig.on_v1:
        with pytest.raises(RequestError, match="needs vLLM's V2 model runner"):
            generate(**options)
    else:
        assert_kept_as_transformers_would(generate(**options), rig.model, [TopPLogitsWarper(0.8)])
    assert gap(client.collect(beside), rig.model) < TOLERANCE


def test_min_p_and_logit_bias_are_exact_or_refused_with_the_reason(rig, generate, status):
    def biased(logits):
        logits[:, DOG] += 1.5
        return logits

    cases = {
        "min_p": (0.4, lambda x: MinPLogitsWarper(0.4)(None, x)),
        "logit_bias": ({DOG: 1.5}, biased),
    }
    assert gap(generate(max_tokens=24), rig.model) < TOLERANCE
    for option, (value, transform) in cases.items():
        if option in status().unsupported:
            assert rig.engine != "vllm-official"
            with pytest.raises(RequestError, match=f"speculative_config.*`{option}`") as caught:
                generate(**{option: value})
            assert caught.value.code == "unsupported"
        else:
            assert gap(generate(**{option: value}), rig.model, transform) < TOLERANCE


def test_a_grammar_holds_for_drafted_tokens_too(rig, generate):
    options = {"regex": "( cat| dog){14}", "max_tokens": 40, "n_samples_per_prompt": 3}
    result = generate(weights_dir=rig.odds, ignore_eos=False, **options)
    assert all(re.fullmatch(options["regex"], text) for text in result.texts[0])
    for ids, logprobs in zip(result.completions[0], result.logprobs[0], strict=True):
        true = [math.log(ODDS[token] / 0.9) for token in ids[:-1]]
        assert logprobs == pytest.approx([*true, 0], abs=TOLERANCE)


def test_routed_experts_are_those_of_the_accepted_tokens(rig, generate):
    options = {"return_routed_experts": True, "n_samples_per_prompt": 2, "max_tokens": 16}
    first = generate(PROMPT[:120], [DOG], (PROMPT * 4)[: CONTEXT - 7], **options)
    assert_routed_as(rig.model, first)
    # This hits a cached block, in whose last slots drafts were rejected and written over.
    assert_routed_as(
        rig.model, generate(PROMPT[:120] + first.completions[0][0] + PROMPT, **options)
    )


def test_a_resumed_sample_is_exact_on_both_sides_of_the_seam(rig, broken):
    options = {"weights_dir": rig.base, "max_tokens": rig.length, "ignore_eos": True, "seed": 0}
    result, [before] = broken(PROMPT, **options)
    [[ids]] = result.completions
    assert (ids[: len(before)], len(ids)) == (before, rig.length)
    assert gap(result, rig.model) < TOLERANCE


def test_each_span_across_a_swap_is_exact_with_and_without_keep_kv(rig, client, generate, status):
    policies = (weights.policy(rig.family, seed) for seed in (2, 3))
    old, new = (in_bfloat16(weights.with_equal_experts(each)) for each in policies)

    def publish(model):
        return client.publish(model, small.tokenizer(), run="flight", dtype="bfloat16", delta=True)

    first = publish(old)
    [before] = generate(weights_dir=first, max_tokens=1).provenance
    options = {"weights_dir": first, "max_tokens": rig.length, "ignore_eos": True, "follow": True}
    with engine_frozen(status):
        ids = [client.submit([PROMPT], keep_kv=keep, **options) for keep in (True, False)]
    wait_for_tokens(client, ids)
    with engine_frozen(status):
        second = publish(new)
    kept, exact = map(client.collect, ids)
    versions = {first.version: old, second.version: new}
    assert kept.provenance[0].engine_pid == before.engine_pid
    assert versions_of(kept) == versions_of(exact) == {tuple(versions)}
    assert span_gap(kept, versions, carried_over) < TOLERANCE < span_gap(kept, versions, read_again)
    assert span_gap(exact, versions, read_again) < TOLERANCE


def test_a_stale_draft_lowers_the_acceptance_and_nothing_else(rig, generate, status, tmp_path):
    def acceptance(folder, model):
        before = at_rest(status)
        assert gap(generate([CAT] * 9, weights_dir=folder, max_tokens=30), model) < TOLERANCE
        after = until(lambda: (s := at_rest(status)).drafted_tokens > before.drafted_tokens and s)
        accepted = after.accepted_tokens - before.accepted_tokens
        return accepted / (after.drafted_tokens - before.drafted_tokens), after.draft_acceptance

    fresh, shown_before = acceptance(rig.base, rig.model)
    # It now says all tokens but the ones that the draft knows. An n-gram has nothing to go stale.
    moved = weights.fixed_odds(rig.family, dict.fromkeys(range(10, 40), 1 / 30))
    stale, shown = acceptance(small.save(moved, tmp_path), moved)
    assert stale < fresh
    assert rig.method == "ngram" or 0 < shown < shown_before <= 1  # too few n-grams to move it
    assert rig.method != "draft_model" or fresh > 0.9


@pytest.mark.skipif(models.VLLM_ON_GPU, reason="vLLM's LoRA kernels take no float32")
def test_adapters_and_their_base_share_a_batch_and_swap_in_flight(rig, client, generate, status):
    """It comes last, since vLLM restarts once to take adapters."""

    def adapted(seed):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return get_peft_model(copy.deepcopy(rig.model), config)

    old, new = adapted(1), adapted(2)
    first = client.publish(old, run="lora", base=rig.base)
    for folder in first, rig.base:
        generate(weights_dir=folder, max_tokens=1)
    options = {"max_tokens": rig.length, "ignore_eos": True}
    with engine_frozen(status):
        ids = [client.submit([PROMPT], weights_dir=first, follow=True, **options)]
        ids += [client.submit([PROMPT], weights_dir=rig.base, **options)]
    wait_for_tokens(client, ids)
    with engine_frozen(status):
        second = client.publish(new, run="lora", base=rig.base)
    follower, plain = map(client.collect, ids)
    versions = {first.version: old, second.version: new}
    assert versions_of(follower) == {tuple(versions)}
    assert span_gap(follower, versions, read_again) < TOLERANCE < gap(follower, rig.model)
    assert gap(plain, rig.model) < TOLERANCE
