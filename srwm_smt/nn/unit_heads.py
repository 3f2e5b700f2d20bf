"""Keeps the weights and states of one kind of SRWM head from loading into another.

The operator gives both kinds one shape, so a layer with unit heads holds them in another form. Its
weights differ in shape as well as in name, since `nnx.merge` matches arrays by position.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from srwm_smt.errors import InputError


def held_weights(w0: jax.Array, unit_heads: int) -> Any:
    """W0 [H, d, m] as a parameter, or as "unit" [n, m, d] and any "softmax" [H − n, d, m]."""
    if not unit_heads:
        return nnx.Param(w0)
    parts = {"unit": w0[:unit_heads].mT, "softmax": w0[unit_heads:]}
    return {name: nnx.Param(x) for name, x in parts.items() if len(x)}


def whole_weights(held: Any, unit_heads: int, shape: tuple[int, int, int]) -> jax.Array:
    """Undoes `held_weights` on a W0 of this shape, or raises."""
    (heads, d, m), is_parted = shape, hasattr(held, "keys") and not isinstance(held, nnx.Variable)
    parts = {name: x[...] for name, x in (held if is_parted else {"softmax": held}).items()}
    wanted = {"unit": (unit_heads, m, d), "softmax": (heads - unit_heads, d, m)}
    if {k: jnp.shape(x) for k, x in parts.items()} != {k: x for k, x in wanted.items() if x[0]}:
        raise _other_kind(unit_heads, "weights")
    return jnp.concatenate([parts[k].mT if k == "unit" else parts[k] for k in wanted if k in parts])


def labelled(offset: jax.Array, unit_heads: int) -> Any:
    """A state's W − W0: with n unit heads, alone in a dictionary under "unit_heads_n"."""
    return {f"unit_heads_{unit_heads}": offset} if unit_heads else offset


def unlabelled(held: Any, unit_heads: int) -> Any:
    """Undoes `labelled`, or raises. None stays None."""
    found = [*held] if isinstance(held, dict) else []
    if held is not None and found != [f"unit_heads_{unit_heads}"] * bool(unit_heads):
        raise _other_kind(unit_heads, "state")
    return held[found[0]] if found else held


def _other_kind(unit_heads: int, what: str) -> InputError:
    return InputError(
        f"This SRWM has unit_heads={unit_heads}, and was given the {what} of one with other heads."
    )
