"""A vision model restarts the engine, so these come after the tests that need no restart."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout_client import RequestError
from tests import small_vision as vision
from tests.models import TOLERANCE
from tests.small_vision import IMAGE_TOKEN, NO_IMAGE_TOKEN, chat, inputs_of, picture, processor
from tests.support import until
from tests.worker.contract.test_resume import broken, length  # noqa: F401

LONG_TEXT = "x" * 140  # fills a block of vLLM's prefix cache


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


def test_a_resumed_sample_keeps_its_image_and_its_image_tokens(broken, length, weights, model):  # noqa: F811
    messages, bias = chat(ONE, "a"), torch.zeros(384).index_fill(0, torch.tensor(IMAGE_TOKEN), 7)
    options = {"max_tokens": length, "ignore_eos": True, "logit_bias": {IMAGE_TOKEN: 7}}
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


def test_a_delta_to_the_tower_alone_is_served_after_the_first_version_is_gone(
    client, generate, weights, model
):
    pids, chats = set(), [chat(ONE, LONG_TEXT)]
    trainers = [model, with_another_tower(model), model]
    for trainer, other in zip(trainers, trainers[1:] + trainers[1:2], strict=True):
        published = client.publish(trainer, processor(), run="tower", delta=True)
        result = generate(*chats, weights_dir=published, **NO_IMAGE_TOKEN)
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
def test_samples_in_flight_see_their_image_through_the_new_tower(engine, client, status, model):
    """All but the first sample find the image in vLLM's prefix cache, until the swap clears it."""
    trainers, messages = [model, with_another_tower(model)], chat(ONE, LONG_TEXT)
    options = {"max_tokens": 30 if engine == "vllm-v2" else 300, "ignore_eos": True, "follow": True}
    for count in 2, 16, 128:
        first = client.publish(trainers[0], processor(), run="seeing")
        client.generate([messages], weights_dir=first, max_tokens=1)
        until(lambda: status().state == "idle")
        steps = status().steps
        request = client.submit(
            [messages], weights_dir=first, n_samples_per_prompt=count, **options
        )
        until(lambda steps=steps: status().steps > steps + 3)
        client.publish(trainers[1], processor(), run="seeing")
        result = client.collect(request)
        if len(spans := result.weight_spans[0][-1]) == 2:
            break
    assert (len(spans), result.provenance[0].attempt) == (2, 1)
    for span, trainer in zip(spans, trainers, strict=True):
        true = logprobs_of(trainer, messages, result.completions[0][-1])[span.start : span.end]
        assert result.logprobs[0][-1][span.start : span.end] == pytest.approx(true, abs=TOLERANCE)


def test_an_adapter_on_the_tower_is_applied_or_its_images_are_refused(
    engine, client, generate, weights, model
):
    chats = [chat(ONE, "a")]
    for targets in r".*text_model.*_proj", r".*\.(q|v)_proj":
        torch.manual_seed(0)
        config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        adapted = get_peft_model(copy.deepcopy(model), config)
        options = NO_IMAGE_TOKEN | {
            "weights_dir": client.publish(adapted, processor(), run="vision-lora", base=weights)
        }
        if "text_model" not in targets and engine != "transformers":
            with pytest.raises(RequestError, match="adapts the vision tower"):
                generate(*chats, **options)
            chats = [chat("a")]
        result = generate(*chats, **options)
        assert vision.gap(result, adapted, chats) < TOLERANCE < vision.gap(result, model, chats)
