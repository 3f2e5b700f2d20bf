"""Errors that a user can put right, and the wording they share."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """A mistake in an argument, config, file or folder. The command line prints it bare."""


class NoData(InputError):
    """A config that is in order, but names no data."""


class DivergenceError(ArithmeticError):
    """Training met a loss or a gradient that is not finite."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Returns the error for a name that is not among `known`."""
    return InputError(f"Unknown {kind} {name!r}. {suggestion(name, known)}")


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or else all of them."""
    choices = sorted(set(known))
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def check_ids(title: str, ids: Any, count: int) -> None:
    """Raises unless the array `ids` holds whole numbers below `count`. JAX would give NaN."""
    if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= count)).any():
        raise InputError(f"{title} must be a whole number from 0 to {count - 1}; got {ids}.")


def check_vectors(title: str, x: Any, shape: tuple[int, ...]) -> None:
    """Raises unless the array `x` is [B, *shape] of numbers that are finite in float32."""
    if x.shape[1:] != shape or x.dtype.kind not in "biufV":
        raise InputError(
            f"{title} must have the shape {list(shape)}, in numbers; got {list(x.shape[1:])}."
        )
    if not (abs(x.astype(float)) < 3.4e38).all():
        raise InputError(
            f"{title} holds a NaN or an infinity, which would spoil the state for good."
        )


def summary(error: Exception) -> str:
    """The first line of an error, for a compiler's can run to pages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
