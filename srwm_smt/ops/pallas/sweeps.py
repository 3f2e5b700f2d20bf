"""The body of each kernel: a cell run along one chunk of time, forwards or backwards.

The forward sweep keeps the matrix at the start of each chunk, and the cell's tape at each step.
The backward sweep rebuilds the chunk's last matrix from those, then undoes one write at a time.
So rounding error never crosses a chunk. A reset cannot be undone: there it rebuilds again, as
it does where a bound has shrunk the matrix by much.

`given` and `results` hold references. The constants are w0, which a reset restores and a bound
shrinks towards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.cells import Cell
from srwm_smt.ops.pallas.layout import Arrays, Matrix

# Undoing a shrinking by s multiplies rounding error by 1 / s, so by under 30 in a chunk.
_LEAST_SCALE_TO_UNDO = 0.9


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
    """Sequences: (inputs, reset) → (y, tape, scales). Without snapshots only y is kept."""
    (inputs, reset), (y, tape, scales) = given.sequences, results.sequences
    for_gradient = results.snapshots is not None
    if for_gradient:
        store(results.snapshots, w, chunk.index)

    def step(t: jax.Array, w: Matrix) -> Matrix:
        w = _restart(cell, reset, t, given.constants, w)
        w, y[t], taped = cell.step(w, load(inputs, t))
        scale = None
        if cell.bound:
            w0 = load(given.constants)
            w = cell.bound.scaled(w, w0, scale := cell.bound.scale(w, w0))
        if for_gradient:
            store((tape, scales), (taped, scale), t)
        return w

    return jax.lax.fori_loop(chunk.start, chunk.stop, step, w)


def backward(cell: Cell, given: Arrays, results: Arrays, chunk: Chunk, carry: Any) -> Any:
    """Sequences: (inputs, reset, tape, scales, d_y) → d_inputs. Carry: d_matrix, d_constants."""
    inputs, reset, tape, scales, d_y = given.sequences

    def matrix_reaching(stop: jax.Array) -> Matrix:
        def repeat(t: jax.Array, w: Matrix) -> Matrix:
            w = _restart(cell, reset, t, given.constants, w)
            w = cell.layout.write(w, *cell.written(*load((inputs, tape), t)))
            return cell.bound.scaled(w, load(given.constants), scales[t]) if cell.bound else w

        return jax.lax.fori_loop(chunk.start, stop, repeat, load(given.snapshots, chunk.index))

    def step(steps_back: jax.Array, carry: Any) -> Any:
        (w, g, d_constants), t = carry, chunk.stop - 1 - steps_back
        now, taped = load((inputs, tape), t)
        key, values = cell.written(now, taped)
        if cell.bound:
            w0, scale, shrunk_g = load(given.constants), scales[t], g
            g = cell.bound.transpose(w, w0, g, scale)
            d_constants = jax.tree.map(lambda d, a, b: d + (a - b), d_constants, shrunk_g, g)
            w = cell.bound.scaled(w, w0, 1 / scale)
        w = cell.layout.write(w, -key, values)
        if cell.bound:
            w = jax.lax.cond(
                # Not "<": a NaN in one head must not hide another's scale.
                jnp.where(scale >= _LEAST_SCALE_TO_UNDO, 0.0, 1.0).max() > 0,
                lambda: _restart(cell, reset, t, given.constants, matrix_reaching(t)),
                lambda: w,
            )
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
    spread = cell.layout.spread
    return jax.tree.map(lambda a, b: jnp.where(spread(flag, a) > 0, a, b), chosen, others)
