"""Rows of OpenAI's Batch API: `custom_id`, `method`, `url` and `body`.

Unlike the gateway, this has the worker apply the chat template and decode the text, so that only
a row that asks for more needs a tokenizer.
"""

import functools
import importlib.util
import json
from typing import Any

from rollout_client.agents.tokenizer import load_tokenizer, tokenizer_source
from rollout_client.jsonl_batch.input_file import Line
from rollout_client.jsonl_batch.row import BadRow, Columns, Row, for_text, joined
from rollout_client.openai import bodies, replies
from rollout_client.openai.bodies import ChatBody, CompletionBody
from rollout_client.openai.errors import HttpError, unsupported
from rollout_client.openai.messages import for_template, from_wire
from rollout_client.openai.replies import cut_at_stop, header, scored_tokens, text_logprobs, usage
from rollout_client.openai.template import template_arguments
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import RequestError, RolloutError, SetupError
from rollout_spool.prompts import images
from rollout_spool.prompts.tokenizing import decode
from rollout_spool.records.request import TO_THE_CONTEXTS_END
from rollout_spool.records.result import Result

_Body = ChatBody | CompletionBody
_ROUTES: dict[str, type[_Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}
_CALL = ("method", "url", "body")


def is_call(columns: Columns) -> bool:
    """Scraped pages have a `url` and a `body` too, and a prompt beside them."""
    has_prompt = columns.get("prompt") or columns.get("messages")
    return not has_prompt and (
        isinstance(columns.get("body"), dict) or {"custom_id", "url"} <= columns.keys()
    )


class OpenAIForm:
    """The command's `options` stand in for those that a body does not set."""

    def __init__(self, options: dict[str, Any], weights: Weights, trust_remote_code: bool) -> None:
        self._defaults = options
        self._weights = weights
        self._trust_remote_code = trust_remote_code

    def read(self, line: Line, columns: Columns) -> Row | BadRow:
        carried = {name: value for name, value in columns.items() if name not in _CALL}
        output = functools.partial(_output, {"id": f"batch_req_{line.number}"} | carried)
        try:
            body = _body(columns)
            tokenizer = self._tokenizer_for(body, line)
            prompt, options = self._request(body, tokenizer)
            if columns["body"].get("n") is not None:
                options["n_samples_per_prompt"] = body.n
        except (HttpError, RequestError) as error:
            return BadRow(line, output(error))

        def answered(result: Result, index: int) -> Columns:
            return output(self._response(body, tokenizer, result, index))

        max_tokens = options.pop("max_tokens")
        return Row(line, prompt, max_tokens, options, body.seed is not None, answered, output)

    def _request(self, body: _Body, tokenizer: Any) -> tuple[Any, dict[str, Any]]:
        options = for_text(self._defaults) | body.options()
        if isinstance(body, CompletionBody):
            if body.echo or body.prompt_logprobs is not None:
                name = "echo" if body.echo else "prompt_logprobs"
                raise unsupported(name, "is not supported in a batch")
            if len(prompts := body.prompts()) > 1:
                raise unsupported("prompt", "must be one prompt in a batch; give each a row")
            limit = {"max_tokens": bodies.COMPLETION_MAX_TOKENS}
            return prompts[0], limit | options | {"top_logprobs": body.logprobs or 0}
        if body.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", "cannot force a call in a batch")
        template = self._defaults.get("chat_template_kwargs", {}) | body.chat_template_kwargs
        if tokenizer:
            template = template_arguments(tokenizer, self._defaults, body)
        if body.continue_final_message:
            template["continue_final_message"] = True
        tools = template.pop("tools") if body.tools else self._defaults.get("tools")
        options |= {"tools": tools, "chat_template_kwargs": template}
        messages = [from_wire(message) for message in body.messages]
        for part in images.parts(messages):  # the client would take other text for a path
            images.check_source(images.source_of(part))
        limit = {"max_tokens": TO_THE_CONTEXTS_END}
        return for_template(messages), limit | options | {"top_logprobs": body.top_logprobs}

    def _response(self, body: _Body, tokenizer: Any, result: Result, index: int) -> Columns:
        samples, prompt = result.completions[index], result.prompt_token_ids[index]
        prompt_ids = {"prompt_token_ids": prompt if body.return_token_ids else None}
        model, numbers = self._weights.location, range(len(samples))
        if isinstance(body, ChatBody):
            reply = header("chatcmpl", "chat.completion", model) | prompt_ids
            choices = [_chat_choice(body, tokenizer, result, index, n) for n in numbers]
        else:
            reply = header("cmpl", "text_completion", model)
            choices = [
                _text_choice(body, tokenizer, result, index, n) | prompt_ids for n in numbers
            ]
        reply |= {
            "system_fingerprint": result.weights_id,
            "choices": choices,
            "usage": usage(len(prompt), sum(map(len, samples))),
        }
        return {"status_code": 200, "request_id": result.request_id, "body": reply}

    def _tokenizer_for(self, body: _Body, line: Line) -> Any:
        """None if the worker's text is enough."""
        options = self._defaults | body.options()
        needs: dict[str, Any] = {"min_tokens": options.get("min_tokens") and options.get("stop")}
        if isinstance(body, ChatBody):
            needs |= {"logprobs": body.logprobs, "tools": body.tools}
            needs["reasoning_effort"] = body.reasoning_effort
        else:
            needs["logprobs"] = body.logprobs is not None
            needs["skip_special_tokens"] = not body.skip_special_tokens
        if not (name := next((name for name, needed in needs.items() if needed), None)):
            return None
        if not all(map(importlib.util.find_spec, ("transformers", "jinja2"))):
            raise SetupError(
                f"line {line.number} has `{name}`, which needs the model's tokenizer here; "
                "install rollout-spool[gateway], and run this again"
            )
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(tokenizer_source(self._weights), self._trust_remote_code)


def _body(columns: Columns) -> _Body:
    if str(columns.get("method") or "POST").upper() != "POST":
        raise RequestError("`method` must be POST")
    if (kind := _ROUTES.get(str(columns.get("url")))) is None:
        raise RequestError(f"`url` must be {' or '.join(_ROUTES)}", "unsupported")
    body = bodies.read(json.dumps(columns.get("body")).encode(), kind)
    if body.stream:
        raise unsupported("stream", "is not supported in a batch")
    return body


def _output(carried: Columns, outcome: Columns | HttpError | RolloutError) -> Columns:
    if isinstance(outcome, dict):
        return joined(carried, {"response": outcome, "error": None})
    error = {"code": outcome.code, "message": outcome.message}
    return joined(carried, {"response": None, "error": error})


def _text(body: _Body, tokenizer: Any, result: Result, index: int, sample: int) -> str:
    assert result.texts
    token_ids, text = result.completions[index][sample], result.texts[index][sample]
    if isinstance(body, CompletionBody) and not body.skip_special_tokens:
        text = decode(tokenizer, token_ids, True)
    # Without `min_tokens`, the first stop string in the whole text is the one that ended it.
    ending = decode(tokenizer, token_ids[-1:], True) if tokenizer else text
    stop_reason = result.stop_reasons[index][sample]
    return cut_at_stop(text, ending, stop_reason, body.include_stop_str_in_output)


def _chat_choice(
    body: ChatBody, tokenizer: Any, result: Result, index: int, sample: int
) -> Columns:
    if body.tools:
        prompt = result.prompt_token_ids[index]
        message = replies.reply_message(tokenizer, body, prompt, [], result, index, sample)
    else:
        message = {"content": _text(body, tokenizer, result, index, sample)}
    return replies.chat_choice(tokenizer, body, result, index, sample, message)


def _text_choice(
    body: CompletionBody, tokenizer: Any, result: Result, index: int, sample: int
) -> Columns:
    return {
        "index": sample,
        "text": _text(body, tokenizer, result, index, sample),
        "logprobs": text_logprobs(tokenizer, body, None, [scored_tokens(result, index, sample)]),
        "finish_reason": result.finish_reasons[index][sample],
        "stop_reason": result.stop_reasons[index][sample],
        "token_ids": result.completions[index][sample] if body.return_token_ids else None,
    }
