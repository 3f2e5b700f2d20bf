"""Series as windows of a history and a horizon, split by time."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import arrays, overlap, series_files
from srwm_smt.data.series_files import Series
from srwm_smt.data.sources import spread
from srwm_smt.data.tables import title
from srwm_smt.errors import InputError

_VALID_FRACTION, _TEST_FRACTION = 0.1, 0.2
_NUMBERS_AT_ONCE = 1 << 20
_ROWS_COMPARED = 1000


@dataclasses.dataclass(frozen=True)
class Windows:
    """Every window whose horizon lies within some rows. Its history may reach back before them.

    Attributes:
        series: the table.
        begin: [S], the first of those rows in each series.
        end: [S], the row after the last.
        history: rows before the forecast.
        horizon: rows in the forecast.
    """

    series: Series
    begin: np.ndarray
    end: np.ndarray
    history: int
    horizon: int

    @functools.cached_property
    def _firsts(self) -> np.ndarray:
        """Each series' first forecast row. A short series may begin with part of a history."""
        return np.maximum(self.begin, np.clip((self.end - self.horizon) // 2, 1, self.history))

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return np.cumsum([0, *(self.end - self.horizon + 1 - self._firsts).clip(0)])

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def series_of(self, index: np.ndarray) -> np.ndarray:
        """Window numbers [N] → their series [N]."""
        return np.searchsorted(self._bounds, index, "right") - 1

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        """Window numbers [N] → float64 [N, history + horizon, columns], NaN where missing."""
        series = self.series_of(index)
        origins = self._firsts[series] + index - self._bounds[series]
        rows = origins[:, None] + np.arange(-self.history, self.horizon)
        values = self.series.values[self.series.offsets[series, None] + rows.clip(0)]
        return np.where(rows[..., None] >= 0, values, np.nan)

    def numbers(self, count: int = 0, is_jittered: bool = False) -> Iterator[np.ndarray]:
        """Of `count` windows spread evenly, or of all, a few at a time."""
        index = spread(len(self), count, is_jittered)
        size = (self.history + self.horizon) * self.series.values.shape[1]
        step = _NUMBERS_AT_ONCE // size + 1
        return (index[i : i + step] for i in range(0, len(index), step))

    def rows(self, series: int) -> np.ndarray:
        """Those of one series."""
        return self.series.rows(series)[self.begin[series] : self.end[series]]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean and deviation in these rows."""
        return arrays.moments(*filter(len, map(self.rows, range(len(self.begin)))))


def _before(series: Series, held_out: Series) -> np.ndarray:
    """[S]: the rows of each series before the first that `held_out` has too."""
    lengths, places = np.array(series.lengths), {name: i for i, name in enumerate(held_out.names)}
    for i, j in ((i, places[name]) for i, name in enumerate(series.names) if name in places):
        later = 0.0
        if series.calendar.unit != "rows":
            later = series.calendar.steps(np.array([held_out.last_times[j]]), series.last_times[i])[
                0
            ]
        start = np.nan_to_num(lengths[i] + later - held_out.lengths[j], nan=lengths[i]).astype(int)
        own, other = series.rows(i)[max(start, 0) :], held_out.rows(j)[max(-start, 0) :]
        count = min(len(own), len(other), _ROWS_COMPARED)
        gaps = np.abs(own[:count] - other[:count])
        # Another source at the same times has other values.
        if 2 * (gaps <= 1e-6 * np.abs(own[:count])).sum() > np.isfinite(gaps).sum():
            lengths[i] = max(start, 0)
    return lengths


def splits(task: Mapping[str, Any]) -> dict[str, Windows]:
    """The windows of "train", "valid" and "test". All series are cut at the same two times."""
    paths = {x: Path(task[f"{x}_path"]) for x in overlap.HELD_OUT if task[f"{x}_path"]}
    whole = series_files.read(Path(task["path"]), task, is_settled=bool(task["mean"]))
    tables = {
        k: series_files.read(x, {**task, **whole.fields}, is_settled=True) for k, x in paths.items()
    }
    paths["train"], tables["train"] = Path(task["path"]), whole
    sizes, found = (task["history"], task["horizon"]), dict[str, Windows]()
    for split, table in tables.items():
        ends = np.array(table.lengths)
        for other in [] if task["as_given"] else found:
            ends = np.minimum(ends, _before(table, tables[other]))
            if not ends.any():
                raise overlap.same(title(paths[split]), title(paths[other]))
        found[split] = Windows(table, np.zeros_like(ends), ends, *sizes)
    lengths, starts = found["train"].end, np.array(whole.starts) - min(whole.starts)
    span = int((starts + lengths)[lengths > 0].max())
    valid, test = (
        0 if x in paths else task[f"{x}_rows"] or max(int(span * fraction), task["horizon"])
        for x, fraction in (("valid", _VALID_FRACTION), ("test", _TEST_FRACTION))
    )
    cuts = np.cumsum([0, task["train_rows"] or max(span - valid - test, 0), valid, test])
    for i, split in enumerate(("train", "valid", "test")):
        if split == "train" or split not in paths:
            begin, end = ((cut - starts).clip(0, lengths) for cut in cuts[i : i + 2])
            found[split] = Windows(whole, begin, end, *sizes)
        if not len(found[split]) or cuts[-1] > span:
            raise InputError(
                f"{title(paths.get(split, paths['train']))} is too short for a {split} split with "
                f"a horizon of {task['horizon']}: its {span} steps would be cut at "
                f"{', '.join(map(str, cuts[1:]))}. Lower task.horizon, or set task.train_rows, "
                "task.valid_rows and task.test_rows."
            )
    return found
