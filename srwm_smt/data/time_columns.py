"""Which columns of a table hold its time, and each row's time as a number."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from srwm_smt.data import cells, columns, dates
from srwm_smt.data.dates import DAY
from srwm_smt.data.tables import Table
from srwm_smt.errors import InputError

NONE = "none"
"""As `task.time`, the rows are in order. As `task.zone`, times are UTC and lose their zone."""
FAULT = "is not a time. Fix or remove that row, or set task.date_format, as in %d.%m.%Y."

_CLOCK = ("hour", "minute", "second")
# What may follow each part of a time, the likeliest first.
_FINER = {"year": ("month", "doy", "quarter", "week"), "month": ("day",), "doy": ("hour",)}
_FINER |= {"day": ("hour",), "hour": ("minute",), "minute": ("second",)}
_MOST_ENDS = 10**6
_SPREADSHEETS_1970 = 25569
_MARKS = {"quarter": "Q", "week": "W", "doy": "D"}


class Times(NamedTuple):
    """How to read a table's times.

    Attributes:
        select: the SQL of what `read` needs from each row.
        read: a data frame of that → each row's time, NaN where it has none.
        unit: "seconds" from 1970 for dates, else "years" or "units".
        zone: if there is one, those seconds are UTC.
    """

    select: str
    read: Callable[[pd.DataFrame], np.ndarray]
    unit: str
    zone: str = ""


def _cell(table: Table, name: str) -> str:
    return cells.text(table.column(name, "task.time"))


def _first_cells(table: Table, name: str) -> list[str]:
    return _first(table, _cell(table, name))


def _first(table: Table, cell: str) -> list[str]:
    return [x for (x,) in table.all(f"SELECT {cell} FROM source WHERE {cell} NOT NULL LIMIT 100")]


def _are_dates(found: Sequence[str], date_format: str = "") -> bool:
    if date_format:
        return 2 * np.isfinite(_formatted(pd.Series(found), date_format)).sum() > len(found)
    return dates.are_dates(found)


def _formatted(text: pd.Series, date_format: str) -> np.ndarray:
    try:
        form = date_format.replace("%-", "%")
        return dates.seconds(pd.to_datetime(text, format=form, errors="coerce", utc=True))
    except (ValueError, re.error) as error:
        raise InputError(f"task.date_format must be as for strptime: {error}.") from None


def _are_clocks(found: Sequence[str]) -> bool:
    matches = (re.match(dates.STAMP, f"1970-01-01 {x}") for x in found)
    return 2 * sum(bool(x and x["day"] == "1970-01-01" and x["clock"]) for x in matches) > len(
        found
    )


def date_columns(
    table: Table, names: Sequence[str], numeric: Sequence[str], form: str
) -> list[str]:
    """Those of `names` that hold dates. Among numbers, only whole days such as 20240131 count."""
    first = table.one("SELECT COLUMNS('^c')::VARCHAR FROM source")
    days = {k for k, x in zip(table.types, first, strict=True) if re.fullmatch(r"\d{8}", x or "")}
    names = [x for x in names if x not in numeric or x in days]
    return [x for x in names if _are_dates(_first_cells(table, x), form)]


def find(
    table: Table, free: Sequence[str], dated: Sequence[str], kinds: Mapping[str, str], series: str
) -> list[str]:
    """The `free` columns that hold the time, given the `dated` ones and the `columns.kinds`."""

    def count(*names: str) -> int:
        listed = ", ".join(map(table.column, filter(None, names)))
        return table.one(f"SELECT count(*) FROM (SELECT DISTINCT {listed} FROM source)")[0]

    def finer(part: str) -> list[str]:
        following = next((x for x in _FINER.get(part, ()) if x in parts), None)
        return [parts[following], *finer(following)] if following else []

    rows = table.one("SELECT count(*) FROM source")[0]
    parts = {columns.part(x): x for x in reversed(free) if x not in dated}
    if dated:
        day = next((x for x in dated if count(x) > 1), dated[0])
        if any(":" in x for x in _first_cells(table, day) if "00:00:00" not in x):
            return [day]
        clocks = [x for x in free if x not in kinds and _are_clocks(_first_cells(table, x)[:9])]
        hours = finer("day") if count(day, series) < rows else []
        return [day, *(clocks[:1] or hours)]
    if "year" in parts:
        found = [parts["year"], *finer("year")]
        if count(*found) > 1 and (count(*found, series) == rows or len(found) > 1):
            return found
    for name in free:
        if " ".join(columns.words(name)) in columns.TIME_NAMES:
            return [name]
    others = [x for kind in (columns.TIME, columns.COUNTER) for x in free if kinds.get(x) == kind]
    return [x for x in others if count(x, series) == rows][:1] or [parts.get("year", NONE)]


def _stamp(table: Table, names: Sequence[str]) -> str:
    """The SQL of one cell that holds what these columns say together."""
    firsts = {name: _first_cells(table, name) for name in names}
    order = list(columns.PARTS)
    if all(map(columns.part, names)):
        names = sorted(names, key=lambda name: order.index(columns.part(name)))
    stamp, usual = "", ["year", "month", "day", *_CLOCK]
    for i, name in enumerate(names):
        cell = _cell(table, name)
        is_whole = all(re.fullmatch(r"\d+(\.0)?", x) for x in firsts[name])
        part = columns.part(name) or (usual[0] if usual else "")
        if not i and dates.are_dates(firsts[name]):
            part = "day"
        usual = usual[usual.index(part) + 1 :] if part in usual else list(_CLOCK)
        if len(names) > 1 and not i:  # A day that is typed as a time.
            cell = f"regexp_replace({cell}, '[T ]00:00(:00)?(.000)?$', '')"
        if is_whole:
            cell = rf"regexp_replace({cell}, '\.0$', '')"
        if is_whole and part in _CLOCK and i:
            cell = (
                f"'{' :'[part != 'hour']}' || lpad({cell}, greatest(length({cell}), 2)::INT, '0')"
            )
            cell += " || ':00'" * (part == "hour" and i == len(names) - 1)
        elif i:
            cell = f"' {_MARKS.get(part, '') * is_whole}' || {cell}"
        stamp += " || " * bool(i) + cell
    return stamp


def reader(table: Table, names: Sequence[str], task: Mapping[str, Any]) -> Times:
    """For the columns `names`, with a config's `interval`, `zone`, `date_format` and `decimal`."""
    if list(names) == [NONE]:
        return Times("line::DOUBLE AS t", lambda rows: rows["t"].to_numpy(), "units")
    unit, stamp = [*task["interval"].split(), "", ""][1], _stamp(table, names)
    if form := task["date_format"]:
        select = f"{stamp} AS day, '' AS clock, '' AS zone, '' AS shift"
        rows = _ends_of_days(table, select)
        return _zoned(table, names, task, select, rows, lambda x: _formatted(x["day"], form))
    found = _first(table, stamp)
    are_decimals = all(re.fullmatch(r"\d+[.,]\d+", x) for x in found)
    are_months = all(re.fullmatch(r"\d{4}\.(0\d|1[0-2])|(0\d|1[0-2])\.\d{4}", x) for x in found)
    if unit in ("units", "years") or (are_decimals and not are_months) or not _are_dates(found):
        return _numbered(table, names, task, unit)
    groups = ["day", "clock", "zone", "shift"]
    parts = f"regexp_extract(coalesce({stamp}, ''), '{dates.STAMP}', {groups})"
    rows = _ends_of_days(table, f"unnest({parts})")
    days = list(rows["day"].unique())
    readings = dates.likeliest(days, unit == "months" if unit else None)
    for other in readings[1:]:
        day = days[np.argmax(np.abs(readings[0] - other) > 0)].replace("'", "''")
        problem = "may have its day or its month first. Set task.date_format, as in %d/%m/%Y."
        table.refuse_any(f"({parts}).day = '{day}'", names[0], problem)
    midnights = pd.Series(readings[0] if readings else np.nan, days)

    def wall(rows: pd.DataFrame) -> np.ndarray:
        return rows["day"].map(midnights).to_numpy(float) + dates.clock_seconds(rows["clock"])

    return _zoned(table, names, task, f"unnest({parts})", rows, wall)


