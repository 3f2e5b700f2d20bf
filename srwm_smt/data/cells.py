"""SQL that reads a table's cells as numbers and times, however they are spelt."""

import itertools
import re
from collections.abc import Sequence

from srwm_smt.data.tables import Table

_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', 'none', '-', '–', '?')"
_TYPED_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")
_GROUPING = {".": r"[,\s\x{a0}\x{202f}’'']", ",": r"[.\s\x{a0}\x{202f}’'']"}
# Cells and formats are compared with each run of these as one space.
_PUNCTUATION = r"[-/.,\s\x{a0}\x{202f}]+"
_MONTHS = ("%m", "%b", "%B")
_DAYS = [
    *("%Y %m %d", "%Y%m%d", *(f"%Y {m}" for m in _MONTHS), *(f"{m} %Y" for m in _MONTHS)),
    *(x for m in _MONTHS for y in ("%Y", "%y") for x in (f"%d {m} {y}", f"{m} %d {y}")),
]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H %M %S", " %H:%M:%S %f", " %I:%M %p", " %I:%M:%S %p")


def text(column: str) -> str:
    """A cell as text, or NULL if it says that its value is missing."""
    cell = f"trim({column}::VARCHAR)"
    return f"CASE WHEN lower({cell}) NOT IN {_MISSING} THEN {cell} END"


def _spelt_number(column: str, decimal: str) -> str:
    """NULL unless the cell is a number with this decimal mark. Signs of units are dropped."""
    cell = f"trim(regexp_replace(replace({column}::VARCHAR, '−', '-'), '[$€£¥%]', ''))"
    cell = rf"regexp_replace({cell}, '^\((.*)\)$', '-\1')"
    group = _GROUPING[decimal]
    pattern = rf"[-+]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?"
    plain = f"replace(regexp_replace({cell}, '{group}', '', 'g'), ',', '.')"
    return f"CASE WHEN regexp_full_match({cell}, '{pattern}') THEN try_cast({plain} AS DOUBLE) END"


def _plain(table: Table, names: Sequence[str]) -> list[bool]:
    """Whether each column is all numbers as a program writes them, which read far faster."""
    columns = [table.column(name, "") for name in names]
    counts = (f"count(try_cast({x}::VARCHAR AS DOUBLE)) = nullif(count({x}), 0)" for x in columns)
    return [bool(x) for x in table.one(f"SELECT {', '.join(counts)} FROM source")]


def numeric_columns(table: Table) -> list[str]:
    """The named columns in which most cells that are not missing are numbers."""

    def is_numeric(name: str, is_plain: bool) -> str:
        column = table.column(name, "")
        if is_plain or _TYPED_NUMBER.fullmatch(table.types[name]):
            return f"count({column}) > 0"
        either = ", ".join(_spelt_number(column, mark) for mark in ".,")
        return f"2 * count(coalesce({either})) > count({text(column)})"

    names = [x for x in table.types if not x.startswith(("\0", "Unnamed: ", "__index_level_"))]
    tests = ", ".join(map(is_numeric, names, _plain(table, names)))
    return list(itertools.compress(names, table.one(f"SELECT {tests} FROM source")))


def numbers(table: Table, names: Sequence[str], field: str, decimal: str = "") -> list[str]:
    """Each column as DOUBLE, NULL or NaN where missing. An empty `decimal` mark is detected."""
    columns = {name: table.column(name, field) for name in names}
    spelt = {k: x for k, x in columns.items() if not _TYPED_NUMBER.fullmatch(table.types[k])}
    if decimal != "," and table.delimiter != ";" and all(_plain(table, names)):
        spelt = {}
    decimal = decimal or (_decimal_mark(table, spelt, field) if spelt else ".")
    values = {
        name: _spelt_number(x, decimal) if name in spelt else f"{x}::DOUBLE"
        for name, x in columns.items()
    }
    faults = {
        name: f"({text(x)} IS NOT NULL AND NOT coalesce(isfinite({values[name]}), false))"
        if name in spelt
        else f"isinf({values[name]})"
        for name, x in columns.items()
    }
    found = table.one(f"SELECT {', '.join(f'bool_or({x})' for x in faults.values())} FROM source")
    for name in itertools.compress(faults, found):
        table.refuse_any(faults[name], name, "is not a finite number. Fix or empty that cell.")
    return list(values.values())


