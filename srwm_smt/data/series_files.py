"""Reads a table of measurements as series on an even grid of time."""

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from srwm_smt.data import calendars, cells, folders, frames, tables, time_columns
from srwm_smt.data import columns as kinds_of
from srwm_smt.data.calendars import ROWS, Calendar
from srwm_smt.data.csv_files import UNNAMED
from srwm_smt.data.tables import Table
from srwm_smt.data.time_columns import NONE
from srwm_smt.errors import InputError
from srwm_smt.storage import as_path

_FOUND = ("targets", "inputs", "time", "series", "interval", "zone")
_FIELDS = (*_FOUND, "encoding", "decimal", "date_format")
_CELLS_AT_ONCE = 1 << 18
_TIMES_SAMPLED = 100_000


@dataclasses.dataclass(frozen=True)
class Series:
    """S series, end to end.

    Attributes:
        values: float64 [rows, columns], NaN where missing.
        fields: the `targets`, `inputs`, `time`, `series`, `interval` and `zone` that were given
            or found.
        names: of each series; "" where the table has only one.
        lengths: the rows of each.
        starts: where each begins on the grid that all share.
        last_times: of each, in seconds from 1970 if they are dates.
        recent_times: the table's last few.
        notes: what the reader left out or filled in.
    """

    values: np.ndarray
    fields: dict[str, Any]
    names: list[str]
    lengths: list[int]
    starts: list[int]
    last_times: list[float]
    recent_times: list[float]
    notes: list[str]

    @property
    def calendar(self) -> Calendar:
        """The grid."""
        zone = self.fields["zone"]
        return Calendar.named(self.fields["interval"], "" if zone == NONE else zone)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Each series' first row in `values`."""
        return np.cumsum(self.lengths) - self.lengths

    def rows(self, series: int) -> np.ndarray:
        """The `values` of one series."""
        return self.values[self.offsets[series] :][: self.lengths[series]]

    def later_times(self, series: int, count: int) -> list[Any]:
        """The times of the next rows. With no even grid, their numbers from 1."""
        return self.calendar.after(self.last_times[series], count, self.recent_times)


def columns(fields: Mapping[str, Any]) -> list[str]:
    """The columns of `Series.values`: the targets, and then the other inputs."""
    return list(dict.fromkeys([*fields["targets"], *fields["inputs"]]))


def read(path: Path, task: Mapping[str, Any], *, is_settled: bool = False) -> Series:
    """Converts the file once, into the cache.

    `task` is a config's section. If it `is_settled`, training has chosen its columns.
    """
    fields = json.loads(json.dumps({name: task[name] for name in _FIELDS}))
    convert = functools.partial(_convert, path, fields, is_settled)
    return _opened(tables.cached(path, f"series-2-{fields}-{is_settled}", convert), path)


def recent(source: Any, task: Mapping[str, Any]) -> Series:
    """A file, a data frame or a dictionary of columns to forecast from. It is not cached."""
    with folders.scratch() as scratch:
        is_file = isinstance(source, str | os.PathLike)
        path = as_path(source) if is_file else frames.write(source, scratch)
        _convert(path, {name: task[name] for name in _FIELDS}, True, scratch / "series")
        return _opened(scratch / "series", path)


def _opened(folder: Path, path: Path) -> Series:
    about = json.loads((folder / "about.json").read_text())
    for note in about["notes"]:
        warnings.warn(f"{tables.title(path)}: {note}", stacklevel=1)
    values = np.memmap(folder / "values", np.float64, "r").reshape(sum(about["lengths"]), -1)
    return Series(values, **about)


