"""Turns a step function into an operation on sequences."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError
from srwm_smt.ops import checks
from srwm_smt.ops.sharding import vary_like

State = TypeVar("State")


def unroll(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: Any,
    *,
    reset: jax.Array | None = None,
    reset_state: State | None = None,
    truncate: int | None = None,
    remat: int | None = None,
) -> tuple[Any, State]:
    """Runs `step` along time, with resets, gradient truncation and rematerialisation.

    Args:
        step: (state, input) → (state, output), on pytrees of [B, ...], as for `lax.scan`.
        state: a pytree of [B, ...].
        inputs: a pytree of [B, T, ...].
        reset: [B, T] bool; where true, the state becomes `reset_state` before that step.
        reset_state: a pytree that broadcasts to `state`. None means zeros.
        truncate: cut the gradient through the state before steps n, 2n, ... None never cuts.
        remat: keep the state only every n steps for the backward pass, and recompute the
            steps in between. None keeps every step.

    Returns:
        The outputs, a pytree of [B, T, ...], and the last state.
    """
    batch, length = checks.batch_and_length(inputs)
    checks.reset(reset, batch, length)
    for name, steps in (("truncate", truncate), ("remat", remat)):
        if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 1):
            raise InputError(f"{name} must be None or a positive number of steps, got {steps!r}.")
    if reset_state is None:
        reset_state = jax.tree.map(lambda leaf: jnp.zeros((), jnp.result_type(leaf)), state)

    def full_step(state: State, now: Any) -> tuple[State, Any]:
        t, x, restart = now
        if truncate is not None:
            cut = (t > 0) & (t % truncate == 0)
            state = jax.tree.map(lambda s: jnp.where(cut, jax.lax.stop_gradient(s), s), state)
        if restart is not None:
            state = jax.tree.map(
                lambda new, old: jnp.where(restart.reshape(batch, *[1] * (old.ndim - 1)), new, old),
                reset_state,
                state,
            )
        return step(state, x)

    state = vary_like(state, (state, inputs, reset, reset_state))
    by_time = (jnp.arange(length), *_swap_batch_and_time((inputs, reset)))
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
