"""Launches a sweep on a TPU.

The grid is (groups of heads, chunks of time). A chunk's vectors stream through VMEM, and the
carried matrices stay there, in their output block, until a group's last chunk is done.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from srwm_smt.ops.pallas.kernel import Chunk, Kernel, Sweep, load, store
from srwm_smt.ops.pallas.layout import Arrays, Layout

_LANES = 128


def layout(d: int, widths: tuple[int, ...], interpret: Any) -> Layout:
    """The layout for a matrix of d rows, with blocks of these widths.

    A head in each lane wastes none, but only small matrices fit 128 at a time. Larger ones lay
    their columns along the lanes. The limits keep the backward sweep in a v4's 16 MiB of VMEM.
    """
    heads_in_lanes = Layout(heads=_LANES, heads_last=True, power_of_two=False)
    rows, columns = heads_in_lanes.padded(d), sum(map(heads_in_lanes.padded, widths))
    if rows * columns <= 1024 and rows + columns <= 72:
        return heads_in_lanes
    rows_of_lanes = rows * sum(pl.cdiv(width, _LANES) for width in widths)
    heads = next((n for n in (8, 4) if n * rows_of_lanes <= 768), 2)
    return Layout(heads=heads, heads_last=False, power_of_two=False)


def layout_for_columns(rows: int, columns: int, interpret: Any) -> Layout:
    """The layout for a matrix whose columns are independent."""
    return layout(rows, (columns,), interpret)


def launch(
    kernel: Kernel, name: str, sweep: Sweep, given: Arrays, wanted: Arrays, reverse: bool
) -> Arrays:
    """Runs `sweep` over each chunk. `wanted` has the results' shapes."""
    length, chunk, chunks = kernel.length, kernel.chunk, kernel.chunks

    def in_order(i: jax.Array) -> jax.Array:
        return chunks - 1 - i if reverse else i

    def body(given: Arrays, *outputs: Any) -> None:
        results, i = Arrays(*outputs), pl.program_id(1)
        pl.when(i == 0)(lambda: store(results.carry, load(given.carry)))
        steps = Chunk(0, 0, jnp.minimum(chunk, length - in_order(i) * chunk))
        store(results.carry, sweep(given, results, steps, load(results.carry)))

    def specs(tree: Any, along_time: int | None) -> Any:
        def spec(x: Any) -> pl.BlockSpec:
            rest = [0] * (x.ndim - 2)
            return pl.BlockSpec(
                (None, along_time or x.shape[1], *x.shape[2:]),
                lambda group, i: (group, in_order(i) if along_time else 0, *rest),
            )

        return jax.tree.map(spec, tree)

    along_time = Arrays(keys=chunk, values=chunk, scalars=chunk, snapshots=1)
    results = pl.pallas_call(
        body,
        out_shape=tuple(wanted),
        grid=(len(jax.tree.leaves(given)[0]), chunks),
        in_specs=[Arrays(*map(specs, given, along_time))],
        out_specs=tuple(map(specs, wanted, along_time)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name=name,
        interpret=kernel.interpret,
    )(given)
    return Arrays(*results)
