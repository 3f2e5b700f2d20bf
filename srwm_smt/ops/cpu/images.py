"""The custom calls of images.h, and their derivatives. Images are float32 [N, H, W, C], N ≥ 1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.ops.cpu import library
from srwm_smt.ops.sharding import vary_like

_CONVOLVE, _KERNEL_GRADIENT, _POOL, _POOL_BACKWARD = range(4)
# Partial sums of a kernel's gradient. The count is fixed, so that it does not depend on threads.
_BLOCKS = 16


def _call(operation: int, shapes: list[Any], *arrays: Any, relu: bool = False) -> list[Any]:
    """The kernel takes three arrays: x, and where it needs them a second operand and a bias."""
    arrays = (*arrays, None, None)[:3]
    attributes = {"operation": np.int64(operation), "relu": relu}
    return library.call(library.IMAGES, "sequential", shapes, arrays, **attributes)


def multiplications(call: dict[str, Any], arguments: list[Any]) -> int:
    """In a traced custom call with these parameters; 0 unless it is one of our convolutions."""
    operation = dict(call["attributes"]).get("operation")
    if call["target_name"] != library.IMAGES or operation not in (_CONVOLVE, _KERNEL_GRADIENT):
        return 0
    return 9 * arguments[0].size * arguments[1].shape[-1]


def convolve(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, relu: bool) -> jax.Array:
    """x, or with `relu` max(x, 0), and a kernel [3, 3, C, O] and bias [O] → [N, H, W, O]."""
    arrays = x, kernel, bias
    return _convolve(*vary_like(arrays, arrays), relu)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _convolve(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, relu: bool) -> jax.Array:
    return _call(_CONVOLVE, [(*x.shape[:3], kernel.shape[-1])], x, kernel, bias, relu=relu)[0]


def _convolve_backward(relu: bool, saved: tuple[Any, ...], dy: jax.Array) -> tuple[Any, ...]:
    x, kernel, bias = saved
    shape = (min(len(x), _BLOCKS), 9 * x.shape[-1] + 1, dy.shape[-1])
    sums = _call(_KERNEL_GRADIENT, [shape], x, dy, relu=relu)[0].sum(0)
    dx = _convolve(dy, kernel[::-1, ::-1].swapaxes(2, 3), None, False)
    dx = jnp.where(x > 0, dx, 0) if relu else dx
    return dx, sums[:-1].reshape(kernel.shape), None if bias is None else sums[-1]


_convolve.defvjp(lambda *xs: (_convolve(*xs), xs[:3]), _convolve_backward)


def overlapping_pool(x: jax.Array) -> jax.Array:
    """The maxima of 3×3 windows at a stride of 2: [N, ⌈H / 2⌉, ⌈W / 2⌉, C]."""
    return _pool(x.shape, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pool(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    return _pool_forward(shape, x)[0]


def _pool_forward(shape: tuple[int, ...], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    count, height, width, channels = shape
    top, winners = _call(_POOL, [(count, (height + 1) // 2, (width + 1) // 2, channels)] * 2, x)
    return top, winners


def _pool_backward(shape: tuple[int, ...], winners: jax.Array, dy: jax.Array) -> tuple[jax.Array]:
    return (_call(_POOL_BACKWARD, [shape], dy, winners)[0],)


_pool.defvjp(_pool_forward, _pool_backward)
