"""Masked steps, for the layers that look back over a window of inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.sequence import where_rows


def zeroed(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """x [B, T, ...] with zeros where `mask` [B, T] is false."""
    return x if mask is None else where_rows(mask, x, 0)


class Packing(NamedTuple):
    """Moves each row's unmasked steps to its front, so that a window holds only those.

    Attributes:
        order: [B, T], the step that each packed position holds; None without a mask.
        steps: [B], how many are unmasked; None without a mask.
        episode: [B, T], the resets up to each packed position. Those past `steps` have them all.
    """

    order: jax.Array | None
    steps: jax.Array | None
    episode: jax.Array | None

    @classmethod
    def of(cls, reset: jax.Array | None, mask: jax.Array | None) -> "Packing":
        episode = None if reset is None else jnp.cumsum(reset, axis=1)
        if mask is None:
            return cls(None, None, episode)
        order = jnp.argsort(~jnp.asarray(mask), axis=1, stable=True)
        if episode is not None:
            episode = _taken(jnp.where(mask, episode, episode[:, -1:]), order)
        return cls(order, mask.sum(1), episode)

    def pack(self, x: jax.Array) -> jax.Array:
        return x if self.order is None else _taken(x, self.order)

    def unpack(self, x: jax.Array) -> jax.Array:
        return x if self.order is None else _taken(x, jnp.argsort(self.order, axis=1))

    def latest(self, held: Any, size: int) -> jax.Array:
        """The last `size` of [B, size + T, ...]: earlier steps, and then the packed ones."""
        if self.steps is None:
            return held[:, held.shape[1] - size :]
        return _taken(held, self.steps[:, None] + jnp.arange(size))


def _taken(x: jax.Array, steps: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, steps.reshape(*steps.shape, *[1] * (x.ndim - 2)), axis=1)
