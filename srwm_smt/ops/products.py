"""A Transformer's matrix products, each in the form that the platform runs fastest.

XLA has two CPU matmul routines. The one that is faster on many rows does not accept a transposed
left operand, which autodiff produces for every weight gradient. Optimization barriers stop XLA
from folding our transposes into the matmul, and so select the routine.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from srwm_smt.ops import devices, fused_attention
from srwm_smt.ops.sharding import vary_like

# With this few rows, the first routine spends longer packing a large matrix than multiplying.
_FEW_ROWS, _LARGE_MATRIX = 48, 1 << 16
_FEWEST_FUSED_KEYS = 64
_BFLOAT16_CAPABILITY = 8.0
_HIDDEN = -1e30


def dense(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """x [..., I] times `kernel` [I, O], as the `dot_general` of an `nnx.Linear`."""
    if devices.target_platform() != "cpu":
        return x @ kernel
    x, kernel = vary_like((x, kernel), (x, kernel))
    return _cpu_dense(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[1])


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None, *, causal: bool, fuse: bool
) -> jax.Array:
    """softmax(q kᵀ / √d) v, for q [B, Q, H, d] and k, v [B, L, H, d].

    `visible` broadcasts to [B, Q, L]. If `causal`, the queries are the last Q positions, and
    see no later ones. `fuse` allows cuDNN's kernel.
    """
    queries, keys = q.shape[1], k.shape[1]
    platform = devices.target_platform()
    if causal and (platform == "cpu" or visible is not None or queries != keys):
        earlier = jnp.tri(queries, keys, keys - queries, bool)[None]
        visible, causal = earlier if visible is None else visible & earlier, False
    mask = None if visible is None else visible[:, None]
    if platform == "cpu":
        q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
        bias = None if mask is None else jnp.where(mask, 0.0, _HIDDEN)
        return _cpu_attention(*vary_like((q, k, v), (q, k, v, bias)), bias).swapaxes(1, 2)
    dtype, seen = q.dtype, devices.seen_from(q)
    if platform == "cuda" and dtype == jnp.bfloat16:
        if (seen.capability or 0) < _BFLOAT16_CAPABILITY:
            # JAX would request a bfloat16 dot algorithm, which these GPUs cannot compile.
            q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        elif fuse and keys >= _FEWEST_FUSED_KEYS and not seen.split and fused_attention.serves(q):
            return fused_attention.attention(q, k, v, mask, causal=causal)
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal).astype(dtype)


def projected_attention(
    q: jax.Array,
    k: jax.Array,
    x: jax.Array,
    w_value: jax.Array,
    w_out: jax.Array,
    visible: jax.Array | None,
    **options: bool,
) -> jax.Array:
    """`attention` over the values x W_v, then the output projection W_o: [B, Q, D].

    x is [B, L, D], `w_value` [D, H·d] and `w_out` [H·d, D]. The rest is as for `attention`.
    """
    heads, size = k.shape[2:]
    if size > x.shape[-1] and devices.target_platform() == "cpu":
        # (A x W_v) W_o = (A x)(W_v W_o), which is less work where a head is wider than x.
        v = jnp.broadcast_to(x[:, :, None].astype(k.dtype), (*k.shape[:3], x.shape[-1]))
        w_value = w_value.reshape(-1, heads, size).swapaxes(0, 1)
        w_out = jax.lax.collapse(w_value @ w_out.reshape(heads, size, -1), 0, 2)
    else:
        v = dense(x.astype(k.dtype), w_value.astype(k.dtype)).reshape(k.shape)
    y = attention(q, k, v, visible, **options)
    return dense(jax.lax.collapse(y, 2), w_out.astype(k.dtype))


def _transposed_times(a: jax.Array, b: jax.Array) -> jax.Array:
    """aᵀb for a [..., N, I] and b [..., N, O], by transposing the narrower."""
    if a.shape[-1] > b.shape[-1]:
        return optimization_barrier(_transposed_times(b, a)).mT
    return optimization_barrier(a.mT) @ b


@jax.custom_vjp
def _cpu_dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if len(x) <= _FEW_ROWS and kernel.size >= _LARGE_MATRIX:
        return jax.lax.dot_general(optimization_barrier(x.T), kernel, (((0,), (0,)), ((), ())))
    return x @ kernel


_cpu_dense.defvjp(
    lambda x, kernel: (_cpu_dense(x, kernel), (x, kernel)),
    lambda saved, dy: (dy @ saved[1].T, _transposed_times(saved[0], dy)),
)


@jax.custom_vjp
def _cpu_attention(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
    """On [B, H, ·, d]. It divides by the softmax's sum after the product, on the smaller array."""
    return _attention_forward(q, k, v, bias)[0]


def _attention_forward(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    scores = (q @ k.mT).astype(jnp.float32)
    scores = scores if bias is None else scores + bias
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    weights, total = (x.astype(v.dtype) for x in (weights, weights.sum(-1, keepdims=True)))
    y = weights @ v / total
    return y, (q, k, v, weights, total, y)


def _attention_backward(saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[Any, ...]:
    q, k, v, weights, total, y = saved
    dy = dy / total
    dscores = weights * (dy @ v.mT - (dy * y).sum(-1, keepdims=True))
    return dscores @ k, _transposed_times(dscores, q), _transposed_times(weights, dy), None


_cpu_attention.defvjp(_attention_forward, _attention_backward)
