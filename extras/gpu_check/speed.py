"""The throughput and swap benchmarks. A missed target is reported, and fails nothing."""

import statistics
from collections.abc import Callable, Iterator

from extras.benchmarks import engines, report
from extras.benchmarks.measure import Figure, Setup
from extras.gpu_check.machine import Machine
from extras.gpu_check.report import Outcome, table


def throughput(machine: Machine, engine: str) -> Outcome:
    return _measure(
        machine, engines.throughput if engine == "vllm" else engines.transformers_engine
    )


def swaps(machine: Machine, engine: str) -> Outcome:
    return _measure(machine, engines.swaps if engine == "vllm" else engines.transformers_swaps)


def _measure(machine: Machine, benchmark: Callable[[Setup], Iterator[Figure]]) -> Outcome:
    (scratch := machine.scratch / benchmark.__name__).mkdir()
    for name, checkpoint in zip("ab", machine.checkpoints, strict=True):
        (scratch / name).symlink_to(checkpoint)  # where `engines.checkpoints` would save its own
    repeats, scale = (1, 1) if machine.small else (5, 8 if machine.on_gpu else 1)
    setup = Setup(scratch, str(scratch / "a"), machine.python, machine.dtype, repeats, scale)
    figures = list(benchmark(setup))
    times = [
        [figure.name, contender, f"{statistics.median(values):.3g}"]
        for figure in figures
        for contender, values in figure.raw.items()
    ]
    details = f"{report.table(figures)}\n\n{table(['measure', 'of', 'median seconds'], times)}"
    summary = "; ".join(
        f"{f.name}: {f.median:.3g} {f.unit}" + " (target missed)" * (f.met is False)
        for f in figures
    )
    return Outcome("measured", summary, details)
