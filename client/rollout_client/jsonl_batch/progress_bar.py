"""How far a batch is: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from rollout_client.jsonl_batch.output_file import OutputFile

_LOG_EVERY_S = 10.0


@contextmanager
def progress_bar(output: OutputFile, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function that brings it up to date."""
    console, logged_at = Console(stderr=True), time.monotonic()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )

    def counts() -> str:
        return f"{output.rows:,} of {total:,} rows, {output.errors:,} failed"

    def report() -> None:
        nonlocal logged_at
        bar.update(task, completed=output.rows, description=counts())
        if bar.disable and time.monotonic() - logged_at > _LOG_EVERY_S:
            print(counts(), file=sys.stderr)
            logged_at = time.monotonic()

    task = bar.add_task(counts(), total=total, completed=output.rows)
    with bar:
        yield report
