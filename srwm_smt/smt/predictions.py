"""The deployed RNN's predictions for a user's sequences or recent rows, in the user's units."""

import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from srwm_smt.data import given_sequences, series_files
from srwm_smt.errors import InputError
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.forecasts import Forecaster
from srwm_smt.storage import as_path
from srwm_smt.training import mesh
from srwm_smt.training.parameters import Params


class Prediction(NamedTuple):
    """What `Run.predict` returns. Past the end of a shorter sequence, it holds −1 or NaN.

    Attributes:
        value: the likeliest classes, or the means of real targets.
        low: for real targets, the lower end of each interval, in the shape of `value`.
        high: its upper end.
        probabilities: for classes, [..., classes].
        times: for a file, the times of each series' forecast rows, by the series' name.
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
    z, task = statistics.NormalDist().inv_cdf((1 + coverage) / 2), experiment.task
    if isinstance(task.source, Forecaster):
        past, times, is_batch = _recent_rows(task.source, inputs)
        found = task.source.forecast(lambda x: experiment.last_step(params, x), past)
        mean, deviation = (x if is_batch else x[0] for x in found)
        return Prediction(mean, mean - z * deviation, mean + z * deviation, times=times)

    sequences = given_sequences.inputs_of(inputs, task.form)
    x, real = given_sequences.stacked(sequences, max(map(len, sequences)))
    rnn, size = experiment.sampler(params).predict, min(experiment.config.eval.batch_size, len(x))
    outputs = mesh.in_batches(lambda rows: rnn(x[rows]), len(x), size).astype(np.float64)
    outputs[~real] = np.nan
    if task.form["targets_per"] == "sequence":
        outputs = outputs[np.arange(len(x)), real.sum(1) - 1]
    if task.form["classes"]:
        value = np.where(np.isnan(outputs[..., 0]), -1, outputs.argmax(-1))
        return Prediction(value, probabilities=softmax(outputs, -1))
    mean = outputs[..., 0, :] + np.array(task.form["target_origin"] or 0)
    return Prediction(mean, mean - z * outputs[..., 1, :], mean + z * outputs[..., 1, :])


def _recent_rows(source: Forecaster, inputs: Any) -> tuple[np.ndarray, Any, bool]:
    """[N, rows, columns], a file's `Prediction.times`, and whether the result keeps the axis N."""
    columns, times = source.columns, None
    if isinstance(inputs, str | os.PathLike):
        table = series_files.read(as_path(inputs), source.task)
        is_batch, ends = bool(source.task["series"]), np.cumsum(table.lengths)[:, None]
        back = np.arange(-source.history, 0)
        inside = back >= -np.array(table.lengths)[:, None]
        past = np.where(inside[..., None], table.values[(ends + back).clip(0)], np.nan)
        times = {name: table.later_times(i, source.horizon) for i, name in enumerate(table.names)}
    else:
        try:
            is_named = isinstance(inputs, Mapping) or hasattr(inputs, "columns")
            past = np.array(
                np.transpose([inputs[x] for x in columns]) if is_named else inputs, float
            )
        except (KeyError, TypeError, ValueError) as error:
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
    """A file's forecast as a header and rows: the series, the time, and each target's numbers."""
    assert forecast.times
    is_timed = task.interval != series_files.ROWS
    header = [task.series, task.time[0] if is_timed else "step"]
    header += [name + end for name in task.targets for end in ("", "_low", "_high")]
    numbers = (
        np.moveaxis(np.array(forecast[:3]), 0, -1)
        .reshape(len(forecast.times) * task.horizon, -1)
        .tolist()
    )
    labels = [(name, time) for name, times in forecast.times.items() for time in times]
    rows = [header, *([*label, *row] for label, row in zip(labels, numbers, strict=True))]
    return [row[not task.series :] for row in rows]
