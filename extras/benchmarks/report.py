"""Figures as a table and a chart."""

from pathlib import Path

from extras.benchmarks.measure import Figure

_CHARTED = {
    "GRPO batch / LLM.generate": "One GRPO batch, beside LLM.generate",
    "64 requests / one bare batch": "64 small requests, beside one bare batch",
    "64 requests / HTTP server": "64 small requests, beside vLLM's server",
    "One layer, 256 sequences / LLM.generate": "A one-layer model, beside LLM.generate",
    "GRPO, spool, a step ahead / HTTP server": "GRPO a step ahead, beside server and reload",
    "Four adapters at once / in turn, 4 samples each": "Four adapters at once, beside in turn",
    "In flight / draining": "Swapping in flight, beside draining first",
    "Rebuild time / swap": "New weights, beside a rebuild",
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(figures: list[Figure]) -> str:
    lines = ["| measure | median | spread | 95% interval | target | met |", "|---" * 6 + "|"]
    for figure in figures:
        spread = " to ".join(map(_number, figure.spread)) if len(figure.values) > 1 else ""
        interval = " to ".join(map(_number, figure.interval or ()))
        target = f"≥ {figure.at_least:g}" if figure.at_least else ""
        target = f"≤ {figure.at_most:g}" if figure.at_most else target
        met = {True: "yes", False: "**no**", None: ""}[figure.met]
        median = f"{_number(figure.median)} {figure.unit}".strip()
        lines.append(f"| {figure.name} | {median} | {spread} | {interval} | {target} | {met} |")
    return "\n".join(lines)


def chart(figures: list[Figure], path: Path) -> None:
    shown = [figure for name in _CHARTED for figure in figures if figure.name == name]
    if not shown:
        return
    import matplotlib.pyplot as plt  # the GPU check makes tables without it

    picture, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for row, figure in enumerate(shown):
        axes.plot(figure.spread, [row, row], color="C0", linewidth=5, alpha=0.35)
        axes.plot(figure.median, row, "o", color="C0")
        axes.annotate(
            f"{figure.median:.2f}x" if figure.median < 10 else f"{figure.median:.0f}x",
            (figure.spread[1], row),
            (9, -4),
            textcoords="offset points",
        )
    axes.axvline(1, color="0.5", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(shown)), [_CHARTED[figure.name] for figure in shown])
    axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel="Speed through the spool: median and spread")
    picture.savefig(path, dpi=110)
