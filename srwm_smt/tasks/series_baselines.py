"""The forecasts that a model must beat. Each is one linear map of a column's own history."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Baselines(NamedTuple):
    """`maps` are [history + 1, horizon] by name, with the intercept in the last row."""

    maps: dict[str, np.ndarray]
    season: int

    def forecasts(self, past: np.ndarray) -> dict[str, np.ndarray]:
        """[N, history, columns] → [N, horizon, columns] by name."""
        x = _regressors(past)
        return {name: (x @ weights).swapaxes(1, 2) for name, weights in self.maps.items()}


def _filled(values: np.ndarray) -> np.ndarray:
    """[N, rows, columns] → [N, columns, rows]. A gap repeats the value before it, or the mean."""
    values = values.swapaxes(1, 2)
    latest = np.maximum.accumulate(np.isfinite(values) * np.arange(values.shape[-1]), axis=-1)
    return np.nan_to_num(np.take_along_axis(values, latest, -1))


def _regressors(past: np.ndarray) -> np.ndarray:
    return np.pad(_filled(past), ((0, 0), (0, 0), (0, 1)), constant_values=1)


def fit(blocks: Iterable[tuple[np.ndarray, np.ndarray]], season: int = 0) -> Baselines:
    """Fits on standardised histories [N, history, columns] and futures [N, horizon, columns].

    A `season` of 0 takes the one, of two or more rows, with the least squared error on them.
    """
    gram: Any = 0
    cross: Any = 0
    for past, future in blocks:
        x = _regressors(past).reshape(-1, past.shape[1] + 1)
        y = _filled(np.hstack([past, future]))[..., past.shape[1] :].reshape(len(x), -1)
        gram, cross = gram + x.T @ x, cross + x.T @ y
    history, horizon = cross.shape[0] - 1, cross.shape[1]
    steps = np.arange(horizon)

    def sources(lag: int) -> np.ndarray:
        return history - lag + steps % lag

    def error(lag: int) -> float:
        return float((gram.diagonal()[sources(lag)] - 2 * cross[sources(lag), steps]).sum())

    season = season or min(range(2, history + 1), key=error, default=1)
    copies = np.eye(history + 1)
    maps = {"last_value": copies[:, sources(1)], "seasonal": copies[:, sources(season)]}
    return Baselines(maps | {"linear": np.linalg.lstsq(gram, cross)[0]}, season)
