"""Random changes to images and to features, in training."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

from srwm_smt.ops import sharding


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
