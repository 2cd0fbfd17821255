"""/v1/completions and /inference/v1/generate, whose prompts are text or token ids."""

import itertools
from array import array
from dataclasses import replace
from typing import Any

import msgspec

from rollout_client.agents.parse import decode
from rollout_client.core import build_request
from rollout_client.gateway.call import Call, as_events, node_of, tokenized
from rollout_client.gateway.history import History, Node, Prompt
from rollout_client.gateway.sessions import Answer
from rollout_client.openai.bodies import (
    COMPLETION_MAX_TOKENS,
    CompletionBody,
    GenerateBody,
    SamplingBody,
)
from rollout_client.openai.replies import (
    ScoredToken,
    chat_logprobs,
    cut_at_stop,
    header,
    scored_tokens,
    text_logprobs,
    usage,
)
from rollout_spool.errors import RequestError
from rollout_spool.prompts.tokenizing import encode_text
from rollout_spool.records.result import Result


async def generate(call: Call, body: GenerateBody) -> Answer:
    sampling = body.sampling_params
    prompts = [_from_tokens(call.history, body.token_ids)]
    result = await _sample(call, prompts, sampling, sampling.options(), sampling.logprobs)
    choices = [
        {
            "index": sample,
            "token_ids": token_ids,
            "logprobs": None
            if sampling.logprobs is None
            else chat_logprobs(call.tokenizer, scored_tokens(result, 0, sample), True),
            "finish_reason": result.finish_reasons[0][sample],
        }
        for sample, token_ids in enumerate(result.completions[0])
    ]
    head = header("generate", "generation", call.model)
    response = head | {
        "request_id": head["id"],
        "choices": choices,
        "usage": usage(len(body.token_ids), sum(map(len, result.completions[0]))),
        "prompt_token_ids": body.token_ids if body.return_token_ids else None,
    }
    return Answer(msgspec.json.encode(response))


async def complete(call: Call, body: CompletionBody) -> Answer:
    given = body.prompts()
    if body.echo:  # an evaluation, which the session does not record
        call = replace(call, history=History())
    prompts = [
        await _from_text(call, each) if isinstance(each, str) else _from_tokens(call.history, each)
        for each in given
    ]
    rows = [prompt.token_ids() for prompt in prompts]
    if not all(rows):
        raise RequestError("a prompt has no tokens")
    result = None
    if not (body.echo and body.max_tokens == 0):
        limit = {"max_tokens": call.defaults.get("max_tokens", COMPLETION_MAX_TOKENS)}
        result = await _sample(call, prompts, body, limit | body.options(), body.logprobs)
    scored = body.echo and body.logprobs is not None
    echoes = await _score(call, rows, body.logprobs or 0) if scored else [[] for _ in rows]
    choices: list[dict[str, Any]] = []
    drawn = 0
    for row, sample in itertools.product(range(len(rows)), range(body.n)):
        tokens = scored_tokens(result, row, sample) if result else []
        token_ids = [token_id for token_id, _, _ in tokens]
        stop_reason = result.stop_reasons[row][sample] if result else None
        text = decode(call.tokenizer, token_ids, not body.skip_special_tokens)
        ending = decode(call.tokenizer, token_ids[-1:], True)
        text = cut_at_stop(text, ending, stop_reason, body.include_stop_str_in_output)
        if body.echo:
            own = given[row]
            text = (own if isinstance(own, str) else decode(call.tokenizer, own, True)) + text
        first = rows[row][0] if body.echo else None
        choices.append(
            {
                "index": len(choices),
                "text": text,
                "logprobs": text_logprobs(call.tokenizer, body, first, echoes[row] + tokens),
                "finish_reason": result.finish_reasons[row][sample] if result else "length",
                "stop_reason": stop_reason,
                "token_ids": token_ids if body.return_token_ids else None,
                "prompt_token_ids": rows[row] if body.return_token_ids else None,
            }
        )
        drawn += len(token_ids)
    head = header("cmpl", "text_completion", call.model)
    used = usage(sum(map(len, rows)), drawn)
    if not body.stream:
        return Answer(msgspec.json.encode(head | {"choices": choices, "usage": used}))
    last = [head | {"choices": [], "usage": used}] * body.stream_options.include_usage
    return as_events([*(head | {"choices": [choice]} for choice in choices), *last])


def _from_tokens(history: History, given: list[int]) -> Prompt:
    token_ids = array("i", given)

    def advance(node: Node, start: int) -> int | None:
        if node.prompt.images:  # its tokens do not say which images the caller means
            return None
        turn = node.turn
        same = token_ids[turn.start : turn.end] == node.sampled
        return turn.end if same and token_ids[start : turn.start] == node.prompt.added else None

    parent, position = history.extended(advance)
    return Prompt(parent, token_ids[position:])


async def _from_text(call: Call, text: str) -> Prompt:
    def advance(node: Node, start: int) -> int | None:
        if node.prompt.text is None or node.text is None:
            return None
        known = node.prompt.text + node.text
        return start + len(known) if text.startswith(known, start) else None

    parent, position = call.history.extended(advance)
    new = text[position:]
    token_ids = await tokenized(new, lambda: _encode_after(call.tokenizer, parent, new))
    if token_ids is None:
        parent, new = None, text
        token_ids = await tokenized(text, lambda: encode_text(call.tokenizer, text))
    return Prompt(parent, array("i", token_ids), text=new)


def _encode_after(tokenizer: Any, parent: Node | None, text: str) -> list[int] | None:
    """Tokens that add exactly this text. Some tokenizers put a space before any that they start."""
    if parent is None:
        return None
    last = list(parent.sampled[-1:])
    lead = tokenizer.encode("\n", add_special_tokens=False)
    for token_ids in (
        tokenizer.encode(text, add_special_tokens=False),
        tokenizer.encode("\n" + text, add_special_tokens=False)[len(lead) :],
    ):
        if decode(tokenizer, last + token_ids, True) == decode(tokenizer, last, True) + text:
            return list(token_ids)
    return None


async def _sample(
    call: Call, prompts: list[Prompt], body: SamplingBody, given: dict[str, Any], top: int | None
) -> Result:
    options, rows = call.options(given), [prompt.token_ids() for prompt in prompts]
    result = await call.generate(
        rows, n_samples_per_prompt=body.n, top_logprobs=top or 0, **options
    )
    nodes = []
    for (row, prompt), sample in itertools.product(enumerate(prompts), range(body.n)):
        nodes.append(node := node_of(prompt, result, row, sample, options))
        if prompt.text is not None:
            node.text = decode(call.tokenizer, node.sampled, True)
    call.record(nodes, options)
    return result


async def _score(call: Call, rows: list[list[int]], top: int) -> list[list[ScoredToken]]:
    """Each prompt's tokens after the first."""
    scores: list[list[ScoredToken]] = [[] for _ in rows]
    if long := [index for index, row in enumerate(rows) if len(row) > 1]:
        fields = build_request.scoring_fields([rows[index][1:] for index in long])
        result = await call.generate([rows[i][:1] for i in long], top_logprobs=top, **fields)
        for row, index in enumerate(long):
            scores[index] = scored_tokens(result, row, 0)
    return scores
