"""Plots as images that a page can hold."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MOST_POINTS = 400
_MOST_MARKERS = 30


class Line(NamedTuple):
    """A curve. Its run picks the colour, and `style`, a Matplotlib line style, its kind."""

    run: int
    x: Sequence[float]
    y: Sequence[float | None]
    style: Any = "-"
    kind: str = ""
    colour: str = ""
    """In the run's place, where a plot shows one run."""


def colour(run: int) -> str:
    """The colour of the run at this index."""
    return COLOURS[run % len(COLOURS)]


def plot(lines: Sequence[Line], x_label: str, y_label: str) -> str:
    """Draws `lines` and returns the picture as a data URL."""
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    values = np.concatenate([np.array(line.y, float) for line in lines])
    for line in lines:
        x, y = _thinned(np.array(line.x, float)), _thinned(np.array(line.y, float))
        marker = "." if len(x) <= _MOST_MARKERS else ""
        shade = line.colour or colour(line.run)
        axes.plot(x, y, linestyle=line.style, marker=marker, color=shade, linewidth=1.3)
    kinds = {line.kind: line for line in lines if line.kind}
    for kind, line in kinds.items():
        axes.plot([], [], linestyle=line.style, color=line.colour or "dimgray", label=kind)
    if kinds:
        axes.legend(frameon=False)
    values = values[np.isfinite(values)]
    if len(values) and 0 < 100 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel=x_label, ylabel=y_label)
    return _as_url(figure)


def dots(labels: Sequence[str], groups: Sequence[Sequence[float | None]], x_label: str) -> str:
    """A row of dots for each group, as a data URL."""
    figure = Figure(figsize=(5, 0.9 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, group in enumerate(groups):
        axes.plot(np.array(group, float), [row] * len(group), "o", color=colour(0), alpha=0.6)
    shortened = [label if len(label) <= 40 else f"…{label[-39:]}" for label in labels]
    axes.set_yticks(range(len(labels)), shortened, parse_math=False)
    axes.set(xlabel=x_label, ylim=(len(groups) - 0.5, -0.5))
    return _as_url(figure)


def _as_url(figure: Figure) -> str:
    (axes,) = figure.axes
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def _thinned(values: np.ndarray) -> np.ndarray:
    """Means of neighbours, so that a long run's page stays small."""
    size = -(-len(values) // _MOST_POINTS)  # One size for all, or the noise would seem to change.
    return np.array([values[i : i + size].mean() for i in range(0, len(values), size)])
