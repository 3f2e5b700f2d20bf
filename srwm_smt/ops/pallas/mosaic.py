"""Launches a sweep on an NVIDIA GPU through Mosaic GPU.

A program is one warpgroup: four warps of 32 lanes. Each warp holds one small head, or a quarter of
a larger one's columns or rows, in registers from the first step to the last. A chunk's inputs go
through shared memory, so that a step does not wait for global memory.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from srwm_smt.ops.pallas.kernel import Chunk, Kernel, Sweep, load, store
from srwm_smt.ops.pallas.layout import Arrays
from srwm_smt.ops.pallas.threads import LANES, WARPS, ThreadLayout, Threads
from srwm_smt.ops.sharding import vary_like

# The backward sweep holds up to three matrices in a thread's 255 registers.
_ENTRIES_PER_WARP = 1024
_ROW_LANES, _COLUMNS, _UNROLL = 8, 32, 4
_STAGED_KEY_ENTRIES = 2048


def layout(d: int, widths: tuple[int, ...], interpret: Any) -> ThreadLayout:
    """The layout for a matrix of d rows, with blocks of these widths."""
    in_a_warp = ThreadLayout.of((WARPS, 1, 1), (1, 4, 8), chunk=16, placed=not interpret)
    if in_a_warp.padded(d) * sum(map(in_a_warp.padded, widths)) <= _ENTRIES_PER_WARP:
        return in_a_warp
    return ThreadLayout.of((WARPS, 1), (4, 8), chunk=8, placed=not interpret)


def layout_for_columns(rows: int, columns: int, interpret: Any) -> ThreadLayout:
    """The layout for a matrix whose columns are independent."""
    rows, lanes = pl.next_power_of_2(rows), (_ROW_LANES, LANES // _ROW_LANES)
    return ThreadLayout.of(
        (1, WARPS),
        lanes,
        chunk=min(32, _STAGED_KEY_ENTRIES // rows),
        columns=max(min(pl.next_power_of_2(columns), _COLUMNS), WARPS * lanes[1]),
        unroll=_UNROLL,
        run=min(4, max(1, rows // _ROW_LANES)),
        placed=not interpret,
    )


@dataclasses.dataclass(frozen=True)
class _Ref:
    """A reference that loads into the threads that `threads` gives for a shape."""

    ref: Any
    threads: Callable[[tuple[int, ...]], Threads]
    is_scalar: bool

    def __getitem__(self, index: Any) -> jax.Array:
        ref = self._at(index)
        return self.threads(ref.shape).load(ref) if ref.shape else ref[...]

    def __setitem__(self, index: Any, value: jax.Array) -> None:
        ref = self._at(index)
        self.threads(ref.shape).store(ref, value)

    def _at(self, index: Any) -> Any:
        ref = self.ref if index is ... else self.ref.at[index]
        return ref.at[..., 0] if self.is_scalar else ref


def _placed(layout: ThreadLayout, refs: Arrays) -> Arrays:
    def of(tree: Any, threads: Any) -> Any:
        return jax.tree.map(lambda ref: _Ref(ref, threads, threads == layout.scalar), tree)

    return Arrays(*map(of, refs, (layout.key, layout.value, layout.scalar, *[layout.block] * 3)))


def launch(
    kernel: Kernel, name: str, sweep: Sweep, given: Arrays, wanted: Arrays, reverse: bool
) -> Arrays:
    """Runs `sweep` over each chunk. `wanted` has the results' shapes."""
    layout, chunk, chunks = kernel.layout, kernel.chunk, kernel.chunks
    assert isinstance(layout, ThreadLayout)
    first, widths = jax.tree.leaves(given.carry)[0], layout.own_columns
    parts = first.shape[-1] // layout.columns if layout.columns else 1

    def body(program: jax.Array, given: Arrays, results: Arrays, staged: Any) -> None:
        def own(tree: Any, width: int) -> Any:
            group, part = jax.lax.div(program, parts), jax.lax.rem(program, parts)
            index = (group, ..., pl.ds(part * width, width)) if width else group
            return jax.tree.map(lambda ref: ref.at[index], tree)

        given, results = (Arrays(*map(own, refs, widths)) for refs in (given, results))

        def run(i: jax.Array, carry: Any) -> Any:
            index = chunks - 1 - i if reverse else i
            sequences = given[:3], results[:3]
            inputs, outputs = jax.tree.map(lambda x: x.at[pl.ds(index * chunk, chunk)], sequences)
            copies = [layout.copying(ref.shape).load(ref) for ref in jax.tree.leaves(inputs)]
            layout.synchronize()  # Until every warp has read the last chunk.
            for ref, copy in zip(jax.tree.leaves(staged), copies, strict=True):
                layout.copying(ref.shape).store(ref, copy)
            layout.synchronize()
            steps = Chunk(index, 0, jnp.minimum(chunk, kernel.length - index * chunk))
            at_hand = Arrays._make(staged + given[3:]), Arrays._make(outputs + results[3:])
            return sweep(_placed(layout, at_hand[0]), _placed(layout, at_hand[1]), steps, carry)

        last = jax.lax.fori_loop(0, chunks, run, load(_placed(layout, given).carry))
        store(_placed(layout, results).carry, last)

    def staged(tree: Any, width: int) -> Any:
        def of(x: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((chunk, *x.shape[2:-1], width or x.shape[-1]), x.dtype)

        return jax.tree.map(of, tree)

    arrays = given, wanted, tuple(map(staged, given[:3], widths))
    results = _call(body, arrays, len(first) * parts, name, kernel.interpret)
    return jax.tree.unflatten(jax.tree.structure(wanted), results)


def _call(body: Any, arrays: Any, programs: int, name: str, interpret: Any) -> list[jax.Array]:
    """Runs `body` with a program's number, and references to the inputs, outputs and scratch."""
    (inputs, outputs, scratch), structure = map(jax.tree.leaves, arrays), jax.tree.structure(arrays)
    if interpret is True:  # Unlike Mosaic GPU's own interpreter, this one works under `vmap`.
        return pl.pallas_call(
            lambda *refs: body(pl.program_id(0), *jax.tree.unflatten(structure, refs)),
            out_shape=outputs,
            grid=(programs,),
            scratch_shapes=[pl.ANY(x.shape, x.dtype) for x in scratch],
            name=name,
            interpret=True,
        )(*inputs)
    results = plgpu.kernel(
        lambda *refs: body(jax.lax.axis_index(name), *jax.tree.unflatten(structure, refs)),
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        scratch_types=[plgpu.SMEM(x.shape, x.dtype) for x in scratch],
        grid=(programs,),
        grid_names=(name,),
        kernel_name=name,
        # Only the staged inputs are both written and read, and `synchronize` orders those.
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=interpret or None,
    )(*inputs)
    return vary_like(list(results), inputs)
