"""One sequence from Python, checked and put into the form that a model takes."""

from typing import Any

import numpy as np

from srwm_smt.errors import InputError
from srwm_smt.tasks.kinds import Kind

Example = tuple[np.ndarray, Any]
"""Inputs [T] or [T, F], and targets as they were given, or None."""


def _array(value: Any, where: str, kinds: str) -> np.ndarray:
    """A copy, since a generator may write its next batch into the same array."""
    try:
        array = np.array(value)
        array = np.array(array.tolist()) if array.dtype == object else array
        array = array.astype(str) if array.dtype.kind == "S" else array
        if array.dtype.kind in kinds:
            return array
        return array.astype(np.int64) if array.dtype.kind in "biu" else array + np.float32(0)
    except (TypeError, ValueError):
        raise InputError(f"{where} must hold arrays of numbers; got {value!r:.60}.") from None


def example(inputs: Any, targets: Any, where: str) -> Example:
    """Ids are int64, and labels may also be text or true and false."""
    x = _array(inputs, where, "f")
    if x.ndim not in (1, 2) or not x.size:
        raise InputError(
            f"A sequence of {where} must be [T] or [T, features], and its batch [B, T] or "
            f"[B, T, features]; got a sequence of shape {list(x.shape)}."
        )
    x = x if x.ndim == 1 and x.dtype.kind == "i" else x.reshape(len(x), -1) + 0.0
    return x, None if targets is None else _array(targets, where, "fbU")


def unpadded(x: np.ndarray, where: str) -> np.ndarray:
    """A sequence of inputs without the negative ids or NaNs at its end."""
    absent = x < 0 if x.ndim == 1 else np.isnan(x).all(-1)
    x = x[: len(x) - absent[::-1].argmin()]
    if absent[: len(x)].any() or not np.isfinite(x).all():
        raise InputError(
            f"{where} has a negative id, a NaN or an infinity inside a sequence, or a sequence "
            "that is all padding. Negative ids and NaNs may only pad a sequence's end."
        )
    return x


def aligned(given: Example, targets_per: str, where: str) -> Example:
    """Inputs, and the targets of the last n of them: labels [n], or reals [n, ·]."""
    (whole, y), x = given, unpadded(given[0], where)
    if (y is None) != (targets_per == "next"):
        raise InputError(f"{where} must give targets with every sequence, or with none.")
    if y is None:
        if len(x) < 2:
            raise InputError(f"{where} has a sequence of one step, so nothing follows it.")
        return x[:-1], x[1:]
    per_step = targets_per == "step"
    if y.ndim > 1 + per_step or (per_step and y.shape[:1] != whole.shape[:1]):
        raise InputError(
            f"{where} has targets {list(y.shape)} for inputs {list(whole.shape)}, where it has one "
            f"target a {targets_per}."
        )
    y = y[: len(x)] if per_step else y[None]
    if y.dtype.kind != "f" and y.ndim == 1:
        return x, y
    if y.dtype.kind == "U" or (y.dtype.kind != "f" and not per_step):
        raise InputError(
            f"{where} has {y.size} classes for a sequence of {len(whole)} steps. Give one for each "
            "step, or one alone; or for real values, floats."
        )
    return x, y.reshape(len(y), -1) + 0.0


def inputs_of(sequences: Any, kind: Kind) -> list[np.ndarray]:
    """A batch of inputs, as the model takes them."""
    where = "`inputs`"
    if isinstance(sequences, str) or not (np.iterable(sequences) and (sequences := [*sequences])):
        raise InputError(f"{where} must be an array [B, T, ...], or a list of B sequences.")
    read = (unpadded(example(x, None, where)[0], where) for x in sequences)
    found = [kind.fitted(x, "input", where) for x in read]
    kind.check_units(found, where)
    return found


def stacked(sequences: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """N arrays [≤ length, ...] → [N, length, ...] padded with zeros, and the mask [N, length]."""
    real = np.arange(length) < np.array([len(x) for x in sequences])[:, None]
    padded = np.zeros(real.shape + sequences[0].shape[1:], sequences[0].dtype)
    padded[real] = np.concatenate(sequences)
    return padded, real
