"""/v1/chat/completions."""

import asyncio
import functools
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec

from rollout_client.gateway.bodies import ChatBody, NamedTool
from rollout_client.gateway.call import (
    Call,
    as_events,
    chat_logprobs,
    cut_at_stop,
    header,
    node_of,
    scored_tokens,
    tokenized,
    usage,
)
from rollout_client.gateway.errors import unsupported
from rollout_client.gateway.history import History, Node, Prompt
from rollout_client.gateway.images import check_sizes, on_image_thread, take_images
from rollout_client.gateway.messages import call_ids, from_wire, replays, to_wire
from rollout_client.gateway.sessions import Answer
from rollout_client.turns.bridge import MovedMessageError, Reply, bridge, control_tokens
from rollout_client.turns.parse import (
    PROMPT_TAIL,
    call_opening,
    decode,
    parse_reply,
    require_call_parser,
)
from rollout_spool.errors import RequestError
from rollout_spool.prompts import processing
from rollout_spool.prompts.chat import Message, render
from rollout_spool.records import request
from rollout_spool.records.result import Result

_QUESTION = [{"role": "user", "content": "?"}]


async def chat(call: Call, body: ChatBody) -> Answer:
    options = call.options(body.options())
    messages, image_urls = take_images(body.messages)
    if any(image_urls):
        call = replace(call, processor=await asyncio.to_thread(call.policy.processor))
    template = template_arguments(call.tokenizer, call.defaults, body)
    opening = _opening(call, body, template, options)
    parent, position = _extended(call.history, messages, image_urls, template)
    new_images = list(chain.from_iterable(image_urls[position:]))
    work = functools.partial(_prompt, call, parent, messages, position, new_images, template)
    if call.processor:
        prompt = await on_image_thread(work)
    else:
        prompt = await tokenized(messages if call.fork_on_rewrite else messages[position:], work)
    prompt.added.extend(opening)
    token_ids = prompt.token_ids()
    result = await call.generate(
        [token_ids],
        images=[prompt.all_images()] if call.processor else None,
        n_samples_per_prompt=body.n,
        top_logprobs=body.top_logprobs,
        **options,
    )
    nodes = [node_of(prompt, result, 0, sample, options) for sample in range(body.n)]
    before = token_ids[-PROMPT_TAIL - len(opening) : len(token_ids) - len(opening)]
    for sample, node in enumerate(nodes):
        node.message = reply_message(call.tokenizer, body, before, opening, result, 0, sample)
    nodes = call.record(nodes, options)
    choices = [
        chat_choice(call.tokenizer, body, result, 0, sample, node.message or {})
        for sample, node in enumerate(nodes)
    ]
    response = header("chatcmpl", "chat.completion", call.model) | {
        "choices": choices,
        "usage": usage(len(token_ids), sum(len(node.sampled) for node in nodes)),
        "prompt_token_ids": token_ids if body.return_token_ids else None,
    }
    if body.stream:
        return as_events(_chunks(response, body.stream_options.include_usage))
    return Answer(msgspec.json.encode(response))


def template_arguments(tokenizer: Any, defaults: dict[str, Any], body: ChatBody) -> dict[str, Any]:
    if not tokenizer.chat_template:
        raise RequestError("this model has no chat template; use /v1/completions", "unsupported")
    template = defaults.get("chat_template_kwargs", {}) | body.chat_template_kwargs
    if template:  # by the rules of a request, which keep a caller from bringing a template
        fields = {"weights_dir": "-", "prompts": [_QUESTION], "max_tokens": 1}
        request.validate(fields | {"chat_template_kwargs": template})
    for name in template.keys() & {"add_generation_prompt", "continue_final_message"}:
        raise unsupported(name, "cannot be set in `chat_template_kwargs`")
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in str(tokenizer.chat_template):
            raise unsupported("reasoning_effort", "means nothing to this model's chat template")
        template["reasoning_effort"] = body.reasoning_effort
    if body.tools:
        _tool_names(body)
        if not _shows_tools(tokenizer):
            raise unsupported("tools", "would be left out by this model's chat template")
        require_call_parser(tokenizer)
        template["tools"] = body.tools
    return dict(template)


