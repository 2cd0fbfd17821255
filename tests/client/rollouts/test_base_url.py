"""Agents that speak OpenAI's API, through `rollout.base_url`."""

import asyncio
import importlib.util
import itertools
import json
import math
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
from openai import APITimeoutError, AsyncOpenAI, BadRequestError, DefaultAsyncHttpxClient, OpenAI

from rollout_client import AgentError, RolloutClient, WeightsError, WorkerError
from tests.support import models, scripted
from tests.support.agent_workers import OVER_HTTP, AgentFleet
from tests.support.agents import parrot
from tests.support.agents.calls import checkpoint
from tests.support.agents.life import Life
from tests.support.agents.templates import TOOLS, tokenizer_for
from tests.support.harness import until
from tests.support.trainers.agents import begun, journals, prompts_drawn
from tests.support.trainers.learner import Crash, Learner, all_groups

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # /completions

HELLO = [{"role": "user", "content": "Hello"}]
CHILD = """
import json, sys
from urllib.request import ProxyHandler, Request, build_opener
body = json.dumps({"prompt": [1, 2]}).encode()
call = Request(sys.argv[1] + "/completions", body, {"Authorization": "Bearer " + sys.argv[2]})
print(build_opener(ProxyHandler({})).open(call).read().decode())
"""


@pytest.fixture(autouse=True)
def tokenizer(site):
    checkpoint(site.folder / "weights"), checkpoint(site.a)


@pytest.fixture
def life(site):
    return Life(site)


def sdk(rollout, kind=AsyncOpenAI, **options):
    if kind is AsyncOpenAI:  # its own client, once collected, logs an error in some later test
        options["http_client"] = DefaultAsyncHttpxClient()
    return kind(base_url=rollout.base_url, api_key=rollout.api_key, **options)


def ids(text):
    return {"model": "policy", "prompt": list(text.encode())}


async def post(rollout, route, body, **options):
    async with httpx2.AsyncClient(headers={"api-key": rollout.api_key}, verify=False) as http:
        return await http.post(rollout.base_url + route, json=body, **{"timeout": 60} | options)


def play(site, agent, **options):
    [group] = all_groups(Learner(site.client, site.folder), ["task"], agent=agent, **options)
    return group.rollouts[0]


def test_every_route_is_replayed_to_the_byte_beside_sample_and_record(site, life):
    seen = []

    async def agent(task, rollout):
        answers, messages = [], list(HELLO)
        for stream in False, True:
            body = {"messages": messages, "stream": stream, "n": 2, "user": str(random.random())}
            answers.append((await post(rollout, "/chat/completions", body)).text)
            answers.append(await rollout.record(life.tool, f"tool {stream}"))
        answers.append((await rollout.sample(begun(task))).completions)
        scoring = ids("scored") | {"prompt_logprobs": 0, "logprobs": 2}
        answers.append((await post(rollout, "/completions", scoring)).raise_for_status().text)
        child = [sys.executable, "-I", "-c", CHILD, rollout.base_url, rollout.api_key]
        answers.append(await asyncio.to_thread(subprocess.check_output, child))
        seen.append(answers)
        await life.die_here()
        return 1

    life.first(agent, temperature=0.5)
    drawn = len(prompts_drawn(site))
    episodes = life.second().episodes
    assert seen[0] == seen[1]
    assert seen[0][2].endswith("data: [DONE]\n\n")
    assert (len(prompts_drawn(site)), set(life.calls.values())) == (drawn, {1})
    assert [sum(episode.mask) for episode in episodes] == [3] * 7
    assert episodes[0].turns[0].sampling == {"temperature": 0.5}
    assert site.files() == []


def test_a_turn_in_flight_is_joined_and_the_key_dies_with_the_try(site, life):
    keys = []

    def agent(task, rollout):
        keys.append(rollout.api_key)
        if not life.is_first:
            old = {"Authorization": f"Bearer {keys[0]}"}
            assert httpx2.get(f"{rollout.base_url}/models", headers=old).status_code == 401
            site.gate.touch()
        sdk(rollout, OpenAI, max_retries=0).completions.create(**ids(site.gated))
        return 1

    life.first(agent, when=lambda: site.gated in prompts_drawn(site))
    assert len(life.second().episodes) == 1
    assert (prompts_drawn(site), len(keys)) == ([site.gated], 2)


