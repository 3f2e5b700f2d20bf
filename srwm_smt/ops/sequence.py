"""Turns a step function into an operation on sequences."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError
from srwm_smt.ops import checks
from srwm_smt.ops.sharding import vary_like

State = TypeVar("State")


def where_rows(flags: jax.Array, chosen: jax.Array, others: Any) -> jax.Array:
    """`jnp.where`, with `flags` along the leading axes of `chosen`."""
    return jnp.where(flags.reshape(*flags.shape, *[1] * (chosen.ndim - flags.ndim)), chosen, others)


def unroll(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: Any,
    *,
    reset: jax.Array | None = None,
    mask: jax.Array | None = None,
    reset_state: State | None = None,
    truncate: int | None = None,
    remat: int | None = None,
) -> tuple[Any, State]:
    """Runs `step` along time, with resets, padding, gradient truncation and rematerialisation.

    Args:
        step: (state, input) → (state, output), on pytrees of [B, ...], as for `lax.scan`.
        state: a pytree of [B, ...].
        inputs: a pytree of [B, T, ...].
        reset: [B, T] bool; where true, the state becomes `reset_state` before that step.
        mask: [B, T] bool; where false, the state passes through, the output is zero, and the
            input has no effect and no gradient. A reset acts whatever the mask says.
        reset_state: a pytree that broadcasts to `state`. None means zeros.
        truncate: cut the gradient through the state before steps n, 2n, ... None never cuts.
        remat: keep the state only every n steps for the backward pass, and recompute the
            steps in between. None keeps every step.

    Returns:
        The outputs, a pytree of [B, T, ...], and the last state.
    """
    batch, length = checks.batch_and_length(inputs)
    checks.flags(batch, length, reset=reset, mask=mask)
    for name, steps in (("truncate", truncate), ("remat", remat)):
        if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 1):
            raise InputError(f"{name} must be None or a positive number of steps, got {steps!r}.")
    if reset_state is None:
        reset_state = jax.tree.map(lambda leaf: jnp.zeros((), jnp.result_type(leaf)), state)

    def full_step(state: State, now: Any) -> tuple[State, Any]:
        t, x, restart, live = now
        if truncate is not None:
            cut = (t > 0) & (t % truncate == 0)
            state = jax.tree.map(lambda s: jnp.where(cut, jax.lax.stop_gradient(s), s), state)
        if restart is not None:
            state = jax.tree.map(functools.partial(where_rows, ~restart), state, reset_state)
        if live is None:
            return step(state, x)
        new_state, y = step(state, x)
        y = jax.tree.map(lambda leaf: where_rows(live, leaf, jnp.zeros((), leaf.dtype)), y)
        return jax.tree.map(functools.partial(where_rows, live), new_state, state), y

    if mask is not None:
        inputs = jax.tree.map(lambda x: where_rows(mask, x, jnp.zeros((), x.dtype)), inputs)
    state = vary_like(state, (state, inputs, reset, mask, reset_state))
    by_time = (jnp.arange(length), *_swap_batch_and_time((inputs, reset, mask)))
    if remat is None or remat >= length:
        state, outputs = jax.lax.scan(full_step, state, by_time)
    else:
        state, outputs = _scan_in_chunks(full_step, state, by_time, length, remat)
    return _swap_batch_and_time(outputs), state


def _swap_batch_and_time(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)


def _scan_in_chunks(
    step: Callable[[State, Any], tuple[State, Any]], state: State, xs: Any, length: int, size: int
) -> tuple[State, Any]:
    """`lax.scan` over [T, ...] whose backward pass recomputes `size` steps at a time."""
    whole = length - length % size
    chunks = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), xs)
    scan_chunk = jax.checkpoint(lambda s, chunk: jax.lax.scan(step, s, chunk), prevent_cse=False)
    state, ys = jax.lax.scan(scan_chunk, state, chunks)
    ys = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), ys)
    if whole < length:
        state, rest = jax.lax.scan(step, state, jax.tree.map(lambda x: x[whole:], xs))
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, rest)
    return state, ys
