"""The custom call and its derivative. Arguments are as in `builtin.py`, checked and float32.

The delta rule is the case with no gates and no w0, so that its state is the matrix itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from srwm_smt.ops.cpu import library
from srwm_smt.ops.derivatives import first_order
from srwm_smt.ops.records import Call, Implementation
from srwm_smt.ops.steps import BLOCKS

_CHUNK, _WIDE_CHUNK, _WIDE = 64, 128, 64 * 64
# Enough to keep many cores busy. It is fixed, so that sums do not depend on the machine.
_TASKS = 256


class _Rule(NamedTuple):
    d_out: int
    gates: int = 0
    writes: int = 0
    radius: float = 0.0
    unit_heads: int = 0
    decay_width: int = 0
    chunk: int = _CHUNK
    """The steps between snapshots."""


class _Operands(NamedTuple):
    inputs: tuple[Any, ...]
    w0: jax.Array | None
    state: jax.Array | None
    reset: jax.Array | None
    mask: jax.Array | None = None


def implementation(function: Callable[..., Any]) -> Implementation:
    """The "cpu" implementation that runs one of the functions below."""
    takes: dict[str, Any] = {"resets": True, "masks": True, "optional_state": True}
    return Implementation("cpu", function, platform="cpu", unsupported=_unsupported, **takes)


def _unsupported(call: Call) -> str | None:
    if call.dtype != "float32":
        return f"computes in float32; for {call.dtype} use `scan`"
    return library.missing(warn=call.implementation == "auto")


def srwm(
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array | None,
    reset: jax.Array | None,
    mask: jax.Array | None = None,
    *,
    gates: int,
    writes: str,
    radius: float,
    unit_heads: int,
) -> tuple[jax.Array, jax.Array]:
    """x [B, T, H, d] → y [B, T, H, d_out] and the offset W − w0 [B, H, d, m]."""
    d, m = w0.shape[-2:]
    bits = sum(1 << s for s, block in enumerate(BLOCKS) if block in writes)
    rule = _Rule(m - 2 * d - gates, gates, bits, radius, unit_heads)
    return _recurrence(rule, _Operands((x,), w0, state, reset, mask if radius else None))


def delta_rule(
    *arrays: Any, reset: jax.Array | None, mask: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """q, k, v, β, any log decay, and F → y and the last F. The zeros under a mask leave F alone."""
    q, k, v, beta, *gates, state = arrays
    log_decay = gates[0] if gates else None
    decay_width = 0 if log_decay is None else log_decay.size // beta.size
    chunk = _WIDE_CHUNK if k.shape[-1] * v.shape[-1] >= _WIDE else _CHUNK
    rule = _Rule(v.shape[-1], decay_width=decay_width, chunk=chunk)
    return _recurrence(rule, _Operands((q, k, v, beta, log_decay), None, state, reset))


def _blocks(operands: _Operands) -> int:
    """The number of blocks of the batch. Each sums its own gradient of w0."""
    batch, _, heads, _ = operands.inputs[0].shape
    per_example = operands.w0 is not None and operands.w0.ndim == 4
    return batch if per_example else min(batch, -(-_TASKS // heads))


def _call(
    rule: _Rule, operands: _Operands, shapes: list[Any], *more: Any, backward: bool
) -> list[Any]:
    arrays = [*operands.inputs, operands.w0, operands.state, operands.reset, operands.mask]
    options = rule._asdict() | {"blocks": _blocks(operands)}
    attributes: dict[str, Any] = {"backward": backward, "radius": np.float32(options.pop("radius"))}
    attributes |= {name: np.int64(value) for name, value in options.items()}
    call = functools.partial(library.call, library.RECURRENCE, "broadcast_all", shapes)
    return first_order(lambda arrays: call(arrays, **attributes))([*arrays, *more])


def _forward(rule: _Rule, operands: _Operands, *, snapshots: bool) -> list[Any]:
    batch, length, heads, d = operands.inputs[0].shape
    matrix = (d, rule.d_out if operands.w0 is None else operands.w0.shape[-1])
    shapes = [
        (batch, length, heads, rule.d_out),
        (batch, heads, *matrix),
        (batch, heads, (length - 1) // rule.chunk, *matrix) if snapshots else None,
    ]
    return _call(rule, operands, shapes, backward=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recurrence(rule: _Rule, operands: _Operands) -> tuple[jax.Array, jax.Array]:
    y, state, _ = _forward(rule, operands, snapshots=False)
    return y, state


def _recurrence_forward(rule: _Rule, operands: Any) -> tuple[Any, Any]:
    operands = custom_vjp_primal_tree_values(operands)
    y, state, snapshots = _forward(rule, operands, snapshots=True)
    return (y, state), (operands, snapshots)


def _recurrence_backward(rule: _Rule, residuals: Any, cotangents: Any) -> tuple[_Operands]:
    operands, snapshots = residuals
    inputs, w0, state, *_ = operands
    d_y, d_last = cotangents
    if isinstance(d_y, SymbolicZero):
        d_y = jnp.zeros(d_y.shape, d_y.dtype)
    if isinstance(d_last, SymbolicZero):
        d_last = None  # Usual, and for short sequences the largest array of all.
    shapes = [
        *(None if x is None else x.shape for x in inputs),
        None if w0 is None else (_blocks(operands), *w0.shape[-3:]),
        None if state is None else state.shape,
    ]
    *d_inputs, d_w0, d_state = _call(rule, operands, shapes, snapshots, d_y, d_last, backward=True)
    if w0 is not None and w0.ndim == 3:
        d_w0 = d_w0.sum(0)
    return (_Operands(tuple(d_inputs), d_w0, d_state, None),)


_recurrence.defvjp(_recurrence_forward, _recurrence_backward, symbolic_zeros=True)
