"""Changes to images and to features: the paper's standardisation, and random ones in training."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

from srwm_smt.ops import sharding

# The mean and the deviation of each channel, in the paper's delayed streams. Omniglot's were
# measured on white backgrounds and are applied to black ones, as the authors did.
_OMNIGLOT_MOMENTS = ((0.922,) * 3, (0.084,) * 3)
_IMAGENET_MOMENTS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def standardize(images: jax.Array, sources: jax.Array, names: Sequence[str]) -> jax.Array:
    """Scales float images [..., S, S, C] as their data sets: `sources` [...] index `names`."""
    moments = [_OMNIGLOT_MOMENTS if "omniglot" in x else _IMAGENET_MOMENTS for x in names]
    table = jnp.array(moments, jnp.float32)
    table = table.mean(-1, keepdims=True) if images.shape[-1] == 1 else table
    mean, deviation = (table[:, i][sources][..., None, None, :] for i in range(2))
    return (images - mean) / deviation


def warp(images: jax.Array, key: jax.Array, strength: float, mirrored: jax.Array) -> jax.Array:
    """A random affine map of each float image [N, S, S, C]; edge pixels fill what comes into view.

    With the image spanning −1 to 1, each of the map's six numbers moves by up to `strength`.
    Where `mirrored` [N] holds, half the images are also flipped left to right.
    """
    map_key, flip_key = jax.random.split(key)
    count, size = images.shape[:2]
    moves = sharding.own_draw(
        functools.partial(jax.random.uniform, minval=-1), map_key, (count, 2, 3)
    )
    affine = jnp.eye(2, 3) + strength * moves
    flip = jnp.where(mirrored & sharding.own_draw(jax.random.bernoulli, flip_key, (count,)), -1, 1)
    affine = affine.at[:, :, 1].multiply(flip[:, None])
    axis = jnp.linspace(-1, 1, size)
    grid = jnp.stack([*jnp.meshgrid(axis, axis, indexing="ij"), jnp.ones((size, size))])
    where = (jnp.einsum("nij,jhw->nihw", affine, grid, precision="highest") + 1) * (size - 1) / 2

    def sample(plane: jax.Array, where: jax.Array) -> jax.Array:
        return map_coordinates(plane, list(where), order=1, mode="nearest")

    return jax.vmap(jax.vmap(sample, in_axes=(2, None), out_axes=2))(images, where)


def flip_signs(features: jax.Array, key: jax.Array) -> jax.Array:
    """Gives each feature of [B, T, F] a random sign, the same along an episode."""
    flips = sharding.own_draw(jax.random.bernoulli, key, features[:, :1].shape)
    return jnp.where(flips, -features, features)


def add_noise(features: jax.Array, key: jax.Array, deviation: float) -> jax.Array:
    """Adds Gaussian noise to `features` [..., F], and scales so that unit RMS stays so."""
    normal = functools.partial(jax.random.normal, dtype=features.dtype)
    noise = deviation * sharding.own_draw(normal, key, features.shape)
    return (features + noise) / (1 + deviation**2) ** 0.5
