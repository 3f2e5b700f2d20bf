"""One step of each recurrence. Vectors are rows; matrices are (input, output)."""

import jax
import jax.numpy as jnp
import numpy as np

BLOCKS = "yqkb"
UNIT_EPSILON = 1e-6


def _read(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    # Accelerators round float32 products by default, and a recurrence compounds the error.
    return jnp.einsum("...i,...io->...o", vector, matrix, precision="highest")


def _outer(key: jax.Array, value: jax.Array) -> jax.Array:
    return key[..., :, None] * value[..., None, :]


def unit(z: jax.Array) -> jax.Array:
    """z / √(‖z‖² + ε) along the last axis. Zero stays zero."""
    return z * jax.lax.rsqrt(jnp.square(z).sum(-1, keepdims=True) + UNIT_EPSILON)


def srwm_features(z: jax.Array, unit_heads: int) -> jax.Array:
    """φ on [..., H, d]: `unit` in the first `unit_heads` heads, and the softmax in the others."""
    if not unit_heads:
        return jax.nn.softmax(z)
    return jnp.where(np.arange(z.shape[-2])[:, None] < unit_heads, unit(z), jax.nn.softmax(z))


def srwm_step(
    w: jax.Array, x: jax.Array, *, gates: int = 4, writes: str = BLOCKS, unit_heads: int = 0
) -> tuple[jax.Array, jax.Array]:
    """One step of the self-referential weight matrix (Irie et al., 2022).

        [y, q, k, b] = x W
        W_s ← W_s + σ(b_s) φ(k)ᵀ (φ(q) − φ(k)) W_s      for s in y, q, k, b

    Args:
        w: [..., d, m], the blocks y, q, k, b side by side; m = d_out + 2d + gates.
        x: [..., d].
        gates: 4 for a gate to each block, or 1 for one gate to all.
        writes: the blocks that may change.
        unit_heads: φ is the softmax, but z / √(‖z‖² + 1e-6) in this many heads, which are the
            first along the axis before d.

    Returns:
        The new matrix [..., d, m], and y [..., d_out], read before the write.
    """
    d, m = w.shape[-2:]
    widths = np.array([m - 2 * d - gates, d, d, gates])
    y, q, k, b = jnp.split(_read(x, w), np.cumsum(widths[:-1]), axis=-1)
    q, k = srwm_features(q, unit_heads), srwm_features(k, unit_heads)
    rates = jnp.where(np.array([block in writes for block in BLOCKS]), jax.nn.sigmoid(b), 0)
    errors = jnp.split(_read(q - k, w), np.cumsum(widths[:-1]), axis=-1)
    change = jnp.concatenate([rates[..., s, None] * e for s, e in enumerate(errors)], axis=-1)
    return w + _outer(k, change), y


def shrink(offset: jax.Array, radius: float) -> jax.Array:
    """Δ / √(1 + ‖Δ‖² / r²) for each matrix of [..., d, m]: its Frobenius norm is then below r."""
    return offset * jax.lax.rsqrt(1 + jnp.square(offset / radius).sum((-2, -1), keepdims=True))


def delta_rule_step(
    f: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    beta: jax.Array,
    log_decay: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of the delta rule (Schlag et al., 2021), gated as by Yang et al. (2024).

        F ← diag(exp(g)) F;    F ← F + β kᵀ(v − kF);    y = qF

    Args:
        f: [..., d_k, d_v].
        q: [..., d_k].
        k: [..., d_k].
        v: [..., d_v].
        beta: [...].
        log_decay: g ≤ 0, [...] or [..., d_k]. None means 0.

    Returns:
        The new matrix [..., d_k, d_v], and y [..., d_v], read after the write.
    """
    if log_decay is not None:
        by_row = log_decay if log_decay.ndim > beta.ndim else log_decay[..., None]
        f = jnp.exp(by_row)[..., None] * f
    f = f + _outer(k, beta[..., None] * (v - _read(k, f)))
    return f, _read(q, f)
