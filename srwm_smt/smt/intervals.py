"""Intervals whose widths come from the errors on validation data: split conformal prediction.

A residual is |target − mean| over the predicted deviation, [N, G], and NaN where none is scored.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.special import ndtri

_COVERAGES = np.array([0.0, 0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99])
_MOST_HELD = 1 << 24
_GAUSSIAN = ndtri((1 + _COVERAGES) / 2)
GAUSSIAN = [_GAUSSIAN.tolist()]
"""What `calibrate` would give for any target if the model's deviations were right."""


def calibrate(residuals: Iterable[np.ndarray]) -> list[list[float]]:
    """For each target, the residual that each of a few coverages needs."""
    rng, share, held = np.random.default_rng(0), 1.0, list[np.ndarray]()
    for block in residuals:
        held.append(block[rng.random(len(block)) < share])
        if sum(x.size for x in held) > _MOST_HELD:
            held, share = [x[rng.random(len(x)) < 0.5] for x in held], share / 2

    def quantiles(x: np.ndarray) -> list[float]:
        if not len(x := x[~np.isnan(x)]):
            return GAUSSIAN[0]
        levels = np.minimum(_COVERAGES[1:] * (1 + 1 / len(x)), 1)
        return [0.0, *np.quantile(x, levels, method="inverted_cdf").tolist()]

    return [quantiles(x) for x in np.concatenate(held).T]


def half_widths(calibration: Any, coverage: float) -> np.ndarray:
    """[G] or [1], in deviations. Between the calibrated ones and beyond, they are Gaussian."""
    z = ndtri((1 + coverage) / 2)
    return np.array([np.interp(z, _GAUSSIAN, x) for x in calibration]) * max(z / _GAUSSIAN[-1], 1)


def covered(residuals: Iterable[np.ndarray], widths: np.ndarray) -> float:
    """The fraction of the scored targets that lie inside their intervals."""
    inside, scored = np.sum([((x <= widths).sum(), (~np.isnan(x)).sum()) for x in residuals], 0)
    return float(inside / max(scored, 1))
