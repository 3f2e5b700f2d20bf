"""The gated cell, on a memory m [N] and an input x [I]. A CPU runs our kernel, where it is built.

u = GELU([m, x] W₁ + b₁) W₂ + b₂;   z = σ(u[:N]);   m ← unit_rms((1 − z) m + 2 z u[N:])
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops import cpu, sequence
from srwm_smt.ops.cpu import gated

# With fewer steps in all, the kernel spends longer laying out the weights than using them.
_FEWEST_STEPS = 128


class Weights(NamedTuple):
    """W₁ [N + I, H], W₂ [H, 2N], b₁ and b₂. The products are in the type of W₁ and W₂."""

    first: jax.Array
    second: jax.Array
    first_bias: jax.Array
    second_bias: jax.Array


def step(memory: jax.Array, x: jax.Array, weights: Weights) -> jax.Array:
    """[..., N] and [..., I] → the next memory, float32 [..., N]."""
    dtype = weights.first.dtype
    joined = jnp.concatenate([memory, x], axis=-1).astype(dtype)
    hidden = jax.nn.gelu(joined @ weights.first + weights.first_bias).astype(dtype)
    gate, candidate = jnp.split(hidden @ weights.second + weights.second_bias, 2, axis=-1)
    mixed = memory + jax.nn.sigmoid(gate) * (2 * candidate - memory)
    return mixed * jax.lax.rsqrt(jnp.square(mixed).mean(-1, keepdims=True) + 1e-12)


def unroll(
    start: jax.Array, x: jax.Array, weights: Weights, *, truncate: int | None = None
) -> jax.Array:
    """[B, N] and [B, T, I] → each step's memory [B, T, N]. `truncate` is as for `ops.unroll`."""
    sizes = start.shape[1], x.shape[2], len(weights.second)
    fits = not any(size % gated.SIZE_MULTIPLE for size in sizes)
    fits &= all(array.dtype == jnp.float32 for array in (start, x, *weights))
    is_long = x.shape[0] * x.shape[1] >= _FEWEST_STEPS
    if fits and is_long and cpu.serves(x):
        return gated.unroll(start, x, weights, truncate or 0)
    if x.shape[1] == 1:
        return step(start, x[:, 0], weights)[:, None]
    return sequence.unroll(lambda m, x: (step(m, x, weights),) * 2, start, x, truncate=truncate)[0]