def test_an_agent_worker_joins_the_turn_of_one_that_was_killed(site):
    site.worker()
    site.client = RolloutClient(site.root, worker_wait_s=math.inf)
    learner, fleet = Learner(site.client, site.folder), AgentFleet(site)
    first = fleet.start("a", function=OVER_HTTP)
    with learner.stream([["first", site.gated]], agent=OVER_HTTP) as stream:
        with pytest.raises(TimeoutError):
            learner.train(stream, timeout=0)
        until(lambda: site.gated in prompts_drawn(site))
        first.kill(), first.wait()
        fleet.start("b", function=OVER_HTTP)
        site.gate.touch()
        [rollout] = stream.take(90)[0].rollouts
    assert (len(rollout.episodes), prompts_drawn(site)) == (2, ["first", site.gated])


def test_the_key_of_a_failed_try_is_refused_by_the_same_server(site):
    site.worker()
    tries = []

    async def agent(task, rollout):
        tries.append((rollout.base_url, rollout.api_key))
        assert len(tries) > 1
        old = await post(rollout, "/completions", ids("old"), headers={"api-key": tries[0][1]})
        return old.status_code

    assert (play(site, agent).reward, tries[0][0]) == (401, tries[1][0])
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(tries[0][0])


def test_retries_are_one_turn_and_a_replay_needs_none(site, life):
    texts = []

    async def agent(task, rollout):
        asyncio.get_running_loop().call_later(1.5, site.gate.touch)
        reply = await sdk(rollout, timeout=0.3, max_retries=9).completions.create(**ids(site.gated))
        marked = {"x-stainless-retry-count": "99"}  # as if the answer had come too late
        first = await post(rollout, "/completions", ids("again"))
        second = await post(rollout, "/completions", ids("again"), headers=marked)
        third = await post(rollout, "/completions", ids("again"))
        texts.append([reply.id, first.text, second.text, third.text])
        await life.die_here()
        return 1

    life.first(agent, rollout_timeout_s=30)
    assert len(life.second().episodes) == 3
    assert prompts_drawn(site) == [site.gated, "again", "again"]
    assert texts[0] == texts[1] and texts[0][1] == texts[0][2] != texts[0][3]


@pytest.mark.parametrize("catches", [False, True])
def test_an_agent_that_gives_up_on_an_absent_fleet_is_replayed(site, catches):
    timeouts = []

    async def agent(task, rollout):
        answered = []
        try:
            client = sdk(rollout, max_retries=0, timeout=1)
            answered.append(await client.completions.create(**ids(task)))
        except APITimeoutError:
            timeouts.append(task)
            if not catches:
                raise
        return await rollout.record(lambda: len(answered))

    learner = Learner(site.client, site.folder)
    with learner.stream(["task"], agent=agent, retries=0) as stream:
        with pytest.raises(WorkerError):
            learner.train(stream)
        until(lambda: timeouts)
        site.worker()
        [group] = stream.take(60)
    assert (group.rewards, prompts_drawn(site)) == ([1], ["task"])


def test_the_loser_of_a_race_is_no_turn_and_a_slow_turn_is_off_the_clock(site):
    site.worker()
    runs = []

    async def agent(task, rollout):
        runs.append(task)
        loser = asyncio.create_task(post(rollout, "/completions", ids(site.gated)))
        await post(rollout, "/completions", ids("slow 2.5"))
        loser.cancel()
        await asyncio.sleep(0.05)
        return 1

    [episode] = play(site, agent, rollout_timeout_s=2).episodes
    assert (bytes(episode.token_ids[:4]), runs) == (b"slow", ["task"])


def test_a_recorded_function_that_makes_turns_runs_again_so_that_they_are_kept(site, life):
    async def agent(task, rollout):
        async def whole():
            await post(rollout, "/completions", ids(task))
            return 1

        reward = await rollout.record(whole)
        await life.die_here()
        return reward

    life.first(agent)
    assert (len(life.second().episodes), prompts_drawn(site)) == (1, ["task"])


def test_a_bad_call_gets_its_status_and_an_evaluation_stays_on_its_weights(site):
    site.worker()
    weights = site.client.publish(checkpoint(site.b, 7))
    site.client.publish(site.a)

    async def agent(task, rollout):
        with pytest.raises(BadRequestError, match="scripted dead end"):
            await sdk(rollout).completions.create(**ids("dead end"))
        assert (await post(rollout, "/completions", ids("a") | {"model": "x"})).status_code == 404
        await sdk(rollout).chat.completions.create(model="policy", messages=HELLO)
        return 1

    options = {"agent": agent, "max_tokens": 2, "chat_template_kwargs": {"brief": True}}
    [group] = site.client.evaluate(["task"], weights_dir=weights, name="e", **options).result(60)
    [episode] = group.rollouts[0].episodes
    assert (episode.logprobs[-3:], episode.template) == ([0, -7, -7], {"brief": True})


