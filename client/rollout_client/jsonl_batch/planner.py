"""From the input's lines to the requests that are still needed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rollout_client.core.build_request import is_chat
from rollout_client.jsonl_batch.chunks import Chunk
from rollout_client.jsonl_batch.input_file import InputFile, Line
from rollout_client.jsonl_batch.openai_form import OpenAIForm, is_call
from rollout_client.jsonl_batch.output_file import OutputFile
from rollout_client.jsonl_batch.plain_form import PlainForm
from rollout_client.jsonl_batch.row import BadRow, Row
from rollout_spool.errors import RequestError


@dataclass(frozen=True)
class Planner:
    source: InputFile
    output: OutputFile
    plain: PlainForm
    openai: OpenAIForm

    def steps(self, under_way: dict[int, int]) -> Iterator[Chunk | BadRow]:
        """`under_way` has the count of rows in each request of an earlier run, by its first."""
        chunk, lines = None, self.source.lines()
        for line in lines:
            if count := under_way.get(line.index):
                read = [self._read(each) for each in (line, *itertools.islice(lines, count - 1))]
                rows = [row for row in read if isinstance(row, Row)]
                if len(rows) == count:
                    yield Chunk(rows)
                else:  # the release that queued these rows could read one that we can't
                    yield from (Chunk([r]) if isinstance(r, Row) else r for r in read)
            elif self.output.has(line.number):
                continue
            elif isinstance(row := self._read(line), BadRow):
                yield row
            elif chunk and chunk.takes(row):
                chunk.add(row)
            else:
                if chunk:
                    yield chunk
                chunk = Chunk([row])
        if chunk:
            yield chunk

    def begins_with_chat(self) -> bool:
        row = self.source.first and self._read(self.source.first)
        return isinstance(row, Row) and is_chat(row.prompt)

    def _read(self, line: Line) -> Row | BadRow:
        try:
            columns = line.columns()
        except RequestError as error:
            return BadRow(line, self.plain.failed({}, error))
        return (self.openai if is_call(columns) else self.plain).read(line, columns)
