"""The nets that read observations [N, ...] into features [N, F]."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import LayerNorm, linear, uniform_init
from srwm_smt.ops.convolution import convolve, overlapping_pool

_COLOUR_DEVIATION = 0.25  # Fixed, so that a nearly blank picture is not amplified.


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


def _patches(pictures: jax.Array, side: int) -> jax.Array:
    """[N, H, W, C] → [N, ⌈H / side⌉, ⌈W / side⌉, side² C], padded with zeros."""
    count, height, width, _ = pictures.shape
    rows, columns = -(-height // side), -(-width // side)
    padded = jnp.pad(pictures, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)))
    squares = padded.reshape(count, rows, side, columns, -1).swapaxes(2, 3)
    return squares.reshape(count, rows, columns, -1)


class PictureEncoder(nnx.Module):
    """IMPALA's residual net on uint8 [N, H, W, C]. Its stages have 1, 2 and 2 times `channels`.

    It reads each square of `patch` pixels a side as one pixel. `standardize` centres each
    picture's colours, and standardises the last maps and the features, with no parameters.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        features: int,
        *,
        channels: int,
        blocks: int,
        patch: int,
        standardize: bool,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        height, width, colours = shape
        self.patch, self.standardize, self.dtype = patch, standardize, dtype
        sizes = itertools.pairwise((patch**2 * colours, channels, 2 * channels, 2 * channels))
        self.stages = nnx.List(_Stage(*pair, blocks, rngs) for pair in sizes)
        flat = -(-height // (8 * patch)) * -(-width // (8 * patch)) * 2 * channels
        self.out = linear(flat, features, dtype=dtype, rngs=rngs)

    def __call__(self, pictures: jax.Array) -> jax.Array:
        h = _patches(pictures, self.patch).astype(self.dtype) / 255
        if self.standardize:
            h = (h - h.mean((1, 2), keepdims=True)) / _COLOUR_DEVIATION
        for stage in self.stages:
            h = stage(h)
        h = self.out(self._activate(h, axes=(1, 2)).reshape(len(h), -1))
        return self._activate(h, axes=(1,))

    def _activate(self, h: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        if self.standardize:
            h = h - h.mean(axes, keepdims=True)
            h *= jax.lax.rsqrt(jnp.square(h).mean(axes, keepdims=True) + 1e-5)
        return jax.nn.relu(h)


class VectorEncoder(nnx.Module):
    """Two layers of ReLU(LN(Linear)) on sign(x) log(1 + |x|), which suits values of any size."""

    def __init__(self, size: int, features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            linear(n, features, dtype=dtype, rngs=rngs) for n in (size, features)
        )
        self.norms = nnx.List(LayerNorm(features, rngs=rngs) for _ in self.layers)

    def __call__(self, vectors: jax.Array) -> jax.Array:
        h = jnp.sign(vectors) * jnp.log1p(jnp.abs(vectors))
        for layer, norm in zip(self.layers, self.norms, strict=True):
            h = jax.nn.relu(norm(layer(h)))
        return h
