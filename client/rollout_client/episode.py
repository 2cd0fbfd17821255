"""A multi-turn rollout, kept as token ids: what the model wrote is never tokenized again."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from rollout_client.turns.bridge import MovedMessageError, Reply, bridge
from rollout_client.turns.parse import PROMPT_TAIL, decode, parse_reply, require_call_parser
from rollout_spool.chat import Message, render
from rollout_spool.errors import RequestError
from rollout_spool.result import FinishReason, Result, Span

_FIRST_TURN_ONLY = ("continue_final_message", "add_generation_prompt")


@dataclass(frozen=True)
class Turn:
    """One sample, which is `token_ids[start:end]` of its episode."""

    start: int
    end: int
    finish_reason: FinishReason | None
    weights_id: str | None
    weights_version: int | None  # the oldest that it came from, if the weights were published
    weight_spans: list[Span] | None = None  # with `follow`; they count from `start`
    sampling: dict[str, Any] | None = None  # from the gateway: the options that the caller set

    @staticmethod
    def of(result: Result, prompt: int, sample: int) -> "Turn":
        start = len(result.prompt_token_ids[prompt])
        spans = result.weight_spans[prompt][sample] if result.weight_spans else None
        return Turn(
            start=start,
            end=start + len(result.completions[prompt][sample]),
            finish_reason=result.finish_reasons[prompt][sample] if result.finish_reasons else None,
            weights_id=spans[0].weights_id if spans else result.weights_id,
            weights_version=spans[0].weights_version if spans else result.weights_version,
            weight_spans=spans,
        )


@dataclass
class Episode:
    """Send `token_ids` as the next prompt. `mask` and `logprobs` are 0 where it was not sampled."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list, compare=False)
    messages: list[Message] = field(default_factory=list, compare=False)  # those that it has seen
    template: dict[str, Any] = field(default_factory=dict, compare=False)  # tools, and the like
    session: str = field(default_factory=lambda: secrets.token_hex(8), compare=False)
    routed_experts: Any = field(default=None, compare=False)  # those of its last sample, if any

    def __post_init__(self) -> None:
        # Where the present reply starts, and whether it is in `messages` yet.
        self._opened = len(self.mask) - len(list(takewhile(bool, reversed(self.mask))))
        self._parsed = bool(self.turns and self.messages)

    @classmethod
    def start(cls, tokenizer: Any, messages: Sequence[Message], **template: Any) -> "Episode":
        """An episode whose tokens are the prompt for these messages."""
        episode = cls(messages=list(messages))
        episode._hold(template)
        text = render(tokenizer, messages, template)
        episode._open_turn(tokenizer.encode(text, add_special_tokens=False))
        if template.get("continue_final_message"):
            episode.messages.clear()  # the reply will be only a part of its message
        return episode

    def add_sample(self, result: Result, prompt: int = 0, sample: int = 0) -> None:
        """Append what the model wrote. An empty episode first takes the result's prompt."""
        if not self.token_ids:
            self._open_turn(result.prompt_token_ids[prompt])
            self._hold(result.extras.template_arguments)
        if _as_list(result.prompt_token_ids[prompt]) != self.token_ids:
            raise RequestError(f"prompt {prompt} of that result is not this episode's tokens")
        if self._parsed:  # the reply goes on
            self.messages.pop()
            self._parsed = False
        self.turns.append(Turn.of(result, prompt, sample))
        self.token_ids += _as_list(result.completions[prompt][sample])
        self.logprobs += _as_list(result.logprobs[prompt][sample])
        self.routed_experts = result.routed_experts and result.routed_experts[prompt][sample]
        self.mask += [1] * len(result.completions[prompt][sample])

    def add_tokens(self, token_ids: Iterable[int]) -> None:
        """Append tokens that the model did not write."""
        if not (token_ids := list(token_ids)):
            return
        if self.mask[-1:] == [0]:  # they start its reply
            self._append(token_ids)
        else:
            self._open_turn(token_ids)
            self.messages.clear()  # they no longer tell the whole story

    def reply(self, tokenizer: Any) -> Message:
        """The last turn as a message: `content`, and any `reasoning_content` and `tool_calls`."""
        if self.template.get("tools"):
            require_call_parser(tokenizer)
        return self._reply(tokenizer).message

    def add_messages(self, tokenizer: Any, messages: list[Message], **template: Any) -> None:
        """End the model's turn, append these messages, and open its next, by the chat template.

        The tokens so far stay as they are, even if the template would now render them otherwise.
        """
        self._continue(messages, template, self._bridge(tokenizer, messages, template))

    def add_or_fork(self, tokenizer: Any, messages: list[Message], **template: Any) -> "Episode":
        """As `add_messages`, and returns this episode, unless the template rewrites the history.

        Then this episode stays as it is, and a new one starts from the template's rendering.
        """
        if not self.messages or self.messages[0]["role"] == "assistant":
            raise RequestError(
                "only an episode that knows its messages can fork: see Episode.start"
            )
        try:
            added = self._bridge(tokenizer, messages, template)
        except MovedMessageError:
            added = None
        fork = self.start(tokenizer, [*self.messages, *messages], **self.template | template)
        if added is None or decode(tokenizer, fork.token_ids, True) != decode(
            tokenizer, self.token_ids + added, True
        ):
            fork.session = self.session
            return fork
        self._continue(messages, template, added)
        return self

    def _bridge(self, tokenizer: Any, new: list[Message], template: dict[str, Any]) -> list[int]:
        if calls := self._reply(tokenizer).message.get("tool_calls"):
            self.messages[-1] = self.messages[-1] | {"tool_calls": _with_ids_of(new, calls)}
        reply = self._reply(tokenizer)
        return bridge(tokenizer, self.messages[:-1], reply, new, self.template | template)

    def _reply(self, tokenizer: Any) -> Reply:
        written = self.token_ids[self._opened :]
        stopped = not self.turns or self.turns[-1].finish_reason != "length"
        if not self._parsed:
            prompt = self.token_ids[max(0, self._opened - PROMPT_TAIL) : self._opened]
            tools = self.template.get("tools")
            message = parse_reply(tokenizer, prompt, written, stopped=stopped, tools=tools)
            self.messages.append(message)
            self._parsed = True
        return Reply(self.messages[-1], written, stopped)

    def _continue(self, new: list[Message], template: dict[str, Any], added: list[int]) -> None:
        self.messages += new
        self._hold(template)
        self._open_turn(added)

    def _hold(self, template: dict[str, Any]) -> None:
        self.template |= {k: v for k, v in template.items() if k not in _FIRST_TURN_ONLY}

    def _open_turn(self, token_ids: Iterable[int]) -> None:
        self._append(token_ids)
        self._opened, self._parsed = len(self.token_ids), False

    def _append(self, token_ids: Iterable[int]) -> None:
        self.token_ids += map(int, token_ids)
        added = len(self.token_ids) - len(self.mask)
        self.mask += [0] * added
        self.logprobs += [0.0] * added


def _as_list(values: Any) -> Any:
    """With `arrays` a result holds numpy's, which `+=` would add up and not join."""
    return values if isinstance(values, list) else values.tolist()


def _with_ids_of(messages: list[Message], calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A caller that parsed the calls itself has its own ids for them, which we take in order."""
    ids = [m["tool_call_id"] for m in messages if m["role"] == "tool" and "tool_call_id" in m]
    if any(call["id"] in ids for call in calls):
        return calls
    return [call | {"id": ids[i]} if i < len(ids) else call for i, call in enumerate(calls)]
