"""Forecasting as a task: the RNN reads a history in patches, and predicts a whole horizon.

Each target column of a window is a sequence of its own, so one set of weights serves all. A
sequence is centred and scaled by its own history, since levels drift between training and use.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from srwm_smt.data import series, series_files
from srwm_smt.data.sequences import ALL, Sequences, Window, cut_windows
from srwm_smt.data.streams import spread
from srwm_smt.errors import InputError
from srwm_smt.smt import forecast_baselines

Predict = Callable[[np.ndarray], Any]
"""Inputs [N, T, F] → the mean and the deviation at the last step, [N, 2, horizon]."""

# In units of the column's deviation. With no floor, a flat history would have no scale.
_LEAST_SCALE = 0.1
_MOST_HELD_OUT = 4096
_Z_90 = 1.6448536269514722


def measured_fields(task: Mapping[str, Any]) -> dict[str, Any]:
    """The table's columns and interval, and the moments of its training rows."""
    train = series.splits(task)["train"]
    mean, deviation = train.moments()
    for name in np.array(series_files.columns(train.series.fields))[np.isnan(mean)]:
        raise InputError(f"{task['path']} has no value of {str(name)!r} in its training rows.")
    return train.series.fields | {"mean": mean.tolist(), "deviation": deviation.tolist()}


class Forecaster:
    """The `Source` of a config's `task` section, and its way from histories to forecasts."""

    def __init__(self, task: Mapping[str, Any]) -> None:
        self.task, self.columns = task, series_files.columns(task)
        self.history, self.horizon, self.steps = task["history"], task["horizon"], task["length"]
        self.targets, self.patch = len(task["targets"]), -(-self.history // self.steps)
        self.inputs = [self.columns.index(name) for name in task["inputs"]]
        self.features = 2 * self.patch * (1 + len(self.inputs))
        self.mean, self.deviation = np.array(task["mean"]), np.array(task["deviation"])

    @functools.cached_property
    def parts(self) -> dict[str, series.Windows]:
        """By split. The table is read on first use, so that a run forecasts without it."""
        return series.splits(self.task)

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.deviation

    def _sequences(self, windows: np.ndarray, target: np.ndarray) -> tuple[Sequences, Any, Any]:
        """For the column `target` [N] of standardised `windows`: sequences, levels and scales."""
        count, read = len(windows), self.steps * self.patch
        windows = np.pad(
            windows, ((0, 0), (read - self.history, 0), (0, 0)), constant_values=np.nan
        )
        own = windows[np.arange(count), :, target]
        known = np.isfinite(own[:, :read]).sum(1, keepdims=True).clip(1)
        level = np.nansum(own[:, :read], 1, keepdims=True) / known
        variance = np.nansum(np.square(own[:, :read] - level), 1, keepdims=True) / known
        scale = np.sqrt(variance + _LEAST_SCALE**2)
        own = (own - level) / scale
        past = np.concatenate([own[:, :read, None], windows[:, :read, self.inputs]], -1)
        inputs = np.stack([np.nan_to_num(past), np.isnan(past)], -1).reshape(count, self.steps, -1)
        ends = self.patch * np.arange(1, self.steps + 1)
        targets = own[:, ends[:, None] + np.arange(self.horizon)].astype(np.float32)
        masks = np.ones((count, self.steps), bool), np.isfinite(targets).any(-1)
        return Sequences(inputs.astype(np.float32), targets, *masks), level, scale

    def _numbered(self, split: str, index: np.ndarray) -> Sequences:
        window, target = np.divmod(index, self.targets)
        return self._sequences(self._standardised(self.parts[split][window]), target)[0]

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """As `Source.windows`."""
        index = rng.integers(len(self.parts["train"]) * self.targets, size=len(at_start))[rows]
        return cut_windows(rng, self._numbered("train", index), at_start, window, rows)

    def held_out(self, split: str, count: int) -> Sequences:
        """As `Source.held_out`. The targets take turns."""
        windows = len(self.parts[split])
        count = min(count or _MOST_HELD_OUT, windows * self.targets)
        chosen = spread(windows, -(-count // self.targets))[:, None] * self.targets
        return self._numbered(split, (chosen + np.arange(self.targets)).ravel()[:count])

    def _forecast(self, predict: Predict, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standardised [N, history, columns] → means and deviations [N, horizon, targets]."""
        windows = np.pad(past, ((0, 0), (0, self.horizon), (0, 0)), constant_values=np.nan)
        found = []
        for target in range(self.targets):
            sequences, level, scale = self._sequences(windows, np.full(len(past), target))
            mean, deviation = np.asarray(predict(sequences.inputs)).swapaxes(0, 1)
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

    def _blocks(self, split: str, count: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Standardised histories [N, history, columns] and futures [N, horizon, targets]."""
        for block in map(self._standardised, self.parts[split].blocks(count)):
            yield block[:, : self.history], block[:, self.history :, : self.targets]

    def metrics(self, predict: Predict, split: str, count: int) -> dict[str, float]:
        """Errors over the whole horizon, in standardised units. The test counts every window."""
        is_test, totals = split == "test", dict[str, float]()
        pairs = ((past[..., : self.targets], future) for past, future in self._blocks("train"))
        rivals = forecast_baselines.fit(pairs, self.task["season"]) if is_test else None
        for past, future in self._blocks(split, 0 if is_test else count):
            mean, deviation = self._forecast(predict, past)
            known, errors = np.isfinite(future), {"": mean - future}
            for name, x in rivals.forecasts(past[..., : self.targets]).items() if rivals else ():
                errors[f"baseline/{name}/"] = x - future
            terms = {"count": known, "coverage_90": np.abs(errors[""]) <= _Z_90 * deviation}
            for prefix, error in errors.items():
                terms |= {f"{prefix}mse": np.square(error), f"{prefix}mae": np.abs(error)}
            totals = {k: totals.get(k, 0) + float(x[known].sum()) for k, x in terms.items()}
        values = max(totals.pop("count"), 1)
        metrics = {name: total / values for name, total in totals.items()}
        return metrics | ({"baseline/seasonal/season": rivals.season} if rivals else {})

    def for_report(self, predict: Predict, most_targets: int) -> list[dict[str, Any]]:
        """The last test window, as entries of samples.json."""
        window = self.parts["test"][np.array([len(self.parts["test"]) - 1])]
        mean, deviation = (x[0].T for x in self.forecast(predict, window[:, : self.history]))
        return [
            {"title": name, "truth": window[0, :, i].tolist(), "continuation": mean[i].tolist()}
            | {"interval": [(mean[i] + z * deviation[i]).tolist() for z in (-_Z_90, _Z_90)]}
            for i, name in enumerate(self.task["targets"][:most_targets])
        ]
