"""How far a batch is: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.table import Column

from rollout_client.jsonl_batch.output_file import OutputFile

_LOG_EVERY_S = 10.0


@contextmanager
def progress_bar(output: OutputFile, total: int) -> Iterator[Callable[[str | None], None]]:
    """Yields the function that brings it up to date, and takes what the batch waits for."""
    console, logged_at = Console(stderr=True), time.monotonic()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[why]}", markup=False, table_column=Column()),
        console=console,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )

    def counts() -> str:
        return f"{output.rows:,} of {total:,} rows, {output.errors:,} failed"

    def report(why: str | None) -> None:
        nonlocal logged_at
        bar.update(task, completed=output.rows, description=counts(), why=why or "")
        if bar.disable and time.monotonic() - logged_at > _LOG_EVERY_S:
            print(counts() + (f"; waiting: {why}" if why else ""), file=sys.stderr)
            logged_at = time.monotonic()

    task = bar.add_task(counts(), total=total, completed=output.rows, why="")
    with bar:
        yield report
