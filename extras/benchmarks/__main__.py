"""Runs benchmarks, and writes figures.json, figures.md and figures.png."""

import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from extras.benchmarks import (
    adapters,
    drafts,
    end_to_end,
    engines,
    fleet,
    gateway,
    jsonl_batch,
    keep_kv,
    large_results,
    mirror,
    nfs,
    nfs_scale,
    one_layer,
    overhead,
    releases,
    report,
    sizes,
    stream,
    witness,
)
from extras.benchmarks.measure import REPO, Figure, Setup

GROUPS = {
    group.__name__: group
    for group in (
        *(overhead.latency, large_results.large_results, overhead.backlog, overhead.soak),
        *(releases.small_requests, releases.eight_workers),
        *(sizes.whole_step, sizes.large_request, sizes.large_queue, sizes.many_workers),
        *(mirror.mirror, jsonl_batch.jsonl_batch, gateway.gateway),
        *(fleet.balance, fleet.sessions, fleet.preemption, fleet.progress_cost),
        *(stream.stream_gain, stream.stream_step, stream.stream_step_nfs),
        *(nfs_scale.nfs_scale, nfs.nfs_latency, nfs.deltas),
        *(engines.transformers_engine, engines.transformers_swaps),
        *(one_layer.one_layer, end_to_end.end_to_end, witness.witness),
        *(adapters.adapters, keep_kv.keep_kv, engines.in_flight, engines.swaps),
        *(engines.throughput, engines.http_server, drafts.drafts),
    )
}


def main(
    groups: Annotated[list[str] | None, typer.Argument(help=", ".join(GROUPS))] = None,
    python: Annotated[Path, typer.Option(help="It has vLLM.")] = REPO / ".cache/vllm/bin/python",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "float32",
    repeats: int = 5,
    scale: Annotated[int, typer.Option(help="Multiplies sample lengths. Try 8 on a GPU.")] = 1,
    out: Annotated[Path, typer.Option(help="Other groups' figures here are kept.")] = REPO
    / "runs/bench",
) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # starts and imports use cached bytecode
    out.mkdir(parents=True, exist_ok=True)
    store = out / "figures.json"
    stored = json.loads(store.read_text()) if store.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(Path(scratch), model, str(python.absolute()), dtype, repeats, scale)
        for name in groups or GROUPS:
            began, figures = time.monotonic(), list(GROUPS[name](setup))
            print(f"\n{name}, in {time.monotonic() - began:.0f} s", file=sys.stderr)
            print(report.table(figures), file=sys.stderr)
            stored[name] = [asdict(figure) for figure in figures]
            store.write_text(json.dumps(stored))
    everything = [Figure(**figure) for name in GROUPS for figure in stored.get(name, [])]
    (out / "figures.md").write_text(report.table(everything) + "\n")
    report.chart(everything, out / "figures.png")


typer.run(main)