def _tool_names(body: ChatBody) -> list[str]:
    try:
        return [tool.function.name for tool in msgspec.convert(body.tools, list[NamedTool])]
    except msgspec.ValidationError as error:
        raise unsupported("tools", f"must each be a function with a name: {error}") from None


@functools.lru_cache(maxsize=8)
def _shows_tools(tokenizer: Any) -> bool:
    parameters = {"type": "object", "properties": {}}
    function = {"name": "THE_TOOLS_NAME", "description": "?", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    return "THE_TOOLS_NAME" in render(tokenizer, _QUESTION, {"tools": tools})


def _opening(
    call: Call, body: ChatBody, template: dict[str, Any], options: dict[str, Any]
) -> list[int]:
    """`tool_choice` is met by writing the start of a call into the prompt."""
    if body.tool_choice in ("auto", "none"):
        return []
    name = body.tool_choice.function.name if isinstance(body.tool_choice, NamedTool) else None
    if not body.tools or (name is not None and name not in _tool_names(body)):
        raise unsupported("tool_choice", "asks for a tool that is not in `tools`")
    if "json_schema" in options or "regex" in options:
        raise unsupported("tool_choice", "cannot force a call in a reply that has a format")
    return call_opening(call.tokenizer, name, template)


def _extended(
    history: History, messages: list[Message], image_urls: list[list[str]], template: dict[str, Any]
) -> tuple[Node | None, int]:
    def advance(node: Node, start: int) -> int | None:
        end = start + len(node.prompt.messages)
        if not node.message or end >= len(messages):
            return None
        if not start and node.prompt.template != template:
            return None
        if node.prompt.images != list(chain.from_iterable(image_urls[start:end])):
            return None
        known = (*node.prompt.messages, node.message)
        return end + 1 if all(map(replays, messages[start : end + 1], known)) else None

    def has_the_ids(node: Node, end: int) -> bool:
        return call_ids(node.message or {}) == call_ids(messages[end - 1])

    return history.extended(advance, has_the_ids)


def _prompt(
    call: Call,
    parent: Node | None,
    given: list[Message],
    position: int,
    new_images: list[str],
    template: dict[str, Any],
) -> Prompt:
    tokenizer, new = call.tokenizer, [from_wire(message) for message in given[position:]]
    processor = call.processor or tokenizer
    check_sizes(new_images)

    def from_the_start(messages: list[Message]) -> Prompt:
        urls = parent.prompt.all_images() + new_images if parent else new_images
        token_ids = processing.encode_chat(processor, _for(tokenizer, messages), urls, template)
        return Prompt(None, array("i", token_ids), messages, template, images=urls)

    if parent is None:
        return from_the_start(new)
    *history, message = parent.messages()
    if calls := from_wire(given[position - 1]).get("tool_calls"):  # the caller may have new ids
        pairs = zip(message["tool_calls"], calls, strict=True)
        message = message | {"tool_calls": [ours | theirs for ours, theirs in pairs]}
    reply = Reply(message, parent.sampled, parent.turn.finish_reason != "length")
    try:
        before, after = _for(tokenizer, history), _for(tokenizer, new)
        added = bridge(processor, before, reply, after, template, new_images)
    except MovedMessageError:
        return from_the_start([*history, message, *new])
    prompt = Prompt(parent, array("i", added), new, parent.prompt.template, images=new_images)
    if call.fork_on_rewrite:
        fork = from_the_start([*history, message, *new])
        if decode(tokenizer, fork.added, True) != decode(tokenizer, prompt.token_ids(), True):
            return fork
    return prompt


def _for(tokenizer: Any, messages: list[Message]) -> list[Message]:
    """OpenAI's `developer` is `system` to a template that has no such role."""
    if "developer" in str(tokenizer.chat_template):
        return messages
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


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
        ending, keep = (
            decode(tokenizer, sampled[-1:], True),
            body.include_stop_str_in_output,
        )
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


def _chunks(response: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    head = {key: response[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    for choice in response["choices"]:
        delta = dict(choice["message"])
        start = {"index": choice["index"], "delta": {"role": delta.pop("role"), "content": ""}}
        yield head | {"choices": [start], "prompt_token_ids": response["prompt_token_ids"]}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        rest = {key: value for key, value in choice.items() if key != "message"}
        yield head | {"choices": [rest | {"delta": delta}]}
    if with_usage:
        yield head | {"choices": [], "usage": response["usage"]}
