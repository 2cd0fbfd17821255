"""What one line of the input asks for, whichever form it came in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout_client.jsonl_batch.input_file import Line
from rollout_spool.errors import RolloutError
from rollout_spool.records.result import Result

Columns = dict[str, Any]
TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")


@dataclass(frozen=True, slots=True)
class Row:
    line: Line
    prompt: Any
    max_tokens: int
    options: dict[str, Any]  # the rest of its request
    own_seed: bool
    answered: Callable[[Result, int], Columns]  # its output, given its place in a result
    failed: Callable[[RolloutError], Columns]

    @property
    def samples(self) -> int:
        return int(self.options.get("n_samples_per_prompt", 1))


@dataclass(frozen=True)
class BadRow:
    """A row that cannot even be asked for."""

    line: Line
    columns: Columns  # its output


def for_text(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in TEMPLATE_OPTIONS}


def joined(carried: Columns, ours: Columns) -> Columns:
    """A carried column that has the name of one of ours gets `input_` before it."""
    columns = {}
    for name, value in carried.items():
        if name in ours:
            while name in ours or name in carried or name in columns:
                name = f"input_{name}"
        columns[name] = value
    return columns | ours
