"""A line of the record, for one sample or rollout.

`datasets` and DuckDB take each column's type from the first lines that they read. So what may
differ in shape is JSON inside a string, and only `reward` is ever null.
"""

import dataclasses
import datetime
import enum
import math
import numbers
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rollout_client.rollouts.finished import FinishedRollout
from rollout_client.rollouts.transcript import said
from rollout_client.training.groups import Made
from rollout_client.training.position import Task
from rollout_spool.checkpoints.history import Origin
from rollout_spool.errors import RolloutError, encodable
from rollout_spool.records.result import Result

NO_STEP = -1

_LONGEST_ARRAY, _LONGEST_DATA_URL, _DEEPEST = 4096, 256, 32

Status = Literal["used", "dropped", "failed"]


class Heading(msgspec.Struct, kw_only=True, frozen=True):
    """What all lines of a file share."""

    kind: Literal["step", "evaluation"]
    name: str
    step: int
    take: int = 0  # how many came before it in the run
    run: str
    weights_step: int  # one behind `step` while that is being published in the background
    weights_id: str
    opened_at: float  # when the stream or the evaluation began, in this process
    time: float
    wait_s: float


class RecordLine(msgspec.Struct, kw_only=True, frozen=True):
    """Until it is encoded, the last four fields hold data, and not JSON."""

    index: int
    rollout: int = 0
    status: Status = "used"
    reason: str = ""
    reward: float | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    turns: int = 0
    finish_reason: str = ""
    first_step: int = NO_STEP
    last_step: int = NO_STEP
    seconds: float = 0.0
    task: Any
    info: Any = {}
    messages: Any = []
    forks: Any = []


def lines_of(made: Made, *, dropped: bool = False) -> list[RecordLine]:
    """They share nothing with the group that a trainer could change."""
    group, task = made.group, _copy_of_task(made.group.task)
    if group.result:
        prompt = task.get("prompt") if isinstance(task, dict) else task
        unscored = [None] * len(group.result.completions[0])
        lines = [
            _of_sample(group.index, task, prompt, group.result, number, reward)
            for number, reward in enumerate(group.rewards or unscored)
        ]
    else:
        lines = [_of_rollout(group.index, task, rollout) for rollout in group.rollouts]
    if dropped:
        lines = [replace(line, status="dropped", reason="`keep_if` said no") for line in lines]
    return lines + [_of_error(group.index, task, *each) for each in sorted(made.errors.items())]


def line_of_failure(task: Task, error: RolloutError) -> RecordLine:
    return _of_error(task.index, _copy_of_task(task.item), 0, error)


def encode(heading: Heading, line: RecordLine) -> bytes:
    fields = plain(msgspec.structs.asdict(heading) | msgspec.structs.asdict(line))
    for name in "task", "info", "messages", "forks":
        fields[name] = msgspec.json.encode(fields[name]).decode()
    return msgspec.json.encode(fields) + b"\n"


def plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A copy as JSON, with a few words in the place of an image, or of anything that is no data."""
    if isinstance(value, str):
        if len(value) > _LONGEST_DATA_URL and value.startswith("data:image/"):
            return f"<image of {len(value) * 3 // 4:,} bytes>"
        return str(value) if value.isascii() else encodable(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if hasattr(value, "getbands"):  # a PIL image
        return f"<image of {value.width} x {value.height}>"
    if hasattr(value, "tolist") and hasattr(value, "shape"):  # numpy and torch
        if math.prod(value.shape) > _LONGEST_ARRAY:
            return f"<array of shape {tuple(value.shape)}>"
        return plain(value.tolist(), within)
    if id(value) not in within and len(within := (*within, id(value))) < _DEEPEST:
        if isinstance(value, Mapping):
            return {plain(str(key)): plain(item, within) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [item if type(item) is int else plain(item, within) for item in value]
        if dataclasses.is_dataclass(value):
            names = (field.name for field in dataclasses.fields(value) if field.repr)
            return {name: plain(getattr(value, name, None), within) for name in names}
    if isinstance(value, os.PathLike | numbers.Number | datetime.date | uuid.UUID | enum.Enum):
        return plain(str(value))
    return f"<{type(value).__name__}>"


def _copy_of_task(task: Any) -> Any:
    """A task of the user's own class is given by its attributes."""
    is_data = isinstance(task, str | list | tuple | Mapping) or hasattr(task, "tolist")
    return plain(task if is_data else getattr(task, "__dict__", task))


def _of_sample(
    index: int, task: Any, prompt: Any, result: Result, number: int, reward: float | None
) -> RecordLine:
    tokens = result.completions[0][number]
    reply = said("assistant", result.texts[0][number] if result.texts else None, tokens)
    if not (isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)):
        prompt = [said("user", prompt if isinstance(prompt, str) else None, prompt or ())]
    first, last = _steps([span.origin for span in result.spans(0, number)] or [result.origin])
    return RecordLine(
        index=index,
        rollout=number,
        reward=None if reward is None else float(reward),
        tokens=len(tokens),
        prompt_tokens=len(result.prompt_token_ids[0]),
        turns=1,
        finish_reason=result.finish_reasons[0][number],
        first_step=first,
        last_step=last,
        seconds=max((part.wall_seconds or 0.0 for part in result.provenance), default=0.0),
        task=task,
        messages=[*prompt, reply],
    )


def _of_rollout(index: int, task: Any, rollout: FinishedRollout) -> RecordLine:
    turns = [turn for episode in rollout.episodes for turn in episode.turns]
    tokens = sum(turn.end - turn.start for turn in turns)
    first, last = _steps(rollout.origins)
    *forks, messages = rollout._transcripts or [[]]
    return RecordLine(
        index=index,
        rollout=rollout.index,
        reward=rollout.reward,
        tokens=tokens,
        prompt_tokens=sum(len(episode.token_ids) for episode in rollout.episodes) - tokens,
        turns=len(turns),
        finish_reason=(turns and turns[-1].finish_reason) or "",
        first_step=first,
        last_step=last,
        seconds=rollout.seconds or 0.0,
        task=task,
        info=plain(rollout.info),
        messages=messages,
        forks=forks,
    )


def _of_error(index: int, task: Any, number: int, error: RolloutError) -> RecordLine:
    reason, info = (
        f"{error.code}: {error.message}",
        {"detail": error.detail} if error.detail else {},
    )
    return RecordLine(
        index=index, rollout=number, status="failed", reason=reason, task=task, info=info
    )


def _steps(origins: Iterable[Origin]) -> tuple[int, int]:
    steps = [origin.step for origin in origins if origin.step is not None]
    return min(steps, default=NO_STEP), max(steps, default=NO_STEP)
