"""Forecasting the columns of a table."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from srwm_smt import fields
from srwm_smt.config import check_range
from srwm_smt.data import batches, frames, published, series_files
from srwm_smt.data.csv_files import UNNAMED
from srwm_smt.data.sources import Source
from srwm_smt.errors import InputError, NoData
from srwm_smt.tasks.forecaster import Forecaster, measured_fields
from srwm_smt.tasks.kinds import Reals
from srwm_smt.tasks.task import REPORT_FEATURES, Context, Deployed, Files, Moments, Prediction, Task

_Names = Annotated[tuple[str, ...], fields.MEASURED]
_WEEKDAY = " Mon| Tue| Wed| Thu| Fri| Sat| Sun"
_INTERVAL = rf"^$|^[\d.e+-]*[1-9][\d.e+-]* (seconds|days({_WEEKDAY})*|months|years|units|rows)$"


class Series(Moments, Files):
    """A table of measurements in time."""

    path: Annotated[fields.Path, fields.MEASURED] = ""
    """Your table, as CSV, Parquet or JSONL."""
    dataset: Literal["", "etth1"] = ""
    """A published table in the data folder, for an empty `path`."""
    length: PositiveInt = 12
    """The steps in which the RNN reads a history. Each reads an equal patch of rows."""
    targets: _Names = ()
    """The columns to forecast, with commas between. Empty takes every measurement."""
    inputs: _Names = ()
    """The columns read beside a target's own past. Empty takes the other measurements."""
    horizon: PositiveInt = 24
    """The rows to forecast."""
    history: PositiveInt = 96
    """The rows that a forecast reads."""
    time: _Names = ()
    """The column of times, or several such as a year's, a month's and a day's. Empty finds them,
    and `none` takes the rows in order."""
    zone: Annotated[str, fields.MEASURED] = ""
    """The times' zone, such as `Europe/Berlin`. Empty finds any, and `none` gives times in UTC."""
    series: Annotated[str, fields.MEASURED] = ""
    """The column that names each row's series. Empty means one series."""
    interval: Annotated[str, fields.MEASURED, Field(pattern=_INTERVAL)] = ""
    """The time between rows, such as `3600 seconds`, `1 days Mon Tue Wed Thu Fri` or `3 months`.
    Empty takes the grid that the rows fill best."""
    pooled: bool = False
    """Scales and scores all series by the whole table's moments, and not each by its own."""
    season: NonNegativeInt = 0
    """The rows that the seasonal baseline repeats. 0 takes the best on the training rows."""
    train_rows: NonNegativeInt = 0
    """The first steps of time, which train. 0 takes all but those held out."""
    valid_rows: NonNegativeInt = 0
    """The next steps, which validate. 0 takes a tenth."""
    test_rows: NonNegativeInt = 0
    """The next steps, which test. 0 takes a fifth."""
    encoding: str = ""
    """A Python codec name such as `cp1251`. Empty detects it."""
    decimal: Literal["", ".", ","] = ""
    """The decimal mark. Empty detects it."""
    date_format: str = ""
    """As for `strptime`, such as `%d/%m/%Y %H:%M`. Empty detects it."""

    predicts_from_tables = True

    def located(self, data_dir: Path) -> dict[str, str]:
        if self.path or not self.dataset:
            return {}
        return {"path": str(published.locate(self.dataset, data_dir)[0])}

    def in_files(self, data: Any) -> dict[str, str]:
        sources = {"train": data} if frames.is_frame(data) else batches.by_split(data)
        if not all(map(frames.is_frame, sources.values())):
            return {}
        return {f"{k}_path".removeprefix("train_"): str(frames.kept(x)) for k, x in sources.items()}

    def measured(self) -> dict[str, Any]:
        if not (self.path or self.dataset):
            raise NoData("Name your table's file with --config.task.path.")
        check_range("task.season", self.season, 0, self.history)
        check_range("task.length", self.length, 1, self.history)
        return measured_fields(dict(self)) if self.path and not self.mean else {}

    def build(self, context: Context) -> Task:
        forecaster = Forecaster(dict(self))
        # The model's inputs and targets are standardised already.
        inputs, targets = (Reals([0.0] * n, [1.0] * n) for n in (forecaster.features, self.horizon))
        columns = (f"{x} {list(getattr(self, x))}" for x in ("targets", "inputs", "time"))
        source, notes = Source(forecaster.splits), (f"Columns: {', '.join(columns)}",)
        return _Forecasting(source, inputs, targets, "step", notes=notes, forecaster=forecaster)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Forecasting(Task):
    forecaster: Forecaster

    def _scored_windows(self, split: str, sequences: int) -> int:
        return 0 if split == "test" else -(-sequences // self.forecaster.targets)

    def metrics(self, model: Deployed, split: str, count: int, loss: float) -> dict[str, float]:
        return self.forecaster.metrics(model.predict, split, self._scored_windows(split, count))

    def residuals(
        self, model: Deployed, split: str, count: int, *, to_calibrate: bool = False
    ) -> Iterator[np.ndarray]:
        count = count if to_calibrate else self._scored_windows(split, count)
        return self.forecaster.residuals(model.predict, split, count, to_calibrate)

    def predict(self, model: Deployed, inputs: Any) -> Prediction:
        past, times, is_batch = _recent_rows(self.forecaster, inputs)
        found = self.forecaster.forecast(model.predict, past)
        mean, deviation = (x if is_batch else x[0] for x in found)
        half = model.widths * deviation
        return Prediction(mean, mean - half, mean + half, times=times)

    def for_report(self, model: Deployed) -> list[dict[str, Any]]:
        """The last test window."""
        own, test = self.forecaster, self.forecaster.parts["test"]
        window = test[np.array([len(test) - 1])]
        mean, deviation = (x[0] for x in own.forecast(model.predict, window[:, : own.history]))
        mean, half = mean.T, (model.widths * deviation).T
        return [
            {"title": name, "truth": window[0, :, i].tolist(), "continuation": mean[i].tolist()}
            | {"interval": [(mean[i] + sign * half[i]).tolist() for sign in (-1, 1)]}
            for i, name in enumerate(own.task["targets"][:REPORT_FEATURES])
        ]


def _recent_rows(source: Forecaster, inputs: Any) -> tuple[np.ndarray, Any, bool]:
    """[N, rows, columns], a table's `Prediction.times`, and whether the result keeps the axis N."""
    columns, times = source.columns, None
    if hasattr(inputs, "to_frame") and len(columns) == 1:
        inputs = inputs.to_frame(columns[0])
    if isinstance(inputs, str | os.PathLike | Mapping) or frames.is_frame(inputs):
        table = series_files.recent(inputs, source.task)
        is_batch, ends = bool(table.fields["series"]), np.cumsum(table.lengths)[:, None]
        back = np.arange(-source.history, 0)
        inside = back >= -np.array(table.lengths)[:, None]
        past = np.where(inside[..., None], table.values[(ends + back).clip(0)], np.nan)
        times = {name: table.later_times(i, source.horizon) for i, name in enumerate(table.names)}
    else:
        try:
            past = np.array(inputs, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"inputs must hold numbers for {columns} ({error!r}).") from None
        past = past[:, None] if past.ndim == 1 else past
        if past.ndim not in (2, 3) or past.shape[-1] != len(columns) or np.isinf(past).any():
            raise InputError(
                f"inputs must be [rows, columns] or [B, rows, columns] of {columns}, with no "
                f"infinity; got {list(past.shape)}."
            )
        is_batch, past = past.ndim == 3, past if past.ndim == 3 else past[None]
    for _, target in np.argwhere(np.isnan(past[:, -source.history :, : source.targets]).all(1)):
        raise InputError(f"A series has no {columns[target]!r} in its last {source.history} rows.")
    return past, times, is_batch


def as_rows(forecast: Prediction, task: Any) -> list[Sequence[Any]]:
    """A table's forecast as a header and rows: the series, the time, and each target's numbers."""
    assert forecast.times
    is_timed = next(iter(forecast.times.values())) != [*range(1, task.horizon + 1)]
    is_named = task.time[0].isprintable() and not task.time[0].startswith((UNNAMED, "__index_"))
    header = [task.series, (task.time[0] if is_named else "time") if is_timed else "step"]
    header += [name + end for name in task.targets for end in ("", "_low", "_high")]
    numbers = (
        np.moveaxis(np.array(forecast[:3]), 0, -1)
        .reshape(len(forecast.times) * task.horizon, -1)
        .tolist()
    )
    keys = [(name, time) for name, times in forecast.times.items() for time in times]
    rows = [header, *([*key, *row] for key, row in zip(keys, numbers, strict=True))]
    return [row["" in forecast.times :] for row in rows]
