"""From a caller's arguments to requests: checked, stamped, and split over workers."""

import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypedDict

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from rollout_client.core.encoded_request import (
    STAND_IN,
    EncodedRequest,
    encode_token_ids,
    encode_value,
)
from rollout_spool.checkpoints import manifest, weights
from rollout_spool.errors import RequestError, WeightsError
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool
from rollout_spool.records import request
from rollout_spool.records.request import Part, Request

_SEQUENCES_PER_WORKER = 16  # the fewest that are worth a further worker
_TOKENS_PER_PART = 2048  # the fewest, by `max_tokens`, that are worth a further part
_PARTS_PER_WORKER = 16
_PART_BYTES = 4 * 2**20  # a worker's other duties wait while it parses a part


class Options(TypedDict, total=False):
    """The optional fields of `Request` that a caller may set."""

    n_samples_per_prompt: int
    temperature: float
    top_p: float
    top_k: int | None
    min_p: float
    min_tokens: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    top_logprobs: int
    return_kept_ids: bool
    return_routed_experts: bool
    keep_kv: bool
    images: list[list[Any]] | None
    arrays: bool
    json_schema: dict[str, Any] | None
    regex: str | None
    stop: str | list[str] | None
    stop_token_ids: list[int]
    ignore_eos: bool
    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any]
    skip_long_prompts: bool
    return_text: bool
    metadata: dict[str, Any] | None
    seed: int | None
    priority: int
    deadline_s: float | None
    follow: bool
    session: str | None
    weights_id: str | None


def new_request_id() -> str:
    return f"{time.time_ns() // 1000:x}-{nonce()}"  # sorts by age, within one host


def encoded(spool: Spool, fields: dict[str, Any]) -> EncodedRequest:
    """A valid request, stamped with the present state of its weights."""
    prompts, encoded_prompts = _set_ids_aside(fields["prompts"])
    completions, encoded_completions = fields.get("completions"), list[dict[int, Raw]]()
    if isinstance(completions, list) and isinstance(longest := fields.get("max_tokens"), int):
        rows = [_set_ids_aside(row, longest) for row in completions]
        completions, encoded_completions = [row for row, _ in rows], [ids for _, ids in rows]
    outline = _outline(spool, fields | {"prompts": prompts, "completions": completions})
    aside = iter(encoded_completions)
    scored = [_rows_of(row, next(aside, {})) for row in outline.completions or ()]
    return EncodedRequest(outline, _rows_of(outline.prompts, encoded_prompts), scored or None)


def _set_ids_aside(rows: Any, longest: float = math.inf) -> tuple[Any, dict[int, Raw]]:
    """`rows` without its valid token ids, and their JSON by index. The rest is for `validate`."""
    if not (isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) > 1):
        return rows, {}
    rest, encoded = list(rows), {}
    for index, row in enumerate(rest):
        if not isinstance(row, str) and (ids := encode_token_ids(row)) and len(row) <= longest:
            rest[index], encoded[index] = STAND_IN, ids
    return rest, encoded


def _rows_of(rows: list[Any], set_aside: dict[int, Raw]) -> list[Raw]:
    return [
        set_aside.get(index) or Raw(encode_value(row, "invalid_prompt"))
        for index, row in enumerate(rows)
    ]


def validated(fields: dict[str, Any]) -> Request:
    """Values that no type describes are checked for NaN, which would arrive as null."""
    with _as_json("invalid_request"):
        plain = msgspec.to_builtins(fields | {"prompts": None}, enc_hook=_plain)
        json.dumps([plain.get(name) for name in request.FREE_FORM], allow_nan=False)
    with _as_json("invalid_prompt"):
        plain["prompts"] = msgspec.to_builtins(  # bytes are refused below, not sent as base64
            fields["prompts"], enc_hook=_plain, builtin_types=(bytes, bytearray)
        )
        if isinstance(rows := plain["prompts"], list | tuple):
            json.dumps(list(filter(is_chat, rows)), allow_nan=False)
    return request.validate(plain, one_file=False)


