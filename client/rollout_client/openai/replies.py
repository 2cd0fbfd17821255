"""Samples as the replies of OpenAI's API."""

import itertools
import secrets
import time
from typing import Any

from rollout_client.agents.bridge import control_tokens
from rollout_client.agents.parse import decode, parse_reply
from rollout_client.openai.bodies import ChatBody, CompletionBody
from rollout_client.openai.messages import to_wire
from rollout_spool.prompts.chat import Message
from rollout_spool.records.result import Result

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
        stopped=result.finish_reasons[row][sample] != "length",
        tools=body.tools,
        calls_allowed=bool(body.tools) and body.tool_choice != "none" and not cut,
    )
    last = "content" if message["content"] else "reasoning_content"
    if last in message:
        ending, keep = (decode(tokenizer, sampled[-1:], True), body.include_stop_str_in_output)
        message[last] = cut_at_stop(message[last], ending, stop_reason, keep)
    if "tool_calls" in message and not body.parallel_tool_calls:
        message["tool_calls"] = message["tool_calls"][:1]
    return message


def chat_choice(
    tokenizer: Any, body: ChatBody, result: Result, row: int, sample: int, message: Message
) -> dict[str, Any]:
    as_ids, reason = body.return_tokens_as_token_ids, result.finish_reasons[row][sample]
    return {
        "index": sample,
        "message": to_wire(message),
        "logprobs": chat_logprobs(tokenizer, scored_tokens(result, row, sample), as_ids)
        if body.logprobs
        else None,
        "finish_reason": "tool_calls" if "tool_calls" in message else reason,
        "stop_reason": result.stop_reasons[row][sample],
        "token_ids": result.completions[row][sample] if body.return_token_ids else None,
    }


def text_logprobs(
    tokenizer: Any, body: CompletionBody, first: int | None, tokens: list[ScoredToken]
) -> dict[str, Any] | None:
    """The first token of an echoed prompt has none, since nothing predicts it."""
    if body.logprobs is None:
        return None

    def text(token_id: int) -> str:
        return token_text(tokenizer, token_id, body.return_tokens_as_token_ids)

    unscored = [] if first is None else [first]
    texts = [text(token_id) for token_id in unscored + [token_id for token_id, _, _ in tokens]]
    # Two tokens can read the same. The likelier comes last, and so keeps the entry.
    tops = [
        {text(i): value for i, value in sorted([(token_id, logprob), *top], key=lambda p: p[1])}
        for token_id, logprob, top in tokens
    ]
    return {
        "tokens": texts,
        "token_logprobs": [None] * len(unscored) + [logprob for _, logprob, _ in tokens],
        "top_logprobs": [None] * len(unscored) + tops,
        "text_offset": list(itertools.accumulate(map(len, texts), initial=0))[:-1],
    }
