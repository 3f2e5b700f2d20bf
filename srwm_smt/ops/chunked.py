"""The `chunked` delta rule: matrix products within a chunk of steps, and a scan across chunks.

Step i writes kᵢᵀuᵢ, where uᵢ = βᵢ(vᵢ − kᵢF − Σ_{j<i} (kᵢ·kⱼ) uⱼ) and F is the matrix at the start
of the chunk. That is a triangular system for U (Yang et al., 2024):

    (I + tril(βKKᵀ, −1)) U = β(V − KF);    Y = QF + tril(QKᵀ) U;    F ← F + KᵀU

A reset drops the terms that reach across it. Arguments are as in `builtin.py`, already checked.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from srwm_smt.ops.records import Call, Implementation
from srwm_smt.ops.sequence import unroll
from srwm_smt.ops.sharding import vary_like

_matmul = functools.partial(jnp.matmul, precision="highest")
# The backward pass keeps F and what `_kept` marks. The rest is quicker to recompute than to store.
_kept = functools.partial(checkpoint_name, name="chunked")
_POLICY = jax.checkpoint_policies.save_only_these_names("chunked")
_FEWEST_STEPS, _SMALL_HEAD = 8, 16


def delta_rule(
    q: jax.Array, k: jax.Array, v: jax.Array, beta: jax.Array, state: jax.Array, reset: Any
) -> tuple[jax.Array, jax.Array]:
    """q, k [B, T, H, d_k], v [B, T, H, d_v] → y [B, T, H, d_v] and F [B, H, d_k, d_v]."""
    batch, length, _, d_k = k.shape
    # Work within a chunk grows as its square, so long ones pay only at large head sizes.
    size = min(16 if d_k <= 64 else 32, length)

    def cut(x: jax.Array) -> jax.Array:
        # Padding has β = 0, so it writes nothing.
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(batch, -1, size, *x.shape[2:])

    reset = None if reset is None else reset[..., None, None]
    chunks = jax.tree.map(cut, (q, k, v, beta[..., None], reset))
    y, state = unroll(jax.checkpoint(_advance, prevent_cse=False, policy=_POLICY), state, chunks)
    return y.reshape(batch, -1, *y.shape[3:])[:, :length], state


def _avoid(call: Call) -> str | None:
    if call.sizes["T"] < _FEWEST_STEPS:
        return f"gains nothing on fewer than {_FEWEST_STEPS} steps"
    if call.platform == "cpu" and call.sizes["d_k"] <= _SMALL_HEAD:
        return f"gains little on a CPU at head sizes up to {_SMALL_HEAD}"
    return None


IMPLEMENTATION = Implementation("chunked", delta_rule, avoid=_avoid, resets=True)


def _advance(f: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """F and one chunk of inputs [B, C, H, ·] → the next F and y [B, C, H, d_v]."""
    q, k, v, beta, reset = jax.tree.map(lambda x: x.swapaxes(1, 2), chunk)
    # With no resets it is a constant, so that XLA drops the masks.
    episode = jnp.zeros((k.shape[-2], 1), int) if reset is None else jnp.cumsum(reset, axis=-2)
    last = episode[..., -1:, :]
    visible = (episode == episode.mT) & jnp.tri(k.shape[-2], dtype=bool)

    k_and_q = jnp.concatenate([k, q], axis=-2)  # One product is quicker than two.
    scores, reads = _kept(_matmul(k_and_q, k.mT)), _matmul(k_and_q, f)
    kk, qk = (jnp.where(visible, x, 0) for x in jnp.split(scores, 2, axis=-2))
    kf, qf = (jnp.where(episode == 0, x, 0) for x in jnp.split(reads, 2, axis=-2))
    u = _kept(_matmul(_unit_triangular_inverse(beta * kk), beta * _kept(v - kf)))
    f = jnp.where(last == 0, f, 0) + _matmul(k.mT, jnp.where(episode == last, u, 0))
    return f, (qf + _matmul(qk, u)).swapaxes(1, 2)


@jax.custom_jvp
def _unit_triangular_inverse(a: jax.Array) -> jax.Array:
    """(I + tril(a, −1))⁻¹ by substitution. A sum of powers would overflow where keys repeat."""
    identity = jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)
    return jax.lax.linalg.triangular_solve(
        a, vary_like(identity, a), left_side=True, lower=True, unit_diagonal=True
    )


@_unit_triangular_inverse.defjvp
def _inverse_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Two products with the inverse, in place of a second solve."""
    inverse = _kept(_unit_triangular_inverse(*primals))
    return inverse, -_matmul(_matmul(inverse, jnp.tril(tangents[0], -1)), inverse)
