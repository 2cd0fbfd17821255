"""Spreads work on a checkpoint's bytes over the cores. numpy, zstd and xxhash release the GIL."""

import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 16  # more would only wait for memory


def on_all_cores(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`work` for each item, in order. Only the caller's thread draws items, a few ahead of need.

    An executor would refuse the work of a publish that is still being written as Python exits.
    """
    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    waiting: queue.Queue[tuple[int, T] | None] = queue.Queue(count)
    done: dict[int, R] = {}
    errors: list[BaseException] = []

    def serve() -> None:
        while task := waiting.get():
            try:
                done[task[0]] = work(task[1])
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        for task in enumerate(items):
            waiting.put(task)
            if errors:
                break
    finally:
        for _ in threads:
            waiting.put(None)
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    return [done[index] for index in range(len(done))]
