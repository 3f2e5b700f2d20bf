"""Runs a Transformer on many prefixes of a sequence in one pass.

The tokens attend causally, so all prefixes share their work. Each prefix is followed by its own
copy of K registers, which attend to its tokens and to each other.
"""

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.nn.transformer import Block, Transformer
from srwm_smt.ops import products

# Neighbouring queries share one gathered span of keys. More would waste products on hidden keys.
_QUERIES_IN_A_GROUP = 64


def encode_prefixes(
    transformer: Transformer,
    tokens: jax.Array,
    mask: jax.Array,
    registers: jax.Array,
    ends: np.ndarray,
    reach: int,
) -> jax.Array:
    """The registers' outputs [B, N, K, D].

    Args:
        transformer: of blocks that are not causal.
        tokens: [B, L, D].
        mask: [B, L], false at padding.
        registers: [B, N, K, D], their inputs.
        ends: [N], increasing: the position of each prefix's last token.
        reach: how many tokens one layer sees, up to a query's own or its prefix's last.
    """
    length, count = ends[-1] + 1, registers.shape[2]
    tokens, mask, times = tokens[:, :length], mask[:, :length], np.arange(length)
    places = (ends[:, None] + 1 + np.arange(count)).ravel()
    h = jax.lax.collapse(registers, 1, 3)
    for block in transformer.blocks:
        normed_tokens, normed = block.attention_norm(tokens), block.attention_norm(h)
        keys = block.keys_and_values(normed_tokens, times)
        own = block.keys_and_values(normed, places)
        y = _attend(block, block.queries(normed, places), ends, keys, mask, reach, own)
        h = block.finish(h, y)
        if block is not transformer.blocks[-1]:
            y = _attend(block, block.queries(normed_tokens, times), times, keys, mask, reach)
            tokens = block.finish(tokens, y)
    return transformer.norm(h).reshape(registers.shape)


def _attend(
    block: Block,
    q: jax.Array,
    times: np.ndarray,
    keys: tuple[jax.Array, jax.Array],
    mask: jax.Array,
    reach: int,
    own: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    """q [B, N·K, H, d] has K queries at each of `times` [N]. `own` are their keys and values."""
    batch, count = len(q), q.shape[1] // len(times)
    groups = -(-len(times) // max(_QUERIES_IN_A_GROUP // count, 1))
    rows = count * -(-len(times) // groups)
    now = np.pad(times.repeat(count), (0, groups * rows - q.shape[1]), "edge").reshape(groups, rows)
    first = np.maximum(now[:, 0] + 1 - reach, 0)
    span = (now[:, -1] + 1 - first).max()
    seen = np.minimum(first, mask.shape[1] - span)[:, None] + np.arange(span)

    def grouped(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, groups * rows - x.shape[1]), (0, 0), (0, 0)])
        return x.reshape(batch * groups, rows, *x.shape[2:])

    distance = now[:, :, None] - seen[:, None]
    visible = mask[:, seen][:, :, None] & ((distance >= 0) & (distance < reach))
    k, v = (x[:, seen].reshape(batch * groups, span, *x.shape[2:]) for x in keys)
    if own is None:
        visible |= distance == 0  # Otherwise a padding query would see no key.
    else:
        k, v = (jnp.concatenate([x, grouped(y)], 1) for x, y in zip((k, v), own, strict=True))
        together = np.arange(rows)[:, None] // count == np.arange(rows) // count
        together = jnp.broadcast_to(together, (batch, groups, rows, rows))
        visible = jnp.concatenate([visible, together], -1)
    visible = visible.reshape(batch * groups, rows, -1)
    y = products.attention(grouped(q), k, v, visible, causal=False, fuse=block.fused_attention)
    return y.reshape(batch, groups * rows, *y.shape[2:])[:, : q.shape[1]]
