"""Results of the size of a real step, from an engine that answers at once."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from extras.benchmarks.measure import REPO, Figure, Setup, peak_mib
from extras.benchmarks.overhead import Bench
from rollout_client import CollectTimeoutError

_STEP = {"n_samples_per_prompt": 16, "max_tokens": 4000}  # for 512 prompts: 33M tokens
# A fresh process, so that its peak memory is that of collecting.
_COLLECT = """
import json, sys, time, numpy, psutil, rollout_client
from extras.benchmarks.measure import peak_mib
client, before = rollout_client.RolloutClient(sys.argv[1]), psutil.Process().memory_info().rss
began = time.process_time()
result = client.collect(sys.argv[2], keep=True)
tokens = sum(len(sample) for row in result.completions for sample in row)
print(json.dumps([tokens, time.process_time() - began, before / 2**20, peak_mib("self")]))
"""


def _serve(bench: Bench, prompts: int, **options: Any) -> str:
    """Has the worker answer a batch, and leaves the records in the spool."""
    with suppress(CollectTimeoutError):
        bench.client.generate(
            ["hi"] * prompts, request_id="step", timeout=0, keep=True, **bench.options | options
        )
    return "step"


def _collect(bench: Bench, request_id: str) -> tuple[int, float, float, float]:
    """Its tokens, the processor time to collect it, and the memory before and at the peak."""
    command = [sys.executable, "-c", _COLLECT, bench.spool.root, request_id]
    return tuple(json.loads(subprocess.check_output(command, cwd=REPO)))


def large_results(setup: Setup) -> Iterator[Figure]:
    for arrays in (True, False):
        form = "arrays" if arrays else "JSON"
        with (bench := Bench(setup)).worker() as worker:
            beats, done = list[float](), threading.Event()
            watcher = threading.Thread(target=_watch_beats, args=(bench, worker, beats, done))
            watcher.start()
            _collect(bench, request_id := _serve(bench, 512, arrays=arrays, **_STEP))
            done.set()
            watcher.join()
            rounds = [_collect(bench, request_id) for _ in range(3)]
            rates = [tokens / 1e6 / took for tokens, took, _, _ in rounds]
            sizes = [(peak - before) * 2**20 / tokens for tokens, _, before, peak in rounds]
            name = f"33M tokens as {form}"
            yield Figure(
                f"{name}: collecting", "M tokens/s", rates, at_least=30 if arrays else None
            )
            yield Figure(f"{name}: client", "bytes a token", sizes, at_most=16 if arrays else None)
            yield Figure(f"{name}: supervisor", "MiB", [peak_mib(worker.pid)], at_most=300)
            yield Figure(f"{name}: oldest heartbeat", "s", [max(beats)], at_most=1)
            bench.client.discard(request_id)

            options = {"n_samples_per_prompt": 16, "max_tokens": 1000, "top_logprobs": 20}
            _collect(bench, request_id := _serve(bench, 64, arrays=arrays, **options))
            rounds = [_collect(bench, request_id) for _ in range(3 if arrays else 1)]
            name = f"1M tokens with 20 top logprobs as {form}"
            times, peaks = [each[1] for each in rounds], [each[3] for each in rounds]
            yield Figure(f"{name}: collecting", "s", times, at_most=1 if arrays else None)
            yield Figure(f"{name}: client", "MiB", peaks, at_most=400 if arrays else None)


def _watch_beats(bench: Bench, worker: Any, ages: list[float], done: threading.Event) -> None:
    while not done.wait(0.05):
        ages.append(bench.spool.now() - (bench.spool.workers / worker.worker_id).stamp())
