"""A request as sequences for an engine: tokenized, checked against the model, and bounded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rollout_spool.errors import RequestError, describe
from rollout_spool.request import Request
from rollout_worker.engines.base import Sequence
from rollout_worker.model import Model


@dataclass
class Expansion:
    prompts: list[list[int]]
    skipped: list[int]  # prompts that are too long
    sequences: dict[int, Sequence]  # by their place in the request


def expand(
    request: Request, seeds: list[int], model: Model, context: int, ids: Iterator[int]
) -> Expansion:
    _check_ids("`stop_token_ids`", request.stop_token_ids, model)
    _check_ids("`logit_bias`", list(request.logit_bias), model)
    stop_ids = frozenset(request.stop_token_ids) | (
        frozenset() if request.ignore_eos else model.eos_ids
    )
    find_stop = _stop_finder(request, model) if request.stop else None
    expansion = Expansion([], [], {})
    for local, limit in enumerate(request.token_limits):
        name = f"prompt {request.first_prompt + local}"
        expansion.prompts.append(prompt := _encode(request, local, name, model))
        given = request.completions[local] if request.completions else []
        for completion in given:
            _check_ids(f"a completion of {name}", completion, model)
        length = len(prompt) + max(map(len, given), default=0)
        if length >= context and request.skip_long_prompts:
            expansion.skipped.append(local)
            continue
        if length >= context:
            raise RequestError(
                f"{name} has {length} tokens{' with its completion' * bool(given)}, and the "
                f"context of {context} must hold it and at least one more",
                "prompt_too_long",
            )
        for sample in range(request.n_samples_per_prompt):
            place = local * request.n_samples_per_prompt + sample
            expansion.sequences[place] = Sequence(
                id=next(ids),
                prompt=prompt + given[sample] if given else prompt,
                max_tokens=min(limit, context - length),
                stop_ids=stop_ids,
                seed=seeds[place],
                sampling=request,
                score_from=len(prompt) if given else None,
                find_stop=find_stop,
            )
    return expansion


def _encode(request: Request, local: int, name: str, model: Model) -> list[int]:
    template = {**request.chat_template_kwargs, "tools": request.tools}
    try:
        token_ids = model.encode(request.prompts[local], template)
    except Exception as error:
        raise RequestError(f"cannot tokenize {name}: {describe(error)}") from error
    if not token_ids:
        raise RequestError(f"{name} has no tokens")
    _check_ids(name, token_ids, model)
    return token_ids


def _check_ids(name: str, token_ids: list[int], model: Model) -> None:
    if token_ids and max(token_ids) >= model.vocab_size:
        raise RequestError(
            f"{name} has the token id {max(token_ids)}, past the vocabulary of {model.vocab_size}"
        )


def _stop_finder(request: Request, model: Model) -> Callable[[list[int]], str | None]:
    # A token is at least a byte. The few more let the window's first tokens decode as they would
    # in the whole text.
    window = max(len(stop.encode()) for stop in request.stop) + 4

    def find_stop(token_ids: list[int]) -> str | None:
        if len(token_ids) <= request.min_tokens:
            return None
        tail = token_ids[-window:]
        text = model.decode(tail, True)
        for stop in request.stop:
            if stop in text and text.count(stop) > model.decode(tail[:-1], True).count(stop):
                return stop
        return None

    return find_stop
