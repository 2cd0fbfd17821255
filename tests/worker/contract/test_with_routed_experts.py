"""Routed experts are transformers' own top-k. They run last, as they restart the engine."""

import copy
import dataclasses
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

from rollout_client import Episode, mismatch, to_tensors
from rollout_client.replay import replay_experts
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import claims
from tests.support import small_models as small
from tests.support.engines.in_flight import engine_frozen, wait_for_tokens
from tests.support.harness import until
from tests.support.models import INTERPRETED, TOLERANCE, VLLM_ON_GPU, gap
from tests.support.routing import assert_routed_as, disagreement, samples_of, tiny_moe
from tests.support.small_models import LONG_PROMPT, tokenizer
from tests.support.trainers.agents import through_a_restart

pytestmark = pytest.mark.v2

ASK = {"return_routed_experts": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    return tiny_moe(1)


@pytest.fixture(scope="module")
def next_model():
    return tiny_moe(2)


@pytest.fixture(scope="module")
def weights(model, tmp_path_factory):
    return small.save(model, tmp_path_factory.mktemp("moe"))


def test_they_are_right_after_hits_in_the_prefix_cache_and_beside_others(client, model, weights):
    options = {"weights_dir": weights, "max_tokens": 3, "n_samples_per_prompt": 2}
    # The cache now holds this prompt, read for a request that recorded nothing.
    assert client.generate([LONG_PROMPT[:250]], **options).routed_experts is None
    beside = client.submit(["b"], **options | {"max_tokens": 6})
    first = client.generate([LONG_PROMPT[:250], "a"], **options | ASK | {"max_tokens": [8, 1]})
    assert first.routed_experts[0][0].shape == (250 + 8 - 1, 2, 2)
    assert_routed_as(model, first)
    # A second turn hits a block that was filled in part by the first turn's decoding.
    turn = LONG_PROMPT[:250] + first.completions[0][1] + [7, 8]
    assert_routed_as(model, client.generate([turn], arrays=True, **options | ASK))
    assert gap(client.collect(beside), model) < TOLERANCE


@pytest.mark.wide_on("vllm-v2")
def test_an_agents_episode_has_a_row_for_each_token_after_a_replay(client, model):
    async def agent(rollout, midway):
        episode = Episode.start(tokenizer(), [{"role": "user", "content": "Hi"}])
        await rollout.sample(episode, top_logprobs=2)
        await midway()
        episode.add_tokens([7, 8])
        await rollout.sample(episode)
        return {"reward": 1, "experts": episode.routed_experts}

    publishes = [lambda: client.publish(model, tokenizer(), run="routing", step=0)] * 2
    rollout = through_a_restart(client, agent, publishes, run="routing", max_tokens=3, **ASK)
    [episode] = rollout.episodes
    assert disagreement(model, episode.token_ids, episode.routed_experts) == 0
    assert episode.routed_experts.tolist() == rollout.info["experts"]


def test_scoring_and_stop_strings_give_a_row_for_each_token_but_the_last(client, model, weights):
    prompts, completions = [LONG_PROMPT, "a"], [[5, 6, 7], [8]]
    scored = client.score(prompts, completions, weights_dir=weights, return_routed_experts=True)
    assert_routed_as(model, scored)
    dog = dict.fromkeys(tokenizer().encode(" dog"), 50)
    options = {"stop": ["dog"], "logit_bias": dog, "min_tokens": 2, "max_tokens": 9}
    stopped = client.generate(
        ["Once upon"], weights_dir=weights, return_routed_experts=True, **options
    )
    assert stopped.stop_reasons == [["dog"]]
    assert_routed_as(model, stopped)


def test_a_resumed_sample_has_the_rows_of_its_earlier_tokens(broken, length, model, weights):
    result, before = broken(LONG_PROMPT[:20], weights_dir=weights, max_tokens=length, **ASK)
    assert result.completions[0][0][: len(before[0])] == before[0] != []
    assert_routed_as(model, result)


def test_a_trainer_that_replays_them_agrees_with_the_sampler(client, model, weights):
    result = client.generate([LONG_PROMPT[:60], "a"], weights_dir=weights, max_tokens=6, **ASK)
    batch = to_tensors(result)
    # A bias of the router's choice that leaves its weights alone, as a load balancer's does.
    trainer = copy.deepcopy(model)
    for layer in trainer.model.layers[1:]:
        layer.mlp.gate.forward = with_biased_choice(layer.mlp.gate)

    def logprobs():
        logits = trainer(batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
        return logits.log_softmax(2).gather(2, batch.input_ids[:, 1:, None])[..., 0]

    def worst(own):
        report = mismatch(batch.logprobs[:, 1:], own, batch.completion_mask[:, 1:])
        return max(report.max_ratio - 1, 1 - report.min_ratio)

    assert worst(logprobs()) > 20 * TOLERANCE
    with replay_experts(trainer, batch.routed_experts):
        own = logprobs()
        (own * batch.completion_mask[:, 1:]).sum().backward()
    assert worst(own) < TOLERANCE
    assert all(layer.mlp.gate.weight.grad.any() for layer in trainer.model.layers[1:])


def with_biased_choice(gate):
    def forward(hidden):
        logits = hidden @ gate.weight.T
        chosen = (logits + torch.linspace(0, 2, logits.shape[1])).topk(gate.top_k).indices
        return logits, logits.softmax(1).gather(1, chosen), chosen

    return forward


@pytest.fixture
def followers(engine, client, status, model):
    """Two that are running, without and with `keep_kv`, and a third that asks for no experts."""
    first = client.publish(model, tokenizer(), run="routed")
    client.generate(["warm"], weights_dir=first, max_tokens=1)
    options = {"weights_dir": first, "follow": True, "seed": 0, "ignore_eos": True}
    options["max_tokens"] = 20 if engine in INTERPRETED else 370
    with engine_frozen(status):
        ids = [
            client.submit([LONG_PROMPT[:140]], keep_kv=keep, **options | ASK)
            for keep in (False, True)
        ]
        plain = client.submit(["a"], **options)
    wait_for_tokens(client, [plain])  # the others' tokens are not saved as progress
    return *ids, plain


def test_each_row_of_a_follower_is_of_the_weights_that_drew_the_next_token(
    client, status, model, next_model, followers
):
    with engine_frozen(status):
        client.publish(next_model, tokenizer(), run="routed")
    for result in list(map(client.collect, followers))[:2]:
        [(tokens, routed)], [[[before, _]]] = samples_of(result), result.weight_spans
        seam, cache = 140 + before.end - 1, DynamicCache()  # the first row of the new weights
        assert disagreement(model, tokens[: seam + 1], routed[:seam], cache=cache) == 0
        read_again = disagreement(next_model, tokens, routed, start=seam)
        carried_over = disagreement(next_model, tokens[seam:], routed[seam:], cache=cache)
        assert (carried_over == 0, read_again == 0) == (result.keep_kv, not result.keep_kv)


def test_a_follower_that_loses_its_worker_is_drawn_again_by_the_new_weights(
    client, spool, worker, status, next_model, followers, tmp_path
):
    with engine_frozen(status):
        newest = client.publish(next_model, tokenizer(), run="routed")
        until(lambda: status().requests_held == 3)  # or the 0 below could date from before them
        # They come back once it has dropped them, or they would join themselves on the old weights.
        held, opened = claims.held_by(Spool(spool), worker.worker_id), Spool(spool)
        saved = shutil.copytree(opened.progress.path, tmp_path / "progress")
        for claim in held:
            claim.folder.move(claim.name, opened.tmp, claim.name)
        until(lambda: status().requests_held == 0)
    client.generate(["warm"], weights_dir=newest, max_tokens=1)  # or they might start on the old
    # It found them nowhere, so it took them for ended and cleared their progress.
    shutil.copytree(saved, opened.progress.path, dirs_exist_ok=True)
    for claim in held:
        claims.hand_back(opened, dataclasses.replace(claim, folder=opened.tmp))
    *asking, plain = map(client.collect, followers)
    assert (plain.provenance[0].attempt, len(plain.weight_spans[0][0])) == (2, 2)
    for result in asking:
        assert [span.weights_version for span in result.weight_spans[0][0]] == [newest.version]
        assert_routed_as(next_model, result)


@pytest.mark.skipif(VLLM_ON_GPU, reason="vLLM's LoRA kernels take no float32")
@pytest.mark.wide_on("vllm-v2")
def test_adapters_and_their_base_each_get_their_own_rows(client, status, model, weights):
    def adapted(seed):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, target_modules=["v_proj", "o_proj"], init_lora_weights=False)
        return get_peft_model(copy.deepcopy(model), config)

    trainers = [adapted(1), adapted(2)]
    versions = [client.publish(t, run=f"routed-{n}", base=weights) for n, t in enumerate(trainers)]
    options = {"prompts": [LONG_PROMPT[:140]], "max_tokens": 4} | ASK
    client.generate(weights_dir=versions[0], **options)  # it leaves the prompt in the cache
    with engine_frozen(status):
        ids = [client.submit(weights_dir=each, **options) for each in (*versions, weights)]
    for result, trainer in zip(map(client.collect, ids), (*trainers, model), strict=True):
        assert_routed_as(trainer, result)
    assert disagreement(trainers[0], *next(samples_of(result))) > 0.1
