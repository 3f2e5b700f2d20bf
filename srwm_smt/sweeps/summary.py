"""Averages each setting over its seeds, and picks the best tuned setting by validation."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]


def settings(
    cells: Sequence[Row], over: Sequence[str], tune: Sequence[str], select: str, success: float
) -> list[Row]:
    """A row for each combination of values, with metrics averaged over the finished seeds."""
    rows = [place | _over_seeds(seeds, success) for place, seeds in _grouped(cells, [*over, *tune])]
    sign = 1 if re.search("loss|drift|error|mse|mae|bits", select) else -1

    def rank(row: Row) -> tuple[float, float]:
        # A mean that leaves out a diverged seed must not win.
        return -row["finished"], sign * row[select] if select in row else math.inf

    for _, rivals in _grouped(rows, over):
        best = min(rivals, key=rank)
        for row in rivals:
            row["picked"] = row is best and select in row
    return rows


def _grouped(rows: Sequence[Row], axes: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    groups: dict[str, tuple[Row, list[Row]]] = {}
    for row in rows:
        place = {axis: row[axis] for axis in axes}
        groups.setdefault(repr(place), (place, []))[1].append(row)
    return list(groups.values())


def _success_metric(cell: Row) -> float:
    return cell.get("test/accuracy") or (cell.get("test/score") or 0) / 100


def _over_seeds(seeds: Sequence[Row], success: float) -> Row:
    finished = [cell for cell in seeds if cell["status"] == "finished"]
    diverged = sum(cell["status"] == "diverged" for cell in seeds)
    succeeded = sum(not success or _success_metric(cell) >= success for cell in finished)
    ended = len(finished) + diverged
    row: Row = {"seeds": len(seeds), "finished": len(finished), "diverged": diverged}
    row["success_share"] = succeeded / ended if ended else None
    for name in finished[0] if finished else ():
        values = [cell.get(name) for cell in finished]
        numbers = [x for x in values if isinstance(x, int | float)]
        if name.startswith(("valid/", "test/")) and len(numbers) == len(values):
            row[name] = statistics.fmean(numbers)
            row[f"{name}_sd"] = statistics.stdev(numbers) if len(numbers) > 1 else None
    return row
