"""Samples as the replies of OpenAI's API."""

import functools
import itertools
import json
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollout_client.agents.bridge import control_tokens
from rollout_client.agents.parse import parse_reply
from rollout_client.openai.bodies import ChatBody, CompletionBody
from rollout_client.openai.messages import to_wire
from rollout_spool.prompts.chat import Message
from rollout_spool.prompts.tokenizing import decode
from rollout_spool.records.result import Result

# Turns a reply's long columns into lists, or into whatever its encoder takes for one.
Listing = Callable[[Iterable[Any]], Any]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell each byte as a character: as itself if it prints, else from U+0100.
_PRINTING = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTING} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTING}))
}


@dataclass(frozen=True)
class ScoredTokens:
    """Iterates as (id, logprob, the likeliest such pairs), and makes each only when asked."""

    ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    tops: Sequence[list[tuple[int, float]]] | None = None

    def __iter__(self) -> Iterator[tuple[int, float, list[tuple[int, float]]]]:
        tops = [[]] * len(self.ids) if self.tops is None else self.tops
        return zip(self.ids, self.logprobs, tops, strict=True)


def scored_tokens(result: Result, prompt: int, sample: int) -> ScoredTokens:
    tops = result.top_logprobs[prompt][sample] if result.top_logprobs else None
    return ScoredTokens(result.completions[prompt][sample], result.logprobs[prompt][sample], tops)


def finish_reason(result: Result, prompt: int, sample: int) -> str:
    """A sample has none if its request was cut short."""
    return result.finish_reasons[prompt][sample] or "abort"


def header(prefix: str, kind: str, model: str) -> dict[str, Any]:
    call_id = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": call_id, "object": kind, "created": int(time.time()), "model": model}


@functools.lru_cache(maxsize=2**17)
def _spelling(tokenizer: Any, token_id: int) -> tuple[str, tuple[int, ...]]:
    """A token's text, and its bytes, which may be only a part of a character."""
    text = decode(tokenizer, [token_id], True)
    piece = tokenizer.convert_ids_to_tokens(token_id) or ""
    if "\N{REPLACEMENT CHARACTER}" in text:
        if match := _BYTE_TOKEN.fullmatch(piece):
            return text, (int(match[1], 16),)
        if all(character in _BYTE_OF for character in piece):
            return text, tuple(_BYTE_OF[character] for character in piece)
    return text, tuple(text.encode())


def chat_logprobs(
    tokenizer: Any, tokens: ScoredTokens, as_ids: bool, listed: Listing = list
) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        text, spelled = _spelling(tokenizer, token_id)
        if as_ids:  # vLLM has used both forms
            text = f"token_id:{token_id}"
            return {"token": text, "token_id": token_id, "logprob": logprob, "bytes": spelled}
        return {"token": text, "logprob": logprob, "bytes": spelled}

    return {
        "content": listed(
            entry(token_id, logprob) | {"top_logprobs": [entry(*pair) for pair in top]}
            for token_id, logprob, top in tokens
        )
    }


def prompt_logprobs(tokenizer: Any, tokens: ScoredTokens) -> Iterator[dict[int, Any] | None]:
    """The first token has none. A token's rank is known only if it is among the likeliest."""
    yield None
    for token_id, logprob, top in tokens:
        ranks = {i: rank for rank, (i, _) in enumerate(sorted(top, key=lambda p: -p[1]), 1)}
        yield {
            i: {"logprob": value, "rank": ranks.get(i), "decoded_token": _spelling(tokenizer, i)[0]}
            for i, value in [(token_id, logprob), *top]
        }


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


def reply_message(
    tokenizer: Any,
    body: ChatBody,
    before: list[int],
    opening: list[int],
    result: Result,
    row: int,
    sample: int,
) -> Message:
    sampled, stop_reason = result.completions[row][sample], result.stop_reasons[row][sample]
    # A stop string can cut a call short, unless it is one of the tokens that frame calls.
    cut = isinstance(stop_reason, str) and stop_reason not in control_tokens(tokenizer).values()
    message = parse_reply(
        tokenizer,
        before,
        [*opening, *sampled],
        stopped=finish_reason(result, row, sample) == "stop",
        tools=body.tools,
        calls_allowed=bool(body.tools) and body.tool_choice != "none" and not cut,
    )
    last = "content" if message["content"] else "reasoning_content"
    if last in message:
        ending, keep = decode(tokenizer, sampled[-1:], True), body.include_stop_str_in_output
        message[last] = cut_at_stop(message[last], ending, stop_reason, keep)
    if "tool_calls" in message and not body.parallel_tool_calls:
        first, *others = message["tool_calls"]
        as_text = (json.dumps(call["function"], ensure_ascii=False) for call in others)
        content = "\n".join(filter(None, [message["content"], *as_text]))
        message |= {"content": content, "tool_calls": [first]}
    return message


def chat_choice(
    tokenizer: Any,
    body: ChatBody,
    result: Result,
    row: int,
    sample: int,
    message: Message,
    listed: Listing = list,
) -> dict[str, Any]:
    as_ids, reason = body.return_tokens_as_token_ids, finish_reason(result, row, sample)
    return {
        "index": sample,
        "message": to_wire(message),
        "logprobs": chat_logprobs(tokenizer, scored_tokens(result, row, sample), as_ids, listed)
        if body.logprobs
        else None,
        "finish_reason": "tool_calls" if "tool_calls" in message else reason,
        "stop_reason": result.stop_reasons[row][sample],
        "token_ids": result.completions[row][sample] if body.return_token_ids else None,
    }


def text_logprobs(
    tokenizer: Any,
    body: CompletionBody,
    first: int | None,
    parts: list[ScoredTokens],
    listed: Listing = list,
) -> dict[str, Any] | None:
    """The first token of an echoed prompt has none, since nothing predicts it."""
    if body.logprobs is None:
        return None

    def text(token_id: int) -> str:
        as_id = body.return_tokens_as_token_ids
        return f"token_id:{token_id}" if as_id else _spelling(tokenizer, token_id)[0]

    unscored = [] if first is None else [first]
    texts = [text(token_id) for token_id in itertools.chain(unscored, *(p.ids for p in parts))]
    # Two tokens can read the same. The likelier comes last, and so keeps the entry.
    tops = (
        {text(i): value for i, value in sorted([(token_id, logprob), *top], key=lambda p: p[1])}
        for token_id, logprob, top in itertools.chain(*parts)
    )
    nothing = [None] * len(unscored)
    return {
        "tokens": texts,
        "token_logprobs": [*nothing, *(value for part in parts for value in part.logprobs)],
        "top_logprobs": listed(itertools.chain(nothing, tops)),
        "text_offset": list(itertools.accumulate(map(len, texts), initial=0))[:-1],
    }
