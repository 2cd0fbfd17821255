"""/v1/chat/completions."""

import asyncio
import functools
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec

from rollout_client.agents.bridge import MovedMessageError, Reply, bridge
from rollout_client.agents.parse import PROMPT_TAIL, call_opening, decode
from rollout_client.gateway.call import Call, as_events, node_of, tokenized
from rollout_client.gateway.history import History, Node, Prompt
from rollout_client.gateway.images import check_sizes, on_image_thread, take_images
from rollout_client.gateway.sessions import Answer
from rollout_client.openai.bodies import ChatBody, NamedTool
from rollout_client.openai.errors import unsupported
from rollout_client.openai.messages import call_ids, for_template, from_wire, replays
from rollout_client.openai.replies import chat_choice, header, reply_message, usage
from rollout_client.openai.template import template_arguments, tool_names
from rollout_spool.prompts import processing
from rollout_spool.prompts.chat import Message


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


def _opening(
    call: Call, body: ChatBody, template: dict[str, Any], options: dict[str, Any]
) -> list[int]:
    """`tool_choice` is met by writing the start of a call into the prompt."""
    if body.tool_choice in ("auto", "none"):
        return []
    name = body.tool_choice.function.name if isinstance(body.tool_choice, NamedTool) else None
    if not body.tools or (name is not None and name not in tool_names(body)):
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
        token_ids = processing.encode_chat(processor, for_template(messages), urls, template)
        return Prompt(None, array("i", token_ids), messages, template, images=urls)

    if parent is None:
        return from_the_start(new)
    *history, message = parent.messages()
    if calls := from_wire(given[position - 1]).get("tool_calls"):  # the caller may have new ids
        pairs = zip(message["tool_calls"], calls, strict=True)
        message = message | {"tool_calls": [ours | theirs for ours, theirs in pairs]}
    reply = Reply(message, parent.sampled, parent.turn.finish_reason != "length")
    try:
        before, after = for_template(history), for_template(new)
        added = bridge(processor, before, reply, after, template, new_images)
    except MovedMessageError:
        return from_the_start([*history, message, *new])
    prompt = Prompt(parent, array("i", added), new, parent.prompt.template, images=new_images)
    if call.fork_on_rewrite:
        fork = from_the_start([*history, message, *new])
        if decode(tokenizer, fork.added, True) != decode(tokenizer, prompt.token_ids(), True):
            return fork
    return prompt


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