def _convert(path: Path, fields: dict[str, Any], is_settled: bool, folder: Path) -> None:
    folder.mkdir()
    with tables.opened(path, fields["encoding"]) as table, (folder / "values").open("wb") as out:
        notes = (_find_time if is_settled else _choose_columns)(table, fields)
        times = _load(table, fields)
        latest = f"SELECT DISTINCT t FROM timed ORDER BY t DESC LIMIT {_TIMES_SAMPLED}"
        sample = table.db.execute(latest).fetchnumpy()["t"][::-1]
        each = "SELECT name, count(*), min(t), max(t) FROM timed GROUP BY 1 ORDER BY 1"
        names, counts, firsts, lasts = map(np.array, zip(*table.all(each), strict=True))
        for calendar in _calendars(table, fields, times, sample):
            if _lay_out(table, calendar, firsts.min(), counts.sum(), out):
                break
        else:
            raise InputError(
                f"The rows of {table.title} must be {fields['interval']} apart, as in training."
            )
    lengths, starts = counts, 1 - counts  # With no grid, series of unequal lengths end together.
    if calendar.unit != "rows":
        starts, ends = (calendar.steps(t, firsts.min()).astype(int) for t in (firsts, lasts))
        lengths = ends - starts + 1
    elif not fields["interval"] and len(sample) > 1:
        notes.append("The times are not evenly spaced, so each row counts as one step.")
    if gaps := lengths.sum() - counts.sum():
        notes.append(f"{gaps} steps of {calendar} have no row, and count as missing.")
    fields |= {"interval": str(calendar), "zone": times.zone or NONE * (fields["zone"] == NONE)}
    about = {"names": names, "lengths": lengths, "starts": starts, "last_times": lasts}
    about = {name: x.tolist() for name, x in (about | {"recent_times": sample[-24:]}).items()}
    about |= {"fields": {name: fields[name] for name in _FOUND}, "notes": notes}
    (folder / "about.json").write_text(json.dumps(about))


