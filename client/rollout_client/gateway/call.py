"""One call's way to the spool and into its session's history, whichever route it came by."""

import asyncio
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec

from rollout_client.agents.episode import Turn
from rollout_client.aio import AsyncRolloutClient
from rollout_client.gateway.history import History, Node, Prompt
from rollout_client.gateway.policy import Policy
from rollout_client.gateway.sessions import Answer
from rollout_client.openai.bodies import TO_THE_CONTEXTS_END
from rollout_spool.errors import RolloutError
from rollout_spool.prompts import processing
from rollout_spool.records.result import Result

_SLOW_TO_TOKENIZE = 20_000  # bytes
_NOT_SAMPLING = ("max_tokens", "follow", "priority", "deadline_s")

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    client: AsyncRolloutClient
    policy: Policy
    history: History
    model: str
    defaults: dict[str, Any]
    session: str | None  # for the request option of that name
    fork_on_rewrite: bool
    processor: Any = None  # if the call has images

    @property
    def tokenizer(self) -> Any:
        return processing.tokenizer_of(self.processor or self.policy.tokenizer)

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = {"max_tokens": TO_THE_CONTEXTS_END} | self.defaults | given
        options.pop("chat_template_kwargs", None)
        return options

    async def generate(self, prompts: list[list[int]], **options: Any) -> Result:
        try:
            return await self.client.generate(
                prompts,
                weights_dir=self.policy.weights_dir,
                session=self.session,
                return_text=False,
                **options,
            )
        except RolloutError as error:
            if error.request_id:  # nobody else knows of it
                await self.client.discard(error.request_id)
            raise

    def record(self, nodes: list[Node], options: dict[str, Any]) -> list[Node]:
        """Returns the nodes as recorded. A seeded or greedy draw that repeats is not a new one."""
        repeats = "seed" in options or options.get("temperature") == 0
        twins = [self.history.twin(node) if repeats else None for node in nodes]
        self.history.add([node for node, twin in zip(nodes, twins, strict=True) if not twin])
        return [twin or node for node, twin in zip(nodes, twins, strict=True)]


def node_of(prompt: Prompt, result: Result, row: int, sample: int, options: dict[str, Any]) -> Node:
    sampling = {name: value for name, value in options.items() if name not in _NOT_SAMPLING}
    return Node(
        prompt,
        array("i", result.completions[row][sample]),
        array("d", result.logprobs[row][sample]),
        replace(Turn.of(result, row, sample), sampling=sampling),
    )


async def tokenized(texts: Any, work: Callable[[], T]) -> T:
    """Do the work on a thread if these texts are long enough to keep other calls waiting."""
    if len(msgspec.json.encode(texts)) < _SLOW_TO_TOKENIZE:
        return work()
    return await asyncio.to_thread(work)


def as_events(chunks: Iterable[dict[str, Any]]) -> Answer:
    """A stream that arrives all at once, so that a failure can still have its HTTP status."""
    events = [*map(msgspec.json.encode, chunks), b"[DONE]"]
    return Answer(b"".join(b"data: %b\n\n" % event for event in events), "text/event-stream")
