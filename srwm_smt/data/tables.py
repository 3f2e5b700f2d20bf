"""Opens CSV, JSON Lines and Parquet files as one kind of DuckDB table."""

import contextlib
import csv
import dataclasses
import glob
import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from srwm_smt.data import files, folders
from srwm_smt.errors import InputError, summary, unknown_name

JSON = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *JSON, *PARQUET)

_NONE = "\x1f"  # The delimiter of a file with one column.
_DELIMITERS = "\t;|," + _NONE
_LINES_SNIFFED = 200
_LONGEST_RECORD = 1 << 24
_SETTINGS = {"memory_limit": "512MB", "threads": 2, "autoinstall_known_extensions": False}


@dataclasses.dataclass(frozen=True)
class Table:
    """The view `source`, whose columns are `line` and then c0, c1 and so on.

    Attributes:
        path: of the file.
        db: DuckDB's connection.
        types: DuckDB's type of each column, by the name that the file gives it.
        delimiter: of a CSV file, whose columns are all text. `line` then counts lines, not rows.
    """

    path: Path
    db: Any
    types: dict[str, str]
    delimiter: str = ""

    def column(self, name: str, field: str) -> str:
        """The SQL name of the column that the config's `field` names."""
        if name not in self.types:
            raise InputError(
                f"{self.path}: {unknown_name(f'column for {field}', name, self.types)}"
            )
        return f"c{list(self.types).index(name)}"

    def one(self, query: str) -> Any:
        """The first row of a query's result, or None."""
        return self.db.execute(f"FROM ({query}) LIMIT 1").fetchone()

    def blocks(self, query: str, rows: int) -> Iterator[list[tuple]]:
        """A query's result, so many rows at a time."""
        result = self.db.execute(query)
        return iter(lambda: result.fetchmany(rows), [])

    def refuse_any(self, condition: str, name: str, problem: str) -> None:
        """Raises on the first row that meets `condition`, and quotes its cell in column `name`."""
        cell = f"{self.column(name, '')}::VARCHAR"
        if found := self.one(f"SELECT line, {cell} FROM source WHERE {condition}"):
            text = (found[1] or "")[:60]
            raise InputError(f"{self.place(found[0])}: {text!r} in column {name!r} {problem}")

    def place(self, line: int) -> str:
        """Names a row in a message."""
        return f"{self.path}, {'line' if self.delimiter else 'row'} {line}"


@contextlib.contextmanager
def opened(path: Path, encoding: str = "") -> Iterator[Table]:
    """A file is CSV unless its suffix says otherwise. An empty `encoding` is detected."""
    import duckdb  # Imported late, to keep other runs quick to start.

    folders.check_is_file(path)
    with (
        folders.scratch() as scratch,
        duckdb.connect(scratch / "db", config=_SETTINGS) as db,  # type: ignore[arg-type]
    ):
        copy = scratch / "copy"
        try:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            read = _from_records if files.kind(path) in (*JSON, *PARQUET) else _from_csv
            yield read(path, encoding, db, copy)
        except (duckdb.Error, csv.Error) as error:
            reason = summary(error).replace(str(copy), path.name)
            raise InputError(f"{path} cannot be read as a table ({reason}).") from None


def _literal(path: Path) -> str:
    return "'" + glob.escape(str(path)).replace("'", "''") + "'"


def _from_records(path: Path, encoding: str, db: Any, copy: Path) -> Table:
    source = f"read_parquet({_literal(path)}, hive_partitioning = false)"
    if files.kind(path) in JSON:
        with files.open_text(path, encoding) as text, copy.open("w", encoding="utf-8") as out:
            out.writelines(x.replace("\ufeff", "") for x in iter(lambda: text.read(1 << 20), ""))
        source = f"read_json({_literal(copy)}, sample_size = -1, hive_partitioning = false)"
    types = {name: kind for name, kind, *_ in db.execute(f"DESCRIBE FROM {source}").fetchall()}
    columns = ", ".join(f"c{i}" for i in range(len(types)))
    db.execute(
        f"CREATE VIEW source AS SELECT row_number() OVER () AS line, * FROM {source} t({columns})"
    )
    return Table(path, db, types)


def _from_csv(path: Path, encoding: str, db: Any, copy: Path) -> Table:
    """DuckDB reads a clean copy: its own sniffer drops all rows above a ragged one in silence."""
    with files.open_text(path, encoding) as text, copy.open("w", encoding="utf-8") as out:
        start = [x.replace("\ufeff", "") for x in itertools.islice(text, _LINES_SNIFFED)]
        delimiter, header, names = _layout(start, path)
        _copy_rows(itertools.chain(start, text), delimiter, header, len(names), out, path)
    columns = {"line": "BIGINT"} | {f"c{i}": "VARCHAR" for i in range(len(names))}
    db.execute(
        f"CREATE VIEW source AS FROM read_csv({_literal(copy)}, auto_detect = false, "
        f"header = false, escape = '\"', columns = {columns}, hive_partitioning = false)"
    )
    return Table(path, db, dict.fromkeys(names, "VARCHAR"), delimiter)


def _rows(lines: Any, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row that is not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_RECORD))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    return ((reader.line_num, row) for row in stripped if any(row))


def _layout(lines: Sequence[str], path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, and the line and the names of the header: the first full row, if of words."""
    for delimiter in _DELIMITERS:
        rows = list(_rows(lines, delimiter))
        if not rows or (statistics.mode(len(x) for _, x in rows) == 1 and delimiter != _NONE):
            continue
        ends = [max(i for i, cell in enumerate(row) if cell) + 1 for _, row in rows]
        width = statistics.mode(ends[::-1])
        line, names = next(
            (n, row) for (n, row), end in zip(rows, ends, strict=True) if end >= width
        )
        has_word = any(re.match(r"[^-+.,\d]", name) for name in names)
        if has_word and not any(re.search(r"(^|[\t;|,])[-+]?\d*[.,]\d+$", x) for x in names):
            return delimiter, line, _named(names, path)
    raise InputError(f"{path} needs a header that names its columns, and rows below it.")


def _named(cells: list[str], path: Path) -> list[str]:
    """A column with no name, such as a data frame's index, gets one that starts with NUL."""
    names = [unicodedata.normalize("NFC", x) or f"\0{i}" for i, x in enumerate(cells)]
    if twice := [name for i, name in enumerate(names) if name in names[:i]]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    while names[-1].startswith("\0"):
        names.pop()
    return names


def _copy_rows(
    lines: Any, delimiter: str, header: int, width: int, out: IO[str], path: Path
) -> None:
    writer = csv.writer(out, lineterminator="\n")
    for line, row in _rows(lines, delimiter):
        if line > header:
            if len(row) < width or any(row[width:]):
                raise InputError(
                    f"{path}, line {line}, has {len(row)} cells, and the header on line {header} "
                    f"has {width}. Fix or remove that line."
                )
            writer.writerow([line, *row[:width]])
