"""cuDNN's attention kernel, for any length and under any `vmap`.

JAX's own call refuses to train on an odd length, and its batching rule supports only a `vmap` of
every argument along axis 0, with a mask for each head. So the kernel is given even lengths, and
never sees a `vmap`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.ops.sharding import folding_vmap, vary_like


def serves(q: jax.Array) -> bool:
    """Whether every GPU that has the kernel takes the head size of q [B, Q, H, d]."""
    return q.size > 0 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128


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
    if mask is None and keys % 2 and not causal:  # A causal mask already hides the added key.
        mask = jnp.ones((), bool)
    if mask is not None:
        mask = jnp.broadcast_to(mask, (batch, 1, queries, keys))
        # The added query sees keys, so that its softmax is defined.
        mask = _even(_even(mask, 3), 2, fill=True)
    arrays = (_even(q, 1), _even(k, 1), _even(v, 1), mask)
    return _attention(causal, *vary_like(arrays, arrays))[:, :queries]


def _even(x: jax.Array, axis: int, *, fill: bool = False) -> jax.Array:
    widths = [(0, size % 2 if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)


def _kernel(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, implementation="cudnn"
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
    return folding_vmap(functools.partial(_kernel, causal))(q, k, v, mask)


def _backward(causal: bool, saved: tuple[Any, ...], dy: jax.Array) -> tuple[Any, ...]:
    # It repeats the forward kernel, whose residuals JAX's backward kernel takes from no other.
    def gradients(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, dy: jax.Array) -> Any:
        return jax.vjp(functools.partial(_kernel, causal, mask=mask), q, k, v)[1](dy)

    return *folding_vmap(gradients)(*saved, dy), None


_attention.defvjp(lambda causal, *arrays: (_attention(causal, *arrays), arrays), _backward)
