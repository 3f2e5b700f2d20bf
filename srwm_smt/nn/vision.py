"""The few-shot vision nets: images [N, S, S, C] → features [N, F]."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import dropout, split_key, uniform_init
from srwm_smt.ops.convolution import convolve, max_pool

LEAST_IMAGE_SIZE = 16
"""Both nets halve an image four times."""

_UPDATE_RATE = 0.1
_RES12_WIDTHS = (64, 96, 128, 256)
_HE_NORMAL = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")


class Training(NamedTuple):
    """What a pass needs in training. Without it there is no dropout or update of the statistics.

    Attributes:
        key: for dropout.
        counted: [N] bool, the images that count in BatchNorm's statistics.
        total: sums a pytree over the devices that hold the batch's shards.
    """

    key: jax.Array | None
    counted: jax.Array
    total: Callable[[Any], Any] = lambda sums: sums


def _split(training: Training | None, count: int) -> list[Any]:
    """Copies with independent keys, or as many Nones."""
    keys = split_key(training.key if training else None, count)
    return [training and training._replace(key=key) for key in keys]


class BatchNorm(nnx.Module):
    """PyTorch's BatchNorm in two halves, so that pooling may come between them."""

    def __init__(self, channels: int) -> None:
        self.scale = nnx.Param(jnp.ones(channels, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32))
        self.mean = nnx.BatchStat(jnp.zeros(channels, jnp.float32))
        self.variance = nnx.BatchStat(jnp.ones(channels, jnp.float32))

    def moments(
        self, y: jax.Array, training: Training | None, sign: Any = 1.0, shift: Any = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and variance [C] to use for sign · y + shift, where y is [N, H, W, C]."""
        if training is None:
            return self.mean[...], self.variance[...]
        y, counted = y.astype(jnp.float32), training.counted[:, None]
        sums = [jnp.where(counted, x.sum((1, 2)), 0).sum(0) for x in (y, y * y)]
        first, second, images = training.total((*sums, counted.sum(dtype=jnp.float32)))
        count = images * y.shape[1] * y.shape[2]
        variance = jnp.maximum(second / count - jnp.square(first / count), 0)
        mean, unbiased = sign * first / count + shift, variance * count / jnp.maximum(count - 1, 1)
        self.mean[...] += _UPDATE_RATE * (mean - self.mean[...])
        self.variance[...] += _UPDATE_RATE * (unbiased - self.variance[...])
        return mean, variance

    def normalize(self, y: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
        """[..., C] → the same."""
        return (y - mean) * (self.scale[...] * jax.lax.rsqrt(variance + 1e-5)) + self.bias[...]

    def __call__(self, y: jax.Array, training: Training | None) -> jax.Array:
        return self.normalize(y, *self.moments(y, training)).astype(y.dtype)


class _Conv4Block(nnx.Module):
    """ReLU(drop(pool(BatchNorm(convolution))))."""

    def __init__(self, inputs: int, outputs: int, dropout: float, rngs: nnx.Rngs) -> None:
        init = uniform_init(9 * inputs)
        self.kernel = nnx.Param(init(rngs.params(), (3, 3, inputs, outputs), jnp.float32))
        self.bias = nnx.Param(init(rngs.params(), (outputs,), jnp.float32))
        self.norm, self.dropout = BatchNorm(outputs), dropout

    def __call__(self, x: jax.Array, training: Training | None) -> jax.Array:
        # BatchNorm is monotonic, so pooling first gives the same from a quarter of the values.
        # Where its scale is negative, the minimum is pooled instead.
        sign = jnp.where(self.norm.scale[...] < 0, -1.0, 1.0)
        y = convolve(x, sign * self.kernel[...])
        moments = self.norm.moments(y, training, sign, self.bias[...])
        h = self.norm.normalize(sign * max_pool(y) + self.bias[...], *moments).astype(x.dtype)
        return jax.nn.relu(dropout(h, self.dropout, training.key if training else None))


class Conv4(nnx.Module):
    """Four blocks of `channels`, flattened as (C, H, W) to `features` values."""

    def __init__(
        self,
        image_size: int,
        image_channels: int,
        *,
        channels: int,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        inputs = (image_channels, channels, channels, channels)
        self.blocks = nnx.List(_Conv4Block(size, channels, dropout, rngs) for size in inputs)
        self.features, self.dtype = channels * (image_size // LEAST_IMAGE_SIZE) ** 2, dtype

    def __call__(self, images: jax.Array, training: Training | None = None) -> jax.Array:
        h = images.astype(self.dtype)
        for block, part in zip(self.blocks, _split(training, 4), strict=True):
            h = block(h, part)
        return h.transpose(0, 3, 1, 2).reshape(len(h), self.features).astype(jnp.float32)


class _Res12Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.kernels = nnx.List(
            nnx.Param(_HE_NORMAL(rngs.params(), (3, 3, size, outputs), jnp.float32))
            for size in (inputs, outputs, outputs)
        )
        self.norms = nnx.List(BatchNorm(outputs) for _ in range(3))
        self.shortcut = nnx.Param(_HE_NORMAL(rngs.params(), (inputs, outputs), jnp.float32))
        self.shortcut_norm, self.dropout = BatchNorm(outputs), dropout

    def __call__(self, x: jax.Array, training: Training | None) -> jax.Array:
        h = x
        for i, key in enumerate(split_key(training.key if training else None, 3)):
            h = self.norms[i](convolve(h, self.kernels[i][...]), training)
            if i < 2:
                h = jax.nn.leaky_relu(h, 0.1)
            else:
                shortcut = self.shortcut_norm(x @ self.shortcut[...].astype(x.dtype), training)
                h = max_pool(jax.nn.leaky_relu(h + shortcut, 0.1))
            h *= dropout(jnp.ones_like(h[:, :1, :1]), self.dropout, key)  # Whole channels.
        return h


class Res12(nnx.Module):
    """Four residual blocks of three convolutions, averaged over the image to 256 features."""

    def __init__(
        self,
        image_channels: int,
        *,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = itertools.pairwise((image_channels, *_RES12_WIDTHS))
        self.blocks = nnx.List(_Res12Block(*pair, dropout, rngs) for pair in sizes)
        self.features, self.dtype = _RES12_WIDTHS[-1], dtype

    def __call__(self, images: jax.Array, training: Training | None = None) -> jax.Array:
        h = images.astype(self.dtype)
        for block, part in zip(self.blocks, _split(training, 4), strict=True):
            h = block(h, part)
        return h.astype(jnp.float32).mean((1, 2))
