"""The record that ends a request: a result or an error. Readers ignore fields they don't know."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from rollout_spool.checkpoints.history import History, Origin
from rollout_spool.errors import RolloutError, encodable
from rollout_spool.records.request import Request

MAX_LOGPROB = 1e-4  # above zero by rounding alone

FinishReason = Literal["stop", "length"]
# The decoder checks these bounds far faster than a loop could. JSON has no NaN or infinity.
_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_Logprob = Annotated[float, msgspec.Meta(le=MAX_LOGPROB)]

# The fields of a result that are indexed [prompt][sample].
COLUMNS = (
    "completions",
    "logprobs",
    "texts",
    "finish_reasons",
    "stop_reasons",
    "top_logprobs",
    "kept_token_ids",
    "routed_experts",
    "weight_spans",
)


# A provenance has `<name>_seconds` for each of these.
TIMES = ("wall", "queue", "load", "restart", "swap", "draw")


def result_columns(request: Request) -> list[str]:
    """Those of the `COLUMNS` that this request's result has."""
    optional = {
        "texts": request.return_text,
        "top_logprobs": request.top_logprobs,
        "kept_token_ids": request.return_kept_ids,
        "routed_experts": request.return_routed_experts,
        "weight_spans": request.follow,
    }
    return [name for name in COLUMNS if optional.get(name, True)]


class Extras(msgspec.Struct, kw_only=True):
    prompt_token_ids: list[list[int]] = []
    prompt_images: list[list[str]] = []  # for each prompt, if any has one: `images` for a next turn
    images_dir: str | None = None  # where those are stored; the client sets it
    traceback_tail: str | None = None
    template_arguments: dict[str, Any] = {}  # the request's `chat_template_kwargs` and `tools`
    echo_ids: bool = True  # without it, a prompt that came as ids may be empty here


class Span(msgspec.Struct, frozen=True, omit_defaults=True):
    """The tokens `start` to `end`, exclusive, of a sample came from these weights."""

    start: int
    end: int
    weights_version: int
    weights_id: str
    step: int | None = None
    abandoned: bool = False  # whether they are off the run's surviving line; the client sets it

    @property
    def origin(self) -> Origin:
        return Origin(self.weights_id, self.step, self.weights_version)


class Provenance(msgspec.Struct, kw_only=True):
    """Who computed a run of prompts, how, and where the time went, on every worker that had it."""

    worker_id: str
    host: str
    version: str
    engine: str | None = None
    engine_version: str | None = None
    engine_pid: int | None = None
    dtype: str | None = None
    quantization: str | None = None  # of the checkpoint, or what the engine made of it
    hf_overrides: dict[str, Any] = {}  # what the worker changed in the weights' config
    attempt: int = 1  # how often an engine has begun on it, on any worker
    earlier_workers: list[str] = []  # others that drew some of its tokens
    first_prompt: int = 0
    # From the request's writing to its last token. The five after it add up to it. A worker of an
    # earlier release leaves it None, and its times cover only a part.
    wall_seconds: float | None = None
    queue_seconds: float = 0.0
    load_seconds: float = 0.0  # waiting for weights
    restart_seconds: float = 0.0  # waiting for a new engine, or for a lost worker to be noticed
    swap_seconds: float = 0.0  # how long the engine stood still for loads while it ran
    draw_seconds: float = 0.0
    restart_cause: str | None = None  # of the last


class Result(msgspec.Struct, kw_only=True, dict=True):
    """Rollouts, indexed [prompt][sample][token]. With `arrays`, numpy holds the last axis."""

    request_id: str
    request_digest: str | None = None
    error: str | None = None
    error_code: str | None = None
    weights_dir: str | None = None
    weights_id: str | None = None
    weights_version: int | None = None
    step: int | None = None  # of those weights, if they were published with one
    abandoned: bool = False  # whether any token is off the surviving line; the client sets it
    witness_gap: float | None = None
    seed: int | None = None
    logprob_convention: str | None = None
    n_samples_per_prompt: int = 0
    engine_reloaded: bool = False
    generate_seconds: float = 0.0
    provenance: list[Provenance] = []  # one for each part of a split batch
    completions: list[list[list[_TokenId]]] = []
    logprobs: list[list[list[_Logprob]]] = []
    texts: list[list[str]] | None = []  # None without `return_text`
    finish_reasons: list[list[FinishReason]] = []
    stop_reasons: list[list[int | str | None]] = []  # the token id or the stop string
    top_logprobs: list[list[list[list[tuple[int, float]]]]] | None = None  # (id, logprob) pairs
    kept_token_ids: list[list[list[list[int]]]] | None = None
    routed_experts: list[list[Any]] | None = None  # arrays of (prompt + completion - 1, layers, k)
    skipped_prompts: list[int] = []  # their rows are empty
    metadata: dict[str, Any] | None = None
    weight_spans: list[list[list[Span]]] | None = None  # if the request follows its run
    keep_kv: bool = False  # whether its samples kept their keys and values over swaps
    extras: Extras = msgspec.field(default_factory=Extras)

    @cached_property
    def history(self) -> History | None:
        """Of its run, when it was collected. The client sets it, and no record holds it."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle keeps `history` too."""
        return *super().__reduce__(), vars(self)

    @property
    def origin(self) -> Origin:
        return Origin(self.weights_id, self.step, self.weights_version)

    @property
    def prompt_token_ids(self) -> list[list[int]]:
        return self.extras.prompt_token_ids

    @property
    def oldest_version(self) -> int | None:
        """The oldest published version that any token came from."""
        firsts = (spans[0] for row in self.weight_spans or [] for spans in row if spans)
        return min((span.weights_version for span in firsts), default=self.weights_version)

    @property
    def oldest_step(self) -> int | None:
        """The oldest step that any token came from."""
        return min((span.step for span in self.sources() if span.step is not None), default=None)

    def spans(self, prompt: int, sample: int) -> list[Span]:
        """Where a sample's tokens came from, with or without `follow`. Empty if not published."""
        if self.weight_spans is not None:
            return self.weight_spans[prompt][sample]
        if self.weights_version is None or self.weights_id is None:
            return []
        end = len(self.completions[prompt][sample])
        return [Span(0, end, self.weights_version, self.weights_id, self.step, self.abandoned)]

    def sources(self) -> Iterator[Span]:
        """The `spans` of every sample."""
        for prompt, row in enumerate(self.completions):
            for sample in range(len(row)):
                yield from self.spans(prompt, sample)


def error_record(request_id: str, request_digest: str | None, error: RolloutError) -> Result:
    return Result(
        request_id=request_id,
        request_digest=request_digest,
        error=encodable(error.message),
        error_code=error.code,
        extras=Extras(traceback_tail=error.detail and encodable(error.detail)),
    )
