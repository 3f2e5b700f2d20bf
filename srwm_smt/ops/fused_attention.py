"""cuDNN's attention kernel, for any length and under any `vmap`.

JAX's own call refuses to train on an odd length, and its batching rule supports only a `vmap` of
every argument along axis 0, with a mask for each head. So the kernel is given even lengths, and
never sees a `vmap`. It also avoids two faults of cuDNN's: a batch of 65,536 or more does not launch
(pytorch/pytorch#181235), and with a mask over 64 keys modulo 128, very low scores give a gradient
of NaN (pytorch/pytorch#196678).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.ops.sharding import folding_vmap, vary_like

_LARGEST_BATCH, _KEYS_IN_A_TILE = 65_535, 128

asked: set[int] = set()
"""The head sizes at which it has been traced, for the check before training."""
failed: set[int] = set()
"""Those at which it has failed that check."""


def serves(q: jax.Array) -> bool:
    """Whether every GPU that has the kernel takes the head size of q [B, Q, H, d]."""
    return q.size > 0 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128 and q.shape[-1] not in failed


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, *, causal: bool
) -> jax.Array:
    """softmax(q kᵀ / √d) v.

    Args:
        q: [B, Q, H, d], in bfloat16.
        k: [B, L, H, d].
        v: [B, L, H, d].
        mask: broadcasts to [B, 1, Q, L]; true where a query sees a key.
        causal: whether a query sees no later key. It needs Q = L.

    Returns:
        [B, Q, H, d].
    """
    (batch, queries), keys = q.shape[:2], k.shape[1]
    asked.add(q.shape[-1])
    if mask is None and keys % 2 and not causal:  # A causal mask already hides the added key.
        mask = jnp.ones((), bool)
    more_queries, more_keys = queries % 2, keys % 2
    if mask is not None:
        if (keys + more_keys) % _KEYS_IN_A_TILE == _KEYS_IN_A_TILE // 2:
            more_keys += _KEYS_IN_A_TILE // 2
        mask = jnp.broadcast_to(mask, (batch, 1, queries, keys))
        # The added query sees keys, so that its softmax is defined.
        mask = _padded(_padded(mask, 3, more_keys), 2, more_queries, fill=True)
    arrays = (_padded(q, 1, more_queries), *(_padded(x, 1, more_keys) for x in (k, v)), mask)
    return _attention(causal, *vary_like(arrays, arrays))[:, :queries]


def _padded(x: jax.Array, axis: int, count: int, *, fill: bool = False) -> jax.Array:
    return jnp.pad(x, [(0, count * (i == axis)) for i in range(x.ndim)], constant_values=fill)


def _kernel(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
    def part(first: int) -> jax.Array:
        rows = slice(first, first + _LARGEST_BATCH)
        own = None if mask is None else mask[rows]
        return jax.nn.dot_product_attention(
            q[rows], k[rows], v[rows], mask=own, is_causal=causal, implementation="cudnn"
        )

    return jnp.concatenate([part(first) for first in range(0, len(q), _LARGEST_BATCH)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
    return folding_vmap(functools.partial(_kernel, causal))(q, k, v, mask)


def _backward(causal: bool, saved: tuple[Any, ...], dy: jax.Array) -> tuple[Any, ...]:
    # It repeats the forward kernel, whose residuals JAX's backward kernel takes from no other.
    def gradients(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, dy: jax.Array) -> Any:
        return jax.vjp(functools.partial(_kernel, causal, mask=mask), q, k, v)[1](dy)

    return *folding_vmap(gradients)(*saved, dy), None


_attention.defvjp(lambda causal, *arrays: (_attention(causal, *arrays), arrays), _backward)
