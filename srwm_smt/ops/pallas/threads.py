"""A `Layout` that says which thread of a warpgroup holds each element, as Mosaic GPU needs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from srwm_smt.ops.pallas.layout import Layout, Side

WARPS, LANES = 4, 32
_VECTOR = 4  # The most floats that one instruction loads.


@dataclasses.dataclass(frozen=True)
class Threads:
    """Where the elements of one shape lie. None for `layout` leaves that to an interpreter."""

    shape: tuple[int, ...]
    layout: Any

    def cast(self, x: jax.Array) -> jax.Array:
        return x if self.layout is None else plgpu.layout_cast(x, self.layout)

    def load(self, ref: Any) -> jax.Array:
        if self.layout is None:
            return ref[...]
        # Under `shard_map` a load keeps the mesh axes in its type, and any arithmetic drops them.
        return plgpu.load(ref, layout=self.layout, optimized=False) * 1  # type: ignore[call-arg]

    def store(self, ref: Any, x: jax.Array) -> None:
        # A JAX that has `plgpu.store` refuses an assignment that is not perfectly coalesced.
        if self.layout is None or not hasattr(plgpu, "store"):
            ref[...] = x
        else:
            plgpu.store(ref, x, optimized=False)

    def broadcast(self, x: Any, axes: tuple[int, ...]) -> jax.Array:
        """`x`, whose axes become these."""
        return self.cast(jax.lax.broadcast_in_dim(x, self.shape, axes))

    def positions(self, axis: int) -> jax.Array:
        return self.cast(jax.lax.broadcasted_iota(jnp.int32, self.shape, axis))


def _tiled(warps: tuple[int, ...], lanes: tuple[int, ...], run: tuple[int, ...]) -> Any:
    """The layout that divides each axis among this many warps and lanes, in runs of `run`."""
    rank, in_warp = len(warps), tuple(a * b for a, b in zip(lanes, run, strict=True))
    tile = tuple(a * b for a, b in zip(warps, in_warp, strict=True))
    tiling = plgpu.Tiling((tile, in_warp, run, (*[1] * (rank - 1), run[-1])))

    def dims(counts: tuple[int, ...], level: int, whole: int) -> tuple[Any, ...]:
        used = tuple(axis - level * rank for axis, count in enumerate(counts) if count > 1)
        spare = whole // math.prod(counts)
        return (plgpu.Replicated(spare),) * (spare > 1) + used

    arguments = tiling, dims(warps, 4, WARPS), dims(lanes, 3, LANES), -1
    x = mgpu.TiledLayout(*arguments, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(x.tiling, x.warp_dims, x.lane_dims, x.vector_dim)


@dataclasses.dataclass(frozen=True)
class _ThreadSide(Side):
    threads: Callable[[tuple[int, ...]], Threads]

    def total(self, vector: jax.Array) -> jax.Array:
        return vector.sum(self.axis)

    def largest(self, vector: jax.Array) -> jax.Array:
        return vector.max(self.axis)

    def spread(self, scalar: jax.Array, vector: jax.Array) -> jax.Array:
        return self.threads(vector.shape).broadcast(scalar, tuple(range(self.axis)))

    def positions(self, vector: jax.Array) -> jax.Array:
        return self.threads(vector.shape).positions(self.axis)


@dataclasses.dataclass(frozen=True)
class ThreadLayout(Layout):
    """A block is [heads, d, n] or [d, n]. A scalar is [heads] or [].

    Attributes:
        warps: how many of the four warps divide each axis of a block.
        lanes: how many of a warp's lanes divide each axis.
        run: how many neighbouring rows a lane holds, so that it loads a key's together.
        placed: False for an interpreter that knows nothing of threads.
    """

    warps: tuple[int, ...] = ()
    lanes: tuple[int, ...] = ()
    run: int = 1
    placed: bool = True

    @classmethod
    def of(cls, warps: tuple[int, ...], lanes: tuple[int, ...], **fields: Any) -> "ThreadLayout":
        heads = math.prod(warps[:-2])
        return cls(heads, False, power_of_two=True, warps=warps, lanes=lanes, **fields)

    def padded(self, size: int) -> int:
        *_, rows, columns = (a * b for a, b in zip(self.warps, self.lanes, strict=True))
        return max(super().padded(size), rows * self.run, columns)

    def chunk_for(self, length: int) -> int:
        return min(self.chunk, 1 << (length - 1).bit_length())

    def _threads(self, shape: tuple[int, ...], summed: tuple[int, ...]) -> Threads:
        if not self.placed:
            return Threads(shape, None)
        layout = _tiled(self.warps, self.lanes, (*[1] * self.axis, self.run, 1))
        return Threads(shape, layout.reduce(summed) if summed else layout)

    def block(self, shape: tuple[int, ...]) -> Threads:
        return self._threads(shape, ())

    def key(self, shape: tuple[int, ...]) -> Threads:
        return self._threads(shape, (self.axis + 1,))

    def value(self, shape: tuple[int, ...]) -> Threads:
        return self._threads(shape, (self.axis,))

    def scalar(self, shape: tuple[int, ...]) -> Threads:
        return self._threads(shape, (self.axis, self.axis + 1))

    def copying(self, shape: tuple[int, ...]) -> Threads:
        """For a copy between memories: neighbouring lanes take neighbouring elements."""
        if not self.placed:
            return Threads(shape, None)
        left, counts = list(shape), []
        for whole in (_VECTOR, LANES, WARPS):
            counts.append([1] * len(shape))
            for axis in reversed(range(len(shape))[-1:] if not counts[:-1] else range(len(shape))):
                counts[-1][axis] = n = min(whole, left[axis])
                left[axis], whole = left[axis] // n, whole // n
        return Threads(shape, _tiled(*map(tuple, reversed(counts))))

    def synchronize(self) -> None:
        """Waits for the other warps."""
        if self.placed:
            plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()

    @property
    def keys(self) -> Side:
        return _ThreadSide(self.axis, self.key)

    @property
    def values(self) -> Side:
        return _ThreadSide(self.axis, self.value)

    def column(self, key: jax.Array, block: jax.Array) -> jax.Array:
        return self.block(block.shape).broadcast(key, tuple(range(self.axis + 1)))

    def row(self, value: jax.Array, block: jax.Array) -> jax.Array:
        return self.block(block.shape).broadcast(value, (*range(self.axis), self.axis + 1))

    def spread(self, scalar: jax.Array, block: jax.Array) -> jax.Array:
        return self.block(block.shape).broadcast(scalar, tuple(range(self.axis)))

    def as_key(self, value: jax.Array) -> jax.Array:
        return self._diagonal(value, self.row).sum(self.axis + 1)

    def as_value(self, key: jax.Array) -> jax.Array:
        return self._diagonal(key, self.column).sum(self.axis)

    def _diagonal(self, vector: jax.Array, broadcast: Callable[..., jax.Array]) -> jax.Array:
        square: Any = self.block((*vector.shape, vector.shape[-1]))
        on_diagonal = square.positions(self.axis) == square.positions(self.axis + 1)
        return jnp.where(on_diagonal, broadcast(vector, square), 0.0)

    def zeros(self, block: jax.Array) -> jax.Array:
        return self.block(block.shape).broadcast(jnp.float32(0), ())

    def least(self, scalars: Any, t: jax.Array) -> jax.Array:
        heads = [(t, head, 0) for head in range(self.heads)] if self.axis else [(t, 0)]
        first, *rest = (jnp.where(x > 0, x, 0.0) for x in (scalars.ref[i] for i in heads))
        return functools.reduce(jnp.minimum, rest, first)

    def sum_rows(self, block: jax.Array) -> jax.Array:
        return block.sum(self.axis + 1)
