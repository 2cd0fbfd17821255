"""The engine process's voice: turns samples into text and writes to the pipe, off its loop."""

import os
import queue
import threading
import traceback
from typing import BinaryIO

from rollout_worker import ipc as m
from rollout_worker.model import Model


class EventWriter:
    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._queue: queue.Queue[tuple[m.Event, Model | None]] = queue.Queue()
        threading.Thread(target=self._run, name="sender", daemon=True).start()

    def send(self, event: m.Event, model: Model | None = None) -> None:
        self._queue.put((event, model))

    def flush(self) -> None:
        self._queue.join()

    def _run(self) -> None:
        try:
            while True:
                event, model = self._queue.get()
                if model and isinstance(event, m.Stepped):
                    for output in event.outputs:
                        if output.text is not None:
                            output.text = model.decode(output.token_ids, False)
                m.send(self._pipe, event)
                self._queue.task_done()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
