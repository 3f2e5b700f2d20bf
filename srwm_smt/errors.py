"""Errors that a user can put right, and the wording they share."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in an argument, config, file or folder. The command line prints it bare."""


class DivergenceError(ArithmeticError):
    """Training met a loss or a gradient that is not finite."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Returns the error for a name that is not among `known`, with the nearest one suggested."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def summary(error: Exception) -> str:
    """The first line of an error, for a compiler's can run to pages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
