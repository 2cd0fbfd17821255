"""The worker's log: a file in the spool, written from a thread that may block without harm."""

import json
import logging
import queue
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from typing import BinaryIO

from rollout_spool.errors import printable
from rollout_spool.fs.layout import Spool
from rollout_spool.launch.settings import WorkerSettings

_BACKLOG = 10_000  # lines
_GATHER_S = 0.02


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        source = "engine" if record.name == "engine" else record.levelname.lower()
        text = printable(record.getMessage()).replace("\n", "\n    ")
        return f"{self.formatTime(record)} {source}: {text}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": "engine" if record.name == "engine" else "supervisor",
            "request_id": getattr(record, "request_id", None),
            "message": record.getMessage(),
        }
        return json.dumps(line)


class _SpoolFile(logging.Handler):
    def __init__(self, spool: Spool, worker_id: str, max_bytes: float) -> None:
        super().__init__()
        self._max_bytes = max_bytes
        self._spool, self._name = spool, spool.log_name(worker_id)
        self._file: BinaryIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file = self._file or self._spool.logs.writer(self._name, append=True)
            self._file.write(f"{self.format(record)}\n".encode())
            self._file.flush()
            if self._file.tell() > self._max_bytes:
                self._release_file()
                self._spool.logs.move(self._name, self._spool.logs, f"{self._name}.1")
        except OSError:  # a full disk costs log lines, and nothing else
            self._release_file()

    def _release_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()


class _BoundedQueueHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        assert isinstance(self.queue, queue.Queue)
        if self.queue.qsize() < _BACKLOG:  # the mount may be hung
            self.queue.put(record)


class _UnhurriedListener(QueueListener):
    """Lets lines gather. Waking for each one would take the GIL from the loop that logged it."""

    def dequeue(self, block: bool) -> logging.LogRecord:
        assert isinstance(self.queue, queue.Queue)
        if self.queue.empty():
            time.sleep(_GATHER_S)
        return super().dequeue(block)


@contextmanager
def logging_to(
    spool: Spool, worker_id: str, settings: WorkerSettings, *, stderr: bool
) -> Iterator[None]:
    handlers: list[logging.Handler] = [_SpoolFile(spool, worker_id, settings.log_max_mb * 1e6)]
    if stderr:
        handlers.append(logging.StreamHandler(sys.stderr))
    formatter = _JsonFormatter() if settings.log_format == "json" else _TextFormatter()
    for handler in handlers:
        handler.setFormatter(formatter)
    lines: queue.Queue[logging.LogRecord] = queue.Queue()
    root = logging.getLogger()
    root.setLevel(logging.INFO)
    root.addHandler(_BoundedQueueHandler(lines))
    listener = _UnhurriedListener(lines, *handlers)
    listener.start()
    try:
        yield
    finally:
        listener.stop()
