"""The body of each kernel: a cell run along one chunk of time, forwards or backwards.

The forward sweep keeps the matrix at the start of each chunk, and the cell's tape at each step.
The backward sweep rebuilds the chunk's last matrix from those, then undoes one write at a time.
So rounding error never crosses a chunk. A reset cannot be undone: there it rebuilds again.

`given` and `results` hold references. The constants are the matrix that a reset restores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.cells import Cell
from srwm_smt.ops.pallas.layout import Arrays, Matrix


class Chunk(NamedTuple):
    """Where a chunk lies in the references: its snapshot, and its steps start…stop−1."""

    index: Any
    start: Any
    stop: Any


Sweep = Callable[[Arrays, Arrays, Chunk, Any], Any]
"""(given, results, chunk, carry) → carry."""


def load(refs: Any, index: Any = ...) -> Any:
    """A pytree of references → the values at `index` of each."""
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: Any, values: Any, index: Any = ...) -> None:
    """Writes a pytree of values at `index` of each reference."""
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value


def forward(cell: Cell, given: Arrays, results: Arrays, chunk: Chunk, w: Matrix) -> Matrix:
    """Sequences: (inputs, reset) → (y, tape). Without snapshots no tape is kept either."""
    (inputs, reset), (y, tape) = given.sequences, results.sequences
    for_gradient = results.snapshots is not None
    if for_gradient:
        store(results.snapshots, w, chunk.index)

    def step(t: jax.Array, w: Matrix) -> Matrix:
        w = _restart(cell, reset, t, given.constants, w)
        w, y[t], taped = cell.step(w, load(inputs, t))
        if for_gradient:
            store(tape, taped, t)
        return w

    return jax.lax.fori_loop(chunk.start, chunk.stop, step, w)


def backward(cell: Cell, given: Arrays, results: Arrays, chunk: Chunk, carry: Any) -> Any:
    """Sequences: (inputs, reset, tape, d_y) → d_inputs. Carry: d_matrix and d_constants."""
    inputs, reset, tape, d_y = given.sequences

    def matrix_reaching(stop: jax.Array) -> Matrix:
        def repeat(t: jax.Array, w: Matrix) -> Matrix:
            w = _restart(cell, reset, t, given.constants, w)
            return cell.layout.write(w, *cell.written(*load((inputs, tape), t)))

        return jax.lax.fori_loop(chunk.start, stop, repeat, load(given.snapshots, chunk.index))

    def step(steps_back: jax.Array, carry: Any) -> Any:
        (w, g, d_constants), t = carry, chunk.stop - 1 - steps_back
        now, taped = load((inputs, tape), t)
        key, values = cell.written(now, taped)
        w = cell.layout.write(w, -key, values)
        g, d_inputs = cell.transpose(w, g, now, taped, d_y[t])
        store(results.sequences, d_inputs, t)
        if reset is not None:
            if d_constants is not None:
                with_g = jax.tree.map(jnp.add, d_constants, g)
                d_constants = _where(cell, reset[t], with_g, d_constants)
            g = _restart(cell, reset, t, None, g)
            w = jax.lax.cond(reset[t].max() > 0, lambda: matrix_reaching(t), lambda: w)
        return w, g, d_constants

    last = matrix_reaching(chunk.stop)
    return jax.lax.fori_loop(0, chunk.stop - chunk.start, step, (last, *carry))[1:]


def _restart(cell: Cell, reset: Any, t: jax.Array, fresh: Any, w: Matrix) -> Matrix:
    """`w`, but for the heads that reset at `t`, the references `fresh`, or else zeros."""
    if reset is None:
        return w
    restored = jax.tree.map(jnp.zeros_like, w) if fresh is None else load(fresh)
    return _where(cell, reset[t], restored, w)


def _where(cell: Cell, flag: jax.Array, chosen: Matrix, others: Matrix) -> Matrix:
    """For each head, `chosen` if its `flag` [1] is not zero."""

    def select(a: jax.Array, b: jax.Array) -> jax.Array:
        # Through a row, since a TPU broadcasts along one tiled axis at a time.
        axis = cell.layout.axis
        row = jnp.broadcast_to(flag, a.shape[:axis] + a.shape[axis + 1 :])
        return jnp.where(jnp.broadcast_to(cell.layout.row(row), a.shape) > 0, a, b)

    return jax.tree.map(select, chosen, others)
