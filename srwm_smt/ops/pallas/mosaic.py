"""Launches a sweep on an NVIDIA GPU through Mosaic GPU.

A program is one warpgroup: four warps of 32 lanes. Each warp holds one small head, or a quarter of
a larger one's columns or rows, in registers from the first step to the last. A chunk's inputs go
through shared memory, so that a step does not wait for global memory.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from srwm_smt.ops.pallas.kernel import Chunk, Kernel, Sweep, load, store
from srwm_smt.ops.pallas.layout import Arrays
from srwm_smt.ops.pallas.threads import LANES, WARPS, ThreadLayout, Threads

from srwm_smt.ops.sharding import vary_like
import os

_T = lambda name, default: int(os.environ.get(name, default))


def layout(d: int, widths: tuple[int, ...], interpret: Any) -> ThreadLayout:
    """The layout for a matrix of d rows, with blocks of these widths."""
    if d <= 16 and sum(widths) <= 100:
        return ThreadLayout.of((WARPS, 1, 1), (1, 4, 8), chunk=16, placed=interpret is not True)
    return ThreadLayout.of((WARPS, 1), (4, 8), chunk=8, placed=interpret is not True)


def layout_for_columns(rows: int, columns: int, heads: int, interpret: Any) -> ThreadLayout:
    """The layout for this many matrices whose columns are independent."""
    lanes = _T("LANES", 8)
    width = max(min(pl.next_power_of_2(columns), _T("COLS", 32)), WARPS * LANES // lanes)
    chunk = 32 if rows <= 64 else 16
    return ThreadLayout.of(
        (1, WARPS),
        (lanes, LANES // lanes),
        chunk=chunk,
        columns=width,
        run=min(4, max(1, min(pl.next_power_of_2(rows), width) // lanes)),
        unroll=_T("UNROLL", 4),
        placed=interpret is not True,
    )


@dataclasses.dataclass(frozen=True)
class _Ref:
    """A reference whose elements are loaded into the threads that `threads` gives for a shape."""

    ref: Any
    threads: Callable[[tuple[int, ...]], Any]
    is_scalar: bool = False

    def __getitem__(self, index: Any) -> jax.Array:
        ref = self._at(index)
        if not ref.shape:
            return ref[...]
        return self.threads(ref.shape).load(ref)

    def __setitem__(self, index: Any, value: jax.Array) -> None:
        self._at(index)[...] = value

    def _at(self, index: Any) -> Any:
        ref = self.ref if index is ... else self.ref.at[index]
        return ref.at[..., 0] if self.is_scalar else ref


def launch(
    kernel: Kernel, name: str, sweep: Sweep, given: Arrays, wanted: Arrays, reverse: bool
) -> Arrays:
    """Runs `sweep` over each chunk. `wanted` has the results' shapes."""
    layout, chunk, chunks = kernel.layout, kernel.chunk, kernel.chunks
    assert isinstance(layout, ThreadLayout)
    columns, first = layout.columns, jax.tree.leaves(given.carry)[0]
    widths = Arrays(0, columns, 0, columns, 0, 0)
    threads = Arrays(layout.key, layout.value, layout.scalar, *[layout.block] * 3)

    def own(arrays: Arrays, group: jax.Array, part: jax.Array) -> Arrays:
        def of(tree: Any, width: int) -> Any:
            index = (group, ..., pl.ds(part * width, width)) if width else group
            return jax.tree.map(lambda ref: ref.at[index], tree)

        return Arrays(*map(of, arrays, widths))

    def placed(arrays: Arrays) -> Arrays:
        def of(tree: Any, threads: Any) -> Any:
            return jax.tree.map(lambda ref: _Ref(ref, threads, threads == layout.scalar), tree)

        return Arrays(*map(of, arrays, threads))

    def body(program: tuple[Any, Any], given: Arrays, results: Arrays, staged: Any) -> None:
        given, results = own(given, *program), own(results, *program)

        def run(i: jax.Array, carry: Any) -> Any:
            index = chunks - 1 - i if reverse else i
            window = pl.ds(index * chunk, chunk)
            sources = [ref.at[window] for ref in jax.tree.leaves(given[:3])]
            copies = [layout.copying(ref.shape).load(ref) for ref in sources]
            layout.synchronize()  # Until every warp has read the last chunk.
            store(staged, copies)
            layout.synchronize()
            outputs = jax.tree.map(lambda ref: ref.at[window], results[:3])
            steps = Chunk(index, 0, jnp.minimum(chunk, kernel.length - index * chunk))
            at_hand = Arrays(*staged, *given[3:]), Arrays(*outputs, *results[3:])
            return sweep(*map(placed, at_hand), steps, carry)

        last = jax.lax.fori_loop(0, chunks, run, load(placed(given).carry))
        store(placed(results).carry, last)

    def staging(space: Any) -> Any:
        def of(tree: Any, width: int) -> Any:
            shape = lambda x: (chunk, *x.shape[2:-1], width or x.shape[-1])  # noqa: E731
            return jax.tree.map(lambda x: space(shape(x), jnp.float32), tree)

        return tuple(map(of, given[:3], widths))

    inputs, structure = jax.tree.flatten((given, wanted, staging(jax.ShapeDtypeStruct)))
    grid = (len(first), first.shape[-1] // columns if columns else 1)
    inputs, outputs = jax.tree.leaves(given), jax.tree.leaves(wanted)
    if kernel.interpret is True:
        results = pl.pallas_call(
            lambda *refs: body((pl.program_id(0), pl.program_id(1)), *structure.unflatten(refs)),
            out_shape=outputs,
            grid=grid,
            scratch_shapes=jax.tree.leaves(staging(pl.ANY)),
            name=name,
            interpret=True,
        )(*inputs)
    else:
        axes = ("srwm_smt_group", "srwm_smt_part")
        results = plgpu.kernel(
            lambda *refs: body(tuple(map(jax.lax.axis_index, axes)), *structure.unflatten(refs)),
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            scratch_types=jax.tree.leaves(staging(plgpu.SMEM)),
            grid=grid,
            grid_names=axes,
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(
                approx_math=bool(_T("APPROX", 0)),
                unsafe_no_auto_barriers=not kernel.interpret,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
            interpret=kernel.interpret or None,
        )(*inputs)
        results = vary_like(list(results), inputs)
    return jax.tree.unflatten(jax.tree.structure(wanted), results)
