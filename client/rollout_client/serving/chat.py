"""/v1/chat/completions."""

import asyncio
import functools
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from rollout_client.agents.bridge import Reply, bridge
from rollout_client.agents.episode import added_unless_forked
from rollout_client.agents.parse import PROMPT_TAIL, call_opening, said_so_far
from rollout_client.agents.tree import Node, Prompt, TurnTree
from rollout_client.openai.bodies import ChatBody, NamedTool
from rollout_client.openai.errors import unsupported
from rollout_client.openai.messages import call_ids, for_template, from_wire, replays
from rollout_client.openai.replies import chat_choice, header, reply_message, usage
from rollout_client.openai.template import template_arguments, tool_names
from rollout_client.serving.call import Call
from rollout_client.serving.images import bytes_to_process, take_images
from rollout_client.serving.memory import encoded_list
from rollout_client.serving.streams import ReplyStream
from rollout_spool.prompts import processing
from rollout_spool.prompts.chat import Message, as_string


async def chat(call: Call, body: ChatBody) -> list[bytes]:
    options = call.options(body.options())
    messages, image_urls = take_images(body.messages)
    if any(image_urls):
        call.processor = await call.load_processor()
    template = template_arguments(call.tokenizer, call.defaults, body)
    opening = _opening(call, body, template, options)
    prompt = await _prompt(call, body, messages, image_urls, template)
    begun = prompt.messages.pop() if body.continue_final_message else None
    before = prompt.token_ids()[-PROMPT_TAIL:].tolist()
    prompt.added.extend(opening)
    token_ids = prompt.token_ids()
    head = header("chatcmpl", "chat.completion" + ".chunk" * body.stream, call.model)

    def prompt_ids() -> dict[str, Any]:
        return {"prompt_token_ids": token_ids.tolist() if body.return_token_ids else None}

    def first_chunk(index: int) -> dict[str, Any]:
        return _chunk(index, {"role": "assistant", "content": ""}) | prompt_ids()

    def texts(index: int, sampled: list[int]) -> dict[str, str]:
        return said_so_far(call.tokenizer, before, [*opening, *sampled])

    def chunks(index: int, new: dict[str, str], first: bool) -> list[dict[str, Any]]:
        return [first_chunk(index)] * first + [_chunk(index, _delta(new))]

    stream = ReplyStream(call, body, head, options, texts, chunks) if body.stream else None
    result = await call.generate(
        [token_ids],
        stream.send_saved if stream else None,
        images=[prompt.all_images()] if call.processor else None,
        n_samples_per_prompt=body.n,
        top_logprobs=body.top_logprobs,
        **options,
    )

    def choices() -> Iterator[dict[str, Any]]:
        for sample in range(body.n):
            message = reply_message(call.tokenizer, body, before, opening, result, 0, sample)
            sent = stream.sent.get(sample, {}) if stream else {}
            unsent = message | {name: message.get(name, "")[len(sent[name]) :] for name in sent}
            call.nodes.append(node := call.node(prompt, result, 0, sample, options))
            node.message = _joined(begun, message) if begun else message
            yield chat_choice(call.tokenizer, body, result, 0, sample, unsent, encoded_list)

    def reply() -> list[bytes]:
        used = usage(len(token_ids), sum(map(len, result.completions[0])))
        if not stream:
            content = {"choices": list(choices()), "usage": used}
            return [msgspec.json.encode(head | content | prompt_ids())]
        stream.check(result)
        last = []
        for index, choice in enumerate(choices()):
            last += [first_chunk(index)] * (index not in stream.sent)
            last.append({"choices": [{"delta": _delta(choice.pop("message")), **choice}]})
        return stream.ending(last, used)

    return await call.built([result], reply)


def _chunk(index: int, delta: dict[str, Any]) -> dict[str, Any]:
    return {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}


def _delta(message: dict[str, Any]) -> dict[str, Any]:
    delta = {name: value for name, value in message.items() if name != "role"}
    if reasoning := delta.get("reasoning_content"):  # vLLM has used both names
        delta["reasoning"] = reasoning
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    return delta


def _joined(begun: Message, message: Message) -> Message:
    return begun | message | {"content": as_string(begun["content"]) + message["content"]}


def _opening(
    call: Call, body: ChatBody, template: dict[str, Any], options: dict[str, Any]
) -> list[int]:
    """`tool_choice` is met by writing the start of a call into the prompt."""
    if body.tool_choice in ("auto", "none"):
        return []
    name = body.tool_choice.function.name if isinstance(body.tool_choice, NamedTool) else None
    if not body.tools or (name is not None and name not in tool_names(body)):
        raise unsupported("tool_choice", "asks for a tool that is not in `tools`")
    if body.continue_final_message:
        raise unsupported("tool_choice", "cannot force a call with `continue_final_message`")
    if "json_schema" in options or "regex" in options:
        raise unsupported("tool_choice", "cannot force a call in a reply that has a format")
    return call_opening(call.tokenizer, name, template)


def _extended(
    history: TurnTree,
    messages: list[Message],
    image_urls: list[list[str]],
    template: dict[str, Any],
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


async def _prompt(
    call: Call,
    body: ChatBody,
    messages: list[Message],
    image_urls: list[list[str]],
    template: dict[str, Any],
) -> Prompt:
    parent, position = _extended(call.history, messages, image_urls, template)
    new_images = list(chain.from_iterable(image_urls[position:]))
    whole, image_bytes = call.fork_on_rewrite, 0
    if call.processor:
        decoded = list(chain.from_iterable(image_urls)) if whole else new_images
        image_bytes = await asyncio.to_thread(bytes_to_process, decoded)
        call.memory.check(image_bytes, "these images")
    arguments = parent, messages, position, new_images, template, body.continue_final_message
    texts = (messages, template) if whole or not parent else messages[position:]
    return await call.tokenized(texts, functools.partial(_encode, call, *arguments), image_bytes)


def _encode(
    call: Call,
    parent: Node | None,
    given: list[Message],
    position: int,
    new_images: list[str],
    template: dict[str, Any],
    continuing: bool,
) -> Prompt:
    tokenizer, new = call.tokenizer, [from_wire(message) for message in given[position:]]
    processor, check = call.processor or tokenizer, call.check_text
    this_turn = template | {"continue_final_message": True} if continuing else template

    def from_the_start(messages: list[Message]) -> Prompt:
        urls = parent.prompt.all_images() + new_images if parent else new_images
        chat = for_template(messages)
        token_ids = processing.encode_chat(processor, chat, urls, this_turn, check)
        return Prompt(None, array("i", token_ids), messages, template, images=urls)

    if parent is None:
        return from_the_start(new)
    *history, message = parent.messages()
    if calls := from_wire(given[position - 1]).get("tool_calls"):  # the caller may have new ids
        pairs = zip(message["tool_calls"], calls, strict=True)
        message = message | {"tool_calls": [ours | theirs for ours, theirs in pairs]}
    reply = Reply(message, parent.sampled, parent.turn.finish_reason != "length")
    before, after = for_template(history), for_template(new)
    bridged = functools.partial(
        bridge, processor, before, reply, after, this_turn, new_images, check
    )
    fork = functools.cache(lambda: from_the_start([*history, message, *new]))
    earlier = parent.token_ids() if call.fork_on_rewrite else None
    if (added := added_unless_forked(processor, bridged, earlier, lambda: fork().added)) is None:
        return fork()
    return Prompt(parent, array("i", added), new, parent.prompt.template, images=new_images)
