"""Small layers, initialised as in both papers."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.ops.cpu import rows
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


class Linear(nnx.Linear):
    """If `fused`, a CPU runs it as one kernel, which has only a first reverse-mode derivative."""

    fused = False

    def __call__(  # type: ignore[override]
        self, x: jax.Array, *, relu_first: bool = False, plus: jax.Array | None = None
    ) -> jax.Array:
        """x W + b + `plus`."""
        is_float32 = self.dtype == jnp.float32 and (plus is None or plus.dtype == jnp.float32)
        if self.fused and is_float32 and rows.serves(x, self.kernel[...]):
            bias = None if self.bias is None else self.bias[...]
            return rows.apply(rows.Layer(relu=relu_first), x, self.kernel[...], bias, plus)
        y = super().__call__(jax.nn.relu(x) if relu_first else x)
        return y if plus is None else plus + y

    def added(self, to: jax.Array, x: jax.Array, rate: float, key: Any, **options: Any) -> Any:
        """`to` + dropout(x W + b)."""
        if key is None or rate == 0:
            return self(x, plus=to, **options)
        return to + dropout(self(x, **options), rate, key)


class LayerNorm(nnx.LayerNorm):
    """Affine, over [..., width], with ε = 1e-5. `fused` is as for `Linear`."""

    def __init__(self, width: int, *, fused: bool = False, rngs: nnx.Rngs) -> None:
        super().__init__(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)
        self.fused = fused

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        scale: Any = self.scale
        if self.fused and self.bias is not None and rows.serves(x, scale[...]):
            return rows.apply(rows.Layer(norm=True), x, scale[...], self.bias[...], None)
        return super().__call__(x)


def linear(
    inputs: int, outputs: int, *, bias: bool = True, fused: bool = False, **settings: Any
) -> Linear:
    """[..., inputs] → [..., outputs]; float32 parameters uniform in ±1/√inputs.

    `settings` are those of `nnx.Linear`, with `dtype` and `rngs`.
    """
    drawn = uniform_init(inputs)
    layer = Linear(inputs, outputs, use_bias=bias, kernel_init=drawn, bias_init=drawn, **settings)
    layer.fused = fused
    return layer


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
