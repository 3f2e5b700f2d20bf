"""The `scan` implementation: each step function under `unroll`. The reference for all others.

Arguments are as in `api.py`, already checked and of one dtype.
"""

import jax
import jax.numpy as jnp

from srwm_smt.ops.sequence import unroll
from srwm_smt.ops.steps import delta_rule_step, shrink, srwm_step

_REMAT_STEPS = 64


def srwm(
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array | None,
    reset: jax.Array | None,
    *,
    gates: int,
    writes: str,
    radius: float,
) -> tuple[jax.Array, jax.Array]:
    """x [B, T, H, d] → y [B, T, H, d_out] and the offset W − w0 [B, H, d, m]."""

    def step(w: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        w, y = srwm_step(w, x, gates=gates, writes=writes)
        return w0 + shrink(w - w0, radius) if radius else w, y

    w = jnp.broadcast_to(w0, (x.shape[0], *w0.shape[-3:])) if state is None else w0 + state
    y, w = unroll(step, w, x, reset=reset, reset_state=w0, remat=_REMAT_STEPS)
    return y, w - w0


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    beta: jax.Array,
    state: jax.Array | None,
    reset: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """q, k [B, T, H, d_k], v [B, T, H, d_v] → y [B, T, H, d_v] and F [B, H, d_k, d_v]."""
    if state is None:
        batch, _, heads, d_k = k.shape
        state = jnp.zeros((batch, heads, d_k, v.shape[-1]), v.dtype)
    return unroll(
        lambda f, x: delta_rule_step(f, *x), state, (q, k, v, beta), reset=reset, remat=_REMAT_STEPS
    )
