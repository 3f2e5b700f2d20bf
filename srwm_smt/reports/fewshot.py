"""The report's few-shot parts, from each run's log and its analysis.json."""

from collections.abc import Iterator, Sequence
from typing import Any

from srwm_smt.reports.charts import Chart, Log, chart, metric_lines
from srwm_smt.reports.plots import Line, colour

Analysis = dict[str, Any]

_PLACE_STYLES = {"first": "--", "second": "-"}
_GATE_NAMES = {4: ("Wy", "Wq", "Wk", "Wb"), 1: ("",)}
_STYLES: tuple[Any, ...] = (":", "-.", "--", (0, (5, 1)), "-")


def segments(rows: dict[str, list[str]]) -> dict[str, list[str]]:
    """Of the table of all metrics, the test accuracies of each segment."""
    labels = {
        "accuracy": "all steps",
        "from_5th": "from a class's 5th occurrence",
        "shuffled_from_5th": "the same, with shuffled images",
        "counting_from_5th": "the same, guessing the label seen least",
    }
    names = dict.fromkeys(name.split("/")[1] for name in rows if name.count("/") == 2)
    return {
        f"{_title(segment)}: {label}": rows[f"test/{segment}/{metric}"]
        for segment in names
        for metric, label in labels.items()
        if f"test/{segment}/{metric}" in rows
    }


def _title(segment: str) -> str:
    return ", ".join(segment.rsplit("_", 1))


def curves(analyses: Sequence[Analysis]) -> Iterator[Chart]:
    """Test accuracy within each data set's segment, for both orders."""
    plots: dict[tuple[str, str], list[Line]] = {}
    for run, analysis in enumerate(analyses):
        for name, curve in analysis.get("curves", {}).items():
            segment, _, axis = name.partition("/by_")
            data, _, place = segment.rpartition("_")
            line = Line(
                run, range(1, len(curve) + 1), curve, _PLACE_STYLES[place], f"comes {place}"
            )
            plots.setdefault((axis, data), []).append(line)
    for (axis, data), lines in sorted(plots.items()):
        yield from chart(f"{data}, by {axis}", lines, "accuracy", f"{axis} in the segment")


def occurrences(logs: Sequence[Log]) -> Iterator[Chart]:
    """Validation accuracy on a class's n-th occurrence, as training goes."""
    names = dict.fromkeys(x for log in logs for row in log for x in row if "/occurrence_" in x)
    for segment in dict.fromkeys(name.split("/")[1] for name in names):
        own = [name for name in names if name.startswith(f"valid/{segment}/")]
        styled = zip(own, _STYLES, strict=False)
        looks = {name: (style, f"n = {name.split('_')[-1]}") for name, style in styled}
        yield from chart(_title(segment), metric_lines(logs, looks), "accuracy")


def gates(run: int, analysis: Analysis) -> Iterator[Chart]:
    """Each layer's gates along the episode that the report draws."""
    for layer, curves in enumerate(analysis.get("episode", {}).get("gates", []), 1):
        names = _GATE_NAMES.get(len(curves)) or [str(i) for i in range(len(curves))]
        lines = [
            Line(run, range(1, len(curve) + 1), curve, kind=name, colour=colour(i))
            for i, (name, curve) in enumerate(zip(names, curves, strict=True))
        ]
        yield from chart(f"Gates of layer {layer}", lines, "mean over heads", "input")
