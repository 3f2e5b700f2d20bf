"""The deployed RNN's predictions for a user's sequences or recent rows, in the user's units."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from srwm_smt.data import examples, frames, labels, series_files
from srwm_smt.data.csv_files import UNNAMED
from srwm_smt.errors import InputError
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.forecasts import Forecaster
from srwm_smt.training import mesh
from srwm_smt.training.parameters import Params


class Prediction(NamedTuple):
    """What `Run.predict` returns. Past the end of a shorter sequence, it holds NaN, or as a label
    −1; "" among text, and a lower number if your labels are negative.

    Attributes:
        value: the likeliest labels, or the means of real targets.
        low: for real targets, the lower end of each interval, in the shape of `value`.
        high: its upper end.
        probabilities: for classes, [..., classes], in the order of `task.labels` if it has any.
        times: for a table, the times of each series' forecast rows, by the series' name.
    """

    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    times: dict[str, list[Any]] | None = None


def predict(experiment: SMTExperiment, params: Params, inputs: Any, coverage: float) -> Prediction:
    """As `Run.predict`."""
    if not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, got {coverage}.")
    widths, task = experiment.half_widths(coverage), experiment.task
    if isinstance(task.source, Forecaster):
        past, times, is_batch = _recent_rows(task.source, inputs)
        found = task.source.forecast(lambda x: experiment.last_step(params, x), past)
        mean, deviation = (x if is_batch else x[0] for x in found)
        return Prediction(mean, mean - widths * deviation, mean + widths * deviation, times=times)

    sequences = examples.inputs_of(inputs, task.form)
    x, real = examples.stacked(sequences, max(map(len, sequences)))
    rnn, size = experiment.sampler(params).predict, min(experiment.config.eval.batch_size, len(x))
    outputs = mesh.in_batches(lambda rows: rnn(x[rows]), len(x), size).astype(np.float64)
    outputs[~real] = np.nan
    if task.form["targets_per"] == "sequence":
        outputs = outputs[np.arange(len(x)), real.sum(1) - 1]
    if task.form["classes"]:
        classes = np.where(np.isnan(outputs[..., 0]), -1, outputs.argmax(-1))
        value = labels.decoded(classes, task.form.get("labels", ()))
        return Prediction(value, probabilities=softmax(outputs, -1))
    mean = outputs[..., 0, :] + np.array(task.form["target_origin"] or 0)
    return Prediction(mean, mean - widths * outputs[..., 1, :], mean + widths * outputs[..., 1, :])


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
