"""SQL that reads a table's cells as numbers, however they are spelt."""

import itertools
import re
from collections.abc import Sequence

from srwm_smt.data.csv_files import MISSING, UNNAMED
from srwm_smt.data.tables import Table

_TYPED_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")
_GROUPING = {".": r"[,\s\x{a0}\x{202f}’'']", ",": r"[.\s\x{a0}\x{202f}’'']"}


def text(column: str) -> str:
    """A cell as text, or NULL if it says that its value is missing."""
    cell = f"trim({column}::VARCHAR)"
    return f"CASE WHEN lower({cell}) NOT IN {MISSING} THEN {cell} END"


def _spelt_number(column: str, decimal: str) -> str:
    """NULL unless the cell is true, false or a number with this decimal mark. Units are dropped."""
    cell = f"trim(regexp_replace(replace({column}::VARCHAR, '−', '-'), '[$€£¥%]', ''))"
    cell = rf"regexp_replace({cell}, '^\((.*)\)$', '-\1')"
    group = _GROUPING[decimal]
    pattern = rf"[-+]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?"
    plain = f"replace(regexp_replace({cell}, '{group}', '', 'g'), ',', '.')"
    number = f"WHEN regexp_full_match({cell}, '{pattern}') THEN try_cast({plain} AS DOUBLE)"
    truth = f"WHEN lower({column}::VARCHAR) IN ('true', 'false') THEN {column}::VARCHAR::BOOL::INT"
    return f"CASE {number} {truth} END"


def _plain(table: Table, names: Sequence[str]) -> list[bool]:
    """Whether each column is all numbers as a program writes them, which read far faster."""
    columns = [table.column(name) for name in names]
    counts = (f"count(try_cast({x}::VARCHAR AS DOUBLE)) = nullif(count({x}), 0)" for x in columns)
    return [bool(x) for x in table.one(f"SELECT {', '.join(counts)} FROM source")]


def numeric_columns(table: Table) -> list[str]:
    """The named columns in which most cells that are not missing are numbers."""

    def is_numeric(name: str, is_plain: bool) -> str:
        column = table.column(name)
        if is_plain or _TYPED_NUMBER.fullmatch(table.types[name]):
            return f"count({column}) > 0"
        either = ", ".join(_spelt_number(column, mark) for mark in ".,")
        return f"2 * count(coalesce({either})) > count({text(column)})"

    names = [x for x in table.types if not x.startswith((UNNAMED, "__index_level_"))]
    if not names:
        return []
    tests = ", ".join(map(is_numeric, names, _plain(table, names)))
    return list(itertools.compress(names, table.one(f"SELECT {tests} FROM source")))


def any_number(table: Table, name: str) -> str:
    """A column as DOUBLE with either decimal mark, or NULL: enough to tell what kind it is."""
    column = table.column(name)
    ways = [f"try_cast({column} AS DOUBLE)"]
    if not _TYPED_NUMBER.fullmatch(table.types[name]):
        ways = [f"try_cast({column}::VARCHAR AS DOUBLE)", *(_spelt_number(column, x) for x in ".,")]
    return f"nullif(coalesce({', '.join(ways)}), 'NaN'::DOUBLE)"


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
