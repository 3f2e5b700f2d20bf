"""Argument checks whose messages name the argument, what it is and what it should be."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError


def _array(name: str, x: Any) -> None:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}.")


def _sizes(name: str, x: Any, shape: str, known: Mapping[str, int]) -> dict[str, int]:
    axes = shape.replace("B?", "B" if len(x.shape) == len(shape.split()) else "").split()
    sizes = {**dict(zip(axes, x.shape, strict=False)), **known}
    if list(x.shape) != [sizes.get(axis) for axis in axes]:
        wanted = ", ".join(f"{axis}={known[axis]}" if axis in known else axis for axis in axes)
        raise InputError(f"{name} must have shape [{wanted}], got {list(x.shape)}.")
    return sizes


def float_sizes(name: str, x: Any, shape: str, known: Mapping[str, int]) -> dict[str, int]:
    """Checks a float array against a shape such as "B T D". Returns `known` and its new sizes."""
    float_array(name, x)
    return _sizes(name, x, shape, known)


def float_array(name: str, x: Any) -> None:
    """Checks that `x` is an array of floating-point numbers, of any shape."""
    _array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}.")


def flags(batch: int, length: int, **arrays: Any) -> None:
    """Checks that each of the named arrays is None, or [B, T] bool."""
    for name, x in arrays.items():
        if x is not None:
            _array(name, x)
            _sizes(name, x, "B T", {"B": batch, "T": length})
            if x.dtype != jnp.bool_:
                raise TypeError(f"{name} must have dtype bool, got {x.dtype}.")


def batch_and_length(inputs: Any) -> tuple[int, int]:
    """Returns the B and T that every leaf of a pytree of [B, T, ...] shares."""
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(inputs)]
    if len({s[:2] for s in shapes}) != 1 or len(shapes[0]) < 2:
        raise InputError(f"inputs must be arrays of [B, T, ...] with one B and T, got {shapes}.")
    return shapes[0][0], shapes[0][1]
