"""The SRWM's kernels: its cell run along time, forwards and backwards.

The forward sweep keeps the matrix at the start of each chunk, and the cell's tape at each step.
The backward sweep rebuilds the chunk's last matrix from those, then undoes one write at a time.
So rounding error never crosses a chunk. A reset cannot be undone: there it rebuilds again, as
it does where a bound has shrunk the matrix by much.

The constants are w0, which a reset restores and a bound shrinks towards.
"""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.ops.pallas.bound import Bound
from srwm_smt.ops.pallas.kernel import Chunk, Kernel, kept, load, store
from srwm_smt.ops.pallas.layout import Arrays, Matrix
from srwm_smt.ops.pallas.srwm_cell import Cell, Tape

# Undoing a shrinking by s multiplies rounding error by 1 / s, so by under 30 in a chunk.
_LEAST_SCALE_TO_UNDO = 0.9


def srwm(
    backend: ModuleType,
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array,
    *,
    reset: jax.Array | None,
    mask: jax.Array | None = None,
    interpret: Any,
    gates: int,
    writes: str,
    radius: float,
    unit_heads: int,
) -> tuple[jax.Array, jax.Array]:
    """x [B, T, H, d] → y [B, T, H, d_out] and the offset W − w0 [B, H, d, m]."""
    (batch, length, heads, d), m = x.shape, w0.shape[-1]
    w0 = jnp.broadcast_to(w0, (batch, *w0.shape[-3:]))

    def blocks(w: jax.Array) -> Matrix:
        *others, b = jnp.split(w, m - gates - d * np.array([2, 1, 0]), axis=-1)
        # One gate is four that start equal, and so stay equal.
        return *others, jnp.tile(b, 4 // gates)

    first = blocks(w0 + state)
    layout = backend.layout(d, tuple(block.shape[-1] for block in first), interpret)
    bound = Bound(layout, radius, (1, 1, 1, gates / 4)) if radius else None
    kernel = Kernel(backend, layout, batch, length, heads, interpret)
    # A masked x is zero, which writes nothing, so only the bound needs the mask.
    live = kept(~mask, heads) if bound and mask is not None else None
    constants = blocks(w0) if bound or reset is not None else None
    is_unit = jnp.broadcast_to(jnp.arange(heads)[:, None] < unit_heads, (*x.shape[:3], 1))
    flags = kept(reset, heads), live, is_unit.astype(jnp.float32) if unit_heads else None
    given = kernel.pack(Arrays(x, None, flags, first, constants))
    y, last = _recurrence(kernel, Cell(layout, d, writes, bound), given)
    w = jnp.concatenate(jax.tree.map(kernel.unpack_block, last, first), axis=-1)
    return kernel.unpack_sequence(y, first[0].shape[-1]), w[..., :m] - w0


def _forward(cell: Cell, given: Arrays, results: Arrays, chunk: Chunk, w: Matrix) -> Matrix:
    """Without snapshots only y is kept."""
    (_, live, is_unit), (y, tape_values) = given.scalars, results.values
    for_gradient = results.snapshots is not None
    if for_gradient:
        store(results.snapshots, w, chunk.index)

    def step(t: jax.Array, w: Matrix) -> Matrix:
        w, y[t], tape = cell.step(_restart(cell, given, t, w), given.keys[t], load(is_unit, t))
        scale = None
        if cell.bound:
            w0 = load(given.constants)
            w = cell.bound.scaled(w, w0, scale := cell.bound.scale(w, w0, load(live, t)))
        if for_gradient:
            store((results.keys, tape_values, results.scalars), (tape, scale), t)
        return w

    return jax.lax.fori_loop(chunk.start, chunk.stop, step, w)


def _backward(cell: Cell, given: Arrays, results: Arrays, chunk: Chunk, carry: Any) -> Any:
    """The carry is the cotangents of the matrix and of the constants."""
    (x, tape_keys), (d_y, tape_values), (keeps, live, is_unit, lengths, scales) = given[:3]
    layout, tape = cell.layout, Tape(tape_keys, tape_values, lengths)

    def matrix_reaching(stop: jax.Array) -> Matrix:
        def repeat(t: jax.Array, w: Matrix) -> Matrix:
            w = layout.write_all(*cell.written(load(tape, t)), _restart(cell, given, t, w))
            return cell.bound.scaled(w, load(given.constants), scales[t]) if cell.bound else w

        return jax.lax.fori_loop(chunk.start, stop, repeat, load(given.snapshots, chunk.index))

    def step(steps_back: jax.Array, carry: Any) -> Any:
        (w, g, d_constants), t = carry, chunk.stop - 1 - steps_back
        if bound := cell.bound:
            w0, scale, shrunk_g = load(given.constants), scales[t], g
            g = bound.transpose(w, w0, g, scale, load(live, t))
            d_constants = jax.tree.map(lambda d, a, b: d + (a - b), d_constants, shrunk_g, g)
            w = jax.lax.cond(
                layout.least(scales, t) < _LEAST_SCALE_TO_UNDO,
                lambda: _restart(cell, given, t, matrix_reaching(t)),
                lambda: undone(t, bound.scaled(w, w0, 1 / scale)),
            )
        else:
            w = undone(t, w)
        g, results.keys[t] = cell.transpose(w, g, x[t], load(tape, t), d_y[t], load(is_unit, t))
        if keeps is not None:
            d_constants = layout.where(keeps[t], d_constants, jax.tree.map(jnp.add, d_constants, g))
            g = layout.where(keeps[t], g, jax.tree.map(layout.zeros, g))
            w = jax.lax.cond(layout.least(keeps, t) < 1, lambda: matrix_reaching(t), lambda: w)
        return w, g, d_constants

    def undone(t: jax.Array, w: Matrix) -> Matrix:
        key, values = cell.written(load(tape, t))
        return layout.write_all(-key, values, w)

    last = matrix_reaching(chunk.stop)
    return jax.lax.fori_loop(0, chunk.stop - chunk.start, step, (last, *carry))[1:]


def _restart(cell: Cell, given: Arrays, t: jax.Array, w: Matrix) -> Matrix:
    """`w`, but w0 for the heads that reset at `t`."""
    keeps = given.scalars[0]
    return w if keeps is None else cell.layout.where(keeps[t], w, load(given.constants))


def _launch_forward(kernel: Kernel, cell: Cell, given: Arrays, *, for_gradient: bool) -> Arrays:
    def like(width: int, pad: bool = True) -> jax.Array:
        x = jnp.zeros((kernel.batch * kernel.heads, kernel.chunks * kernel.chunk, width))
        return kernel.layout.pack(x, 1, pad)

    def shapes(w: Matrix) -> Arrays:
        y, q, k, b = (like(block.shape[kernel.layout.axis + 2]) for block in w)
        if not for_gradient:
            return Arrays(values=(y, None), carry=w)
        scalar, has_units = like(1, pad=False), given.scalars[2] is not None
        scalars = (scalar, scalar) if has_units else (None, None), scalar if cell.bound else None
        snapshots = tuple(block[:, None].repeat(kernel.chunks, axis=1) for block in w)
        return Arrays((q, k), (y, (b, y, q, k, b)), scalars, w, snapshots=snapshots)

    sweep, wanted = functools.partial(_forward, cell), jax.eval_shape(shapes, given.carry)
    return kernel.launch("srwm_forward", sweep, given, wanted, reverse=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recurrence(kernel: Kernel, cell: Cell, given: Arrays) -> tuple[jax.Array, Matrix]:
    results = _launch_forward(kernel, cell, given, for_gradient=False)
    return results.values[0], results.carry


def _recurrence_forward(kernel: Kernel, cell: Cell, given: Arrays) -> tuple[Any, Any]:
    results = _launch_forward(kernel, cell, given, for_gradient=True)
    y, tape_values = results.values
    keys, scalars = (given.keys, results.keys), (*given.scalars, *results.scalars)
    residuals = Arrays(keys, tape_values, scalars, None, given.constants, results.snapshots)
    return (y, results.carry), residuals


def _recurrence_backward(
    kernel: Kernel, cell: Cell, residuals: Arrays, cotangents: Any
) -> tuple[Arrays]:
    d_y, d_last = cotangents
    carry = (d_last, jax.tree.map(jnp.zeros_like, residuals.constants))
    given = residuals._replace(values=(d_y, residuals.values), carry=carry)
    sweep, wanted = functools.partial(_backward, cell), Arrays(given.keys[0], carry=carry)
    results = kernel.launch("srwm_backward", sweep, given, wanted, reverse=True)
    return (Arrays(results.keys, None, (None, None, None), *results.carry),)


_recurrence.defvjp(_recurrence_forward, _recurrence_backward)
