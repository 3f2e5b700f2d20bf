"""3×3 convolution and 2×2 pooling on [N, H, W, C], in forms that XLA runs fast on a CPU."""

import jax
import jax.numpy as jnp

# Pixels whose patches are made at once: enough for a large product, few enough for the cache.
_PIXELS_AT_ONCE = 4096
# With fewer channels, making patches costs more than XLA's own forward pass.
_LEAST_PATCH_CHANNELS = 8


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[N, H, W, I] and [3, 3, I, O] → [N, H, W, O], with a padding of one zero."""
    return (_by_patches if jax.default_backend() == "cpu" else _by_xla)(x, kernel)


def _by_xla(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _patches(x: jax.Array) -> jax.Array:
    """[N, H, W, C] → each pixel's neighbourhood, [N, H, W, 9C]."""
    height, width = x.shape[1:3]
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return jnp.concatenate(shifts, axis=-1)


def _groups(x: jax.Array) -> jax.Array:
    """[N, H, W, C] → [N / n, n, H, W, C]."""
    most = max(_PIXELS_AT_ONCE // (x.shape[1] * x.shape[2]), 1)
    size = max(n for n in range(1, most + 1) if len(x) % n == 0)
    return x.reshape(-1, size, *x.shape[1:])


@jax.custom_vjp
def _by_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if x.shape[-1] < _LEAST_PATCH_CHANNELS:
        return _by_xla(x, kernel)
    matrix = kernel.reshape(-1, kernel.shape[-1])
    y = jax.lax.map(lambda group: _patches(group) @ matrix, _groups(x))
    return y.reshape(*x.shape[:-1], -1)


def _by_patches_backward(
    saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved

    def add(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        part = jnp.einsum("nhwi,nhwo->io", _patches(group[0]), group[1])
        return total + part.reshape(kernel.shape), None

    dkernel, _ = jax.lax.scan(add, jnp.zeros(kernel.shape, jnp.float32), (_groups(x), _groups(dy)))
    return _by_patches(dy, kernel[::-1, ::-1].swapaxes(2, 3)), dkernel.astype(kernel.dtype)


_by_patches.defvjp(lambda x, kernel: (_by_patches(x, kernel), (x, kernel)), _by_patches_backward)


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