def _ends_of_days(table: Table, select: str) -> pd.DataFrame:
    """The first and the last time of each day, which show its spelling and its zone."""
    ends = "SELECT day, zone, shift, unnest([min(clock), max(clock)]) AS clock"
    query = f"{ends} FROM (SELECT {select} FROM source) GROUP BY 1, 2, 3"
    return table.db.execute(f"{query} ORDER BY ALL LIMIT {_MOST_ENDS}").df()


def _numbered(table: Table, names: Sequence[str], task: Mapping[str, Any], unit: str) -> Times:
    """Plain numbers, which are dates if they are as large as Unix's or a spreadsheet's."""
    if len(names) > 1 and unit not in ("units", "rows"):
        table.refuse_any("true", names[0], FAULT)
    table.refuse_any(f"{cells.any_number(table, names[0])} IS NULL", names[0], FAULT)
    (value,) = cells.numbers(table, names[:1], "task.time", task["decimal"])
    largest, fractions = table.one(
        f"SELECT max(abs({value})), count_if({value} % 1 <> 0) FROM source"
    )
    seconds = [f"{value} / {x}" for x in (1, 1e3, 1e6, 1e9) if 3e8 < largest / x < 5e9]
    if columns.words(names[0]) in (["date"], ["datetime"]) and 2e4 < largest < 6e4:
        seconds = [f"round(({value} - {_SPREADSHEETS_1970}) * {DAY})"]
    if seconds and unit != "units":
        select = (
            f"floor({seconds[0]} / {DAY}) AS day, {seconds[0]} AS clock, '' AS zone, '' AS shift"
        )
        rows = _ends_of_days(table, select)
        return _zoned(table, names, task, select, rows, lambda x: x["clock"].to_numpy(float))
    is_years = columns.part(names[0]) == "year" and not fractions
    return Times(
        f"{value} AS t", lambda rows: rows["t"].to_numpy(), "years" if is_years else "units"
    )


