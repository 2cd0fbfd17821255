"""Plots the stream's gain: python -m extras.benchmarks.plot_stream figures.json docs/stream.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from extras.benchmarks.stream import BOUNDS, GAIN

figures = {
    f["name"]: f["values"][0] for f in json.loads(Path(sys.argv[1]).read_text())["stream_gain"]
}
gains = [figures[GAIN.format(bound)] for bound in BOUNDS]
figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
axes.plot(BOUNDS, gains, marker="o")
for bound, gain in zip(BOUNDS, gains, strict=True):
    axes.annotate(f"{gain:.1f}x", (bound, gain), (0, 7), textcoords="offset points", ha="center")
axes.set(xlabel="max_staleness", ylabel="speed / whole batches in turn", ylim=(0, max(gains) + 0.5))
axes.set_title("Four simulated workers", loc="left")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], dpi=110)
