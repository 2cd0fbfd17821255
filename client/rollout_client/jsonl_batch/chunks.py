"""Rows as requests. A request's id names its rows, so the spool itself says what is under way."""

import re
from typing import Any, NamedTuple

from rollout_client.client import RolloutClient
from rollout_client.core.durable import DurableRequests
from rollout_client.jsonl_batch.row import Row
from rollout_spool.fs.layout import Spool

# Rows wait for the slowest in their request, and a request has a fixed cost. So short rows go
# together and long ones alone.
_MOST_SEQUENCES = 64
_MOST_TOKENS = 8192
_MOST_CHARACTERS = 2**20


class Chunk:
    """Consecutive rows with the same options."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows: list[Row] = []
        self.sequences = self.tokens = self.characters = 0
        for row in rows:
            self.add(row)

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
        return [Chunk(self.rows[:middle]), Chunk(self.rows[middle:])]

    def label(self, batch_id: str) -> "ChunkLabel":
        return ChunkLabel(batch_id, self.rows[0].line.index, len(self.rows))

    def fields(self, batch_id: str) -> dict[str, Any]:
        """As a part of the whole file, so that a row's seed does not depend on its neighbours."""
        first = self.rows[0]
        limits = [row.max_tokens for row in self.rows]
        place = 0 if first.own_seed else first.line.index
        return first.options | {
            "prompts": [row.prompt for row in self.rows],
            "max_tokens": limits if len(set(limits)) > 1 else limits[0],
            # An error is written beside its row, where the row's number would only confuse.
            "part": {"batch": batch_id, "first_prompt": place, "numbered": False},
        }


class ChunkLabel(NamedTuple):
    batch_id: str
    first: int  # the index of its first row
    rows: int

    @property
    def stem(self) -> str:
        return f"batch-{self.batch_id}-{self.first}+{self.rows}"

    @property
    def work(self) -> tuple[int, int]:
        return self.first, self.rows


def requests_of(client: RolloutClient, batch_id: str) -> DurableRequests[ChunkLabel]:
    pattern = re.compile(rf"batch-{batch_id}-(\d+)\+(\d+)(\.\w+)?")  # stored ids may lack a nonce

    def parse(request_id: str) -> ChunkLabel | None:
        match = pattern.fullmatch(request_id)
        return match and ChunkLabel(batch_id, int(match[1]), int(match[2]))

    return DurableRequests(Spool(client.spool, create=False), client._waiter, parse)
