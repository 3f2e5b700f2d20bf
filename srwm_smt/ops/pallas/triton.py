"""Launches a sweep on an NVIDIA GPU through Triton, which JAX 0.12.2 and later lack.

One program runs one head, or some of its columns, from the first step to the last, with the matrix
in registers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from srwm_smt.ops.pallas.kernel import Chunk, Kernel, Sweep, load, store
from srwm_smt.ops.pallas.layout import Arrays, Layout

_WARP = 32
# A backward sweep holds up to three matrices and their products in a thread's 255 registers.
_ENTRIES_PER_THREAD = 32
_MOST_WARPS = 8


def layout(d: int, widths: tuple[int, ...], interpret: Any) -> Layout:
    """The layout for a matrix of d rows, with blocks of these widths."""
    return Layout(heads=1, heads_last=False, power_of_two=True)


def layout_for_columns(rows: int, columns: int, interpret: Any) -> Layout:
    """The layout for a matrix whose columns are independent."""
    return Layout(1, False, power_of_two=True, columns=min(pl.next_power_of_2(columns), 16))


def launch(
    kernel: Kernel, name: str, sweep: Sweep, given: Arrays, wanted: Arrays, reverse: bool
) -> Arrays:
    """Runs `sweep` over each chunk. `wanted` has the results' shapes."""
    chunk, chunks, columns = kernel.chunk, kernel.chunks, kernel.layout.columns

    def body(given: Arrays, *outputs: Any) -> None:
        results = Arrays(*outputs)

        def run(i: jax.Array, carry: Any) -> Any:
            index = chunks - 1 - i if reverse else i
            steps = Chunk(index, index * chunk, jnp.minimum((index + 1) * chunk, kernel.length))
            return sweep(given, results, steps, carry)

        store(results.carry, jax.lax.fori_loop(0, chunks, run, load(given.carry)))

    def specs(tree: Any, columns: int) -> Any:
        def spec(x: Any) -> pl.BlockSpec:
            return pl.BlockSpec(
                (None, *x.shape[1:-1], columns or x.shape[-1]),
                lambda head, part: (head, *[0] * (x.ndim - 2), part if columns else 0),
            )

        return jax.tree.map(spec, tree)

    blocks, widths = jax.tree.leaves(given.carry), kernel.layout.own_columns
    entries = sum(math.prod(x.shape[1:-1]) * (columns or x.shape[-1]) for x in blocks)
    warps = min(pl.next_power_of_2(pl.cdiv(entries, _WARP * _ENTRIES_PER_THREAD)), _MOST_WARPS)
    results = pl.pallas_call(
        body,
        out_shape=tuple(wanted),
        grid=(len(blocks[0]), blocks[0].shape[-1] // columns if columns else 1),
        in_specs=[Arrays(*map(specs, given, widths))],
        out_specs=tuple(map(specs, wanted, widths)),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        name=name,
        interpret=kernel.interpret,
    )(given)
    return Arrays(*results)
