"""The report's parts about agents, from each run's results and log."""

from collections.abc import Iterator, Sequence
from typing import Any

from srwm_smt.reports.charts import Chart, Log, chart, metric_lines

_RETURNS = {
    "train/{}/return": "training levels",
    "test/{}/return": "test",
    "test/{}/random_return": "test, random actions",
    "test/{}/constant_return": "test, the best constant action",
}


def _games(records: Sequence[dict[str, Any]]) -> list[str]:
    names = (name for record in records for name in record if name.endswith("/return"))
    return sorted({name.partition("/")[2].removesuffix("/return") for name in names})


def returns(results: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """A table of each game's returns with their intervals, and a column for each run."""

    def cell(result: dict[str, Any], name: str) -> str:
        interval = result.get(f"{name}_ci95")
        spread = "" if interval is None else f" ± {interval:.2f}"
        return f"{result[name]:.2f}{spread}" if name in result else "–"

    return {
        f"{game}: {label}": [cell(result, name.format(game)) for result in results]
        for game in _games(results)
        for name, label in _RETURNS.items()
        if any(name.format(game) in result for result in results)
    }


def curves(logs: Sequence[Log]) -> Iterator[Chart]:
    """Each game's return as training goes."""
    for game in _games([row for log in logs for row in log]):
        actors, valid = f"train/{game}/return", f"valid/{game}/return"
        lines = metric_lines(logs, {actors: ("-", "actors"), valid: ("--", "validation")})
        yield from chart(game, lines, "return")
