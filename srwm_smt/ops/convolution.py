"""3×3 convolution and max-pooling on [N, H, W, C]. A CPU runs our kernels, where they are built."""

import jax
import jax.numpy as jnp

from srwm_smt.ops import cpu
from srwm_smt.ops.cpu import images


def convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None, *, relu_first: bool = False
) -> jax.Array:
    """[N, H, W, I], [3, 3, I, O] and [O] → [N, H, W, O] in x's type, with a padding of one zero."""
    if cpu.serves(x):
        wide, kernel, bias = jax.tree.map(lambda a: a.astype(jnp.float32), (x, kernel, bias))
        return images.convolve(wide, kernel, bias, relu_first).astype(x.dtype)
    x, layout = jax.nn.relu(x) if relu_first else x, ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel.astype(x.dtype), (1, 1), "SAME", None, None, layout)
    return y if bias is None else y + bias.astype(x.dtype)


def overlapping_pool(x: jax.Array) -> jax.Array:
    """Maxima of 3×3 windows, with stride 2 and padding 1: [N, ⌈H / 2⌉, ⌈W / 2⌉, C]."""
    if cpu.serves(x):
        return images.overlapping_pool(x.astype(jnp.float32)).astype(x.dtype)
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def max_pool(x: jax.Array) -> jax.Array:
    """[N, H, W, C] → [N, H // 2, W // 2, C]. Of equal values the first gets the gradient."""
    n, rows, columns, channels = len(x), x.shape[1] // 2, x.shape[2] // 2, x.shape[3]
    return _largest(x[:, : 2 * rows, : 2 * columns].reshape(n, rows, 2, columns, 2, channels))


@jax.custom_vjp
def _largest(windows: jax.Array) -> jax.Array:
    return windows.max((2, 4))


def _largest_forward(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Keeps one byte for each window, so that the backward pass need not read the input.
    top = windows.max((2, 4))
    winner = jnp.full(top.shape, 3, jnp.int8)
    for corner in (2, 1, 0):
        winner = jnp.where(windows[:, :, corner // 2, :, corner % 2] == top, corner, winner)
    return top, winner


def _largest_backward(winner: jax.Array, dy: jax.Array) -> tuple[jax.Array]:
    corners = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    return (jnp.where(winner[:, :, None, :, None] == corners, dy[:, :, None, :, None], 0),)


_largest.defvjp(_largest_forward, _largest_backward)
