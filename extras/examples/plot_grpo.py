"""Plots what grpo.py printed:  python plot_grpo.py log.jsonl plot.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

lines = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]


def series(name):
    return zip(*[(line["step"], line[name]) for line in lines if name in line], strict=True)


figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
left.plot(*series("reward"), color="0.7", label="training batch")
left.plot(*series("held_out"), "o-", color="C0", label="held out")
left.set(title="Reward", xlabel="step", ylim=(0, 1))
left.legend(frameon=False)
right.semilogy(*series("kl"), ".-", color="C1")
right.set(title="Sampler-to-trainer KL per token", xlabel="step")
figure.savefig(sys.argv[2], dpi=110)
