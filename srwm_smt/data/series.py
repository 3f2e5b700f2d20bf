"""Series as windows of a history and a horizon, split by time."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import arrays, series_files
from srwm_smt.data.series_files import Series
from srwm_smt.data.streams import spread
from srwm_smt.errors import InputError

_VALID_FRACTION, _TEST_FRACTION = 0.1, 0.2
_NUMBERS_AT_ONCE = 1 << 20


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
    def _offsets(self) -> np.ndarray:
        return np.cumsum(self.series.lengths) - self.series.lengths

    @functools.cached_property
    def _firsts(self) -> np.ndarray:
        """Each series' first forecast row. A short series may begin with part of a history."""
        return np.maximum(self.begin, np.clip((self.end - self.horizon) // 2, 1, self.history))

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return np.cumsum([0, *(self.end - self.horizon + 1 - self._firsts).clip(0)])

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        """Window numbers [N] → float64 [N, history + horizon, columns], NaN where missing."""
        series = np.searchsorted(self._bounds, index, "right") - 1
        origins = self._firsts[series] + index - self._bounds[series]
        rows = origins[:, None] + np.arange(-self.history, self.horizon)
        values = self.series.values[self._offsets[series, None] + rows.clip(0)]
        return np.where(rows[..., None] >= 0, values, np.nan)

    def blocks(self, count: int = 0) -> Iterator[np.ndarray]:
        """`count` windows spread evenly, or all, a few at a time."""
        index = spread(len(self), count)
        size = (self.history + self.horizon) * self.series.values.shape[1]
        step = _NUMBERS_AT_ONCE // size + 1
        return (self[index[i : i + step]] for i in range(0, len(index), step))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean and deviation in these rows."""
        bounds = zip(self._offsets + self.begin, self._offsets + self.end, strict=True)
        return arrays.moments(*(self.series.values[a:b] for a, b in bounds if a < b))


def splits(task: Mapping[str, Any]) -> dict[str, Windows]:
    """The windows of "train", "valid" and "test". All series are cut at the same two times."""
    path, sizes = Path(task["path"]), (task["history"], task["horizon"])
    whole = series_files.read(path, task)
    lengths, starts = np.array(whole.lengths), np.array(whole.starts) - min(whole.starts)
    span = int((starts + lengths).max())
    valid, test = (
        0 if task[f"{x}_path"] else task[f"{x}_rows"] or max(int(span * fraction), task["horizon"])
        for x, fraction in (("valid", _VALID_FRACTION), ("test", _TEST_FRACTION))
    )
    cuts = np.cumsum([0, task["train_rows"] or max(span - valid - test, 0), valid, test])
    found = {}
    for i, split in enumerate(("train", "valid", "test")):
        begin, end = ((cut - starts).clip(0, lengths) for cut in cuts[i : i + 2])
        found[split], source = Windows(whole, begin, end, *sizes), path
        if task.get(f"{split}_path"):
            own = series_files.read(source := Path(task[f"{split}_path"]), {**task, **whole.fields})
            found[split] = Windows(own, np.zeros_like(own.lengths), np.array(own.lengths), *sizes)
        if not len(found[split]) or cuts[-1] > span:
            raise InputError(
                f"{source} is too short for a {split} split with a horizon of {task['horizon']}: "
                f"its {span} steps would be cut at {', '.join(map(str, cuts[1:]))}. Lower "
                "task.horizon, or set task.train_rows, task.valid_rows and task.test_rows."
            )
    return found
