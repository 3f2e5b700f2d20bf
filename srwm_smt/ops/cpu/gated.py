"""The custom call of gated.h, and its derivative. All arrays are float32."""

import functools
from typing import Any

import jax
import numpy as np

from srwm_smt.ops.cpu import library
from srwm_smt.ops.sharding import vary_like

SIZE_MULTIPLE = 16
"""The kernel works on whole vectors of any instruction set."""
# Partial sums of the weights' gradients. Their count does not depend on the threads.
_MOST_BLOCKS, _ROWS_IN_A_BLOCK = 8, 8


def _call(shapes: list[Any], arrays: Any, *, backward: bool, truncate: int) -> list[Any]:
    attributes = {"blocks": np.int64(_blocks(len(arrays[0]))), "truncate": np.int64(truncate)}
    return library.call(
        library.GATED, "sequential", shapes, arrays, backward=backward, **attributes
    )


def _blocks(batch: int) -> int:
    return min(max(batch // _ROWS_IN_A_BLOCK, 2), _MOST_BLOCKS, batch)


def multiplications(call: dict[str, Any], arguments: list[Any]) -> int:
    """In a traced custom call with these parameters; 0 unless it is this one."""
    if call["target_name"] != library.GATED:
        return 0
    _, x, first, second, *_ = arguments
    passes = 2 if dict(call["attributes"])["backward"] else 1
    return passes * x.shape[0] * x.shape[1] * (first.size + second.size)


def unroll(start: jax.Array, x: jax.Array, weights: Any, truncate: int) -> jax.Array:
    """As `ops.gated.unroll`. A `truncate` of 0 never cuts."""
    arrays = start, x, *weights
    return _unroll(truncate, *vary_like(arrays, arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll(truncate: int, *arrays: jax.Array) -> jax.Array:
    return _forward(truncate, *arrays, saves=False)[0]


def _forward(truncate: int, *arrays: jax.Array, saves: bool = True) -> tuple[jax.Array, Any]:
    """It saves each step's hidden units before their GELU, its gates and its candidate."""
    start, x, first, second, *_ = arrays
    shapes = [(*x.shape[:2], start.shape[1]), (*x.shape[:2], sum(second.shape)) if saves else None]
    memories, saved = _call(shapes, arrays, backward=False, truncate=truncate)
    return memories, (start, x, first, second, memories, saved)


def _backward(truncate: int, kept: Any, d_memories: jax.Array) -> tuple[jax.Array, ...]:
    start, x, first, second, memories, saved = kept
    with_bias = [(_blocks(len(x)), len(w) + 1, w.shape[1]) for w in (first, second)]
    arrays = start, x, first.T, second.T, memories, saved, d_memories
    shapes = [start.shape, x.shape, *with_bias]
    d_start, d_x, *sums = _call(shapes, arrays, backward=True, truncate=truncate)
    d_first, d_second = (part.sum(0) for part in sums)
    return d_start, d_x, d_first[:-1], d_second[:-1], d_first[-1], d_second[-1]


_unroll.defvjp(_forward, _backward)
