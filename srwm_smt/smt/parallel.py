"""Rollouts that are parallel in time: fixed-point iterations on every state at once."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.smt.losses import Cell, roll_out

SweepMethod = Literal["jacobi", "newton"]


def parallel_roll_out(
    cell: Cell,
    initial: Any,
    inputs: Any,
    guess: Any,
    *,
    sweeps: int,
    block: int = 1,
    method: str = "jacobi",
    truncate: int | None = None,
    rollout: Callable[..., Any] = roll_out,
) -> Any:
    """Approximates `roll_out` in sweeps × block sequential steps, whatever T is.

    An iteration runs all blocks at once, each from a guess s_j at its start. With F_j the map from
    a block's start to its end, and J_j its Jacobian at s_j, the next guess is

        s'_{j+1} = F_j(s_j)                        for "jacobi"
        s'_{j+1} = F_j(s_j) + J_j (s'_j − s_j)     for "newton", by a parallel scan

    Either way the first sweeps × block states are exact. "newton" is DEER (Lim et al., 2024),
    arXiv:2309.12252. It costs a backward pass for each number in a state.

    Args:
        cell: (state, input) → state, on pytrees of [B, ...].
        initial: the state before the first input, a pytree of [B, ...].
        inputs: a pytree of [B, T, ...].
        guess: at the state after each input, a pytree of [B, T, ...], such as a teacher's memories.
        sweeps: the number of iterations.
        block: the steps in a block.
        method: "jacobi" or "newton".
        truncate: cuts the gradient every n steps of a block, and between blocks. With None it
            spans two blocks for "jacobi", and for "newton" tends to that of `roll_out`.
        rollout: runs the blocks, in place of `roll_out`.

    Returns:
        The state after each input, a pytree of [B, T, ...].
    """
    if method not in (methods := get_args(SweepMethod)):
        raise unknown_name("method", method, methods)
    if sweeps < 1 or block < 1:
        raise InputError(f"sweeps and block must be at least 1, got {sweeps} and {block}.")
    batch, length = jax.tree.leaves(inputs)[0].shape[:2]
    block = min(block, length)
    flat = jax.vmap(lambda state: ravel_pytree(state)[0])
    unflat = jax.vmap(ravel_pytree(jax.tree.map(lambda x: x[0], initial))[1])

    def in_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % block)] + [(0, 0)] * (x.ndim - 2), "edge")
        return x.reshape(-1, block, *x.shape[2:])

    def run(starts: jax.Array) -> Any:
        """[B, blocks, N] → a pytree of [B · blocks, block, ...]."""
        states = unflat(jax.lax.collapse(starts, 0, 2))
        return rollout(cell, states, jax.tree.map(in_blocks, inputs), truncate=truncate)

    def ends(states: Any) -> jax.Array:
        last = flat(jax.tree.map(lambda x: x[:, -1], states))
        return last.reshape(batch, -1, last.shape[-1])

    def shifted(ends: jax.Array) -> jax.Array:
        return jnp.hstack([flat(initial)[:, None], ends[:, :-1]])

    def sweep(starts: jax.Array) -> jax.Array:
        starts = jax.lax.stop_gradient(starts)
        if method == "jacobi":
            return shifted(ends(run(starts)))
        reached, pull_back = jax.vjp(lambda s: ends(run(s)), starts)
        rows = jax.vmap(lambda e: pull_back(jnp.broadcast_to(e, starts.shape))[0], out_axes=2)
        jacobians = jax.lax.stop_gradient(rows(jnp.eye(starts.shape[-1], dtype=starts.dtype)))
        return starts + _linear_recurrence(jnp.roll(jacobians, 1, 1), shifted(reached) - starts)

    starts = shifted(ends(jax.tree.map(in_blocks, jax.lax.stop_gradient(guess))))
    if sweeps > 2:
        settled = jax.lax.scan(lambda s, _: (sweep(s), None), starts, length=sweeps - 2)[0]
        starts = jax.lax.stop_gradient(settled)
    if sweeps > 1:
        starts = sweep(starts)
    if truncate:  # Only the first block's start, `initial`, keeps its gradient.
        starts = jax.lax.stop_gradient(starts).at[:, 0].set(flat(initial))
    return jax.tree.map(lambda x: x.reshape(batch, -1, *x.shape[2:])[:, :length], run(starts))


def _linear_recurrence(a: jax.Array, b: jax.Array) -> jax.Array:
    """d_0 = b_0 and d_j = a_j d_{j−1} + b_j, for a [B, J, N, N] and b [B, J, N]."""
    product = functools.partial(jnp.matmul, precision="highest")

    def compose(first: Any, then: Any) -> tuple[jax.Array, jax.Array]:
        return product(then[0], first[0]), product(then[0], first[1]) + then[1]

    return jax.lax.associative_scan(compose, (a, b[..., None]), axis=1)[1][..., 0]
