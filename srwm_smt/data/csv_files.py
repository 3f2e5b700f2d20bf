"""Finds the delimiter and the header of a CSV file, and writes a clean copy of its rows."""

import csv
import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from srwm_smt.errors import InputError

UNNAMED = "Unnamed: "
"""Starts the name of a column that has none, such as a data frame's index."""
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "?")

_NONE = "\x1f"  # The delimiter of a file with one column.
_DELIMITERS = "\t;|," + _NONE
_LINES_SNIFFED = 200
_MOST_HEADER_ROWS = 5
_LONGEST_RECORD = 1 << 24

_Row = tuple[int, list[str]]
"""A line's number and its cells."""


class Layout(NamedTuple):
    """`ragged` is the first line with too few or too many cells, and its error."""

    delimiter: str
    names: list[str]
    longest: int
    ragged: tuple[int, str] | None


def copy(text: IO[str], out: IO[str], path: Path, is_measured: bool) -> Layout:
    """Writes each row after its line's number. Measurements may have a header of several rows."""
    start = [x.replace("\ufeff", "") for x in itertools.islice(text, _LINES_SNIFFED)]
    delimiter, rows = _from_header(start, path)
    levels = _header_rows(rows) if is_measured else 1
    header, names = rows[levels - 1][0], column_names([x for _, x in rows[:levels]], path)
    while names[-1].startswith(UNNAMED):
        names.pop()
    writer, width, longest, ragged = csv.writer(out, lineterminator="\n"), len(names), 0, None
    for line, row in _rows(itertools.chain(start, text), delimiter):
        if line <= header:
            continue
        if len(row) < width or any(row[width:]):
            problem = f"has {len(row)} cells, and the header on line {header} has {width}"
            ragged = ragged or (line, f"{path}, line {line}, {problem}. Fix or remove that line.")
            row += [""] * width
        longest = max(longest, writer.writerow([line, *row[:width]]))
    return Layout(delimiter, names, longest, ragged)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[_Row]:
    """Those that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_RECORD))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    return ((reader.line_num, row) for row in stripped if any(row))


def _from_header(lines: Sequence[str], path: Path) -> tuple[str, list[_Row]]:
    """The delimiter, and the rows from the header on. That is the first full row, if of words."""
    for delimiter in _DELIMITERS:
        rows = list(_rows(lines, delimiter))
        if not rows or (statistics.mode(len(x) for _, x in rows) == 1 and delimiter != _NONE):
            continue
        ends = [max(i for i, cell in enumerate(row) if cell) + 1 for _, row in rows]
        width = statistics.mode(ends[::-1])
        rows = rows[next(i for i, end in enumerate(ends) if end >= width) :]
        names = rows[0][1]
        has_word = any(re.match(r"[^-+.,\d]", name) for name in names)
        if has_word and not any(re.search(r"(^|[\t;|,])[-+]?\d*[.,]\d+$", x) for x in names):
            return delimiter, rows
    raise InputError(f"{path} needs a header that names its columns, and rows below it.")


def _header_rows(rows: Sequence[_Row]) -> int:
    """More than one where units follow the names, or pandas has written levels of columns."""

    def is_value(cell: str) -> bool:
        return bool(re.match(r"\W*\d[^a-zA-Z/]*([eE][-+]?\d+)?$|\[\W*\d|.*\d{4}", cell))

    cells = [row for _, row in rows]
    typical = cells[min(_MOST_HEADER_ROWS, len(cells) - 1)]
    numbers, levels = [i for i, cell in enumerate(typical) if is_value(cell)], 1
    for count, row in enumerate(cells[1:_MOST_HEADER_ROWS], 2):
        found = [row[i] for i in numbers if i < len(row)]
        if found and not any(map(is_value, found)):
            levels = count
        elif not found or is_value(found[0]) or found[0].lower() in MISSING:
            break
    return levels


def column_names(levels: Sequence[Sequence[str]], where: object) -> list[str]:
    """From the rows of a header: the first, joined with the others where its names repeat."""
    columns = [list(x) for x in itertools.zip_longest(*levels, fillvalue="")]
    if len(levels) > 1 and not all(x[-1] for x in columns):  # The last row names the index.
        columns = [x[-1:] if x[-1] and not columns[-1][-1] and len(x) > 2 else x for x in columns]
    tops = [x[0] for x in columns]
    names = [
        " ".join(filter(None, x)) if not x[0] or tops.count(x[0]) > 1 else x[0] for x in columns
    ]
    names = [unicodedata.normalize("NFC", x) or f"{UNNAMED}{i}" for i, x in enumerate(names)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{where} has two columns named {twice!r}. Rename one.")
    return names
