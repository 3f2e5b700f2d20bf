"""What can be scored with no model, beside which every result stands."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import entr

from srwm_smt.data.sequences import Sequences


def scores(sequences: Sequences, *, is_next: bool, whole_sequences: bool) -> dict[str, float]:
    """The best that a constant does on `sequences`, or if `is_next`, that or the last input.

    The constant is fitted to these very targets, so no other could do better.
    """
    inputs, targets, _, asked = sequences
    y = targets[asked]
    if y.dtype.kind == "f":
        guesses = [np.nanmean(y, 0, np.float64)] + [inputs[asked]] * is_next
        return {"trivial_squared_error": min(float(np.nanmean((y - x) ** 2)) for x in guesses)}

    def accuracy(guess: Any) -> float:
        is_right = targets == guess
        whole = is_right.all(1, where=asked)[asked.any(1)]
        return float((whole if whole_sequences else is_right[asked]).mean())

    counts = np.bincount(y)
    best = max(map(accuracy, [counts.argmax()] + [inputs] * is_next))
    return {"trivial_accuracy": best, "trivial_loss": float(entr(counts / len(y)).sum())}


def share_left(metrics: Mapping[str, float], of: str = "") -> float:
    """The loss or the squared error, with the prefix `of`, over the trivial one. 1 is chance."""
    name = "loss" if "trivial_loss" in metrics else "squared_error"
    return metrics[of + name] / max(metrics[f"trivial_{name}"], 1e-12)
