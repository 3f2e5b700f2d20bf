"""The Transformer from which SMT builds its encoder, decoder, updater and readout."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import dropout, linear, split_key, unit_rms
from srwm_smt.ops import products

_ROTARY_BASE = 10_000.0
_EVERY_POSITION = slice(None)


def rotary(x: jax.Array, positions: np.ndarray) -> jax.Array:
    """Rotary embedding of x [B, L, H, d]: rotates adjacent pairs in the first half of each head."""
    d = x.shape[-1]
    turned = d // 4 * 2
    rates = np.zeros(d // 2)
    rates[: turned // 2] = _ROTARY_BASE ** -(np.arange(0, turned, 2) / turned)
    angles = positions[:, None, None] * rates
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    pairs = x.reshape(*x.shape[:-1], d // 2, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


dense = functools.partial(linear, dot_general=products.dense)
"""`linear` with a tuned matrix product, which may have no forward-mode derivative."""


class RMSNorm(nnx.Module):
    """x / rms(x) · (1 + g) on [..., D], with g starting at zero."""

    def __init__(self, width: int) -> None:
        self.gain = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return unit_rms(x) * (1 + self.gain[...])


class Block(nnx.Module):
    """Pre-norm residual attention, then a pre-norm residual feedforward."""

    def __init__(
        self,
        width: int,
        *,
        heads: int,
        head_size: int,
        causal: bool,
        ff_width: int | None = None,
        dropout: float = 0.0,
        fused_attention: bool = True,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads, self.head_size, self.dropout = heads, head_size, dropout
        self.causal, self.fused_attention = causal, fused_attention
        inner, hidden = heads * head_size, ff_width or 4 * width
        self.attention_norm = RMSNorm(width)
        self.query = dense(width, inner, bias=False, dtype=dtype, rngs=rngs)
        self.key = dense(width, inner, bias=False, dtype=dtype, rngs=rngs)
        self.value = dense(width, inner, bias=False, dtype=dtype, rngs=rngs)
        self.out = dense(inner, width, bias=False, dtype=dtype, rngs=rngs)
        self.feedforward_norm = RMSNorm(width)
        self.up = dense(width, hidden, dtype=dtype, rngs=rngs)
        self.down = dense(hidden, width, dtype=dtype, rngs=rngs)

    def __call__(
        self, h: jax.Array, visible: jax.Array | None, keep: slice, key: jax.Array | None = None
    ) -> jax.Array:
        """h [B, L, D] → its Q positions `keep`, which in a causal block must be the last.

        `visible` is bool and broadcasts to [B, Q, L].
        """
        normed, positions = self.attention_norm(h), np.arange(h.shape[1])
        if h.shape[1] == 1:  # A lone token attends to itself, whatever its query and key.
            return self._add(h, self.out(self.value(normed)), key)
        q = self.queries(normed[:, keep], positions[keep])
        k = self._keys(normed, positions)
        weights = self.value.kernel[...], self.out.kernel[...]
        y = products.projected_attention(
            q, k, normed, *weights, visible, causal=self.causal, fuse=self.fused_attention
        )
        return self._add(h[:, keep], y, key)

    def queries(self, normed: jax.Array, positions: np.ndarray) -> jax.Array:
        """[B, L, D] at `positions` [L] → [B, L, H, d]."""
        return rotary(self._split_heads(self.query(normed)), positions)

    def keys_and_values(
        self, normed: jax.Array, positions: np.ndarray
    ) -> tuple[jax.Array, jax.Array]:
        """[B, L, D] at `positions` [L] → keys and values, [B, L, H, d] each."""
        return self._keys(normed, positions), self._split_heads(self.value(normed))

    def _keys(self, normed: jax.Array, positions: np.ndarray) -> jax.Array:
        return rotary(self._split_heads(self.key(normed)), positions)

    def finish(self, h: jax.Array, y: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Adds attention's result y [B, L, H, d] to h [B, L, D], and then the feedforward's."""
        return self._add(h, self.out(y.reshape(*y.shape[:2], -1)), key)

    def _add(self, h: jax.Array, attended: jax.Array, key: jax.Array | None) -> jax.Array:
        first_key, second_key = split_key(key, 2)
        h = h + dropout(attended, self.dropout, first_key)
        fed = self.down(jax.nn.gelu(self.up(self.feedforward_norm(h)), approximate=False))
        return h + dropout(fed, self.dropout, second_key)

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], self.heads, self.head_size)


class Transformer(nnx.Module):
    """Blocks with these `settings`, and a final norm. `head_size` is independent of the width."""

    def __init__(self, width: int, *, layers: int, **settings: Any) -> None:
        self.blocks = nnx.List(Block(width, **settings) for _ in range(layers))
        self.norm = RMSNorm(width)

    def __call__(
        self, h: jax.Array, mask: jax.Array | None = None, *, keep: slice = _EVERY_POSITION
    ) -> jax.Array:
        """Maps h [..., L, D] to the outputs at positions `keep`, [..., len(keep), D].

        The last block computes those positions alone. `mask` [..., L] is false at padding,
        which is hidden as a key and still counted as a position.
        """
        *leading, length, width = h.shape
        h = h.reshape(-1, length, width)
        visible = None if mask is None else mask.reshape(-1, 1, length)
        *inner_blocks, last_block = self.blocks
        for block in inner_blocks:
            h = block(h, visible, _EVERY_POSITION)
        h = self.norm(last_block(h, visible, keep))
        return h.reshape(*leading, *h.shape[1:])
