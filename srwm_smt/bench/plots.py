"""Benchmark rows as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(rows: Sequence[Mapping[str, Any]], title: str, path: Path) -> None:
    """Draws each implementation's speed over the baseline's, a line for each operator and shape."""
    timed = [row for row in rows if "ratio" in row]
    labels = [f"{row['operator']}  {'×'.join(map(str, row['shape']))}" for row in timed]
    lines = list(dict.fromkeys(labels))
    figure = Figure(figsize=(8, 1.6 + 0.25 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row["implementation"] for row in timed):
        own = [i for i, row in enumerate(timed) if row["implementation"] == name]
        ratios, places = [timed[i]["ratio"] for i in own], [lines.index(labels[i]) for i in own]
        axes.plot(ratios, places, "o", label=name)
    axes.set(xscale="log", title=title, xlabel="Speed over `scan`, forward plus backward")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(lines)), lines)
    axes.invert_yaxis()
    axes.grid(which="both", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
