"""The Transformer from which SMT builds its encoder, decoder, updater and readout."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import linear, unit_rms

_ROTARY_BASE = 10_000.0
_EVERY_POSITION = slice(None)


def rotary(x: jax.Array, positions: np.ndarray) -> jax.Array:
    """Turns the first half of each head's features, as adjacent pairs. x is [B, L, H, d]."""
    d = x.shape[-1]
    turned = d // 4 * 2
    rates = np.zeros(d // 2)
    rates[: turned // 2] = _ROTARY_BASE ** -(np.arange(0, turned, 2) / turned)
    angles = positions[:, None, None] * rates
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    pairs = x.reshape(*x.shape[:-1], d // 2, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


class RMSNorm(nnx.Module):
    """x / rms(x) · (1 + g) on [..., D], with g starting at zero."""

    def __init__(self, width: int) -> None:
        self.gain = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return unit_rms(x) * (1 + self.gain[...])


class Block(nnx.Module):
    """Pre-norm residual attention, then a pre-norm residual feedforward."""

    def __init__(
        self, width: int, heads: int, head_size: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.heads, self.head_size = heads, head_size
        inner = heads * head_size
        self.attention_norm = RMSNorm(width)
        self.query = linear(width, inner, bias=False, dtype=dtype, rngs=rngs)
        self.key = linear(width, inner, bias=False, dtype=dtype, rngs=rngs)
        self.value = linear(width, inner, bias=False, dtype=dtype, rngs=rngs)
        self.out = linear(inner, width, bias=False, dtype=dtype, rngs=rngs)
        self.feedforward_norm = RMSNorm(width)
        self.up = linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.down = linear(4 * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, h: jax.Array, visible: jax.Array | None, keep: slice) -> jax.Array:
        """h [B, L, D] → its positions `keep`. `visible` is [B or 1, L queries, L keys] bool."""
        h = h[:, keep] + self._attend(self.attention_norm(h), visible, keep)
        return h + self.down(jax.nn.gelu(self.up(self.feedforward_norm(h)), approximate=False))

    def _attend(self, h: jax.Array, visible: jax.Array | None, keep: slice) -> jax.Array:
        def split_heads(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], self.heads, self.head_size)

        positions = np.arange(h.shape[1])
        q = rotary(split_heads(self.query(h[:, keep])), positions[keep])
        k = rotary(split_heads(self.key(h)), positions)
        v = split_heads(self.value(h))
        mask = None if visible is None else visible[:, None, keep]
        y = jax.nn.dot_product_attention(q, k, v, mask=mask)
        return self.out(y.reshape(*y.shape[:2], -1))


class Transformer(nnx.Module):
    """Blocks and a final norm. Heads are `head_size` wide whatever the width is."""

    def __init__(
        self,
        width: int,
        *,
        layers: int,
        heads: int,
        head_size: int,
        causal: bool,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.causal = causal
        self.blocks = nnx.List(Block(width, heads, head_size, dtype, rngs) for _ in range(layers))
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
        visible = jnp.tri(length, dtype=bool)[None] if self.causal else None
        if mask is not None:
            keys = jnp.broadcast_to(mask.reshape(-1, 1, length), (len(h), length, length))
            visible = keys if visible is None else keys & visible
        *inner_blocks, last_block = self.blocks
        for block in inner_blocks:
            h = block(h, visible, _EVERY_POSITION)
        h = self.norm(last_block(h, visible, keep))
        return h.reshape(*leading, *h.shape[1:])
