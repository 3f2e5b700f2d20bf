"""How heads and features lie in a kernel's arrays, and the algebra of one block in that layout."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Matrix = tuple[jax.Array, ...]
"""Fast weights as their blocks of columns, since a kernel cannot slice a value."""


class Arrays(NamedTuple):
    """What a sweep reads or writes, by role. Each field is a pytree; G counts groups of heads."""

    sequences: Any
    """[G, T, *vector] each."""
    carry: Any
    """[G, *matrix] each: read before the first step, or written after the last."""
    constants: Any = None
    """[G, *matrix] each."""
    snapshots: Any = None
    """[G, chunks, *matrix] each: the matrix at the start of each chunk."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """In a kernel a vector is [n], [heads, n] or [n, heads], and a matrix has [d, n] for its n.

    Attributes:
        heads: the size of a group, which one program holds. With one, there is no such axis.
        heads_last: whether the heads' axis comes after the features.
        power_of_two: whether feature axes are padded to a power of two, or to a multiple of 8.
    """

    heads: int
    heads_last: bool
    power_of_two: bool

    @property
    def axis(self) -> int:
        """A vector's feature axis, and a matrix's row axis."""
        return int(self.heads > 1 and not self.heads_last)

    def padded(self, size: int) -> int:
        """The length of an axis of `size` features. A scalar stays one."""
        if self.power_of_two or size == 1:
            return 1 << (size - 1).bit_length()
        return size + -size % 8

    def pack(self, x: jax.Array, features: int) -> jax.Array:
        """[N heads, ..., *features] → [G, ..., *vector or *matrix], padded with zeros."""
        padding = [(0, -len(x) % self.heads)] + [(0, 0)] * (x.ndim - 1 - features)
        x = jnp.pad(x, padding + [(0, self.padded(n) - n) for n in x.shape[-features:]])
        if self.heads == 1:
            return x
        x = x.reshape(-1, self.heads, *x.shape[1:])
        return jnp.moveaxis(x, 1, -1 if self.heads_last else -1 - features)

    def unpack(self, x: jax.Array, features: int, shape: tuple[int, ...]) -> jax.Array:
        """Undoes `pack`, and keeps this much of each axis."""
        if self.heads > 1:
            x = jnp.moveaxis(x, -1 if self.heads_last else -1 - features, 1)
            x = x.reshape(-1, *x.shape[2:])
        return x[tuple(map(slice, shape))]

    def read(self, vector: jax.Array, matrix: jax.Array) -> jax.Array:
        """vector · matrix: [d] and [d, n] → [n]."""
        return (self.column(vector) * matrix).sum(self.axis)

    def read_transposed(self, vectors: tuple[jax.Array, ...], matrix: Matrix) -> jax.Array:
        """Σ vector · blockᵀ over a matrix's blocks: [n] and [d, n] each → [d]."""
        # Blocks of one width are added first, since a sum along a row is the costly part.
        products: dict[tuple[int, ...], Any] = {}
        for vector, block in zip(vectors, matrix, strict=True):
            product = self.row(vector) * block
            known = block.shape in products
            products[block.shape] = products[block.shape] + product if known else product
        first, *rest = map(self._sum_rows, products.values())
        return sum(rest, first)

    def _sum_rows(self, block: jax.Array) -> jax.Array:
        # A TPU v4 cannot move a sum over lanes back into lanes, but it can transpose.
        return block.mT.sum(1) if self.axis else block.sum(1)

    def write(self, matrix: Matrix, key: jax.Array, values: tuple[jax.Array, ...]) -> Matrix:
        """block + keyᵀ value for each block: [d, n], [d] and [n] → [d, n]."""
        key = self.column(key)
        return tuple(w + key * self.row(value) for w, value in zip(matrix, values, strict=True))

    def column(self, vector: jax.Array) -> jax.Array:
        """[d] → [d, 1]."""
        return jnp.expand_dims(vector, self.axis + 1)

    def row(self, vector: jax.Array) -> jax.Array:
        """[n] → [1, n]."""
        return jnp.expand_dims(vector, self.axis)

    def total(self, vector: jax.Array) -> jax.Array:
        """[n] → its sum, [1]."""
        return vector.sum(self.axis, keepdims=True)

    def dot(self, a: Matrix, b: Matrix) -> jax.Array:
        """The sum of the products of two matrices' entries, [1]."""
        first, *rest = (self.total((x * y).sum(self.axis)) for x, y in zip(a, b, strict=True))
        return sum(rest, first)

    def spread(self, scalar: jax.Array, block: jax.Array) -> jax.Array:
        """[1] → the shape of `block`."""
        # Through a row, since a TPU broadcasts along one tiled axis at a time.
        row = jnp.broadcast_to(scalar, block.shape[: self.axis] + block.shape[self.axis + 1 :])
        return jnp.broadcast_to(self.row(row), block.shape)

    def positions(self, vector: jax.Array) -> jax.Array:
        """[n] → 0…n−1, in the same shape."""
        return jax.lax.broadcasted_iota(jnp.int32, vector.shape, self.axis)
