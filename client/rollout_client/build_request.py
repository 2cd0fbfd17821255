"""From a caller's arguments to requests: checked, stamped, and split over workers."""

import json
import os
import secrets
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypedDict

import msgspec
from msgspec.structs import replace

from rollout_spool import request, weights
from rollout_spool.errors import RequestError, WeightsError
from rollout_spool.files import nonce
from rollout_spool.layout import Spool
from rollout_spool.request import Part, Request

_SEQUENCES_PER_WORKER = 16  # the fewest that are worth a further worker
_TOKENS_PER_PART = 2048  # the fewest, by `max_tokens`, that are worth a further part
_PARTS_PER_WORKER = 16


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


def draft(spool: Spool, fields: dict[str, Any]) -> Request:
    """A valid request, stamped with the present state of its weights."""
    try:
        plain = msgspec.to_builtins(fields | {"prompts": None}, enc_hook=_plain)
        plain["prompts"] = msgspec.to_builtins(  # bytes are refused below, not sent as base64
            fields["prompts"], enc_hook=_plain, builtin_types=(bytes, bytearray)
        )
        json.dumps(_free_form(plain), allow_nan=False)  # NaN would arrive as null
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None
    drafted = request.validate(plain)
    location = weights.locate(os.path.expanduser(drafted.weights_dir), os.getcwd())
    stamp = drafted.weights_id
    if stamp is None and os.path.isabs(location):
        try:
            stamp = weights.identify(location, spool.root).weights_id
        except WeightsError as error:
            # A path that this host cannot see at all may still be there for the worker.
            if error.code != "weights_not_found" or os.path.isdir(os.path.dirname(location)):
                raise
    return replace(drafted, weights_dir=weights.portable(location, spool), weights_id=stamp)


def scoring_fields(completions: Any) -> dict[str, Any]:
    try:
        rows = msgspec.to_builtins(completions, enc_hook=_plain)
        rows = [[row] if isinstance(row[0], int) else row for row in rows]
        longest = max(len(token_ids) for row in rows for token_ids in row)
    except (TypeError, ValueError, LookupError):
        raise RequestError(
            "`completions` must be token ids, for each prompt or each sample"
        ) from None
    return {"completions": rows, "n_samples_per_prompt": len(rows[0]), "max_tokens": longest}


def _free_form(fields: dict[str, Any]) -> list[Any]:
    """The values that no type describes: a few options, and chat messages."""
    values = [fields.get(name) for name in request.FREE_FORM]
    for prompt in prompts if isinstance(prompts := fields["prompts"], list | tuple) else []:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict):
            values.append(prompt)
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def encode(drafted: Request) -> bytes:
    try:
        data = msgspec.json.encode(drafted)
    except UnicodeError as error:
        raise RequestError(f"the request holds text that is not valid Unicode: {error}") from None
    request.check_limits(data)
    return data


def count_parts(whole: Request, count_workers: Callable[[], int]) -> int:
    """A part for each worker, and more if the work is long: parts are what workers share out."""
    by_sequences = whole.sequences // _SEQUENCES_PER_WORKER
    by_tokens = sum(whole.token_limits) * whole.n_samples_per_prompt // _TOKENS_PER_PART
    if whole.session or len(whole.prompts) == 1 or max(by_sequences, by_tokens) < 2:
        return 1
    workers = max(1, count_workers())
    count = max(min(by_sequences, workers), min(by_tokens, _PARTS_PER_WORKER * workers))
    return min(count, len(whole.prompts))


def split(whole: Request, request_id: str, count: int) -> dict[str, Request]:
    """Runs of prompts, by id. Their sequences get the seeds that they would get in `whole`."""
    seed = secrets.randbits(53) if whole.seed is None else whole.seed
    # Part ids are never reused, so what is left of an earlier batch cannot pass for this one.
    stem = f"{request_id[:120]}.{nonce()}"
    bounds = [len(whole.prompts) * index // count for index in range(count + 1)]
    return {
        f"{stem}.{index}": replace(
            _select(whole, slice(first, end)),
            seed=seed,
            part=Part(request_id, whole.first_prompt + first),
        )
        for index, (first, end) in enumerate(pairwise(bounds))
    }


def _select(whole: Request, rows: slice) -> Request:
    limit = whole.max_tokens
    part = replace(
        whole,
        prompts=whole.prompts[rows],
        images=whole.images and whole.images[rows],
        completions=whole.completions and whole.completions[rows],
        max_tokens=limit if isinstance(limit, int) else limit[rows],
    )
    return part if part.has_chat else replace(part, tools=None, chat_template_kwargs={})
