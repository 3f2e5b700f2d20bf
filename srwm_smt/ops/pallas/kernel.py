"""Packs arrays for a back end and launches a sweep on it: what both operators' kernels share."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.derivatives import first_order
from srwm_smt.ops.pallas.layout import Arrays, Layout
from srwm_smt.ops.sharding import folding_vmap, on_every_shard, struct_like, vary_like


class Chunk(NamedTuple):
    """Where a chunk lies in the references: its snapshot, and its steps start…stop−1."""

    index: Any
    start: Any
    stop: Any


Sweep = Callable[[Arrays, Arrays, Chunk, Any], Any]
"""(given, results, chunk, carry) → carry: one chunk's work. The first two hold references."""


def load(refs: Any, index: Any = ...) -> Any:
    """A pytree of references → the values at `index` of each."""
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: Any, values: Any, index: Any = ...) -> None:
    """Writes a pytree of values at `index` of each reference."""
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value


def kept(reset: jax.Array | None, heads: int) -> jax.Array | None:
    """[B, T] bool → [B, T, H, 1], which is 0 where `reset` is true and otherwise 1."""
    if reset is None:
        return None
    return jnp.broadcast_to(~reset[..., None, None], (*reset.shape, heads, 1)).astype(jnp.float32)


class Kernel(NamedTuple):
    """A back end with its layout, for sequences of [B, T, H, ·]."""

    backend: ModuleType
    layout: Layout
    batch: int
    length: int
    heads: int
    interpret: Any

    @property
    def chunk(self) -> int:
        return self.layout.chunk_for(self.length)

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    def pack(self, arrays: Arrays) -> Arrays:
        """From sequences [B, T, H, n] and blocks [B, H, d, n]. A scalar has n = 1."""

        def sequence(x: jax.Array, pad: bool = True) -> jax.Array:
            x = x.swapaxes(1, 2).reshape(self.batch * self.heads, self.length, -1)
            padding = self.chunks * self.chunk - self.length
            return self.layout.pack(jnp.pad(x, [(0, 0), (0, padding), (0, 0)]), 1, pad)

        def block(w: jax.Array) -> jax.Array:
            return self.layout.pack(w.reshape(-1, *w.shape[2:]), 2)

        keys, values = jax.tree.map(sequence, (arrays.keys, arrays.values))
        scalars = jax.tree.map(functools.partial(sequence, pad=False), arrays.scalars)
        carry, constants = jax.tree.map(block, (arrays.carry, arrays.constants))
        packed = Arrays(keys, values, scalars, carry, constants)
        return vary_like(packed, packed)

    def unpack_sequence(self, x: jax.Array, width: int) -> jax.Array:
        """→ [B, T, H, width]."""
        x = self.layout.unpack(x, 1, (self.batch * self.heads, self.length, width))
        return x.reshape(self.batch, self.heads, self.length, width).swapaxes(1, 2)

    def unpack_block(self, w: jax.Array, like: jax.Array) -> jax.Array:
        """→ the shape of `like`, [B, H, d, n]."""
        shape = (self.batch * self.heads, *like.shape[2:])
        return self.layout.unpack(w, 2, shape).reshape(like.shape)

    def launch(
        self, name: str, sweep: Sweep, given: Arrays, wanted: Arrays, *, reverse: bool
    ) -> Arrays:
        """Runs `sweep` over the chunks of packed arrays. `wanted` has the results' shapes."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), wanted)

        @folding_vmap
        def call(given: Arrays) -> Arrays:
            first = jax.tree.leaves(given)[0]
            results = jax.tree.map(lambda x: struct_like((len(first), *x.shape), first), shapes)
            with jax.enable_x64(False):  # No back end takes 64-bit indices.
                return self.backend.launch(self, name, sweep, given, results, reverse)

        given = vary_like(given, given)
        run = functools.partial(on_every_shard, call) if self.interpret else call
        return first_order(run)(given)
