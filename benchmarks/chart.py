"""Draws what `run.py --json` wrote: python benchmarks/chart.py figures.json docs/speed.svg TITLE"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

NAMES = {"cupy": "CuPy", "torch": "PyTorch", "compile": "torch.compile", "jax": "jax.jit", "numpy": "NumPy"}


def draw(cases, title):
    figure, axes = plt.subplots(figsize=(7.5, 0.27 * len(cases) + 1.4), layout="constrained")
    ours = {name: rows["fusile"]["seconds"] for name, rows in cases.items()}
    for (peer, label), marker in zip(NAMES.items(), "osD^v", strict=True):
        points = [
            (rows[peer]["seconds"] / ours[name], y)
            for y, (name, rows) in enumerate(cases.items())
            if peer in rows
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, s=22, alpha=0.85, zorder=2)
    axes.axvline(1, color="black", linewidth=1.2, label="Fusile", zorder=1)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set(
        xscale="log",
        xlabel="time relative to Fusile's; to the right of the line, Fusile is faster",
        title=title,
    )
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], [f"{n}x" for n in (0.5, 1, 2, 5, 10, 20, 50)])
    axes.invert_yaxis()
    axes.grid(axis="y", color="0.92")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return figure


if __name__ == "__main__":
    source, target, title = sys.argv[1:]
    plt.rcParams["svg.fonttype"] = "none"
    draw(json.loads(Path(source).read_text())["cases"], title).savefig(target, metadata={"Date": None})
