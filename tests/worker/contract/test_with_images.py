"""A vision model restarts the engine, so these come after the tests that need no restart."""

import copy
import json
import shutil

import pytest
import torch
from openai import BadRequestError, OpenAI
from peft import LoraConfig, get_peft_model

from rollout_client import Episode, RequestError, to_tensors
from rollout_client.gateway import Gateway
from tests.support import small_vision as vision
from tests.support.engines.in_flight import engine_frozen, wait_for_tokens
from tests.support.image_files import claiming, saved, url
from tests.support.models import INTERPRETED, TOLERANCE
from tests.support.small_vision import (
    IMAGE_TOKEN,
    NO_IMAGE_TOKEN,
    chat,
    inputs_of,
    picture,
    processor,
)
from tests.support.trainers.agents import through_a_restart

LONG_TEXT = "x" * 140  # fills a block of vLLM's prefix cache
TEXT_LAYERS = r".*text_model.*_proj"

ONE, TWO, WIDE = picture(1), picture(2), picture(3, (100, 30))


@pytest.fixture(scope="module")
def model():
    return vision.tiny(1)


@pytest.fixture(scope="module")
def weights(client, model):
    return client.publish(model, processor(), run="vision")


def with_another_tower(model):
    other = copy.deepcopy(model)
    other.model.vision_model = vision.tiny(2).model.vision_model
    return other


@torch.no_grad()
def logprobs_of(model, messages, ids):
    """The sample is read after the prompt, as in generation, so it may hold the image token."""
    first = model(**inputs_of(messages), use_cache=True)
    rest = model(input_ids=torch.tensor([ids]), cache=first.cache)
    logits = torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
    return logits.log_softmax(1)[range(len(ids)), ids].tolist()


@pytest.mark.v2
def test_each_prompt_is_answered_from_its_own_images(generate, weights, model):
    chats = [chat(ONE, LONG_TEXT), chat(TWO, LONG_TEXT), chat("a", WIDE, ONE, "b"), chat("none")]
    options = {"weights_dir": weights, "max_tokens": 3, "n_samples_per_prompt": 2} | NO_IMAGE_TOKEN
    result = generate(*chats, **options)
    assert result.prompt_token_ids[0] == result.prompt_token_ids[1]
    assert vision.gap(result, model, chats) < TOLERANCE
    assert vision.gap(result, model, [chats[1], chats[0], *chats[2:]]) > 10 * TOLERANCE
    [one], [two], [wide, one_again], none = result.extras.prompt_images
    assert (len({one, two, wide}), one_again, none) == (3, one, [])
    again = generate(*result.prompt_token_ids, images=result.extras.prompt_images, **options)
    assert vision.gap(again, model, chats) < TOLERANCE


def test_a_scored_sample_may_hold_the_image_token(generate, weights, model):
    messages, samples = chat(WIDE, "a"), [[5, 6, 7], [IMAGE_TOKEN, 9, IMAGE_TOKEN, 8]]
    result = generate(messages, weights_dir=weights, completions=[samples], n_samples_per_prompt=2)
    for ids, logprobs in zip(samples, result.logprobs[0], strict=True):
        assert logprobs == pytest.approx(logprobs_of(model, messages, ids), abs=TOLERANCE)


def test_a_resumed_sample_keeps_its_image_and_its_image_tokens(broken, length, weights, model):
    messages, bias = chat(ONE, "a"), torch.zeros(384).index_fill(0, torch.tensor(IMAGE_TOKEN), 9)
    options = {"max_tokens": length, "ignore_eos": True, "logit_bias": {IMAGE_TOKEN: 9}}
    result, before = broken(messages, weights_dir=weights, n_samples_per_prompt=4, **options)
    assert any(IMAGE_TOKEN in ids for ids in before)
    assert len(result.extras.prompt_images[0]) == 1
    with model.lm_head.register_forward_hook(lambda _, inputs, logits: logits + bias):
        for ids, logprobs in zip(result.completions[0], result.logprobs[0], strict=True):
            assert logprobs == pytest.approx(logprobs_of(model, messages, ids), abs=TOLERANCE)


def test_placeholders_that_do_not_match_fail_their_own_request(generate, weights):
    ids = inputs_of(chat(ONE, "a"))["input_ids"][0].tolist()
    unexpanded = [5, IMAGE_TOKEN, 6]
    pid = generate(ids, images=[[ONE]], weights_dir=weights).provenance[0].engine_pid
    for prompt, given, cause in [
        (ids, [WIDE], "prompt 0: its placeholders do not match image 0: at 100 by 30"),
        (unexpanded, [ONE], "do not match image 0"),
        (ids, [ONE, ONE], "do not match image 1"),
        (ids + ids, [ONE], "no image fills: the prompt has 1"),
        (ids, [], "no image fills: the prompt has 0"),
    ]:
        with pytest.raises(RequestError, match=cause):
            generate(prompt, images=[given], weights_dir=weights)
    assert generate(weights_dir=weights).provenance[0].engine_pid == pid


