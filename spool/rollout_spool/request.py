"""The request record, its limits and its validation. Each option is declared here, once."""

import difflib
import hashlib
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollout_spool import strict_json
from rollout_spool.errors import RequestError

MAX_BYTES = 64 * 2**20
MAX_SEQUENCES = 65_536
MIN_TEMPERATURE = 0.01  # vLLM would silently raise a smaller one to this

_MAX_ITEMS = {"prompts": MAX_SEQUENCES}
_ID = re.compile(r"\w[\w.=@+-]{0,159}", re.ASCII)
_OTHER_APIS = {
    "n": "n_samples_per_prompt",
    "num_generations": "n_samples_per_prompt",
    "num_return_sequences": "n_samples_per_prompt",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "messages": "prompts",
    "model": "weights_dir",
}

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Prompt = str | list[TokenId | dict[str, Any]]


class Sampling(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True):
    """The options that an engine applies to each sequence."""

    temperature: Annotated[
        float, Meta(ge=0, le=2, description="Divides the logits. 0 is greedy.")
    ] = 1.0
    top_p: Annotated[
        float, Meta(gt=0, le=1, description="Keep the likeliest tokens that reach this mass.")
    ] = 1.0


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Places a request within a batch that was split over several workers."""

    batch: str
    first_prompt: Annotated[int, Meta(ge=0, lt=2**31)]


class Request(Sampling, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A file in requests/. Its id is the file's stem."""

    weights_dir: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=4096,
            description="A checkpoint folder, absolute or relative to the spool; or a Hub id.",
        ),
    ]
    prompts: Annotated[
        list[Prompt], Meta(min_length=1, description="Each is text, token ids or chat messages.")
    ]
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31, description="The most tokens in a sample.")]
    n_samples_per_prompt: Annotated[int, Meta(ge=1, description="Samples for each prompt.")] = 1
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        Meta(description="Seeds all samples. Without it one is drawn, and reported."),
    ] = None
    priority: Annotated[
        int, Meta(ge=-1000, le=1000, description="Waiting requests are taken highest first.")
    ] = 0
    deadline_s: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="Give up this many seconds after the request was written."),
    ] = None
    follow: Annotated[
        bool, Meta(description="Move on to newer published weights of the run, even mid-sample.")
    ] = False
    weights_id: Annotated[
        str | None, Meta(description="Serve only this state of the weights. The client sets it.")
    ] = None
    part: Annotated[
        Part | None, Meta(description="Set by the client on each part of a split batch.")
    ] = None

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.n_samples_per_prompt

    @property
    def first_prompt(self) -> int:
        return self.part.first_prompt if self.part else 0


def check_id(request_id: str) -> str:
    if not isinstance(request_id, str) or not _ID.fullmatch(request_id):
        raise RequestError(
            f"{request_id!r} cannot be a request id: use up to 160 letters, digits and _.=@+-, "
            "starting with a letter, a digit or _"
        )
    return request_id


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RequestError(f"the request is larger than the limit of {MAX_BYTES:,} bytes; split it")


def digest(data: bytes) -> str:
    """Ties a result to the exact file that asked for it."""
    return hashlib.sha256(data).hexdigest()[:32]


def parse(data: bytes) -> Request:
    return validate(decode(data))


def decode(data: bytes) -> Any:
    check_size(len(data))
    return strict_json.decode(data, _MAX_ITEMS)


def check_limits(data: bytes) -> None:
    """The checks of `decode`, for a request that has just been encoded."""
    check_size(len(data))
    strict_json.scan(data, _MAX_ITEMS)


def validate(fields: Any) -> Request:
    if isinstance(fields, dict):
        for name in fields:
            if name not in Request.__struct_fields__:
                hint = suggest(_OTHER_APIS.get(name) or name, Request.__struct_fields__)
                raise RequestError(f"unknown field {name[:80]!r}; {hint}")
    try:
        request = msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    if request.sequences > MAX_SEQUENCES:
        raise RequestError(
            f"`prompts` times `n_samples_per_prompt` is {request.sequences:,} sequences, over the "
            f"limit of {MAX_SEQUENCES:,}; split the request"
        )
    if 0 < request.temperature < MIN_TEMPERATURE:
        raise RequestError(f"`temperature` must be 0 (greedy) or at least {MIN_TEMPERATURE}")
    if "\0" in request.weights_dir:
        raise RequestError("`weights_dir` holds a NUL character")
    for index, prompt in enumerate(request.prompts):
        _check_prompt(index, prompt)
    return request


def suggest(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(name[:80], names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"


def _check_prompt(index: int, prompt: Prompt) -> None:
    if not prompt:
        raise RequestError(f"prompt {index} is empty")
    if isinstance(prompt, str) or set(map(type, prompt)) == {int}:
        return
    if not all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in prompt):
        raise RequestError(
            f"prompt {index} must be all token ids, or all chat messages that have a `role`"
        )
