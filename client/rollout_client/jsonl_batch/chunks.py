"""Rows as requests. A request's id names its rows, so the spool itself says what is under way."""

import re
from dataclasses import dataclass, field
from typing import Any

from rollout_client.jsonl_batch.row import Row
from rollout_spool.fs.layout import Spool

# Rows wait for the slowest in their request, and a request has a fixed cost. So short rows go
# together and long ones alone.
_MOST_SEQUENCES = 64
_MOST_TOKENS = 8192
_MOST_CHARACTERS = 2**20


@dataclass(eq=False)
class Chunk:
    """Consecutive rows with the same options."""

    rows: list[Row] = field(default_factory=list)
    inherited: bool = False  # an earlier run submitted it
    sequences: int = 0
    tokens: int = 0
    characters: int = 0

    @classmethod
    def of(cls, rows: list[Row], *, inherited: bool = False) -> "Chunk":
        chunk = cls(inherited=inherited)
        for row in rows:
            chunk.add(row)
        return chunk

    def takes(self, row: Row) -> bool:
        last = self.rows[-1]
        return (
            row.line.index == last.line.index + 1
            # `==` ignores the order of keys, which a schema and a chat template go by.
            and (row.options is last.options or repr(row.options) == repr(last.options))
            and not (row.own_seed or last.own_seed)
            and self.sequences + row.samples <= _MOST_SEQUENCES
            and self.tokens + row.samples * row.max_tokens <= _MOST_TOKENS
            and self.characters + len(row.line.text) <= _MOST_CHARACTERS
        )

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.sequences += row.samples
        self.tokens += row.samples * row.max_tokens
        self.characters += len(row.line.text)

    def halves(self) -> list["Chunk"]:
        middle = len(self.rows) // 2
        return [Chunk.of(self.rows[:middle]), Chunk.of(self.rows[middle:])]

    def request_id(self, batch_id: str) -> str:
        return request_id(batch_id, self.rows[0].line.index, len(self.rows))

    def fields(self, batch_id: str) -> dict[str, Any]:
        """As a part of the whole file, so that a row's seed does not depend on its neighbours."""
        first = self.rows[0]
        limits = [row.max_tokens for row in self.rows]
        return first.options | {
            "prompts": [row.prompt for row in self.rows],
            "max_tokens": limits if len(set(limits)) > 1 else limits[0],
            "part": {"batch": batch_id, "first_prompt": 0 if first.own_seed else first.line.index},
        }


def request_id(batch_id: str, first: int, count: int) -> str:
    return f"batch-{batch_id}-{first}+{count}"


def left_in(spool: Spool, batch_id: str) -> set[tuple[int, int]]:
    """The first row and the count of each of this batch's requests.

    Each has a ticket from before it is queued until just before its record is removed.
    """
    pattern = re.compile(rf"batch-{batch_id}-(\d+)\+(\d+)")
    found = map(pattern.fullmatch, spool.ids(spool.tickets.names() + spool.results.names()))
    return {(int(match[1]), int(match[2])) for match in found if match}