def _decimal_mark(table: Table, columns: dict[str, str], field: str) -> str:
    """The one under which more cells are numbers."""
    point, comma = ([_spelt_number(x, mark) for x in columns.values()] for mark in ".,")
    counts = ", ".join(f"list_sum([{', '.join(f'count({x})' for x in y)}])" for y in (point, comma))
    with_point, with_comma = table.one(f"SELECT {counts} FROM source")
    if with_point == with_comma:
        for (name, column), *readings in zip(columns.items(), point, comma, strict=True):
            # Only files from places with a decimal comma use semicolons and group with points.
            doubtful = "true" if table.delimiter == ";" else f"contains({column}::VARCHAR, ',')"
            table.refuse_any(
                f"{doubtful} AND {' <> '.join(readings)}",
                name,
                "may have a decimal mark or a thousands separator. "
                f"Set {field.partition('.')[0]}.decimal to '.' or ','.",
            )
    return "," if with_comma > with_point else "."


def _readings(table: Table, cell: str, date_format: str) -> dict[str, str]:
    """By format, the readings as TIMESTAMP under which most of the first cells are dates."""
    spaced = rf"regexp_replace({cell}, '(\d)T(\d)', '\1 \2')"
    spaced = f"trim(regexp_replace({spaced}, '{_PUNCTUATION}', ' ', 'g'))"
    iso = rf"CASE WHEN regexp_matches({cell}, '^\d{{4}}-') THEN try_cast({cell} AS TIMESTAMPTZ) END"
    readings = {"ISO 8601": f"({iso})::TIMESTAMP"}
    for form in (day + clock for day in _DAYS for clock in _CLOCKS):
        readings[form] = f"try_strptime({spaced}, '{form}')"
    # Spreadsheets leave out the clock at midnight.
    for form in (x for x in list(readings) if ":" in x):
        day = re.split(" %[HI]", form)[0]
        readings[form] = f"coalesce({readings[form]}, {readings[day]})"
    if date_format:
        form = date_format.replace("'", "''")
        readings = {date_format: f"try_strptime({cell}, '{form}')::TIMESTAMP"}
    counts = ", ".join(f"count_if(year({x}) > 999)" for x in readings.values())
    first = f"(FROM source WHERE {cell} IS NOT NULL LIMIT 100)"
    total, *found = table.one(f"SELECT count(*), {counts} FROM {first}")
    return {k: x for (k, x), n in zip(readings.items(), found, strict=True) if 2 * (n or 0) > total}


def is_date(table: Table, name: str, date_format: str = "") -> bool:
    """Whether most of a column's first cells are dates."""
    return bool(_readings(table, text(table.column(name, "")), date_format))


def times(table: Table, names: Sequence[str], date_format: str, decimal: str) -> tuple[str, bool]:
    """A DOUBLE for each row, and whether it is a date's seconds from 1970 or a plain number.

    Several columns, such as a day and an hour, are joined. Times with a zone become UTC.
    """
    parts = ", ".join(text(table.column(name, "task.time")) for name in names)
    readings = _readings(table, f"nullif(concat_ws(' ', {parts}), '')", date_format)
    advice = "is not a time. Fix or remove that row, or set task.date_format, as in %d.%m.%Y."
    if not readings:
        if date_format or names[0] not in numeric_columns(table):
            table.refuse_any("true", names[0], advice)
        (value,) = numbers(table, names[:1], "task.time", decimal)
        table.refuse_any(f"NOT coalesce(isfinite({value}), false)", names[0], advice)
        return value, False

    def summary(x: str) -> tuple[int, int, bool]:
        distinct = f"SELECT DISTINCT epoch({x}) AS t FROM source"
        gaps = f"SELECT t - lag(t) OVER (ORDER BY t) AS gap FROM ({distinct})"
        read = table.one(f"SELECT count_if(year({x}) > 999), sum(hash(line, {x})) FROM source")
        return *read, table.one(f"SELECT max(gap) < 1.2 * min(gap) FROM ({gaps})")[0]

    found = {x: summary(x) for x in readings.values()}
    most = max(count for count, _, _ in found.values())
    distinct = {identity: x for x, (count, identity, _) in found.items() if count == most}
    # Read the wrong way round, days and months leave gaps.
    first, *others = [x for x in distinct.values() if found[x][2]] or distinct.values()
    table.refuse_any(f"NOT coalesce(year({first}) > 999, false)", names[0], advice)
    for other in others:
        problem = "may have its day or its month first. Set task.date_format, as in %d/%m/%Y."
        table.refuse_any(f"{first} <> {other}", names[0], problem)
    return f"epoch({first})", True
