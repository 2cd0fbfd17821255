"""The input: JSONL that is read twice, first to know it and then to serve it."""

import itertools
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from rollout_spool.errors import RequestError, SetupError

_BLOCK_CHARACTERS = 2**16
_ROWS_TO_JUDGE_BY = 1000


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # as an editor shows it
    index: int  # among the lines that are not blank
    text: str

    def columns(self) -> dict[str, Any]:
        """Python's own parser, since it writes NaN into many a dataset, and keeps any integer."""
        try:
            self.text.encode()
            columns = _decoder.decode(self.text)
        except UnicodeError:
            raise RequestError("the line is not UTF-8; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise RequestError(f"the line is not JSON: {error.msg}, column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the line cannot be read: {error}") from None
        if not isinstance(columns, dict):
            raise RequestError('a row is a JSON object, as in {"id": 1, "prompt": "Hello"}')
        return columns


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise RequestError(f"the key {key[:80]!r} appears twice")
        found[key] = value
    return found


_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)


class InputFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not stat.S_ISREG(path.stat().st_mode):
            raise SetupError(f"{path} is not a regular file; save the rows to one first")
        with open(path, "rb") as start:
            encoding = json.detect_encoding(start.read(4))
        self._file = open(path, encoding=encoding, errors="surrogateescape")  # noqa: SIM115
        self._stamp = self._read_stamp()
        self.first = self._first_object()
        digest = xxhash.xxh3_128()
        self.rows = self.last_line = 0
        for line in self.lines():
            digest.update(f"{line.number} {line.text}\n".encode(errors="surrogateescape"))
            self.rows, self.last_line = line.index + 1, line.number
        self.digest = digest.hexdigest()

    def lines(self) -> Iterator[Line]:
        """Those that are not blank."""
        self._file.seek(0)
        numbers, indices = itertools.count(1), itertools.count()
        while block := self._read_block():
            for text, number in zip(block, numbers, strict=False):
                # Files that were joined with `cat` keep each one's byte-order mark.
                if text := text.lstrip("\ufeff").strip():
                    yield Line(number, next(indices), text)

    def close(self) -> None:
        self._file.close()

    def _read_block(self) -> list[str]:
        try:
            block = self._file.readlines(_BLOCK_CHARACTERS)
        except UnicodeError as error:
            raise SetupError(f"{self.path} is not text: {error}") from None
        if self._read_stamp() != self._stamp:
            raise SetupError(f"{self.path} was changed while it was being read")
        return block

    def _read_stamp(self) -> tuple[int, int]:
        info = os.fstat(self._file.fileno())
        return info.st_size, info.st_mtime_ns

    def _first_object(self) -> Line | None:
        """A file of another kind is one error, and not an error row for each of its lines."""
        fault = None
        for line in itertools.islice(self.lines(), _ROWS_TO_JUDGE_BY):
            try:
                line.columns()
                return line
            except RequestError as error:
                fault = fault or _advice(line, error)
            if line.index == 0 and line.text in ("[", "{"):  # indented JSON
                break
        if fault:
            raise SetupError(f"{self.path} is not JSONL, with one object on each line: {fault}")
        return None


def _advice(line: Line, error: RequestError) -> str:
    if line.text.startswith("["):
        return "convert an array with jq -c '.[]'"
    if line.text == "{":
        return "convert indented objects with jq -c ."
    return f"line {line.number}: {error.message}"
