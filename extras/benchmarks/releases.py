"""Small requests beside the earlier releases, each with its own client and workers."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from extras.benchmarks.measure import REPO, Figure, Setup, interleaved, ratio

FIRST, SECOND = "8ad6987", "1c4631e"


@contextmanager
def _trainer(
    setup: Setup, commit: str | None, workers: int, window: int, count: int
) -> Iterator[Callable[[], float]]:
    """Gives the seconds for `count` requests, with `window` of them under way."""
    with tempfile.TemporaryDirectory(dir=setup.scratch) as folder:
        root = Path(folder) if commit else REPO
        if commit:
            archive = subprocess.check_output(["git", "archive", commit], cwd=REPO)
            subprocess.run(["tar", "-x"], cwd=root, input=archive, check=True)
        path = os.pathsep.join(map(str, [root, root / "client", root / "spool"]))
        with subprocess.Popen(
            [
                sys.executable,
                "-P",
                Path(__file__).with_name("small_trainer.py"),
                folder,
                str(workers),
            ],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as trainer:

            def seconds() -> float:
                print(window, count, file=trainer.stdin, flush=True)
                return float(trainer.stdout.readline())

            seconds()
            yield seconds


def small_requests(setup: Setup) -> Iterator[Figure]:
    for name, window in ("64 under way", 64), ("all queued beforehand", 0):
        work = {"workers": 1, "window": window, "count": 500}
        with _trainer(setup, FIRST, **work) as first, _trainer(setup, None, **work) as today:
            raw = interleaved(4 * setup.repeats, first=first, today=today)
        name = f"Small requests, {name}"
        yield Figure(name, "a second", [500 / seconds for seconds in raw["today"]])
        yield ratio(f"{name}: today / the first release", raw, "first", "today", at_least=1.2)


def eight_workers(setup: Setup) -> Iterator[Figure]:
    """The second release let all but one worker of a host stand by, and woke them as needed."""
    for window in 1, 64:
        work = {"workers": 8, "window": window, "count": 200}
        with _trainer(setup, SECOND, **work) as second, _trainer(setup, None, **work) as today:
            raw = interleaved(2 * setup.repeats, second=second, today=today)
        name = f"Eight workers, {window} under way"
        yield Figure(f"{name}: time for a request", "ms", [5 * s for s in raw["today"]])
        yield ratio(f"{name}: today's time / the second release's", raw, "today", "second")
