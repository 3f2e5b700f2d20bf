"""From histories to forecasts: the RNN reads a history in patches, and predicts a whole horizon.

Each target column of a window is a sequence of its own, so one set of weights serves all. A
sequence is centred and scaled by its own history, since levels drift between training and use.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import arrays, series_files
from srwm_smt.data.sequences import Sequences
from srwm_smt.data.sources import Rows, spread
from srwm_smt.data.tables import title
from srwm_smt.errors import InputError
from srwm_smt.tasks import series_baselines, series_windows

Predict = Callable[[np.ndarray], Any]
"""Inputs [N, T, F] → means and deviations [N, T, 2, horizon]."""

# In units of the column's deviation. With no floor, a flat history would have no scale.
_LEAST_SCALE = 0.1
# After a nearly flat history, one jump would outweigh all other targets in the loss.
_MOST_SCALES = 30
_MOST_HELD_OUT = 4096


def _is_pooled(task: Mapping[str, Any]) -> bool:
    return task["pooled"] or not task["series"]


def _own_moments(
    train: series_windows.Windows, table: series_files.Series
) -> tuple[np.ndarray, np.ndarray]:
    """[S, columns] of each series of `table`: in its training rows, or else in all of its rows.

    A deviation is NaN where a column never changes.
    """
    trained, found = {name: i for i, name in enumerate(train.series.names)}, []
    for i, name in enumerate(table.names):
        rows = train.rows(trained[name]) if name in trained else table.rows(i)[:0]
        mean, deviation = arrays.moments(table.rows(i), flat=np.nan)
        if len(rows):
            own = arrays.moments(rows, flat=np.nan)
            mean, deviation = (
                np.where(np.isnan(own[1]), *x) for x in zip((mean, deviation), own, strict=True)
            )
        found.append((np.nan_to_num(mean), deviation))
    mean, deviation = np.stack(found, 1)
    return mean, deviation


def measured_fields(task: Mapping[str, Any]) -> dict[str, Any]:
    """The table's columns and interval, and the moments of its training rows.

    Series that each have their own size store only the least deviation, for a flat history.
    """
    train = series_windows.splits(task)["train"]
    fields, (mean, deviation) = train.series.fields, train.moments()
    for name in np.array(series_files.columns(fields))[np.isnan(mean)]:
        raise InputError(
            f"{title(Path(task['path']))} has no value of {str(name)!r} in its training rows."
        )
    if not _is_pooled({**task, **fields}):
        least = np.fmin.reduce(_own_moments(train, train.series)[1])
        mean, deviation = 0 * mean, np.where(np.isnan(least), deviation, least)
    return fields | {"mean": mean.tolist(), "deviation": deviation.tolist()}


class Forecaster:
    """The sequences and the forecasts of a config's `task` section."""

    def __init__(self, task: Mapping[str, Any]) -> None:
        self.task, self.columns = task, series_files.columns(task)
        self.history, self.horizon, self.steps = task["history"], task["horizon"], task["length"]
        self.targets, self.patch = len(task["targets"]), -(-self.history // self.steps)
        self.inputs = [self.columns.index(name) for name in task["inputs"]]
        self.features = 2 * self.patch * (1 + len(self.inputs))
        self.mean, self.deviation = np.array(task["mean"]), np.array(task["deviation"])
        self._is_pooled = _is_pooled(task)
        self._series_moments = functools.cache(self._standardised_moments)

    @functools.cached_property
    def parts(self) -> dict[str, series_windows.Windows]:
        """By split. The table is read on first use, so that a run forecasts without it."""
        return series_windows.splits(self.task)

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.deviation

    def _level_and_scale(self, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of standardised histories [N, rows, ...], over their rows."""
        known = np.isfinite(past).sum(1, keepdims=True).clip(1)
        level = np.nansum(past, 1, keepdims=True) / known
        variance = np.nansum(np.square(past - level), 1, keepdims=True) / known
        needs_floor = self._is_pooled | (variance <= np.square(1e-14 * level))
        return level, np.sqrt(variance + needs_floor * _LEAST_SCALE**2)

    def _sequences(self, windows: np.ndarray, target: np.ndarray) -> tuple[Sequences, Any, Any]:
        """For the column `target` [N] of standardised `windows`: sequences, levels and scales."""
        count, read = len(windows), self.steps * self.patch
        windows = np.pad(
            windows, ((0, 0), (read - self.history, 0), (0, 0)), constant_values=np.nan
        )
        own = windows[np.arange(count), :, target]
        level, scale = self._level_and_scale(own[:, :read])
        own, others = (own - level) / scale, windows[:, :read, self.inputs]
        if not self._is_pooled:
            centre, unit = self._level_and_scale(others)
            own, others = own.clip(-_MOST_SCALES, _MOST_SCALES), (others - centre) / unit
        past = np.concatenate([own[:, :read, None], others], -1)
        inputs = np.stack([np.nan_to_num(past), np.isnan(past)], -1).reshape(count, self.steps, -1)
        ends = self.patch * np.arange(1, self.steps + 1)
        targets = own[:, ends[:, None] + np.arange(self.horizon)].astype(np.float32)
        masks = np.ones((count, self.steps), bool), np.isfinite(targets).any(-1)
        return Sequences(inputs.astype(np.float32), targets, *masks), level, scale

    def _numbered(self, split: str, index: np.ndarray) -> Sequences:
        window, target = np.divmod(index, self.targets)
        return self._sequences(self._standardised(self.parts[split][window]), target)[0]

    def _in_turns(self, size: int, count: int) -> np.ndarray:
        """The numbers of `count` sequences, whose targets take turns."""
        count = min(count or _MOST_HELD_OUT, size)
        chosen = spread(size // self.targets, -(-count // self.targets))[:, None] * self.targets
        return (chosen + np.arange(self.targets)).ravel()[:count]

    def splits(self) -> dict[str, Rows]:
        """As a `Source` reads them."""
        return {
            split: Rows(
                functools.partial(self._numbered, split), len(x) * self.targets, self._in_turns
            )
            for split, x in self.parts.items()
        }

    def _forecast(self, predict: Predict, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standardised [N, history, columns] → means and deviations [N, horizon, targets]."""
        windows = np.pad(past, ((0, 0), (0, self.horizon), (0, 0)), constant_values=np.nan)
        found = []
        for target in range(self.targets):
            sequences, level, scale = self._sequences(windows, np.full(len(past), target))
            mean, deviation = predict(sequences.inputs)[:, -1].swapaxes(0, 1)
            found.append((level + scale * mean, scale * deviation))
        mean, deviation = np.stack(found, -1)
        return mean, deviation

    def forecast(self, predict: Predict, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N, rows, columns] → means and deviations [N, horizon, targets], in the table's units."""
        past = past[:, -self.history :]
        missing = ((0, 0), (self.history - past.shape[1], 0), (0, 0))
        past = self._standardised(np.pad(past, missing, constant_values=np.nan))
        mean, deviation = self._forecast(predict, past)
        centre, unit = self.mean[: self.targets], self.deviation[: self.targets]
        return centre + unit * mean, unit * deviation

    def _blocks(self, split: str, *sample: Any) -> Iterator[tuple[np.ndarray, ...]]:
        """Standardised histories [N, history, columns], futures [N, horizon, targets] and the
        windows' series [N]. `sample` is as for `Windows.numbers`."""
        part = self.parts[split]
        for index in part.numbers(*sample):
            past, future = np.split(self._standardised(part[index]), [self.history], 1)
            yield past, future[..., : self.targets], part.series_of(index)

    def _scaled(self, split: str, values: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Standardised [N, ·, targets or more] → the targets, by their own series' moments."""
        if self._is_pooled:
            return values[..., : self.targets]
        mean, deviation = (x[series, None, : self.targets] for x in self._series_moments(split))
        return (values[..., : self.targets] - mean) / deviation

    def _standardised_moments(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = _own_moments(self.parts["train"], self.parts[split].series)
        return self._standardised(mean), np.nan_to_num(deviation / self.deviation, nan=1.0)

    def metrics(self, predict: Predict, split: str, count: int) -> dict[str, float]:
        """Errors over the whole horizon of `count` windows or all, in each series' deviations."""
        is_test, totals = split == "test", dict[str, float]()
        scaled = functools.partial(self._scaled, "train")
        pairs = ((scaled(x, own), scaled(y, own)) for x, y, own in self._blocks("train"))
        rivals = series_baselines.fit(pairs, self.task["season"]) if is_test else None
        for past, future, own in self._blocks(split, count):
            mean, _ = self._forecast(predict, past)
            past, future, mean = (self._scaled(split, x, own) for x in (past, future, mean))
            known, errors = np.isfinite(future), {"": mean - future}
            for name, x in rivals.forecasts(past).items() if rivals else ():
                errors[f"baseline/{name}/"] = x - future
            terms = {"count": known}
            for prefix, error in errors.items():
                terms |= {f"{prefix}mse": np.square(error), f"{prefix}mae": np.abs(error)}
            totals = {k: totals.get(k, 0) + float(x[known].sum()) for k, x in terms.items()}
        values = max(totals.pop("count"), 1)
        metrics = {name: total / values for name, total in totals.items()}
        return metrics | ({"baseline/seasonal/season": rivals.season} if rivals else {})

    def residuals(self, predict: Predict, split: str, *sample: Any) -> Iterator[np.ndarray]:
        """As `Task.residuals`, [N, targets], over each step of the horizon."""
        for past, future, _ in self._blocks(split, *sample):
            mean, deviation = self._forecast(predict, past)
            yield (np.abs(future - mean) / deviation).reshape(-1, self.targets)
