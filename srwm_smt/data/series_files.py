"""Reads a table of measurements as series on an even grid of time."""

import dataclasses
import datetime
import functools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from dateutil.relativedelta import relativedelta

from srwm_smt.data import cells, folders, tables
from srwm_smt.data.tables import Table
from srwm_smt.errors import InputError

_FIELDS = ("targets", "inputs", "time", "series", "interval", "encoding", "decimal", "date_format")
_TIME_NAMES = ("date", "datetime", "time", "timestamp", "ds")
_CELLS_AT_ONCE = 1 << 18
NO_TIME, ROWS = "none", "1 rows"


@dataclasses.dataclass(frozen=True)
class Series:
    """S series, end to end.

    Attributes:
        values: float64 [rows, columns], NaN where missing.
        fields: the `targets`, `inputs`, `time` and `interval` that were given or found.
        names: of each series; "" where the table has only one.
        lengths: the rows of each.
        starts: where each begins on the grid that all share.
        last_times: of each, in seconds from 1970 if `is_dated`.
        is_dated: whether times are dates.
        notes: what the reader left out or filled in.
    """

    values: np.ndarray
    fields: dict[str, Any]
    names: list[str]
    lengths: list[int]
    starts: list[int]
    last_times: list[float]
    is_dated: bool
    notes: list[str]

    def later_times(self, series: int, count: int) -> list[Any]:
        """The times of the next rows. With no even grid, their numbers from 1."""
        size, unit = self.fields["interval"].split()
        steps, last = [float(size) * (i + 1) for i in range(count)], self.last_times[series]
        if unit == "rows":
            return [int(x) for x in steps]
        if not self.is_dated:
            return [float(f"{last + x:.15g}") for x in steps]
        date = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=last)
        if unit == "seconds":
            dates = [date + datetime.timedelta(seconds=x) for x in steps]
        else:
            day = 31 if (date + datetime.timedelta(1)).day == 1 else date.day
            dates = [date + relativedelta(months=int(x), day=day) for x in steps]
        has_clock = last % 86400 or (unit == "seconds" and steps[0] % 86400)
        return dates if has_clock else [x.date() for x in dates]


def columns(fields: Mapping[str, Any]) -> list[str]:
    """The columns of `Series.values`: the targets, and then the other inputs."""
    return list(dict.fromkeys([*fields["targets"], *fields["inputs"]]))


def read(path: Path, task: Mapping[str, Any]) -> Series:
    """Converts the file once, into the cache. `task` is a config's section."""
    folders.check_is_file(path)
    fields = json.loads(json.dumps({name: task[name] for name in _FIELDS}))
    folder = folders.cached([path], f"series-1-{fields}", functools.partial(_convert, path, fields))
    about = json.loads((folder / "about.json").read_text())
    for note in about["notes"]:
        warnings.warn(f"{path}: {note}", stacklevel=1)
    values = np.memmap(folder / "values", np.float64, "r").reshape(sum(about["lengths"]), -1)
    return Series(values, **about)