def test_a_file_written_by_hand_is_served_and_a_bad_image_fails_only_its_own(
    client, spool, weights, model
):
    files = {"sound": saved(ONE), "cut": saved(ONE)[:-99], "huge": claiming(9000, 9000)}
    for name, data in files.items():
        content = [{"type": "image_url", "image_url": {"url": url(data)}}]
        fields = {"prompts": [[{"role": "user", "content": content}]], "max_tokens": 3}
        fields |= {"weights_dir": str(weights.path)} | NO_IMAGE_TOKEN
        (spool / "requests" / f"{name}.json").write_text(json.dumps(fields))
    for name, cause in ("cut", "an image is damaged"), ("huge", "9,000 by 9,000 is outside"):
        with pytest.raises(RequestError, match=f"prompt 0: .*{cause}"):
            client.collect(name)
    assert vision.gap(client.collect("sound"), model, [chat(ONE)]) < TOLERANCE


@torch.no_grad()
def episode_gap(episode, model):
    """As docs/images.md tells a trainer to read an episode."""
    batch = to_tensors([episode])
    pixels = processor().image_processor([episode.load_images()], return_tensors="pt")
    logits = model(input_ids=batch.input_ids, **pixels).logits[:, :-1]
    logits[..., IMAGE_TOKEN] -= 100
    own = logits.log_softmax(2).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    return float((own - batch.logprobs[:, 1:])[batch.completion_mask[:, 1:] == 1].abs().max())


def test_each_turn_of_an_episode_may_add_an_image(generate, spool, weights, model):
    first, second = picture(11), picture(12, (100, 30))
    stored = set(spool.glob("images/*"))
    episode = Episode.start(processor(), chat(first, LONG_TEXT))
    options = {"weights_dir": weights, "max_tokens": 6, "ignore_eos": True} | NO_IMAGE_TOKEN
    for messages in chat("and", second), chat("no image"), chat(first), None:
        episode.add_sample(generate(episode.token_ids, images=[episode.images], **options))
        if messages:
            episode.add_messages(processor(), messages)
            assert episode.token_ids[-len(ids := tail_of(messages)) :] == ids
    assert (sum(episode.mask), len(episode.images)) == (24, 3)
    assert episode_gap(episode, model) < TOLERANCE
    assert len(set(spool.glob("images/*")) - stored) == 2
    episode.images[2] = url(TWO)
    assert episode_gap(episode, model) > 10 * TOLERANCE


def test_an_agents_images_are_in_its_journal(client, model):
    samples = []

    async def agent(rollout, midway):
        episode = Episode.start(processor(), chat(ONE, "a"))
        for messages in chat("and", WIDE), chat(TWO), None:
            samples.append((await rollout.sample(episode)).completions)
            if messages:
                episode.add_messages(processor(), messages)
            if len(episode.turns) == 2:
                await midway()
        return 1

    publishes = [lambda: client.publish(model, processor(), run="seeing", step=0)] * 2
    options = {"run": "seeing", "max_tokens": 3, "ignore_eos": True} | NO_IMAGE_TOKEN
    [episode] = through_a_restart(client, agent, publishes, **options).episodes
    assert samples[:2] == samples[2:4]
    assert (sum(episode.mask), len(episode.images)) == (9, 3)
    assert episode_gap(episode, model) < TOLERANCE


def tail_of(messages):
    return inputs_of(messages)["input_ids"][0].tolist()


def test_the_gateway_records_images_and_forks_where_one_changes(client, weights, model):
    def asking(address):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]}

    defaults = {"max_tokens": 3} | NO_IMAGE_TOKEN
    with Gateway(client, weights_dir=weights, defaults=defaults) as gateway:
        session = gateway.session()
        openai = OpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0)

        def answered(*messages):
            reply = openai.chat.completions.create(model="policy", messages=messages)
            return *messages, {"role": "assistant", "content": reply.choices[0].message.content}

        greeted = answered({"role": "user", "content": "Hello"})
        *_, reply = shown = answered(*greeted, asking(url(ONE)))
        answered(*shown, asking(url(WIDE)))
        answered(*greeted, asking(url(TWO)), reply, asking(url(WIDE)))
        for address, cause in [
            (url(saved(ONE)[:-99]), "damaged"),
            (url(claiming(9000, 9000)), "outside the limit"),
            ("cat.png", "must hold the image itself"),
        ]:
            with pytest.raises(BadRequestError, match=cause):
                answered(asking(address))
        episodes = session.episodes()
    assert [e.images for e in episodes] == [[url(ONE), url(WIDE)], [url(TWO), url(WIDE)]]
    assert [len(episode.turns) for episode in episodes] == [3, 1]
    assert max(episode_gap(episode, model) for episode in episodes) < TOLERANCE


