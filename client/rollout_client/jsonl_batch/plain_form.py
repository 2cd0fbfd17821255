"""Rows with a `prompt` or `messages`, and any other columns."""

import functools
import logging
import math
import os
from typing import Any

from rollout_client.jsonl_batch.input_file import Line
from rollout_client.jsonl_batch.row import TEMPLATE_OPTIONS, BadRow, Columns, Row, for_text, joined
from rollout_spool.errors import RequestError, RolloutError
from rollout_spool.prompts import images
from rollout_spool.records import request
from rollout_spool.records.request import TO_THE_CONTEXTS_END
from rollout_spool.records.result import Result

log = logging.getLogger(__name__)

_PROMPT_COLUMNS = ("prompt", "messages")
_RESULT_COLUMNS = ("texts", "finish_reasons", "stop_reasons", "completions", "logprobs")
_ASKED_FOR = {"top_logprobs": "top_logprobs", "return_kept_ids": "kept_token_ids"}
_LIKE_OPTIONS = {
    *("max_tokens", "max_new_tokens", "max_completion_tokens", "n_samples_per_prompt"),
    *("temperature", "top_p", "top_k", "min_p", "stop", "json_schema", "system", *TEMPLATE_OPTIONS),
}


class PlainForm:
    """`folder` is where the relative paths of images start."""

    def __init__(
        self, options: dict[str, Any], prompt_column: str | None, chat: bool, folder: str
    ) -> None:
        self._max_tokens = options.get("max_tokens", TO_THE_CONTEXTS_END)
        self._chat_options = {k: value for k, value in options.items() if k != "max_tokens"}
        self._text_options = for_text(self._chat_options)
        self._prompt_columns = (prompt_column,) if prompt_column else _PROMPT_COLUMNS
        self._chat = chat
        self._folder = folder
        asked = [column for option, column in _ASKED_FOR.items() if options.get(option)]
        self._result_columns = (*_RESULT_COLUMNS, *asked, "prompt_token_ids")
        self._unmentioned = _LIKE_OPTIONS - set(self._prompt_columns)
        self._unmentioned_images = {"image", "images"} - set(self._prompt_columns)

    def read(self, line: Line, columns: Columns) -> Row | BadRow:
        failed = functools.partial(self.failed, columns)
        try:
            prompt = self._prompt(columns)
        except RequestError as error:
            return BadRow(line, failed(error))
        for name in self._unmentioned & columns.keys():
            log.warning("the column `%s` is only carried through, and changes no sample", name)
            self._unmentioned.remove(name)
        for name in self._unmentioned_images & columns.keys():
            if not (_is_blank(columns[name]) or any(images.parts(prompt))):
                log.warning(
                    "the model does not see the column `%s` of line %d, or of any row like it: "
                    'mark each image\'s place in the messages with {"type": "image"}',
                    name,
                    line.number,
                )
                self._unmentioned_images.remove(name)
        options = self._chat_options if isinstance(prompt[0], dict) else self._text_options
        answered = functools.partial(self._answered, columns)
        return Row(line, prompt, self._max_tokens, options, False, answered, failed)

    def failed(self, columns: Columns, error: RolloutError) -> Columns:
        ours = dict.fromkeys((*self._result_columns, "weights_id"))
        ours |= {"error": error.message, "error_code": error.code}
        return joined({"id": None} | columns, ours)

    def _answered(self, columns: Columns, result: Result, index: int) -> Columns:
        ours = {name: getattr(result, name)[index] for name in self._result_columns}
        ours |= {"weights_id": result.weights_id, "error": None, "error_code": None}
        return joined({"id": None} | columns, ours)

    def _prompt(self, columns: Columns) -> Any:
        given = [name for name in self._prompt_columns if not _is_blank(columns.get(name))]
        if len(given) > 1:
            raise RequestError("the row has `prompt` and `messages`; name one in --prompt-column")
        if not given:
            wanted = " or ".join(f"`{name}`" for name in self._prompt_columns)
            if columns and not columns.keys() & self._prompt_columns:
                hint = request.suggest(self._prompt_columns[0], columns)[:300]
                raise RequestError(f"the row has no {wanted}; for --prompt-column, {hint}")
            raise RequestError(f"the row has nothing in {wanted}")
        match name := given[0], columns[name]:
            case _, [dict(), *_] as messages:
                return self._with_images(messages, columns)
            case "messages", _:
                example = '[{"role": "user", "content": "Hello"}]'
                raise RequestError(f"`messages` must be a list of messages, as in {example}")
            case _, str(text):
                return [{"role": "user", "content": text}] if self._chat else text
            case _, [int(), *_] as token_ids:
                return token_ids
        raise RequestError(f"`{name}` must be one text, a list of token ids or a list of messages")

    def _with_images(self, messages: list[Any], columns: Columns) -> list[Any]:
        """As in TRL's datasets, a column may hold the images whose places the parts mark."""
        parts = list(images.parts(messages))
        if not parts:
            return messages
        given: Any = []
        if any(images.source_of(part) is None for part in parts):
            given = columns.get("images") or columns.get("image") or []
        sources = iter(images.in_chat(messages, given if isinstance(given, list) else [given]))
        return images.replace_parts(
            messages, lambda _: {"type": "image", "image": self._located(next(sources))}
        )

    def _located(self, source: Any) -> Any:
        is_path = isinstance(source, str) and "://" not in source[:16]
        if is_path and not (source.startswith("data:") or images.is_stored(source)):
            return os.path.join(self._folder, os.path.expanduser(source))
        return source


def _is_blank(value: Any) -> bool:
    """A table that is saved as JSONL has every column in every row."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))
