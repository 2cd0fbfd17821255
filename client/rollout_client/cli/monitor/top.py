"""`rollout-spool top`: the status, live, with throughput over time."""

import os
import select
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rollout_client.cli.monitor import view
from rollout_client.cli.monitor.observer import Observer
from rollout_client.cli.monitor.snapshot import HealthLimits, Snapshot
from rollout_client.cli.reporting import SpoolOption, reporting
from rollout_client.core.text import duration, one_line
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool

_EVERY_S = 1.0
_CHART_ROWS = 6
_BARS = " ▁▂▃▄▅▆▇█"

History = Sequence[tuple[float, float]]  # when, and tokens a second


def top(spool: SpoolOption) -> None:
    """Watch workers, queue and throughput live. q quits."""
    console = Console(highlight=False)
    with reporting(as_json=False):
        observer = Observer(Spool(spool, create=False))
        if not console.is_terminal or console.is_dumb_terminal:
            raise SetupError("top needs a terminal; use `rollout-spool status` in a pipe")
    history: deque[tuple[float, float]] = deque(maxlen=1000)
    live = Live(Text("listening for heartbeats"), console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), _keyboard() as wants_to_quit, live:
        live.refresh()
        while True:
            began = time.monotonic()
            try:
                snapshot = observer.glance() if history else observer.watch()
                history.append((time.monotonic(), snapshot.tokens_per_s))
                lines = screen(snapshot, history, *console.size)
            except OSError as error:
                lines = [Text(one_line(f"cannot read the spool; still trying: {error}"), "red")]
            live.update(Text("\n").join(lines), refresh=True)
            if wants_to_quit(max(0.1, began + _EVERY_S - time.monotonic())):
                return


def screen(snapshot: Snapshot, history: History, width: int, height: int) -> list[Text]:
    """Workers get the room they need, up to what a small chart and the errors leave them."""
    summary = view.summary(snapshot, HealthLimits().problems(snapshot))
    errors = view.errors(snapshot)[: 1 + height // 8] if height >= 16 else []
    room = height - len(view.stacked(summary, errors)) - 1
    table = view.workers(snapshot, width, most_rows=max(1, room - (6 if height >= 16 else 2)))
    rows = min(_CHART_ROWS, room - len(table) - 2)
    lines = view.stacked(summary, chart(history, width, rows), table, errors)[:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def chart(history: History, width: int, rows: int) -> list[Text]:
    """One column a look, the newest at the right, on a scale from 0 to the highest shown."""
    shown = list(history)[-width:]
    if rows < 1 or not shown:
        return []
    peak, steps = max(rate for _, rate in shown), len(_BARS) - 1
    heights = [max(1, round(rate / peak * rows * steps)) if rate else 0 for _, rate in shown]
    span = duration(shown[-1][0] - shown[0][0])
    lines = [Text.assemble(("tokens/s", "bold"), (f"  last {span}, peak {peak:,.0f}", "dim"))]
    for row in reversed(range(rows)):
        bars = "".join(_BARS[min(steps, max(0, height - row * steps))] for height in heights)
        lines.append(Text(bars.rjust(width), "green"))
    return lines


@contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits up to some seconds, and says whether q was pressed."""
    keys = [sys.stdin.fileno()] if sys.stdin.isatty() else []
    modes = {fd: termios.tcgetattr(fd) for fd in keys}

    def wants_to_quit(wait_s: float) -> bool:
        until = time.monotonic() + wait_s
        while select.select(keys, [], [], max(0.0, until - time.monotonic()))[0]:
            if os.read(keys[0], 1) in (b"q", b""):  # nothing: the terminal has hung up
                return True
        return False

    try:
        for fd in keys:
            tty.setcbreak(fd)
        yield wants_to_quit
    finally:
        for fd, mode in modes.items():
            with suppress(termios.error):
                termios.tcsetattr(fd, termios.TCSADRAIN, mode)
