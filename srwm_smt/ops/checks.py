"""Argument checks whose messages name the argument, what it is and what it should be."""

from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError


def _array(name: str, x: Any) -> None:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}.")


def shape(name: str, x: Any, **axes: int | None) -> tuple[int, ...]:
    """Checks that `x` has these axes, in order, and returns its shape. None allows any size."""
    _array(name, x)
    sizes = axes.values()
    if len(x.shape) != len(axes) or any(
        size not in (None, found) for size, found in zip(sizes, x.shape, strict=True)
    ):
        wanted = ", ".join(a if size is None else f"{a}={size}" for a, size in axes.items())
        raise InputError(f"{name} must have shape [{wanted}], got {list(x.shape)}.")
    return tuple(x.shape)


def floats(name: str, x: Any, **axes: int | None) -> tuple[int, ...]:
    """As `shape`, for an array that must hold floating-point numbers."""
    float_array(name, x)
    return shape(name, x, **axes)


def float_array(name: str, x: Any) -> None:
    """Checks that `x` is an array of floating-point numbers, of any shape."""
    _array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}.")


def reset(mask: Any, batch: int, length: int) -> None:
    """Checks a reset mask: None, or [B, T] bool."""
    if mask is None:
        return
    shape("reset", mask, B=batch, T=length)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"reset must have dtype bool, got {mask.dtype}.")


def batch_and_length(inputs: Any) -> tuple[int, int]:
    """Returns the B and T that every leaf of a pytree of [B, T, ...] shares."""
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(inputs)]
    if len({s[:2] for s in shapes}) != 1 or len(shapes[0]) < 2:
        raise InputError(f"inputs must be arrays of [B, T, ...] with one B and T, got {shapes}.")
    return shapes[0][0], shapes[0][1]