@contextmanager
def _as_json(code: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}", code) from None


def _outline(spool: Spool, fields: dict[str, Any]) -> Request:
    asked = validated(fields)
    location = weights.locate(os.path.expanduser(asked.weights_dir), os.getcwd())
    stamp = asked.weights_id
    if stamp is None and os.path.isabs(location):
        try:
            stamp = weights.identify(location, spool.root).weights_id
        except WeightsError as error:
            # A path that this host cannot see at all may still be there for the worker.
            is_hidden = not os.path.isdir(os.path.dirname(location))
            if error.code != "weights_not_found" or not (
                is_hidden or (asked.follow and manifest.is_pruned(location))
            ):
                raise
    return replace(asked, weights_dir=weights.portable(location, spool), weights_id=stamp)


def scoring_fields(completions: Any) -> dict[str, Any]:
    try:
        rows = [[row] if _is_number(row[0]) else row for row in completions]
        longest = max(len(token_ids) for row in rows for token_ids in row)
    except (TypeError, ValueError, LookupError):
        raise RequestError(
            "`completions` must be token ids, for each prompt or each sample"
        ) from None
    return {"completions": rows, "n_samples_per_prompt": len(rows[0]), "max_tokens": longest}


def _is_number(value: Any) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", None) == 0


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], dict)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def count_parts(whole: Request, count_workers: Callable[[], int]) -> int:
    """A part for each worker, and more if the work is long: parts are what workers share out."""
    by_sequences = whole.sequences // _SEQUENCES_PER_WORKER
    by_tokens = sum(whole.token_limits) * whole.n_samples_per_prompt // _TOKENS_PER_PART
    if len(whole.prompts) == 1 or max(by_sequences, by_tokens) < 2:
        return 1
    workers = max(1, count_workers())
    count = max(min(by_sequences, workers), min(by_tokens, _PARTS_PER_WORKER * workers))
    return min(count, len(whole.prompts))


def split(
    whole: EncodedRequest, request_id: str, count: int, *, spread: bool
) -> dict[str, EncodedRequest]:
    """Runs of prompts, by id: at least `count`, and each fit to be a file.

    Unless it is to be `spread` over workers, a request stays whole for as long as a file can hold
    it. The sequences of a part get the seeds that they would get in `whole`.
    """
    outline, rows = whole.outline, len(whole.prompts)
    fits = outline.sequences <= request.MAX_SEQUENCES and whole.size <= request.MAX_BYTES
    most_rows = request.MAX_SEQUENCES // outline.n_samples_per_prompt
    firsts = [0] if fits and not spread else _first_rows(whole.row_sizes(), count, most_rows)
    if len(bounds := [*firsts, rows]) == 2:
        return {request_id: _checked(whole)}
    seed = secrets.randbits(53) if outline.seed is None else outline.seed
    # Part ids are never reused, so what is left of an earlier batch cannot pass for this one.
    stem = f"{request_id[:120]}.{nonce()}"
    parts = {}
    for index, (first, end) in enumerate(pairwise(bounds)):
        part = Part(request_id, outline.first_prompt + first)
        parts[f"{stem}.{index}"] = _checked(whole.select(slice(first, end), seed=seed, part=part))
    return parts


def _first_rows(sizes: list[int], count: int, most_rows: int) -> Iterator[int]:
    """Where each of `count` even runs starts, and where one must be cut again to stay small."""
    even = {len(sizes) * index // count for index in range(count)}
    first = held = 0
    for row, size in enumerate(sizes):
        if row in even or held + size > _PART_BYTES or row - first >= most_rows:
            yield row
            first, held = row, 0
        held += size


def _checked(part: EncodedRequest) -> EncodedRequest:
    request.check_sequences(part.outline)
    if (size := part.size) > request.MAX_BYTES:
        raise RequestError(
            f"{part.outline.prompt_name(0)} takes {size:,} bytes with its completions and "
            f"the options, over the limit of {request.MAX_BYTES:,} for one file"
        )
    part.check_structure()
    return part