def _convert(path: Path, fields: dict[str, Any], folder: Path) -> None:
    folder.mkdir()
    with tables.opened(path, fields["encoding"]) as table:
        if not table.one("FROM source"):
            raise InputError(f"{path} has no rows.")
        notes = [] if fields["interval"] else _choose_columns(table, fields)
        is_dated = _load(table, fields)
        fields["interval"] = _place_on_grid(table, fields["interval"], is_dated, notes)
        query = "SELECT name, max(i) - min(i) + 1, min(i), max(t) FROM grid GROUP BY 1 ORDER BY 1"
        names, lengths, starts, last_times = zip(*table.db.execute(query).fetchall(), strict=True)
        width = len(columns(fields))
        values = np.memmap(folder / "values", np.float64, "w+", shape=(sum(lengths), width))
        values[:] = np.nan
        shifts = np.cumsum(lengths) - lengths - starts
        query = "SELECT dense_rank() OVER (ORDER BY name) - 1, i, COLUMNS('^v') FROM grid"
        for block in (np.array(x, float) for x in table.blocks(query, _CELLS_AT_ONCE // width + 1)):
            series, step = block[:, :2].T.astype(int)
            values[shifts[series] + step] = block[:, 2:]
        values.flush()
    found = {name: fields[name] for name in ("targets", "inputs", "time", "interval")}
    about = {"fields": found, "names": names, "lengths": lengths, "starts": starts} | {
        "last_times": last_times,
        "is_dated": is_dated,
        "notes": notes,
    }
    (folder / "about.json").write_text(json.dumps(about))


def _choose_columns(table: Table, fields: dict[str, Any]) -> list[str]:
    """Fills in the empty ones of `time`, `targets` and `inputs`, and notes what is left out."""
    for field in ("targets", "inputs"):
        for name in fields[field]:
            table.column(name, f"task.{field}")
    numeric = cells.numeric_columns(table)
    free = [x for x in table.types if x not in (*columns(fields), fields["series"])]

    def is_time(name: str) -> bool:
        if name in numeric:
            return name.lower() in _TIME_NAMES
        return name.lower() in _TIME_NAMES or cells.is_date(table, name, fields["date_format"])

    fields["time"] = fields["time"] or [next(filter(is_time, free), NO_TIME)]
    free = [x for x in free if x not in fields["time"] and not x.startswith("\0")]
    rest = [x for x in free if x in numeric]
    if not fields["targets"]:
        fields["targets"], rest = rest, []
    if not fields["targets"]:
        raise InputError(f"{table.path} has no column of numbers to forecast. Set task.targets.")
    fields["inputs"] = fields["inputs"] or rest
    unused = ", ".join(repr(x) for x in free if x not in numeric)
    advice = "If one names each row's series, set task.series."
    return [f"Left out columns that are not numbers: {unused}. {advice}"] if unused else []


def _load(table: Table, fields: dict[str, Any]) -> bool:
    """Makes the table `timed` (line, name, t, v0, …). Returns whether t is a date's."""
    values = cells.numbers(table, columns(fields), "task.targets", fields["decimal"])
    name = "''"
    if fields["series"]:
        name = f"nfc_normalize({table.column(fields['series'], 'task.series')}::VARCHAR)"
        table.refuse_any(f"{name} IS NULL", fields["series"], "names no series.")
    t, is_dated = "line::DOUBLE", False
    if fields["time"] == [NO_TIME]:
        fields["interval"] = ROWS
    else:
        t, is_dated = cells.times(table, fields["time"], fields["date_format"], fields["decimal"])
    listed = ", ".join(f"{x} AS v{i}" for i, x in enumerate(values))
    table.db.execute(
        f"CREATE TABLE timed AS SELECT line, {name} AS name, {t} t, {listed} FROM source"
    )
    twice = "SELECT min(line), max(line) FROM timed GROUP BY name, t HAVING count(*) > 1 ORDER BY 1"
    if lines := table.one(twice):
        raise InputError(
            f"{table.place(lines[0])} has the same time as {lines[1]}. If the table holds several "
            "series, name their column with task.series. If the hour has its own column, list "
            f"both in task.time. Or set task.time={NO_TIME} to take the rows in order."
        )
    return is_dated


def _place_on_grid(table: Table, wanted: str, is_dated: bool, notes: list[str]) -> str:
    """Makes the view `grid`, which adds each row's step i to `timed`. Returns the interval."""
    day = "to_timestamp(t)::TIMESTAMP"
    clocks = {"seconds": "t", "months": f"12 * year({day}) + month({day})", "units": "t"}
    size, unit = (wanted or _interval(table, is_dated, clocks)).split()
    if unit != "rows":
        (first,) = table.one(f"SELECT min({clocks[unit]}) FROM timed")
        step = f"(({clocks[unit]}) - {first!r}) / {size}"
        spans = f"SELECT max({step}) - min({step}) + 1 AS span, count(*) AS n, "
        spans += (
            f"count(DISTINCT round({step})) < n OR max(abs({step} - round({step}))) > 0.01 AS odd"
        )
        query = f"SELECT sum(span), sum(n), bool_or(odd) FROM ({spans} FROM timed GROUP BY name)"
        span, rows, is_off_grid = table.one(query)
        if not is_off_grid and span <= 2 * rows + 2:
            if gaps := round(span - rows):
                notes.append(f"{gaps} steps of {size} {unit} have no row, and count as missing.")
            table.db.execute(f"CREATE VIEW grid AS SELECT *, round({step})::BIGINT i FROM timed")
            return f"{size} {unit}"
        if wanted:
            raise InputError(f"The rows of {table.path} must be {wanted} apart, as in training.")
        notes.append("The times are not evenly spaced, so each row counts as one step.")
    # Series of unequal lengths end together.
    step = "1 - row_number() OVER (PARTITION BY name ORDER BY t DESC)"
    table.db.execute(f"CREATE VIEW grid AS SELECT *, {step} AS i FROM timed")
    return ROWS


def _interval(table: Table, is_dated: bool, clocks: dict[str, str]) -> str:
    """The most common time between rows, and its unit."""

    def usual(unit: str) -> float:
        gaps = f"SELECT {clocks[unit]} AS x, x - lag(x) OVER (PARTITION BY name ORDER BY t) AS gap"
        query = f"SELECT round(gap, 6) AS size FROM ({gaps} FROM timed) WHERE gap IS NOT NULL"
        return (table.one(f"{query} GROUP BY 1 ORDER BY count(*) DESC, 1") or [0])[0]

    size, unit = usual("seconds"), "seconds" if is_dated else "units"
    if is_dated and size > 28 * 86400:
        size, unit = usual("months"), "months"
    return f"{size:.15g} {unit}" if size else ROWS
