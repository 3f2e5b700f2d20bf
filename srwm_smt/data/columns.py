"""Tells a table's measurements from its ids, counters, constants and parts of a date."""

import itertools
import re
from collections.abc import Sequence

from srwm_smt.data import cells
from srwm_smt.data.tables import Table

ID, COUNTER, CONSTANT, TIME = "an id", "a counter", "a constant", "a time"
PARTS = {
    "year": ("year", "yr", "yyyy", "jahr", "año", "ano", "anno", "année"),
    "quarter": ("quarter", "qtr"),
    "month": ("month", "mnth", "mo", "monat", "mes", "mois"),
    "week": ("week", "wk", "week of year", "weekofyear"),
    "doy": ("doy", "day of year", "dayofyear"),
    "day": ("day", "dy", "day of month", "tag", "día", "jour"),
    "hour": ("hour", "hr", "hour of day", "hour ending", "stunde", "hora", "heure"),
    "minute": ("minute",),
    "second": ("second",),
    "weekday": ("weekday", "day of week", "dayofweek", "dow"),
}
"""The names of the columns that hold each part of a time."""
TIME_NAMES = ("date", "datetime", "time", "timestamp", "ds", "datum", "fecha")

_STAMP_WORDS = {*TIME_NAMES, "ts", "epoch", "unix", "at"}
_TARGET_NAMES = ("y", "value", "target")
_LEAST_EPOCH = 3e8
_LEAST_COUNTED = 8


def words(name: str) -> list[str]:
    """Of a column's name, in lower case and without a unit: "startTime (s)" has two."""
    name = re.sub(r"\s*[(\[].*|_(s|ms|sec|seconds)$", "", name)
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def part(name: str) -> str:
    """The key in `PARTS` of a column's name, or ""."""
    return next((key for key, names in PARTS.items() if " ".join(words(name)) in names), "")


def is_named_id(name: str) -> bool:
    """Whether its name says that a column identifies something."""
    found = words(name)
    return "id" in found[:1] + found[-1:] or found in (["index"], ["idx"], ["key"], ["series"])


def kinds(table: Table, names: Sequence[str], group: str, field: str) -> dict[str, str]:
    """What each of these columns of numbers is, if it is no measurement.

    `group` names the column of each row's series or class, if there is one. What never changes
    within a group is a constant.
    """
    if not names:
        return {}
    key = table.column(group, field) if group else "''"
    values = [cells.any_number(table, name) for name in names]
    each = (
        f"[min({x}), max({x}), count({x}), count_if({x} % 1 <> 0)] s{i}"
        for i, x in enumerate(values)
    )
    groups = f"SELECT {', '.join(each)} FROM source GROUP BY {key}"
    totals = (
        f"[min(s{i}[1]), max(s{i}[2]), sum(s{i}[3]), sum(s{i}[4]), max(s{i}[2] - s{i}[1]), "
        f"max(s{i}[3]), max(abs(s{i}[2] - s{i}[1] + 1 - s{i}[3]))]"
        for i in range(len(names))
    )
    found, stats = {}, table.one(f"SELECT {', '.join(totals)} FROM ({groups})")
    for name, x, (least, most, count, fractions, span, largest, skips) in zip(
        names, values, stats, strict=True
    ):
        if least is None or (not span and (largest > 1 or least == most)):
            found[name] = CONSTANT
        elif (
            " ".join(words(name)) in TIME_NAMES
            or (part(name) and not fractions)
            or (least > _LEAST_EPOCH and _STAMP_WORDS & {*words(name)})
        ):
            found[name] = TIME
        elif not fractions and is_named_id(name):
            found[name] = ID
        elif name.lower() in _TARGET_NAMES:
            continue
        elif not fractions and count >= _LEAST_COUNTED and (not skips or most - least + 1 == count):
            distinct = f"SELECT count(DISTINCT ({key}, {x})) FROM source WHERE {x} IS NOT NULL"
            found |= {name: COUNTER} if table.one(distinct)[0] == count else {}
    return found


def naming(table: Table, names: Sequence[str], group: str) -> list[str]:
    """Those of these columns that are the same within each group, and differ between all groups."""
    if not names:
        return []
    each = (f"min({x}) a{i}, max({x}) b{i}" for i, x in enumerate(map(table.column, names)))
    groups = f"SELECT count(*) n, {', '.join(each)} FROM source GROUP BY {table.column(group)}"
    steady = (f"max(n) > 1 AND bool_and(a{i} = b{i})" for i in range(len(names)))
    found = itertools.compress(names, table.one(f"SELECT {', '.join(steady)} FROM ({groups})"))
    counts = f"SELECT count(DISTINCT {{}}) = count(DISTINCT {table.column(group)}) FROM source"
    return [x for x in found if table.one(counts.format(table.column(x)))[0]]


def left_out(found: dict[str, str]) -> str:
    """A sentence on columns, given what each is."""
    return f"Left out {', '.join(f'{name!r} ({kind})' for name, kind in found.items())}."
