"""What `rollout-spool batch` costs as its input grows, with an engine that answers at once."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from extras.benchmarks.measure import Figure, Setup
from extras.benchmarks.overhead import Bench

# `getrusage` would count the peak of the process that started it.
_COMMAND_AND_ITS_PEAK = """
from rollout_client.cli import app
app(standalone_mode=False)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def jsonl_batch(setup: Setup, sizes: tuple[int, int] = (10_000, 1_000_000)) -> Iterator[Figure]:
    bench, peaks = Bench(setup), []
    with bench.worker():
        for rows in sizes:
            source, output = setup.scratch / "in.jsonl", setup.scratch / f"out-{rows}.jsonl"
            with open(source, "w") as file:
                for n in range(rows):
                    print(json.dumps({"id": n, "prompt": f"{n} + 1 =", "answer": n + 1}), file=file)
            peak, seconds = _run(bench, source, output, rows)
            peaks.append(peak)
            yield Figure(f"Batch of {rows:,} rows: peak memory", "MB", [peak])
            yield Figure(f"Batch of {rows:,} rows: pace", "rows/s", [rows / seconds])
            peak, seconds = _run(bench, source, output, rows)
            yield Figure(f"Batch of {rows:,} rows, run again: peak memory", "MB", [peak])
            yield Figure(f"Batch of {rows:,} rows, run again: time", "s", [seconds])
            output.unlink()
    name = f"Peak memory at {sizes[1]:,} rows / at {sizes[0]:,}"
    yield Figure(name, "x", [peaks[1] / peaks[0]], at_most=1.1)


def _run(bench: Bench, source: Path, output: Path, rows: int) -> tuple[float, float]:
    command = [sys.executable, "-c", _COMMAND_AND_ITS_PEAK, "batch", source, output, "--json"]
    command += ["--spool", bench.spool.root, "--weights-dir", bench.plain, "--max-tokens", "4"]
    began = time.perf_counter()
    summary, peak_kib = subprocess.check_output(command).splitlines()
    seconds = time.perf_counter() - began
    assert json.loads(summary) == {"rows": rows, "failed": 0, "first_error": None}
    return int(peak_kib) * 1024 / 1e6, seconds
