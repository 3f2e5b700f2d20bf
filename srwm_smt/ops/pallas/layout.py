"""How heads and features lie in a kernel's arrays, and the algebra of one block in that layout.

A block of a matrix is [d, n]. A key runs along its rows, [d]; a value along its columns, [n]; and
a scalar is one number for each head. They differ only where a back end places them by hand.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Matrix = tuple[jax.Array, ...]
"""Fast weights as their blocks of columns, since a kernel cannot slice a value."""


class Arrays(NamedTuple):
    """What a kernel reads or writes, by role. Each field is a pytree; G counts groups of heads."""

    keys: Any = None
    """[G, T, *key] each."""
    values: Any = None
    """[G, T, *value] each."""
    scalars: Any = None
    """[G, T, *scalar] each."""
    carry: Any = None
    """[G, *block] each: read before the first step, or written after the last."""
    constants: Any = None
    """[G, *block] each."""
    snapshots: Any = None
    """[G, chunks, *block] each: the matrix at the start of each chunk."""


@dataclasses.dataclass(frozen=True)
class Side:
    """Keys or values: vectors whose features lie along `axis`."""

    axis: int

    def total(self, vector: jax.Array) -> jax.Array:
        """The sum of the features, a scalar."""
        return vector.sum(self.axis, keepdims=True)

    def largest(self, vector: jax.Array) -> jax.Array:
        """The largest feature, a scalar."""
        return vector.max(self.axis, keepdims=True)

    def spread(self, scalar: jax.Array, vector: jax.Array) -> jax.Array:
        """A scalar → what broadcasts with `vector`."""
        return scalar

    def positions(self, vector: jax.Array) -> jax.Array:
        """0…n−1, in the shape of `vector`."""
        return jax.lax.broadcasted_iota(jnp.int32, vector.shape, self.axis)


@dataclasses.dataclass(frozen=True)
class Layout:
    """In a kernel a vector is [n], [heads, n] or [n, heads], and a block has [d, n] for its n.

    Attributes:
        heads: the size of a group, which one program holds. With one, there is no such axis.
        heads_last: whether the heads' axis comes after the features.
        power_of_two: whether feature axes are padded to a power of two, or to a multiple of 8.
        chunk: the most steps that a program has at hand at a time.
        columns: how many columns one program takes, where they are independent. 0 means all.
        unroll: how many steps `loop` gives the compiler at a time.
    """

    heads: int
    heads_last: bool
    power_of_two: bool
    chunk: int = 32
    columns: int = 0
    unroll: int = 1

    @property
    def axis(self) -> int:
        """A vector's feature axis, and a block's row axis."""
        return int(self.heads > 1 and not self.heads_last)

    @property
    def keys(self) -> Side:
        return Side(self.axis)

    @property
    def values(self) -> Side:
        return Side(self.axis)

    @property
    def own_columns(self) -> Arrays:
        """For each role, how much of an array's last axis one program takes. 0 means all."""
        return Arrays(0, self.columns, 0, self.columns, 0, 0)

    def padded(self, size: int) -> int:
        """The length of an axis of `size` features."""
        return 1 << (size - 1).bit_length() if self.power_of_two else size + -size % 8

    def chunk_for(self, length: int) -> int:
        """The steps in each of the equal chunks that cover `length`."""
        return -(-length // -(-length // self.chunk))

    def pack(self, x: jax.Array, features: int, pad: bool = True) -> jax.Array:
        """[N heads, ..., *features] → [G, ..., *vector or *block], padded with zeros."""
        padding = [(0, -len(x) % self.heads)] + [(0, 0)] * (x.ndim - 1 - features)
        x = jnp.pad(x, padding + [(0, pad * (self.padded(n) - n)) for n in x.shape[-features:]])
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

    def column(self, key: jax.Array, block: jax.Array) -> jax.Array:
        """A key → what broadcasts with `block`."""
        return jnp.expand_dims(key, self.axis + 1)

    def row(self, value: jax.Array, block: jax.Array) -> jax.Array:
        """A value → what broadcasts with `block`."""
        return jnp.expand_dims(value, self.axis)

    def spread(self, scalar: jax.Array, block: jax.Array) -> jax.Array:
        """A scalar → the shape of `block`."""
        # Through a row, since a TPU broadcasts along one tiled axis at a time.
        row = jnp.broadcast_to(scalar, block.shape[: self.axis] + block.shape[self.axis + 1 :])
        return jnp.broadcast_to(self.row(row, block), block.shape)

    def as_key(self, value: jax.Array) -> jax.Array:
        return value

    def as_value(self, key: jax.Array) -> jax.Array:
        return key

    def zeros(self, block: jax.Array) -> jax.Array:
        return jnp.zeros_like(block)

    def least(self, scalars: Any, t: jax.Array) -> jax.Array:
        """The least of a reference's scalars at step `t` over the group; NaN counts as 0."""
        return jnp.where(scalars[t] > 0, scalars[t], 0.0).min()

    def loop(
        self, count: Any, step: Callable[..., Any], emit: Callable[..., None], carry: Any
    ) -> Any:
        """For i in 0…count−1, `step(i, carry)` → (carry, outputs), and `emit(i, outputs)`."""

        def several(size: int, first: jax.Array, carry: Any) -> Any:
            outputs = []
            for i in range(size):
                carry, output = step(first + i, carry)
                outputs.append(output)
            # Last, since a compiler will not move the next step's loads ahead of a store.
            for i, output in enumerate(outputs):
                emit(first + i, output)
            return carry

        size = self.unroll
        whole: Any = 0
        if size > 1:
            whole = jax.lax.div(count, size)
            carry = jax.lax.fori_loop(0, whole, lambda i, x: several(size, i * size, x), carry)
        return jax.lax.fori_loop(whole * size, count, functools.partial(several, 1), carry)

    def sum_rows(self, block: jax.Array) -> jax.Array:
        """The sum along each row, a key."""
        # A TPU v4 cannot move a sum over lanes back into lanes, but it can transpose.
        return block.mT.sum(1) if self.axis else block.sum(1)

    def read(self, key: jax.Array, block: jax.Array) -> jax.Array:
        """key · block, a value."""
        return (self.column(key, block) * block).sum(self.axis)

    def read_transposed(self, values: tuple[jax.Array, ...], matrix: Matrix) -> jax.Array:
        """Σ value · blockᵀ over a matrix's blocks, a key."""
        # Blocks of one width are added first, since a sum along a row is the costly part.
        products: dict[tuple[int, ...], Any] = {}
        for value, block in zip(values, matrix, strict=True):
            product = self.row(value, block) * block
            known = block.shape in products
            products[block.shape] = products[block.shape] + product if known else product
        first, *rest = map(self.sum_rows, products.values())
        return sum(rest, first)

    def write(self, key: jax.Array, value: jax.Array, block: jax.Array) -> jax.Array:
        """block + keyᵀ value."""
        return block + self.column(key, block) * self.row(value, block)

    def write_all(self, key: jax.Array, values: tuple[jax.Array, ...], matrix: Matrix) -> Matrix:
        """`write` to each block."""
        return tuple(self.write(key, x, block) for x, block in zip(values, matrix, strict=True))

    def dot(self, a: Matrix, b: Matrix) -> jax.Array:
        """The sum of the products of two matrices' entries, a scalar."""
        sums = ((x * y).sum(self.axis) for x, y in zip(a, b, strict=True))
        first, *rest = map(self.values.total, sums)
        return sum(rest, first)

    def where(self, flag: jax.Array, chosen: Any, others: Any) -> Any:
        """The blocks `chosen` for each head whose scalar `flag` is not zero, else `others`."""
        return jax.tree.map(lambda a, b: jnp.where(self.spread(flag, a) > 0, a, b), chosen, others)
