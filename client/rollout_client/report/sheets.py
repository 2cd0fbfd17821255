"""Reads a record. Each file becomes a sheet: its figures, its groups, and some transcripts."""

import codecs
import gzip
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollout_client.training.record.figures import figures
from rollout_client.training.record.folder import files_in
from rollout_client.training.record.lines import NO_STEP, Heading, RecordLine
from rollout_spool.errors import RequestError

TRANSCRIPT_BYTES = 40_000_000  # of the record, which shrink to about a third in the page

_PREVIEW = 160  # characters
_LEFT_OUT = "dropped", "failed"
_Object = dict[str, msgspec.Raw]
_SHAPES: dict[str, Any] = {
    "task": msgspec.Raw,
    "info": _Object,
    "messages": list[_Object],
    "forks": list[list[_Object]],
}


class _StoredLine(RecordLine, kw_only=True, frozen=True):
    task: str
    info: str
    messages: str
    forks: str

    def __post_init__(self) -> None:
        """The page parses these, where an error could name no file."""
        for name, shape in _SHAPES.items():
            try:
                msgspec.json.decode(getattr(self, name), type=shape)
            except (ValueError, msgspec.DecodeError) as error:
                raise ValueError(f"in `{name}`, {error}") from None


class Sheet(NamedTuple):
    heading: Heading
    figures: dict[str, float]
    groups: bytes  # JSON in gzip, which the page unpacks when the step is chosen


def read_sheets(folder: Path, whole_steps: Collection[int], budget: int) -> list[Sheet]:
    """A record of over `budget` bytes gives the transcripts of that many, chosen at random.

    Each file earns its share, and passes its debt on. So if a group is larger than a share, the
    steps that have one are evenly spaced.
    """
    sizes = {}
    for path in files_in(folder):
        with suppress(FileNotFoundError):  # the run goes on, and has just rolled back
            sizes[path] = path.stat().st_size
    share, credit, sheets = budget / max(1, sum(sizes.values())), 0.0, []
    for path in reversed(sizes):  # the last step first, so that it is sure of a group
        try:
            heading, groups, group_sizes = _read(path)
        except FileNotFoundError:
            continue
        credit += share * sizes[path]
        shown = set(groups) if share >= 1 or heading.step in whole_steps else set()
        for index in random.Random(path.name).sample(sorted(groups), len(groups)):
            if credit > 0:
                credit -= group_sizes[index]
                shown.add(index)
        sheets.append(_sheet(heading, groups, shown))
    return sorted(sheets, key=lambda it: (it.heading.step, it.heading.kind, it.heading.time))


def _read(path: Path) -> tuple[Heading, dict[int, list[_StoredLine]], Counter[int]]:
    heading, groups, sizes = None, defaultdict(list), Counter[int]()
    with path.open("rb") as file:
        for number, data in enumerate(file, 1):
            if not (data := data.removeprefix(codecs.BOM_UTF8)) or data.isspace():
                continue
            try:
                heading = heading or msgspec.json.decode(data, type=Heading)
                line = msgspec.json.decode(data, type=_StoredLine)
            except (ValueError, msgspec.DecodeError) as error:
                raise RequestError(f"line {number} of {path} is damaged: {error}") from None
            groups[line.index].append(line)
            sizes[line.index] += len(data)
    if heading is None:
        raise RequestError(f"{path} is empty")
    return heading, groups, sizes


def _sheet(heading: Heading, groups: dict[int, list[_StoredLine]], shown: set[int]) -> Sheet:
    rows = [_row(heading.step, groups[index], index in shown) for index in sorted(groups)]
    found = figures(heading.step, (line for lines in groups.values() for line in lines))
    found |= {status: sum(row["status"] == status for row in rows) for status in _LEFT_OUT}
    found |= {"wait_s": heading.wait_s, "listed": len(rows), "shown": len(shown)}
    return Sheet(heading, found, gzip.compress(msgspec.json.encode(rows), 4, mtime=0))


def _row(step: int, lines: list[_StoredLine], is_shown: bool) -> dict[str, Any]:
    """The rollouts that finished come first in a file, so the first line gives the status."""
    first, drawn = lines[0], [line for line in lines if line.status != "failed"]
    steps = [line.first_step for line in drawn if line.first_step != NO_STEP]
    row: dict[str, Any] = {
        "index": first.index,
        "status": first.status,
        "reason": first.reason[:_PREVIEW],
        "preview": _preview(first.task)[:_PREVIEW],
        "rewards": [line.reward for line in drawn if line.reward is not None],
        "tokens": round(statistics.fmean(line.tokens for line in drawn)) if drawn else None,
        "age": step - min(steps) if steps else None,
    }
    if is_shown:
        row["task"] = first.task
        row["rollouts"] = [msgspec.structs.replace(line, task="null") for line in lines]
    return row


def _preview(encoded: str) -> str:
    """What the task asks, if it looks like a prompt or a row with one."""
    with suppress(LookupError, TypeError, ValueError, msgspec.DecodeError):
        asked = msgspec.json.decode(encoded)
        asked = asked["prompt"] if isinstance(asked, dict) else asked
        if isinstance(asked, list):
            asked = [message["content"] for message in asked if message["role"] == "user"][-1]
        if isinstance(asked, list):
            asked = " ".join(part["text"] for part in asked if "text" in part)
        if isinstance(asked, str):
            return asked
    return encoded
