"""The bounded SRWM's shrinking and its transpose, inside a kernel; ../steps.py has the equation."""

import dataclasses

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.layout import Layout, Matrix


@dataclasses.dataclass(frozen=True)
class Bound:
    """Keeps W within `radius` of w0. In the norm, each block's squares count `weights` times.

    The scalar `live` is 0 at a masked step, which does not shrink. None means 1.
    """

    layout: Layout
    radius: float
    weights: tuple[float, ...]

    def scale(self, w: Matrix, w0: Matrix, live: jax.Array | None) -> jax.Array:
        """The scalar s = 1 / √(1 + ‖W − w0‖² / r²)."""
        offset = jax.tree.map(jnp.subtract, w, w0)
        return jax.lax.rsqrt(1 + _if(live, self.layout.dot(offset, self._weighted(offset))))

    def scaled(self, w: Matrix, w0: Matrix, scale: jax.Array) -> Matrix:
        """w0 + s (W − w0)."""
        return jax.tree.map(lambda a, a0: a0 + self.layout.spread(scale, a) * (a - a0), w, w0)

    def transpose(
        self, w: Matrix, w0: Matrix, g: Matrix, scale: jax.Array, live: jax.Array | None
    ) -> Matrix:
        """From the cotangent of `w`, which is already shrunk, to that of W before."""
        offset, spread = jax.tree.map(jnp.subtract, w, w0), self.layout.spread
        outward = _if(live, self.layout.dot(g, offset))
        return tuple(
            spread(scale, block) * (block - spread(outward * (n / self.radius**2), block) * x)
            for block, x, n in zip(g, offset, self.weights, strict=True)
        )

    def _weighted(self, offset: Matrix) -> Matrix:
        return tuple(x * (n / self.radius**2) for x, n in zip(offset, self.weights, strict=True))


def _if(live: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if live is None else live * x
