"""Small layers, initialised as in both papers."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.ops.sharding import first_example

_LEAST_DRAW = 1 << 16


def uniform_init(fan_in: float) -> Callable[..., jax.Array]:
    """The initialiser that is uniform in ±1/√fan_in."""
    bound = fan_in**-0.5

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        # Each size of draw takes a third of a second to compile, so small arrays share one.
        size = math.prod(shape)
        drawn = jax.random.uniform(key, (max(size, _LEAST_DRAW),), dtype, -bound, bound)
        return drawn[:size].reshape(shape)

    return draw


def linear(
    inputs: int, outputs: int, *, bias: bool = True, dtype: DTypeLike, rngs: nnx.Rngs, **more: Any
) -> nnx.Linear:
    """[..., inputs] → [..., outputs] in `dtype`; float32 parameters uniform in ±1/√inputs."""
    uniform = uniform_init(inputs)
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        kernel_init=uniform,
        bias_init=uniform,
        rngs=rngs,
        **more,
    )


def layer_norm(width: int, *, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Affine LayerNorm over [..., width], with ε = 1e-5."""
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


def unit_rms(x: jax.Array) -> jax.Array:
    """x / rms(x) along the last axis. Zero stays zero."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-12)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Inverted dropout that does not depend on how the batch is sharded.

    Each example's mask depends on its index in the global batch. So devices that shard a batch
    along a mesh axis named "data" take the same key, and get the masks that one device would.

    Args:
        x: [B, ...].
        rate: the probability of zeroing an element.
        key: a random key. None turns dropout off.

    Returns:
        [B, ...], with the kept elements divided by 1 − rate.
    """
    if key is None or rate == 0:
        return x

    def kept(example: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, example), 1 - rate, x.shape[1:])

    examples = first_example(len(x)) + jnp.arange(len(x))
    return jnp.where(jax.vmap(kept)(examples), x / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    """`count` independent keys, or as many Nones."""
    return [None] * count if key is None else list(jax.random.split(key, count))
