"""Errors that a user can put right, and the wording they share."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in an argument, config, file or folder. The command line prints it bare."""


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


def summary(error: Exception) -> str:
    """The first line of an error, for a compiler's can run to pages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