def _survey(table: Table, fields: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The columns that no field names, and what each of them is unless it is a measurement."""
    for field in ("targets", "inputs"):
        for name in fields[field]:
            table.column(name, f"task.{field}")
    free = [
        x for x in table.types if x not in (*columns(fields), *fields["time"], fields["series"])
    ]
    numeric = [x for x in cells.numeric_columns(table) if x in free]
    kinds = kinds_of.kinds(table, numeric, fields["series"], "task.series")
    dated = time_columns.date_columns(table, free, numeric, fields["date_format"])
    if (
        not fields["targets"] and {*numeric} - {*dated} <= kinds.keys()
    ):  # A ramp may be all there is.
        counters = [x for x in numeric if kinds.get(x) == kinds_of.COUNTER]
        kinds = {name: x for name, x in kinds.items() if name not in counters[-1:]}
    if not fields["time"]:
        fields["time"] = time_columns.find(table, free, dated, kinds, fields["series"])
    kinds |= {x: "not numbers" for x in free if x not in numeric}
    return [x for x in free if x not in fields["time"]], kinds | dict.fromkeys(dated, kinds_of.TIME)


def _choose_columns(table: Table, fields: dict[str, Any]) -> list[str]:
    """Fills in the empty fields that name columns, and notes what is left out."""
    asked = dict(fields)
    free, kinds = _survey(table, fields)
    # With no time, no repeated one would show that the table has several series.
    if fields["time"] == [NONE] and not fields["series"]:
        for name in filter(kinds_of.is_named_id, (x for x in free if x in kinds)):
            repeats = f"count(DISTINCT {table.column(name)}) BETWEEN 2 AND count(*) / 8"
            if table.one(f"SELECT {repeats} FROM source")[0]:
                fields |= asked | {"series": name}
                return _choose_columns(table, fields)
    measured = [x for x in free if x not in kinds]
    if not fields["targets"]:
        fields["targets"], measured = measured, []
    fields["inputs"] = fields["inputs"] or measured
    unused = {x: kinds[x] for x in free if x in kinds and not x.startswith((UNNAMED, "__index_"))}
    notes = [f"{kinds_of.left_out(unused)} task.targets and task.inputs can name them."] * bool(
        unused
    )
    if not fields["targets"]:
        raise InputError(" ".join([f"{table.title} has no measurements to forecast.", *notes]))
    return notes


def _find_time(table: Table, fields: dict[str, Any]) -> list[str]:
    """Later rows may name their time otherwise, have none, or be one series with no name."""
    if fields["series"] not in table.types:
        fields["series"] = ""
    if list(fields["time"]) != [NONE] and not {*fields["time"]} <= table.types.keys():
        fields["time"] = []
        _survey(table, fields)
    return []


def _load(table: Table, fields: dict[str, Any]) -> time_columns.Times:
    """Makes the table `timed` (line, name, t, v0, …)."""
    values = cells.numbers(table, columns(fields), "task.targets", fields["decimal"])
    name = "''"
    if fields["series"]:
        name = f"nfc_normalize({table.column(fields['series'], 'task.series')}::VARCHAR)"
        table.refuse_any(f"{name} IS NULL", fields["series"], "names no series.")
    if list(fields["time"]) == [NONE]:
        fields["interval"] = ROWS
    times = time_columns.reader(table, fields["time"], fields)
    listed = ", ".join(f"{x} AS v{i}" for i, x in enumerate(values))
    select = f"SELECT line, {name} AS name, {{}}, {listed} FROM source"
    table.db.execute(f"CREATE TABLE timed AS {select.replace('{}', '0::DOUBLE AS t')} LIMIT 0")
    for rows in table.frames(select.replace("{}", times.select), _CELLS_AT_ONCE // len(values)):
        rows["t"] = times.read(rows)
        for line in rows["line"][~np.isfinite(rows["t"])]:
            table.refuse_any(f"line = {line}", fields["time"][0], time_columns.FAULT)
        table.db.append(
            "timed", rows[["line", "name", "t", *rows.columns[rows.columns.str.match(r"v\d")]]]
        )
    twice = "SELECT min(line), max(line) FROM timed GROUP BY name, t HAVING count(*) > 1 ORDER BY 1"
    if lines := table.one(twice):
        raise InputError(
            f"{table.place(lines[0])} has the same time as {lines[1]}. If the table holds several "
            "series, name their column with task.series. If the time has several columns, list "
            f"all in task.time. Or set task.time={NONE} to take the rows in order."
        )
    return times


def _calendars(
    table: Table, fields: dict[str, Any], times: time_columns.Times, sample: np.ndarray
) -> list[Calendar]:
    """The grids to try, in order."""
    if fields["interval"]:
        wanted = Calendar.named(fields["interval"], times.zone)
        if wanted.unit != "rows" and (wanted.unit in ("units", "years")) == (
            times.unit == "seconds"
        ):
            return []
        return [wanted]
    gaps = "SELECT round(t - lag(t) OVER (PARTITION BY name ORDER BY t), 6) AS gap FROM timed"
    usual = table.one(
        f"SELECT gap FROM ({gaps}) WHERE gap > 0 GROUP BY 1 ORDER BY count(*) DESC, 1"
    )
    found = calendars.candidates(sample, usual[0], times.unit, times.zone) if usual else []
    return [*found, Calendar.named(ROWS)]


def _lay_out(table: Table, calendar: Calendar, origin: float, rows: int, out: IO[bytes]) -> bool:
    """Writes the values, with NaN for a step that has no row, if they fill half of this grid."""
    out.seek(0)
    out.truncate()
    width = len(table.all("DESCRIBE timed")) - 3
    query = "SELECT name, t, COLUMNS('^v') FROM timed ORDER BY name, t"
    room, name, step = 2 * rows + 2, None, 0.0
    for block in table.frames(query, _CELLS_AT_ONCE // width):
        names, jumps = block.pop("name").to_numpy(object), np.ones(len(block))
        t = block.pop("t").to_numpy()
        if calendar.unit != "rows":
            steps = calendar.steps(t, origin)
            jumps = np.where(
                names == [name, *names[:-1]], np.diff(steps, prepend=step), 1 + 0 * steps
            )
            name, step = names[-1], steps[-1]
        room -= jumps.sum()
        if not ((jumps >= 1).all() and room >= 0):
            return False
        values = np.full((int(jumps.sum()), width), np.nan)
        values[jumps.cumsum().astype(int) - 1] = block.to_numpy(float)
        out.write(values.tobytes())
    return True
