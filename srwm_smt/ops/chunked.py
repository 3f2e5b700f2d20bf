"""The `chunked` delta rule: matrix products within a chunk of steps, and a scan across chunks.

Step i writes kᵢᵀuᵢ, where uᵢ = βᵢ(vᵢ − kᵢF − Σ_{j<i} (kᵢ·kⱼ) uⱼ) and F is the matrix at the start
of the chunk. That is a triangular system for U (Yang et al., 2024):

    (I + tril(βKKᵀ, −1)) U = β(V − KF);    Y = QF + tril(QKᵀ) U;    F ← F + KᵀU

A decay weights each term by the product of the decays that it reaches across, and a reset drops
such terms. Arguments are as in `builtin.py`, already checked.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from srwm_smt.ops.records import Call, Implementation
from srwm_smt.ops.selection import REMAT_STEPS
from srwm_smt.ops.sequence import unroll
from srwm_smt.ops.sharding import vary_like
from srwm_smt.ops.steps import delta_rule_step

_matmul = functools.partial(jnp.matmul, precision="highest")
# The backward pass keeps F and what `_kept` marks. The rest is quicker to recompute than to store.
_kept = functools.partial(checkpoint_name, name="chunked")
_POLICY = jax.checkpoint_policies.save_only_these_names("chunked")
_FEWEST_STEPS, _SMALL_HEAD = 8, 16
# Within these no product overflows: any input, and β‖k‖² with room for bfloat16's rounding.
_LARGEST, _LARGEST_RATE = 1e9, 2.05
_LEAST_LOG_DECAY = -1e4  # Its exponential is zero, and unlike −∞ it can be multiplied by 0.


def delta_rule(*arrays: jax.Array, reset: Any, mask: Any = None) -> tuple[jax.Array, jax.Array]:
    """q, k, v, β, any log decay, and F → y and the last F. The zeros under a mask leave F alone."""
    if reset is None:
        return _in_chunks(arrays, None)
    # Within a chunk, what overflows before a reset would reach the steps after it as 0 · ∞.
    k, beta = arrays[1], arrays[3]
    rates = beta * jnp.square(k).sum(-1)
    bounds = [jnp.abs(x) < _LARGEST for x in arrays] + [rates >= 0, rates < _LARGEST_RATE]
    is_tame = functools.reduce(jnp.logical_and, map(jnp.all, bounds))
    return jax.lax.cond(is_tame, _in_chunks, _in_steps, arrays, reset)


def _in_steps(arrays: tuple[jax.Array, ...], reset: jax.Array) -> tuple[jax.Array, jax.Array]:
    *inputs, f = arrays
    return unroll(lambda f, x: delta_rule_step(f, *x), f, inputs, reset=reset, remat=REMAT_STEPS)


def _in_chunks(arrays: tuple[jax.Array, ...], reset: Any) -> tuple[jax.Array, jax.Array]:
    q, k, v, beta, *gates, state = arrays
    batch, length, _, d_k = k.shape
    log_decay = gates[0].reshape(*beta.shape, -1) if gates else None
    # Work within a chunk grows as its square, so long ones pay only at large head sizes.
    is_by_channel = log_decay is not None and log_decay.shape[-1] > 1
    size = min(16 if d_k <= 64 or is_by_channel else 32, length)

    def cut(x: jax.Array) -> jax.Array:
        # Padding has β = 0 and no decay, so it changes nothing.
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(batch, -1, size, *x.shape[2:])

    reset = None if reset is None else reset[..., None, None]
    chunks = jax.tree.map(cut, (q, k, v, beta[..., None], log_decay, reset))
    y, state = unroll(jax.checkpoint(_advance, prevent_cse=False, policy=_POLICY), state, chunks)
    return y.reshape(batch, -1, *y.shape[3:])[:, :length], state


def _avoid(call: Call) -> str | None:
    if call.sizes["T"] < _FEWEST_STEPS:
        return f"gains nothing on fewer than {_FEWEST_STEPS} steps"
    if call.platform == "cpu" and call.sizes["d_k"] <= _SMALL_HEAD:
        return f"gains little on a CPU at head sizes up to {_SMALL_HEAD}"
    return None


IMPLEMENTATION = Implementation("chunked", delta_rule, avoid=_avoid, resets=True, masks=True)


def _advance(f: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """F and one chunk of inputs [B, C, H, ·] → the next F and y [B, C, H, d_v]."""
    q, k, v, beta, log_decay, reset = jax.tree.map(lambda x: x.swapaxes(1, 2), chunk)
    # With no resets it is a constant, so that XLA drops the masks.
    episode = jnp.zeros((k.shape[-2], 1), int) if reset is None else jnp.cumsum(reset, axis=-2)
    last = episode[..., -1:, :]
    visible = (episode == episode.mT) & jnp.tri(k.shape[-2], dtype=bool)

    k_and_q = jnp.concatenate([k, q], axis=-2)  # One product is quicker than two.
    if log_decay is None:
        scores, reads = _matmul(k_and_q, k.mT), _matmul(k_and_q, f)
    else:
        from_start, between = _decays(log_decay)
        twice = jnp.concatenate([between, between], axis=-3)
        if log_decay.shape[-1] == 1:
            scores = _matmul(k_and_q, k.mT) * twice[..., 0]
        else:
            scores = (k_and_q[..., None, :] * twice * k[..., None, :, :]).sum(-1)
        reads = _matmul(k_and_q * jnp.concatenate([from_start, from_start], axis=-2), f)
        f, k = from_start[..., -1, :, None] * f, between[..., -1, :, :] * k
    kk, qk = (jnp.where(visible, x, 0) for x in jnp.split(_kept(scores), 2, axis=-2))
    kf, qf = (jnp.where(episode == 0, x, 0) for x in jnp.split(reads, 2, axis=-2))
    u = _kept(_matmul(_unit_triangular_inverse(beta * kk), beta * _kept(v - kf)))
    f = jnp.where(last == 0, f, 0) + _matmul(k.mT, jnp.where(episode == last, u, 0))
    return f, (qf + _matmul(qk, u)).swapaxes(1, 2)


def _decays(log_decay: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., C, c] → the decay over steps 0…i, [..., C, c], and over j+1…i, [..., C, C, c]."""
    # Each span is summed anew: a difference of running sums would lose small terms beside large.
    *batch, size, channels = log_decay.shape
    i, j, step = np.ogrid[:size, -1:size, :size]
    spans = ((j < step) & (step <= i)).reshape(-1, size).astype(log_decay.dtype)
    sums = _matmul(jnp.maximum(log_decay, _LEAST_LOG_DECAY).mT, spans.T).mT
    decays = jnp.exp(sums).reshape(*batch, size, size + 1, channels)
    return decays[..., 0, :], decays[..., 1:, :]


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
