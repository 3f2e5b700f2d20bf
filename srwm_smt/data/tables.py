"""Opens CSV, JSON and Parquet files as one kind of DuckDB table."""

import contextlib
import csv
import dataclasses
import glob
import json
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from srwm_smt.data import csv_files, dates, files, folders, frames
from srwm_smt.errors import InputError, summary, unknown_name

JSON = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *JSON, *PARQUET)

_SETTINGS = {"memory_limit": "512MB", "threads": 2, "autoinstall_known_extensions": False}
# DuckDB would guess each date's order apart, and take a wide record for one map.
_JSON_OPTIONS = (
    "sample_size = -1, hive_partitioning = false, map_inference_threshold = -1, "
    "dateformat = 'never %Y', timestampformat = 'never %Y'"
)
_MOST_NOTES = 20
_LARGEST_OBJECT = 1 << 26


@dataclasses.dataclass(frozen=True)
class Table:
    """The view `source`, whose columns are `line` and then c0, c1 and so on.

    Attributes:
        title: names the table in a message.
        db: DuckDB's connection.
        types: DuckDB's type of each column, by the name that the file gives it.
        delimiter: of a CSV file, whose columns are all text. `line` then counts lines, not rows.
        zones: of the columns of times whose type names one.
        ragged: the first line of a CSV file with too few or too many cells, and its error.
    """

    title: str
    db: Any
    types: dict[str, str]
    delimiter: str = ""
    zones: dict[str, str] = dataclasses.field(default_factory=dict)
    ragged: tuple[int, str] | None = None

    def column(self, name: str, field: str = "") -> str:
        """The SQL name of the column that the config's `field` names."""
        if name not in self.types:
            raise InputError(
                f"{self.title}: {unknown_name(f'column for {field}', name, self.types)}"
            )
        return f"c{list(self.types).index(name)}"

    def one(self, query: str) -> Any:
        """The first row of a query's result, or None."""
        return self.db.execute(f"FROM ({query}) LIMIT 1").fetchone()

    def all(self, query: str) -> list[tuple]:
        """A query's whole result."""
        return self.db.execute(query).fetchall()

    def blocks(self, query: str, rows: int) -> Iterator[list[tuple]]:
        """A query's result, so many rows at a time."""
        result = self.db.execute(query)
        return iter(lambda: result.fetchmany(rows), [])

    def frames(self, query: str, rows: int) -> Iterator[pd.DataFrame]:
        """As `blocks`, in data frames of at least 2,048 rows. Other queries may run meanwhile."""
        with self.db.cursor() as cursor:
            cursor.execute("SET TimeZone = 'UTC'").execute(query)
            while len(frame := cursor.fetch_df_chunk(rows // 2048 + 1)):
                yield frame

    def refuse_any(self, condition: str, name: str, problem: str) -> None:
        """Raises on the first row that meets `condition`, and quotes its cell in column `name`."""
        cell = f"{self.column(name)}::VARCHAR"
        if found := self.one(f"SELECT line, {cell} FROM source WHERE {condition}"):
            text = (found[1] or "")[:60]
            raise InputError(f"{self.place(found[0])}: {text!r} in column {name!r} {problem}")

    def place(self, line: int) -> str:
        """Names a row in a message."""
        return f"{self.title}, {'line' if self.delimiter else 'row'} {line}"


def title(path: Path) -> str:
    """Names a table's file in a message."""
    return frames.TITLE if frames.is_copy(path) else str(path)


def _check_is_file(path: Path) -> None:
    if frames.is_copy(path) and not path.exists():
        raise InputError("This run's table came from Python. Pass it to `load` as data=.")
    folders.check_is_file(path)


def cached(path: Path, recipe: str, write: Callable[[Path], object]) -> Path:
    """`folders.cached` for one table."""
    _check_is_file(path)
    return folders.cached([path], recipe, write)


@contextlib.contextmanager
def opened(path: Path, encoding: str = "", *, is_measured: bool = True) -> Iterator[Table]:
    """A file is CSV unless its suffix says otherwise. An empty `encoding` is detected.

    A table that `is_measured` holds numbers, and may have notes below them. Others hold prose.
    """
    import duckdb  # Imported late, to keep other runs quick to start.

    _check_is_file(path)
    with (
        folders.scratch() as scratch,
        duckdb.connect(scratch / "db", config=_SETTINGS) as db,  # type: ignore[arg-type]
    ):
        copy, kind = scratch / "copy", files.kind(path)
        try:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            if kind in PARQUET:
                table = _from_parquet(path, title(path), db, scratch)
            else:
                encoding = encoding or files.detect_encoding(path, is_measured)
                read = _from_json if kind in JSON else _from_csv
                table = read(path, encoding, db, copy, is_measured)
            end = _first_note(table) if is_measured else None
            if table.ragged and not (end and table.ragged[0] >= end):
                raise InputError(table.ragged[1])
            if end:
                db.execute("ALTER VIEW source RENAME TO noted")
                db.execute(f"CREATE VIEW source AS FROM noted WHERE line < {end}")
                warnings.warn(
                    f"{table.place(end)}, starts a note, which is left out.", stacklevel=1
                )
            yield table
        except (duckdb.Error, csv.Error, pyarrow.ArrowException) as error:
            reason = summary(error).replace(str(copy), path.name)
            raise InputError(f"{title(path)} cannot be read as a table ({reason}).") from None


def _literal(path: Path) -> str:
    return "'" + glob.escape(str(path)).replace("'", "''") + "'"


def _from_parquet(path: Path, name: str, db: Any, scratch: Path) -> Table:
    table = _from_records(f"read_parquet({_literal(path)}, hive_partitioning = false)", name, db)
    schema = pyarrow.parquet.read_schema(path)
    if re.search(rb'"period\[|"range", "name": "', (schema.metadata or {}).get(b"pandas", b"")):
        # Only pandas knows what its periods and its numbered indexes mean.
        return _from_parquet(frames.write(pd.read_parquet(path), scratch), name, db, scratch)
    zones = {x.name: x.type.tz for x in schema if getattr(x.type, "tz", None)}
    return dataclasses.replace(table, zones=zones)


def _from_json(path: Path, encoding: str, db: Any, copy: Path, is_measured: bool) -> Table:
    with files.open_text(path, encoding) as text, copy.open("w", encoding="utf-8") as out:
        out.writelines(x.replace("\ufeff", "") for x in iter(lambda: text.read(1 << 20), ""))
    if is_measured and files.kind(path) == ".json" and copy.stat().st_size < _LARGEST_OBJECT:
        with contextlib.suppress(ValueError):  # Unless it is one object of whole columns.
            if isinstance(columns := json.loads(copy.read_bytes()), dict):
                frame = frames.write(pd.DataFrame(columns), copy.parent)
                return _from_parquet(frame, str(path), db, copy.parent)
    return _from_records(f"read_json({_literal(copy)}, {_JSON_OPTIONS})", str(path), db)


def _from_records(source: str, name: str, db: Any) -> Table:
    types = {column: kind for column, kind, *_ in db.execute(f"DESCRIBE FROM {source}").fetchall()}
    names = ", ".join(f"c{i}" for i in range(len(types)))
    # A column of mixed types keeps its quotation marks otherwise.
    cells = (
        f"c{i} ->> '$' AS c{i}" if kind == "JSON" else f"c{i}"
        for i, kind in enumerate(types.values())
    )
    db.execute(
        f"CREATE OR REPLACE VIEW source AS SELECT row_number() OVER () AS line, {', '.join(cells)} "
        f"FROM {source} t({names})"
    )
    return Table(name, db, types)


def _from_csv(path: Path, encoding: str, db: Any, copy: Path, is_measured: bool) -> Table:
    """DuckDB reads a clean copy: its own sniffer drops all rows above a ragged one in silence."""
    with files.open_text(path, encoding) as text, copy.open("w", encoding="utf-8") as out:
        delimiter, names, longest, ragged = csv_files.copy(text, out, path, is_measured)
    columns = {"line": "BIGINT"} | {f"c{i}": "VARCHAR" for i in range(len(names))}
    size = 4 * longest  # In bytes. DuckDB's own limit is 2 MB.
    limits = f", max_line_size = {size}, buffer_size = {2 * size}, parallel = false" * (size > 1e6)
    db.execute(
        f"CREATE VIEW source AS FROM read_csv({_literal(copy)}, auto_detect = false, "
        f"header = false, escape = '\"', columns = {columns}, hive_partitioning = false{limits})"
    )
    return Table(str(path), db, dict.fromkeys(names, "VARCHAR"), delimiter, ragged=ragged)


def _first_note(table: Table) -> int | None:
    """The line from which the last rows are words, such as a source or a total, and not data."""
    cells = "SELECT line, coalesce(COLUMNS('^c')::VARCHAR, '') FROM source"
    if not (first := table.one(cells)):
        raise InputError(f"{table.title} has no rows.")
    last = table.one("SELECT max(line) FROM source")[0]
    shown = [i for i, name in enumerate(table.types, 1) if not name.startswith(csv_files.UNNAMED)]
    end = None
    for row in table.all(f"{cells} WHERE line > {last - _MOST_NOTES} ORDER BY line DESC"):
        filled = [row[i] for i in sorted({*shown, *[1] * bool(table.delimiter)}) if row[i]]
        if not any(row[1:]):
            continue
        words = filled and re.search(r"[^\W\d]{3}|^\W{3,}$", filled[0])
        if not words or filled[0].lower() in csv_files.MISSING or dates.are_dates(filled[:1]):
            break
        dated = [i for i in range(1, min(len(row), 6)) if dates.are_dates(first[i : i + 1])]
        if dated:
            is_note = not dates.are_dates([row[dated[0]]])
        else:
            is_note = len(filled) == 1 < len(shown) or bool(
                re.fullmatch(r"[-+.,\d]+", first[shown[0]])
            )
        if not is_note or row[0] == first[0]:
            break
        end = row[0]
    return end