def test_weights_without_a_tokenizer_hold_rollouts_up_and_say_so(site):
    async def agent(task, rollout):
        await post(rollout, "/completions", ids(task))

    with Learner(site.client, site.folder).stream(["task"], agent=agent) as stream:
        site.client.publish(scripted.save(site.folder / "bare"), step=0)
        with pytest.raises(WeightsError, match="tokenizer"):
            stream.take(60)


def test_a_missing_extra_is_named(site, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "uvicorn" and find(n, *a))
    with pytest.raises(AgentError, match=r"needs uvicorn; install rollout-spool\[gateway\]"):
        play(site, lambda task, rollout: rollout.base_url, retries=0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_journal_holds_under_20_bytes_a_token(site, life, stream):
    words = Path(json.__file__).read_text().split()

    async def agent(task, rollout):
        client, messages, draw = sdk(rollout), [], random.Random(0)
        for _ in range(30):
            messages.append({"role": "user", "content": " ".join(draw.sample(words, 3))})
            call = {"model": "policy", "messages": messages, "stream": stream}
            reply = await client.chat.completions.create(**call)
            if stream:
                text = "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
            else:
                text = reply.choices[0].message.content
            messages.append({"role": "assistant", "content": text})
        await life.die_here()
        return 1

    life.first(agent, max_tokens=20)
    [size] = [path.stat().st_size for path in journals(site)]
    [episode] = life.second().episodes
    assert (len(episode.turns), len(prompts_drawn(site))) == (30, 30)
    assert size < 20 * len(episode.token_ids)


def test_a_number_of_any_size_can_be_journaled(site, life):
    tokenizer_for("qwen3").save_pretrained(site.folder / "weights")
    call = {"function": {"name": "add", "arguments": json.dumps({"a": 10**30})}}

    async def agent(task, rollout):
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]
        (await post(rollout, "/chat/completions", {"messages": messages})).raise_for_status()
        await life.die_here()
        return 1

    life.first(agent)
    [stored] = life.second().episodes[0].messages[1]["tool_calls"]
    assert (stored["function"]["arguments"], len(prompts_drawn(site))) == ({"a": 10**30}, 1)


@pytest.mark.model
def test_a_real_models_tool_calls_keep_their_ids_and_its_logprobs_are_true(site):
    replies, lives = [], [Crash]

    async def agent(task, rollout):
        call = {"model": "policy", "tools": TOOLS, "messages": list(HELLO)}
        for stream in True, False:
            if stream:
                async with sdk(rollout).chat.completions.stream(
                    **call | {"tools": [], "extra_body": {"tools": TOOLS}}, tool_choice="required"
                ) as events:
                    reply = await events.get_final_completion()
            else:
                reply = await sdk(rollout).chat.completions.create(**call, tool_choice="required")
            message = reply.choices[0].message
            answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "warm"}
            call["messages"] += [message.model_dump(exclude_none=True), answer]
        replies.append(call["messages"])
        while lives:
            await asyncio.sleep(0.01)
        return 1

    options = {"name": "train", "groups_per_step": 1, "max_staleness": 0, "agent": agent}
    with models.real_worker(site.root, "transformers"):
        with pytest.raises(Crash), site.client.stream(["task"], **options) as stream:
            site.client.publish(parrot.model(1), parrot.tokenizer(), step=0)
            with pytest.raises(TimeoutError):
                stream.take(timeout=0)
            until(lambda: replies, 120)
            raise Crash
        lives.clear()
        with site.client.stream(["task"], **options) as stream:
            site.client.publish(parrot.model(1), parrot.tokenizer(), step=0)
            [episode] = stream.take(120)[0].rollouts[0].episodes
    assert replies[0] == replies[1]
    assert [m["role"] for m in episode.messages] == ["user", "assistant", "tool", "assistant"]
    assert parrot.gap([episode], parrot.model(1)) < models.TOLERANCE


def test_an_agent_whose_client_always_gives_up_fails_and_gives_no_reward(site):
    site.worker()
    runs = itertools.count()

    async def agent(task, rollout):
        gate = site.folder / f"gate{next(runs)}"
        with suppress(APITimeoutError):  # no replay gets further, since each asks something new
            client = sdk(rollout, max_retries=0, timeout=0.3)
            await client.completions.create(**ids(f"until {gate}"))
        gate.touch()
        return 0

    learner = Learner(site.client, site.folder)
    with (
        learner.stream(["task"], agent=agent, retries=0) as stream,
        pytest.raises(AgentError, match="keeps giving up"),
    ):
        learner.train(stream)
