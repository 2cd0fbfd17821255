"""The output, which is also the only record of which rows are done."""

import fcntl
import json
import os
import re
from pathlib import Path

from rollout_client.jsonl_batch.row import Columns, joined
from rollout_spool.errors import SetupError

# These would drive a terminal, end a line for `str.splitlines`, or not be UTF-8.
_TO_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


class OutputFile:
    """Locked for as long as it is open. It never takes a second row for one line of the input."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file, so a batch could not go on from it")
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SetupError(f"another `rollout-spool batch` is writing {path}") from None
        self._batch_id = ""
        self._done = bytearray()  # a bit for each line of the input
        self._unwritten: list[str] = []
        self.rows = self.errors = 0
        self.first_error: str | None = None

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._fd).st_size == 0

    def resume(self, batch_id: str, last_line: int) -> None:
        """Read the rows that are there, and cut off one that was being written."""
        self._batch_id, self._done = batch_id, bytearray(last_line // 8 + 1)
        start = f'{{"batch_id":"{batch_id}"'.encode()
        with open(self._fd, "rb", closefd=False) as file:
            for number, data in enumerate(file, 1):
                ends = data.endswith(b"\n")
                if (columns := self._parse(data, last_line)) is not None:
                    if self.has(columns["line"]):
                        raise SetupError(f"line {number} of {self.path} repeats an earlier row")
                    self._count(columns)
                    self._unwritten = [] if ends else ["\n"]
                # After a power cut, a file can end in zeros.
                elif not ends and start.startswith(data.rstrip(b"\0")[: len(start)]):
                    os.ftruncate(self._fd, file.tell() - len(data))
                elif data.strip():
                    raise SetupError(
                        f"line {number} of {self.path} was not written by this batch; remove it, "
                        "or give another output"
                    )

    def has(self, line: int) -> bool:
        return bool(self._done[line >> 3] & 1 << (line & 7))

    def add(self, line: int, columns: Columns) -> None:
        if not self.has(line):
            ours = {"batch_id": self._batch_id, "line": line}
            columns = ours | joined(columns, ours)
            text = _TO_ESCAPE.sub(lambda c: f"\\u{ord(c[0]):04x}", _encoder.encode(columns))
            self._unwritten.append(text + "\n")
            self._count(columns)

    def sync(self) -> None:
        """Once this returns, the rows that were added are on disk."""
        if data := memoryview("".join(self._unwritten).encode()):
            self._unwritten.clear()
            try:
                while data:
                    data = data[os.write(self._fd, data) :]
                os.fsync(self._fd)
            except OSError as error:
                raise SetupError(f"cannot write {self.path}: {error.strerror}") from None
            if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._fd))):
                raise SetupError(f"{self.path} was moved or deleted while it was being written")

    def close(self) -> None:
        os.close(self._fd)

    def _parse(self, data: bytes, last_line: int) -> Columns | None:
        try:
            columns = json.loads(data)
        except (ValueError, RecursionError):
            return None
        match columns:
            case {"batch_id": self._batch_id, "line": int(line)} if 0 < line <= last_line:
                return dict(columns)
        return None

    def _count(self, columns: Columns) -> None:
        line = columns["line"]
        self._done[line >> 3] |= 1 << (line & 7)
        self.rows += 1
        if error := columns.get("error"):
            self.errors += 1
            message = error.get("message") if isinstance(error, dict) else error
            self.first_error = self.first_error or f"line {line}: {message}"
