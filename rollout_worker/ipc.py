"""What the supervisor and the engine process say to each other, over a pair of pipes."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

import rollout_spool
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import RolloutError, describe, encodable, error_for, traceback_tail
from rollout_spool.records.array_record import Tensor
from rollout_spool.records.result import FinishReason, Span
from rollout_worker.faults import Fault, fault_of

PACKAGES = [Path(rollout_spool.__file__).parent, Path(__file__).parent]
PROBE_ID = -1  # the attempt id of the witness's sequence


def code_digest() -> str:
    """Both processes run these packages. Unequal digests mean an upgrade under a live worker."""
    state = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted(package.resolve().rglob("*.py")):
            state.update(path.read_bytes())
    return state.hexdigest()


class Failure(msgspec.Struct):
    code: str
    message: str
    detail: str | None
    fault: Fault = Fault.UNSURE  # if it came of loading weights

    @classmethod
    def of(cls, error: BaseException, code: str) -> "Failure":
        """`code` is for an error that has none of its own."""
        if isinstance(error, RolloutError):
            code = error.code
        message, detail = encodable(describe(error)), encodable(traceback_tail(error))
        return cls(code, message, detail, fault_of(error))

    def error(self) -> RolloutError:
        return error_for(self.code, self.message, self.detail)


class _Message(msgspec.Struct, tag=True):
    pass


class SwapSetUp(msgspec.Struct):
    """An `UnprovedSwap`, as verdicts are filed."""

    key: str  # a hash of all that could change the verdict
    card: str
    parts: list[str]
    known_fault: str | None


class Trial(_Message):
    """What an engine computed once it had been swapped from noise. It must now be ended."""

    set_up: SwapSetUp | None
    weights_id: str
    on_noise: list[float]  # the logprobs of the first prompt, before the swap
    fault: str | None = None  # if the swap itself raised
    tokens: list[list[int]] = []
    decoded: list[float] = []
    scored: list[list[float]] = []  # the texts, and then any that follows an image


class Load(_Message):
    """Sequences that are running go on with the new weights."""

    weights: Weights
    slot: int | None = None  # the others stay as they are; None replaces them all, with slot 0
    checked: str | None = None  # the `Loaded.checked` of the worker's previous load
    proved: str | None = None  # the key of a set-up that may swap in place
    # The two halves of a proof, each for a new engine: answer with a `Trial`; judge one.
    on_noise: bool = False
    trial: Trial | None = None


class Prefetch(_Message):
    """These weights are likely to be next."""

    weights: Weights


class Add(_Message):
    attempt_id: int
    request: bytes  # as JSON, since MessagePack cannot hold every number that JSON can
    seeds: dict[int, int]  # of the samples still to draw, by their place in the request
    drawn: dict[int, list[int]]  # the tokens that some of those have already
    images_folder: str | None = None  # where the request's images are stored, if it has any
    slot: int = 0


class Stop(_Message):
    """Send what the attempt has drawn, drop it, and answer `Stopped`."""

    attempt_id: int


class Abort(_Message):
    attempt_id: int


class Sleep(_Message):
    pass


class Wake(_Message):
    pass


Command = Load | Prefetch | Add | Stop | Abort | Sleep | Wake


class Ready(_Message):
    engine: str
    version: str
    reason: str
    stack: dict[str, Any]
    unsupported: dict[str, str]


class Loaded(_Message):
    weights_id: str
    dtype: str
    seconds: float
    witness_gap: float | None
    max_sequences: int | None
    max_model_len: int | None = None
    max_adapters: int = 0
    paused_seconds: float = 0.0  # the part of `seconds` in which the engine made no step
    quantization: str | None = None
    swapped: bool = False  # whether this process has ever replaced one whole model with another
    checked: str | None = None  # the signature of the last model whose decoding passed its check


class LoadRefused(_Message):
    """The checkpoint failed inspection. The weights loaded before are untouched."""

    failure: Failure
    slot_lost: bool = False  # or it failed in its slot, which is empty now, and its attempts gone


class CannotShare(_Message):
    """The weights cannot go beside the others. Nothing has changed."""

    reason: str


class NeedsRestart(_Message):
    reason: str


class NeedsProof(_Message):
    """The load would be a swap in a set-up that is not known to be proved. Nothing has changed."""

    set_up: SwapSetUp


class Judged(_Message):
    """The verdict on a `Trial`. It comes before `Loaded`."""

    set_up: SwapSetUp
    passed: bool
    detail: str


class Accepted(_Message):
    attempt_id: int
    prompt_token_ids: list[list[int] | None]  # None for a prompt that came as those very ids
    skipped: list[int]
    resumable: bool  # whether its unfinished samples will be sent too


class Rejected(_Message):
    attempt_id: int
    failure: Failure


class Stopped(_Message):
    attempt_id: int


class Output(msgspec.Struct, array_like=True):
    """A sample's tokens from `start` on. With a `finish_reason`, they are its last."""

    attempt_id: int
    index: int
    start: int
    token_ids: list[int]
    logprobs: list[float]
    top: list[list[tuple[int, float]]] | None = None
    kept_ids: list[list[int]] | None = None
    spans: list[Span] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    text: str | list[int] | None = None  # all of its ids, until the event writer has decoded them
    routed_experts: Tensor | None = None  # of the whole sequence


class Work(msgspec.Struct, array_like=True):
    """What the engine did in a short while."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    sequence_seconds: float = 0.0  # each step's time, multiplied by the sequences that it held
    drafted: int = 0
    accepted: int = 0
    occupancy: tuple[int, int, float] | None = None  # at its end; see `Engine.occupancy`


class Stepped(_Message):
    outputs: list[Output]
    work: Work | None = None


class Died(_Message):
    """The engine's last words, or the supervisor's account of its end."""

    failure: Failure


class Slept(_Message):
    in_place: bool  # if not, the process must end for its memory to be freed


class Woke(_Message):
    pass


Event = (
    Ready
    | Loaded
    | Slept
    | Woke
    | LoadRefused
    | CannotShare
    | NeedsRestart
    | NeedsProof
    | Trial
    | Judged
    | Accepted
    | Rejected
    | Stopped
    | Stepped
    | Died
)

_LENGTH = struct.Struct("<Q")


_decode_event = msgspec.msgpack.Decoder(Event).decode


def frame(message: _Message) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(data)) + data


def take_events(received: bytearray) -> list[Event]:
    """Remove the whole frames from the front of `received`."""
    events = []
    while len(received) >= _LENGTH.size:
        if len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
            break
        events.append(_decode_event(received[_LENGTH.size : end]))
        del received[:end]
    return events


def receive_commands(pipe: BinaryIO) -> Iterator[Command]:
    """Until the supervisor is gone."""
    decoder = msgspec.msgpack.Decoder(Command)
    while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(data := pipe.read(length)) < length:
            return
        yield decoder.decode(data)
