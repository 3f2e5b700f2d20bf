"""The custom calls of dense.h and norm.h, and their derivatives. All arrays are float32."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from srwm_smt.ops import devices
from srwm_smt.ops.cpu import library
from srwm_smt.ops.derivatives import first_order
from srwm_smt.ops.sharding import vary_like

# With fewer rows, laying out the weights takes longer than using them. More weights would not stay
# in the second-level cache.
_FEWEST_ROWS, _MOST_WEIGHTS = 128, 1 << 17
# Partial sums of the weights' gradients. Their count does not depend on the threads.
_MOST_BLOCKS, _ROWS_IN_A_BLOCK = 32, 512


class Layer(NamedTuple):
    """LayerNorm, or else x W + b + other, where x may first pass through a ReLU."""

    norm: bool = False
    relu: bool = False

    def plain(self, x: jax.Array, weights: jax.Array, bias: Any, other: Any) -> jax.Array:
        """In plain JAX. A norm's `weights` are its scales; `bias` and `other` may be None."""
        if self.norm:
            y = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5) * weights
        else:
            y = (jax.nn.relu(x) if self.relu else x) @ weights
        return sum((z for z in (bias, other) if z is not None), y)


def serves(x: jax.Array, weights: jax.Array) -> bool:
    """Whether `apply` can take these, and pays."""
    seen = devices.seen_from((x, weights))
    pays = x.size >= _FEWEST_ROWS * x.shape[-1] and weights.size <= _MOST_WEIGHTS
    is_float32 = x.dtype == weights.dtype == np.float32
    return pays and is_float32 and not (seen.split or seen.explicit) and library.serves(x)


def apply(layer: Layer, x: jax.Array, weights: jax.Array, bias: Any, other: Any) -> jax.Array:
    """As `layer.plain`, on x [..., I]."""
    rows, other = jax.tree.map(lambda z: z.reshape(-1, z.shape[-1]), (x, other))
    arrays = rows, weights, bias, other
    return _compiled(layer)(*vary_like(arrays, arrays)).reshape(*x.shape[:-1], weights.shape[-1])


@functools.cache
def _compiled(layer: Layer) -> Callable[..., jax.Array]:
    """Jitted, so that eager calls compile once and stacked layers trace once."""
    return jax.jit(functools.partial(_apply, layer))


def multiplications(call: dict[str, Any], arguments: list[Any]) -> int:
    """In a traced custom call with these parameters; 0 unless it is a linear map of these."""
    if call["target_name"] != library.ROWS or (options := dict(call["attributes"]))["norm"]:
        return 0
    return (2 if options["backward"] else 1) * arguments[0].shape[0] * arguments[1].size


def _blocks(rows: int) -> int:
    return min(max(rows // _ROWS_IN_A_BLOCK, 2), _MOST_BLOCKS)


def _call(layer: Layer, shapes: list[Any], *arrays: Any, backward: bool) -> list[Any]:
    options = layer._asdict() | {"backward": backward, "blocks": np.int64(_blocks(len(arrays[0])))}
    call = first_order(lambda x: library.call(library.ROWS, "sequential", shapes, x, **options))
    return call(arrays)


def _on_cpu(kernel: Callable[..., Any], plain: Callable[..., Any], *arrays: Any) -> Any:
    return jax.lax.platform_dependent(*arrays, cpu=kernel, default=plain)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(layer: Layer, x: jax.Array, weights: jax.Array, bias: Any, other: Any) -> jax.Array:
    def kernel(*arrays: Any) -> jax.Array:
        return _call(layer, [(len(x), weights.shape[-1]), None], *arrays, backward=False)[0]

    return _on_cpu(kernel, layer.plain, x, weights, bias, other)


def _forward(layer: Layer, x: jax.Array, weights: jax.Array, bias: Any, other: Any) -> Any:
    return _apply(layer, x, weights, bias, other), (x, weights, bias, None if other is None else ())


def _backward(layer: Layer, kept: Any, d_y: jax.Array) -> tuple[Any, ...]:
    def kernel(x: jax.Array, weights: jax.Array, d_y: jax.Array) -> Any:
        width = weights.shape[-1]
        shapes = [x.shape, (_blocks(len(x)), weights.size // width + 1, width)]
        d_x, parts = _call(layer, shapes, x, weights.T, None, d_y, backward=True)
        total = sum(parts[1:], parts[0])  # XLA's own sum along a first axis is slow.
        return d_x, total[:-1].reshape(weights.shape), total[-1]

    def plain(x: jax.Array, weights: jax.Array, d_y: jax.Array) -> Any:
        with jax.named_scope("rematted_computation"):  # As `jax.checkpoint` marks what it repeats.
            _, transpose = jax.vjp(lambda x, w: layer.plain(x, w, None, None), x, weights)
        return *transpose(d_y), d_y.sum(0)

    x, weights, bias, other = kept
    d_x, d_weights, d_bias = _on_cpu(kernel, plain, x, weights, d_y)
    return d_x, d_weights, None if bias is None else d_bias, None if other is None else d_y


_apply.defvjp(_forward, _backward)