def test_a_delta_to_the_tower_alone_is_served_after_the_first_version_is_gone(
    client, generate, weights, model
):
    pids, chats = set(), [chat(ONE, LONG_TEXT)]
    trainers = [model, with_another_tower(model), model]
    for trainer, other in zip(trainers, trainers[1:] + trainers[1:2], strict=True):
        published = client.publish(trainer, processor(), run="tower", delta=True)
        result = generate(*chats, weights_dir=published, ignore_eos=True, **NO_IMAGE_TOKEN)
        assert vision.gap(result, trainer, chats) < TOLERANCE
        assert vision.gap(result, other, chats) > 10 * TOLERANCE
        pids.add(result.provenance[0].engine_pid)
    assert (published.kind, len(pids)) == ("delta", 1)
    aside = shutil.move(weights.path, f"{weights.path}.aside")
    try:
        chats = [chat(picture(4, (40, 90)), "a")]
        result = generate(*chats, weights_dir=published, **NO_IMAGE_TOKEN)
        assert vision.gap(result, model, chats) < TOLERANCE
    finally:
        shutil.move(aside, weights.path)


@pytest.mark.v2
def test_followers_see_their_image_through_the_new_tower_unless_they_keep_their_cache(
    engine, client, status, model
):
    """Only the tower changes, so with the old keys and values the old model is all that shows."""
    new, messages = with_another_tower(model), chat(ONE, LONG_TEXT)
    first = client.publish(model, processor(), run="seeing")
    client.generate([messages], weights_dir=first, max_tokens=1)  # so they hit the prefix cache
    options = {"weights_dir": first, "ignore_eos": True, "follow": True}
    options["max_tokens"] = 20 if engine in INTERPRETED else 320
    with engine_frozen(status):
        ids = [client.submit([messages], keep_kv=keep, **options) for keep in (False, True)]
    wait_for_tokens(client, ids)
    with engine_frozen(status):
        client.publish(new, processor(), run="seeing")
    for result, after in zip(map(client.collect, ids), (new, model), strict=True):
        [[spans]], [[drawn]], [[logprobs]] = (
            result.weight_spans,
            result.completions,
            result.logprobs,
        )
        assert result.provenance[0].attempt == 1
        for span, trainer in zip(spans, (model, after), strict=True):
            part = slice(span.start, span.end)
            true = logprobs_of(trainer, messages, drawn)[part]
            assert logprobs[part] == pytest.approx(true, abs=TOLERANCE)


def with_lora(model, targets, seed=0):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return get_peft_model(copy.deepcopy(model), config)


def test_an_adapter_on_the_tower_is_applied_or_its_images_are_refused(
    engine, client, generate, weights, model
):
    chats = [chat(ONE, "a")]
    for targets in TEXT_LAYERS, r".*\.(q|v)_proj":
        adapted = with_lora(model, targets)
        options = NO_IMAGE_TOKEN | {
            "weights_dir": client.publish(adapted, processor(), run="vision-lora", base=weights)
        }
        if "text_model" not in targets and engine != "transformers":
            with pytest.raises(RequestError, match="adapts the vision tower"):
                generate(*chats, **options)
            chats = [chat("a")]
        result = generate(*chats, **options)
        assert vision.gap(result, adapted, chats) < TOLERANCE < vision.gap(result, model, chats)


def test_adapters_and_their_base_see_one_image_side_by_side(client, status, weights, model):
    chats, trainers = [chat(ONE, LONG_TEXT)], [with_lora(model, TEXT_LAYERS, n) for n in (1, 2)]
    versions = [
        client.publish(trainer, processor(), run=f"beside-{number}", base=weights)
        for number, trainer in enumerate(trainers)
    ]
    options = {"max_tokens": 30, "ignore_eos": True} | NO_IMAGE_TOKEN
    with engine_frozen(status):
        ids = [client.submit(chats, weights_dir=each, **options) for each in (*versions, weights)]
    for result, trainer in zip(map(client.collect, ids), (*trainers, model), strict=True):
        assert vision.gap(result, trainer, chats) < TOLERANCE


def test_an_adapter_with_another_processor_gets_no_pixels_from_the_cache(
    client, generate, weights, model
):
    adapted, messages = with_lora(model, TEXT_LAYERS), chat(ONE, "a")
    darker = copy.deepcopy(processor())
    darker.image_processor.image_mean = (0.9, 0.9, 0.9)
    for run, used in ("usual", processor()), ("darker", darker):
        published = client.publish(adapted, used, run=run, base=weights)
        result = generate(messages, weights_dir=published, **NO_IMAGE_TOKEN)
        inputs = [inputs_of(messages, used)]
        assert vision.gaps(result, adapted, inputs, IMAGE_TOKEN).max() < TOLERANCE
    assert vision.gap(result, adapted, [messages]) > 10 * TOLERANCE
