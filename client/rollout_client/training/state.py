"""The plain JSON that a trainer's checkpoint keeps of a stream."""

import itertools
import logging
from typing import Any

import msgspec

from rollout_client.core.digests import fingerprint
from rollout_spool.checkpoints.history import Point
from rollout_spool.errors import RequestError

log = logging.getLogger(__name__)

_FIXED = "name", "run"
# A change to one of these leaves every sample and turn as usable as it was.
_DRAW_THE_SAME = {
    *("groups_per_step", "max_staleness", "in_order", "priority", "deadline_s", "reward"),
    *("group_size", "min_group_size", "retries", "rollout_timeout_s"),
}


class SavedSource(msgspec.Struct):
    """A source of tasks that has a state of its own. `sources.snapshot` makes the texts."""

    identity: str
    state: str
    tasks: dict[str, str]  # by index: those that are open, and one that has been used
    has_ended: bool


class StreamOpening(msgspec.Struct, frozen=True, array_like=True):
    """One `with` block of a stream. It tells that block's record from that of another branch."""

    first_take: int
    opened_at: float


class StreamState(msgspec.Struct, kw_only=True):
    """A field has a default only if its lack can skip no task."""

    format_version: int
    settings: dict[str, Any]
    seed: int
    step: int | None  # of the last take
    stride: int
    length: int | None  # of the prompts, if they have one
    read: int  # how many prompts have been read
    digest: str  # of the prompts that have been read
    open: dict[str, str]  # the hash of each that has been read and not used, by its index
    line: list[Point] | None = None  # the trainer's recent weights. Format 1 lacks them
    basis: dict[str, Any] | None = None  # earlier settings that draw the same, if these are newer
    dropped: int = 0
    failed: int = 0
    source: SavedSource | None = None  # without it, a restart runs the source forward
    takes: int = 0
    openings: list[StreamOpening] = []  # those that led to this state

    @property
    def drawn_with(self) -> dict[str, Any]:
        """What the ids of requests and journals are made from."""
        return self.settings if self.basis is None else self.basis


def new_state(settings: dict[str, Any], seed: int) -> StreamState:
    return StreamState(
        format_version=2,
        settings=settings,
        seed=seed,
        step=None,
        stride=1,
        length=None,
        read=0,
        digest="",
        open={},
        line=[],
    )


def read_state(given: Any, settings: dict[str, Any]) -> StreamState:
    try:
        state = msgspec.convert(given, StreamState)
        if state.format_version not in (1, 2):
            raise ValueError("it is from a later release")
        is_whole = state.stride > 0 and (state.format_version == 1 or state.line is not None)
        is_whole &= state.source is None or state.open.keys() <= state.source.tasks.keys()
        if not (is_whole and all(0 <= int(index) < state.read for index in state.open)):
            raise ValueError("it is damaged")
    except ValueError as error:
        raise RequestError(f"`state` is not what `state_dict()` gave: {error}") from None
    return _with_settings(state, settings)


def _with_settings(state: StreamState, settings: dict[str, Any]) -> StreamState:
    changes = {}
    for name in sorted(settings.keys() | state.settings.keys()):
        then, now = state.settings.get(name), settings.get(name)
        if then != label(now) and not _is_set_in_any_order(now, then):
            changes[name] = (
                f"`{name}` was {then!r} when `state` was saved, and is {label(now)!r} now"
            )
    for name in changes.keys() & _FIXED:
        raise RequestError(f"{changes[name]}; give the same, or start again without `state`")
    if not changes:
        return state
    draws_the_same = changes.keys() <= _DRAW_THE_SAME
    fate = "is kept" if draws_the_same else "is drawn again"
    log.warning("%s. What is under way %s", "; ".join(changes.values()), fate)
    return msgspec.structs.replace(
        state,
        settings={name: label(value) for name, value in settings.items()},
        basis=state.drawn_with if draws_the_same else None,
        seed=state.seed if settings.get("seed") is None else int(settings["seed"]),
    )


def label(value: Any) -> Any:
    """What a state keeps of an option."""
    return value if type(value) in (bool, int, float, str, type(None)) else fingerprint(value)


def _is_set_in_any_order(value: Any, hashed: Any) -> bool:
    """Format 1 hashed a set in the order that its process had."""
    if not isinstance(value, set | frozenset) or len(value) > 8:
        return False
    return any(fingerprint(order) == hashed for order in itertools.permutations(value))