def _zoned(
    table: Table,
    names: Sequence[str],
    task: Mapping[str, Any],
    select: str,
    rows: pd.DataFrame,
    wall: Callable[[pd.DataFrame], np.ndarray],
) -> Times:
    """Finds the zone from some `rows` of the parts that `select` gives and `wall` reads."""

    def instants(rows: pd.DataFrame) -> np.ndarray:
        return wall(rows) - dates.shift_seconds(rows["shift"])

    if task["zone"] == NONE:
        return Times(select, instants, "seconds")
    rows = rows[np.isfinite(instants(rows))]
    t, clocks, named = instants(rows), wall(rows), set(rows["zone"]) - {""}
    is_utc = named & {"Z", "UTC", "GMT"} or "%z" in task["date_format"]
    is_naive = not (is_utc or (rows["shift"] != "").any())
    zone = table.zones.get(names[0], "").removeprefix("UTC") or task["zone"]
    zone = zone or next(filter(dates.is_zone, named if is_naive and len(named) == 1 else ()), "")
    if zone and not dates.is_zone(zone):
        raise InputError(f"task.zone must be a zone such as Europe/Berlin, got {zone!r}.")
    if (t != clocks).any():
        zone = dates.zone_of(t, clocks, zone)
        if not zone and not (clocks % DAY).any():  # Days in several zones.
            return Times(select, wall, "seconds")
    elif zone and is_naive and rows["clock"].dtype.kind != "f":

        def localised(rows: pd.DataFrame) -> np.ndarray:
            local = dates.index(wall(rows)).tz_localize(
                zone, np.ones(len(rows), bool), "shift_forward"
            )
            return dates.seconds(local.tz_convert("UTC"))

        return Times(select, localised, "seconds", zone)
    elif not zone and len(hours := np.unique(t % DAY)) == 2 and np.ptp(hours) % (22 * 3600) == 3600:
        zone = dates.zone_of(t, (t / DAY).round() * DAY, "")  # Local midnights, written as UTC.
    return Times(select, instants, "seconds", zone)
