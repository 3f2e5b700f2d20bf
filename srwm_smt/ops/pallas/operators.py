"""Packs an operator's arguments for a kernel, and gives the kernel its derivative.

Arguments are as in `builtin.py`, checked and float32.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.ops.pallas import sweeps
from srwm_smt.ops.pallas.bound import Bound
from srwm_smt.ops.pallas.cells import Cell, DeltaRuleCell, SrwmCell, Vectors
from srwm_smt.ops.pallas.layout import Arrays, Matrix
from srwm_smt.ops.records import Call, Implementation
from srwm_smt.ops.sharding import folding_vmap, on_every_shard, struct_like, vary_like

_LONGEST_CHUNK = 32
_LEAST_CAPABILITY = 8.0


class _Kernel(NamedTuple):
    backend: ModuleType
    cell: Cell
    length: int
    interpret: Any

    @property
    def chunks(self) -> int:
        return -(-self.length // _LONGEST_CHUNK)

    @property
    def chunk(self) -> int:
        return -(-self.length // self.chunks)

    def launch(self, given: Arrays, wanted: Arrays, *, reverse: bool) -> Arrays:
        sweep = sweeps.backward if reverse else sweeps.forward

        @folding_vmap
        def call(given: Arrays) -> Arrays:
            first = jax.tree.leaves(given)[0]
            with jax.enable_x64(False):  # Neither compiler takes 64-bit indices.
                return self.backend.launch(
                    functools.partial(sweep, self.cell),
                    given,
                    jax.tree.map(lambda x: struct_like((len(first), *x.shape[1:]), first), wanted),
                    length=self.length,
                    chunk=self.chunk,
                    reverse=reverse,
                    name=f"{self.cell.name}_{sweep.__name__}",
                    interpret=self.interpret,
                )

        given = vary_like(given, given)
        return on_every_shard(call, given) if self.interpret else call(given)


def implementations(function: Callable[..., Any], **largest: int) -> Iterator[Implementation]:
    """The Pallas implementations of one of the functions below, up to these sizes of axes."""
    for backend, platform in (("gpu", "cuda"), ("tpu", "tpu")):
        yield Implementation(
            f"pallas_{backend}",
            functools.partial(function, backend),
            platform=platform,
            unsupported=functools.partial(_unsupported, backend, largest),
            avoid=_unknown_gpu if backend == "gpu" else None,
            resets=True,
            interpret=True,
        )


def _unsupported(backend: str, largest: dict[str, int], call: Call) -> str | None:
    if call.dtype != "float32":
        return f"computes in float32; for {call.dtype} use `scan`"
    for axis, limit in largest.items():
        if call.sizes[axis] > limit:
            return f"supports {axis} up to {limit}; got {call.sizes[axis]}"
    capability = call.devices.capability or _LEAST_CAPABILITY
    if backend == "gpu" and capability < _LEAST_CAPABILITY and not call.interpret:
        return f"needs compute capability {_LEAST_CAPABILITY}, and this GPU has {capability}"
    try:
        _backend(backend)
    except ImportError as error:
        return f"is not available with JAX {jax.__version__}: {error}"
    return None


def _unknown_gpu(call: Call) -> str | None:
    reason = "needs an NVIDIA GPU of a known kind, from the abstract mesh or the local device"
    return None if call.devices.capability else reason


def srwm(
    backend: str,
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array,
    *,
    reset: jax.Array | None,
    interpret: Any,
    gates: int,
    writes: str,
    radius: float,
) -> tuple[jax.Array, jax.Array]:
    """x [B, T, H, d] → y [B, T, H, d_out] and the offset W − w0 [B, H, d, m]."""
    (d, m), module = w0.shape[-2:], _backend(backend)
    w0 = jnp.broadcast_to(w0, (len(x), *w0.shape[-3:]))

    def blocks(w: jax.Array) -> Matrix:
        *others, b = jnp.split(w, m - gates - d * np.array([2, 1, 0]), axis=-1)
        # One gate is four that start equal, and so stay equal.
        return *others, jnp.tile(b, 4 // gates)

    first = blocks(w0 + state)
    layout = module.layout(d, tuple(block.shape[-1] for block in first))
    bound = Bound(layout, radius, (1, 1, 1, gates / 4)) if radius else None
    kernel = _Kernel(module, SrwmCell(layout, d, writes, bound), x.shape[1], interpret)
    y, last = _run(kernel, (x,), reset, first, blocks(w0) if bound or reset is not None else None)
    return y, jnp.concatenate(last, axis=-1)[..., :m] - w0


def delta_rule(
    backend: str, *arrays: jax.Array, reset: jax.Array | None, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    """q, k, v, β and F [B, H, d_k, d_v] → y [B, T, H, d_v] and the last F."""
    (q, k, v, beta, state), module = arrays, _backend(backend)
    cell = DeltaRuleCell(module.layout(k.shape[-1], (v.shape[-1],)))
    kernel = _Kernel(module, cell, k.shape[1], interpret)
    y, (state,) = _run(kernel, (q, k, v, beta[..., None]), reset, (state,), None)
    return y, state


def _backend(name: str) -> ModuleType:
    # On demand, so that a JAX without one back end still has the other.
    return importlib.import_module(f"{__package__}.{name}")


def _run(
    kernel: _Kernel, inputs: Vectors, reset: jax.Array | None, first: Matrix, fresh: Matrix | None
) -> tuple[jax.Array, Matrix]:
    """Inputs [B, T, H, n] and blocks [B, H, d, n] → y and the last matrix, in the same forms."""
    layout, (batch, length, heads, _) = kernel.cell.layout, inputs[0].shape

    def pack_sequence(x: jax.Array) -> jax.Array:
        x = x.swapaxes(1, 2).reshape(batch * heads, length, -1)
        padding = kernel.chunks * kernel.chunk - length
        return layout.pack(jnp.pad(x, [(0, 0), (0, padding), (0, 0)]), 1)

    def pack_block(w: jax.Array) -> jax.Array:
        return layout.pack(w.reshape(batch * heads, *w.shape[2:]), 2)

    def unpack_block(w: jax.Array, like: jax.Array) -> jax.Array:
        return layout.unpack(w, 2, (batch * heads, *like.shape[2:])).reshape(like.shape)

    if reset is not None:
        reset = jnp.broadcast_to(reset[..., None, None], (batch, length, heads, 1))
        reset = reset.astype(jnp.float32)
    given = Arrays(
        jax.tree.map(pack_sequence, (inputs, reset)), *jax.tree.map(pack_block, (first, fresh))
    )
    y, last = _recurrence(kernel, vary_like(given, given))
    y = layout.unpack(y, 1, (batch * heads, length, first[0].shape[-1]))
    y = y.reshape(batch, heads, length, -1).swapaxes(1, 2)
    return y, jax.tree.map(unpack_block, last, first)


def _forward(kernel: _Kernel, given: Arrays, *, for_gradient: bool) -> Arrays:
    def shapes(inputs: Vectors, w: Matrix) -> Arrays:
        y, tape = jax.vmap(lambda now: kernel.cell.step(w, now)[1:])(inputs)
        if not for_gradient:
            return Arrays((y, None, None), w)
        scales = y.sum(1 + kernel.cell.layout.axis, keepdims=True) if kernel.cell.bound else None
        snapshots = tuple(jnp.broadcast_to(block, (kernel.chunks, *block.shape)) for block in w)
        return Arrays((y, tape, scales), w, snapshots=snapshots)

    wanted = jax.eval_shape(jax.vmap(shapes), given.sequences[0], given.carry)
    return kernel.launch(given, wanted, reverse=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recurrence(kernel: _Kernel, given: Arrays) -> tuple[jax.Array, Matrix]:
    results = _forward(kernel, given, for_gradient=False)
    return results.sequences[0], results.carry


def _recurrence_forward(kernel: _Kernel, given: Arrays) -> tuple[Any, Any]:
    (y, *tapes), last, _, snapshots = _forward(kernel, given, for_gradient=True)
    return (y, last), (*given.sequences, *tapes, given.constants, snapshots)


def _recurrence_backward(kernel: _Kernel, residuals: Any, cotangents: Any) -> tuple[Arrays]:
    (inputs, reset, *tapes, fresh, snapshots), (d_y, d_last) = residuals, cotangents
    carry = (d_last, jax.tree.map(jnp.zeros_like, fresh))
    given = Arrays((inputs, reset, *tapes, d_y), carry, fresh, snapshots)
    d_inputs, (d_first, d_fresh), *_ = kernel.launch(given, Arrays(inputs, carry), reverse=True)
    return (Arrays((d_inputs, None), d_first, d_fresh),)


_recurrence.defvjp(_recurrence_forward, _recurrence_backward)
