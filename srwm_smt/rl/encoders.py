"""The nets that read observations [N, ...] into features [N, F]."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import linear, uniform_init
from srwm_smt.nn.convolution import convolve, overlapping_pool


class _Convolution(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        init = uniform_init(9 * inputs)
        self.kernel = nnx.Param(init(rngs.params(), (3, 3, inputs, outputs), jnp.float32))
        self.bias = nnx.Param(init(rngs.params(), (outputs,), jnp.float32))

    def __call__(self, x: jax.Array, relu_first: bool = False) -> jax.Array:
        return convolve(x, self.kernel[...], self.bias[...], relu_first=relu_first)


class _Stage(nnx.Module):
    """A convolution, a pooling that halves the picture, and residual blocks."""

    def __init__(self, inputs: int, outputs: int, blocks: int, rngs: nnx.Rngs) -> None:
        self.entry = _Convolution(inputs, outputs, rngs)
        self.blocks = nnx.List(
            nnx.List(_Convolution(outputs, outputs, rngs) for _ in range(2)) for _ in range(blocks)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        h = overlapping_pool(self.entry(x))
        for first, second in self.blocks:
            h += second(first(h, relu_first=True), relu_first=True)
        return h


class PictureEncoder(nnx.Module):
    """IMPALA's residual net on uint8 [N, H, W, C]. Its stages have 1, 2 and 2 times `channels`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        features: int,
        *,
        channels: int,
        blocks: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        height, width, colours = shape
        sizes = itertools.pairwise((colours, channels, 2 * channels, 2 * channels))
        self.stages = nnx.List(_Stage(*pair, blocks, rngs) for pair in sizes)
        flat = -(-height // 8) * -(-width // 8) * 2 * channels
        self.out, self.dtype = linear(flat, features, dtype=dtype, rngs=rngs), dtype

    def __call__(self, pictures: jax.Array) -> jax.Array:
        h = pictures.astype(self.dtype) / 255
        for stage in self.stages:
            h = stage(h)
        return jax.nn.relu(self.out(jax.nn.relu(h).reshape(len(h), -1)))


class VectorEncoder(nnx.Module):
    """Two ReLU layers on sign(x) log(1 + |x|), which suits values of any size."""

    def __init__(self, size: int, features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.hidden = linear(size, features, dtype=dtype, rngs=rngs)
        self.out = linear(features, features, dtype=dtype, rngs=rngs)

    def __call__(self, vectors: jax.Array) -> jax.Array:
        x = jnp.sign(vectors) * jnp.log1p(jnp.abs(vectors))
        return jax.nn.relu(self.out(jax.nn.relu(self.hidden(x))))
