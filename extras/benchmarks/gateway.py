"""What the gateway adds to a turn, with an engine that answers at once."""

import asyncio
import gc
import itertools
import resource
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from threading import Barrier
from typing import Any
from urllib.parse import urlsplit

import msgspec
import psutil
from transformers import AutoTokenizer

from extras.benchmarks.measure import REPO, Figure, Setup, interleaved, seconds
from rollout_client import RolloutClient, spawn_worker
from rollout_client.aio import AsyncRolloutClient
from rollout_client.gateway import Gateway
from tests import scripted

_OPTIONS = {"max_tokens": 16, "seed": 1000}
_QUESTION = "What is the weather going to be like in town? " * 25  # about 300 tokens a turn
_SESSIONS = 1000


class Agent:
    """A caller with as little cost of its own as can be."""

    def __init__(self, gateway: Gateway) -> None:
        self.session = gateway.session()
        self.connection = HTTPConnection(urlsplit(gateway.url).netloc, timeout=300)
        self.messages: list[Any] = []
        self.tokens = 0
        self._numbers = itertools.count()

    def body(self) -> tuple[Any, bytes]:
        question = {"role": "user", "content": f"{next(self._numbers)}. {_QUESTION}"}
        return question, msgspec.json.encode(_OPTIONS | {"messages": [*self.messages, question]})

    def post(self, body: bytes) -> bytes:
        headers = {"Authorization": f"Bearer {self.session.api_key}"}
        self.connection.request("POST", "/v1/chat/completions", body, headers)
        content = (response := self.connection.getresponse()).read()
        assert response.status == 200, content
        return content

    def take_turn(self) -> None:
        question, body = self.body()
        response = msgspec.json.decode(self.post(body))
        self.messages += [question, response["choices"][0]["message"]]
        self.tokens = response["usage"]["total_tokens"]


def gateway(setup: Setup) -> Iterator[Figure]:
    weights = scripted.save(setup.scratch / "talking")
    AutoTokenizer.from_pretrained(setup.model).save_pretrained(weights)
    client = RolloutClient(setup.scratch / "gateway")
    with (
        spawn_worker(client.spool, engine=scripted.NAME, env={"PYTHONPATH": str(REPO)}),
        Gateway(client, weights_dir=weights) as served,
    ):
        short, long = (_added(setup, client, served, tokens) for tokens in (3_000, 30_000))
        yield Figure("Gateway: added to a turn, 3,000 tokens", "ms", short, at_most=3)
        yield Figure("Gateway: added to a turn, 30,000 tokens", "ms", long)
        times = statistics.median(long) / statistics.median(short)
        yield Figure("Gateway: 30,000 tokens / 3,000", "x", [times], at_most=3)
        yield from _crowds(setup, served)


def _added(setup: Setup, client: RolloutClient, served: Gateway, tokens: int) -> list[float]:
    """Milliseconds beyond what the asyncio client takes for as many token ids."""
    agent, direct = Agent(served), AsyncRolloutClient(client.spool)
    while agent.tokens < tokens:
        agent.take_turn()
    agent.post(agent.body()[1])
    (episode,) = agent.session.episodes()
    prompt = episode.token_ids[: episode.turns[-1].start]
    options = {"weights_dir": served.weights_dir, "return_text": False, "session": "a", **_OPTIONS}

    def through_the_gateway() -> float:
        _, body = agent.body()
        return seconds(lambda: agent.post(body))

    async def without_it() -> float:
        began = (clock := asyncio.get_running_loop().time)()
        await direct.generate([prompt], **options)
        return clock() - began

    with asyncio.Runner() as runner, agent.session:
        raw = interleaved(
            20 * setup.repeats, through=through_the_gateway, direct=lambda: runner.run(without_it())
        )
    return [1000 * (a - b) for a, b in zip(raw["through"], raw["direct"], strict=True)]


def _crowds(setup: Setup, served: Gateway) -> Iterator[Figure]:
    """Waves of sessions that are all open, and all calling, at once."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    together, rates, memory = Barrier(_SESSIONS, timeout=300), [], []

    def rollout(_: int) -> None:
        agent = Agent(served)
        with agent.session:
            together.wait()
            agent.take_turn()
            agent.take_turn()
            assert [len(episode.turns) for episode in agent.session.episodes()] == [2]
        agent.connection.close()

    with ThreadPoolExecutor(_SESSIONS) as agents:
        for _ in range(1 + setup.repeats):
            rates.append(
                2 * _SESSIONS / seconds(lambda: list(agents.map(rollout, range(_SESSIONS))))
            )
            gc.collect()
            memory.append(psutil.Process().memory_info().rss / 2**20)
    yield Figure("Gateway: 1,000 sessions at once", "turns/s", rates)
    growth = [after - before for before, after in itertools.pairwise(memory)]
    yield Figure("Gateway: memory kept after 1,000 more sessions", "MiB", growth, at_most=2)
