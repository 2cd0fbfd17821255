"""One call's way to the spool and into its session's history, whichever route it came by."""

import asyncio
import secrets
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec

from rollout_client.aio import AsyncRolloutClient
from rollout_client.episode import Turn
from rollout_client.gateway.history import History, Node, Prompt
from rollout_client.gateway.policy import Policy
from rollout_client.gateway.sessions import Answer
from rollout_client.turns.parse import decode
from rollout_spool.errors import RolloutError
from rollout_spool.prompts import processing
from rollout_spool.records.result import Result

TO_THE_CONTEXTS_END = 2**24  # tokens; a worker stops where the context does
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


ScoredToken = tuple[int, float, list[tuple[int, float]]]


def scored_tokens(result: Result, prompt: int, sample: int) -> list[ScoredToken]:
    token_ids = result.completions[prompt][sample]
    tops = result.top_logprobs[prompt][sample] if result.top_logprobs else [[]] * len(token_ids)
    return list(zip(token_ids, result.logprobs[prompt][sample], tops, strict=True))


def header(prefix: str, kind: str, model: str) -> dict[str, Any]:
    call_id = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": call_id, "object": kind, "created": int(time.time()), "model": model}


def token_text(tokenizer: Any, token_id: int, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id else decode(tokenizer, [token_id], True)


def chat_logprobs(tokenizer: Any, tokens: list[ScoredToken], as_ids: bool) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        text = token_text(tokenizer, token_id, as_ids)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    return {
        "content": [
            entry(token_id, logprob) | {"top_logprobs": [entry(*pair) for pair in top]}
            for token_id, logprob, top in tokens
        ]
    }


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


def cut_at_stop(text: str, last_token: str, stop_reason: int | str | None, keep: bool) -> str:
    """The last token may hold the stop string twice, and `min_tokens` may have passed over one."""
    if not isinstance(stop_reason, str):
        return text
    start = text.find(stop_reason, max(0, len(text) - len(last_token) - len(stop_reason)))
    return text if start < 0 else text[: start + len(stop_reason) * keep]


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def as_events(chunks: Iterable[dict[str, Any]]) -> Answer:
    """A stream that arrives all at once, so that a failure can still have its HTTP status."""
    events = [*map(msgspec.json.encode, chunks), b"[DONE]"]
    return Answer(b"".join(b"data: %b\n\n" % event for event in events), "text/event-stream")
