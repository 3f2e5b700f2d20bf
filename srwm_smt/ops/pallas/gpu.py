"""Launches a sweep on an NVIDIA GPU. All that is specific to Pallas's Triton back end is here.

One program runs one head from its first step to its last, with the matrix in registers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from srwm_smt.ops.pallas.layout import Arrays, Layout
from srwm_smt.ops.pallas.sweeps import Chunk, Sweep, load, store

_WARP = 32
# The backward sweep holds up to three matrices and their products in a thread's 255 registers.
_ENTRIES_PER_THREAD = 32
_MOST_WARPS = 8


def layout(d: int, widths: tuple[int, ...]) -> Layout:
    """The layout for a matrix of d rows, with blocks of these widths."""
    return Layout(heads=1, heads_last=False, power_of_two=True)


def launch(
    sweep: Sweep,
    given: Arrays,
    wanted: Arrays,
    *,
    length: int,
    chunk: int,
    reverse: bool,
    **options: Any,
) -> Arrays:
    """Runs `sweep` over the chunks of `length` steps. `wanted` has the results' shapes."""
    chunks = pl.cdiv(length, chunk)

    def kernel(given: Arrays, *outputs: Any) -> None:
        results = Arrays(*outputs)

        def run(i: jax.Array, carry: Any) -> Any:
            index = chunks - 1 - i if reverse else i
            steps = Chunk(index, index * chunk, jnp.minimum((index + 1) * chunk, length))
            return sweep(given, results, steps, carry)

        store(results.carry, jax.lax.fori_loop(0, chunks, run, load(given.carry)))

    blocks = jax.tree.leaves(given.carry)
    entries = sum(math.prod(block.shape[1:]) for block in blocks)
    warps = min(pl.next_power_of_2(pl.cdiv(entries, _WARP * _ENTRIES_PER_THREAD)), _MOST_WARPS)
    results = pl.pallas_call(
        kernel,
        out_shape=tuple(wanted),
        grid=(len(blocks[0]),),
        in_specs=[jax.tree.map(_spec, given)],
        out_specs=jax.tree.map(_spec, tuple(wanted)),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        **options,
    )(given)
    return Arrays(*results)


def _spec(x: Any) -> pl.BlockSpec:
    """A program's block of an array: all of one head."""
    return pl.BlockSpec((None, *x.shape[1:]), lambda head: (head, *[0] * (x.ndim - 1)))
