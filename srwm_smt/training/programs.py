"""The jitted functions of a run, traced so that they can be checked before its first step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class Program(NamedTuple):
    """One jitted function that a run calls.

    Attributes:
        title: starts a sentence about it, such as "The evaluation".
        fields: the config fields with which its memory grows.
        traced: compiling this fills the cache that the function's own calls use.
        arguments: the arrays or shapes that it was traced on.
    """

    title: str
    fields: Sequence[str]
    traced: jax.stages.Traced
    arguments: Any


def trace(title: str, fields: Sequence[str], jitted: Any, *args: Any, **options: Any) -> Program:
    """The `Program` of `jitted(*args, **options)`."""
    return Program(title, fields, jitted.trace(*args, **options), args)
