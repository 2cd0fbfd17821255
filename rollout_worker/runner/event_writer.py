"""Decodes samples' text and writes events to the pipe, on a thread apart from the engine's."""

import os
import queue
import threading
import traceback
from typing import BinaryIO

from rollout_worker import ipc
from rollout_worker.model import Model


class EventWriter:
    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._queue: queue.Queue[tuple[ipc.Event, Model | None]] = queue.Queue()
        threading.Thread(target=self._run, name="events", daemon=True).start()

    def send(self, event: ipc.Event, model: Model | None = None) -> None:
        self._queue.put((event, model))

    def flush(self) -> None:
        self._queue.join()

    def _run(self) -> None:
        try:
            while True:
                event, model = self._queue.get()
                if model and isinstance(event, ipc.Stepped):
                    for output in event.outputs:
                        if isinstance(output.text, list):
                            output.text = model.decode(output.text, False)
                self._pipe.write(ipc.frame(event))
                if self._queue.empty():  # else the next event shares this one's write
                    self._pipe.flush()
                self._queue.task_done()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
