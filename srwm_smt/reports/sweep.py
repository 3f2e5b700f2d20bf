"""One page about a sweep."""

from collections.abc import Sequence
from typing import Any

from srwm_smt.reports import plots
from srwm_smt.reports.charts import Chart
from srwm_smt.reports.page import cell_text, template

Row = dict[str, Any]

_TEST_METRICS = ("test/loss", "test/accuracy", "test/score")


def render(
    title: str,
    cells: Sequence[Row],
    settings: Sequence[Row],
    axes: Sequence[str],
    select: str,
    success: float,
) -> str:
    """The page, from the rows that `sweep` returns."""
    picked = [row for row in settings if row["picked"]]
    labels = [", ".join(cell_text(row[axis]) for axis in axes) for row in picked]
    seeds = [
        [x for x in cells if x["status"] == "finished" and all(x[a] == row[a] for a in axes)]
        for row in picked
    ]
    shown = [name for name in _TEST_METRICS if any(name in row for row in picked)]
    charts = [
        Chart(name, plots.dots(labels, [[x.get(name) for x in group] for group in seeds], name))
        for name in shown
    ]
    return template("sweep.html").render(
        title=title,
        axes=axes,
        select=select,
        success=success,
        metrics=[select, *shown],
        picked=picked,
        settings=settings,
        cells=cells,
        charts=charts,
        text=cell_text,
    )
