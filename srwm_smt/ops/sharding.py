"""Helpers for code under `shard_map` or `vmap`: which axes vary, and where its batch lies."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")

BATCH_AXIS = "data"


def batch_is_split() -> bool:
    """Whether this is traced inside a `shard_map` over `BATCH_AXIS`."""
    return BATCH_AXIS in jax.sharding.get_abstract_mesh().manual_axes


def first_example(count: int) -> Any:
    """Where this device's `count` examples start in the whole batch."""
    return count * jax.lax.axis_index(BATCH_AXIS) if batch_is_split() else 0


def _varying_axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def vary_like(tree: Tree, others: Any) -> Tree:
    """Marks the leaves of `tree` as varying over every mesh axis that any of `others` does.

    A scan's carry and a kernel's cotangents must keep their type, and this is part of it.
    Outside `shard_map` it does nothing.
    """
    axes = frozenset[str]().union(*map(_varying_axes, jax.tree.leaves(others)))

    def vary(x: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def struct_like(shape: tuple[int, ...], x: jax.Array) -> jax.ShapeDtypeStruct:
    """A kernel's float32 result, varying over the mesh axes that `x` does."""
    return jax.ShapeDtypeStruct(shape, "float32", manual_axis_type=jax.typeof(x).manual_axis_type)


def folding_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of arrays [B, ...], so that a `vmap` over N is one call on [N·B, ...]."""
    folding = jax.custom_batching.custom_vmap(function)

    @folding.def_vmap
    def rule(count: int, batched: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def fold(x: jax.Array, is_batched: bool) -> jax.Array:
            return jax.lax.collapse(x if is_batched else jax.lax.broadcast(x, (count,)), 0, 2)

        results = folding(*jax.tree.map(fold, list(arrays), batched))
        results = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folding


def on_every_shard(function: Callable[[Any], Tree], arguments: Any) -> Tree:
    """`function(arguments)`, with each device computing the results of all and keeping its own.

    This is for Pallas's interpreters, which fail on arrays that vary over a mesh.
    """
    axes = tuple(sorted(_varying_axes(jax.tree.leaves(arguments)[0])))
    if not axes:
        return function(arguments)
    own = jax.lax.axis_index(axes)

    def gather(x: jax.Array) -> jax.Array:
        shards = jnp.zeros((jax.lax.axis_size(axes), *x.shape), x.dtype)
        return jax.lax.psum(shards.at[own].set(x), axes)

    return jax.tree.map(lambda x: x[own], jax.vmap(function)(jax.tree.map(gather, arguments)))


def batch_axis() -> str | None:
    """The `axis_name` over which the trainer's devices split a batch; None outside its step."""
    return BATCH_AXIS if batch_is_split() else None


def masked_mean(values: jax.Array, mask: Any = None, axis_name: str | None = None) -> jax.Array:
    """The mean of `values` where `mask` holds, over all devices; 0 if it holds nowhere."""
    mask = jnp.broadcast_to(True if mask is None else mask, values.shape)
    total, count = jax.lax.psum((jnp.where(mask, values, 0).sum(), mask.sum()), axis_name or ())
    return total / jnp.maximum(count, 1)


def batch_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """`masked_mean` over the trainer's devices."""
    return masked_mean(values, mask, batch_axis())


def total(tree: Any) -> Any:
    """The sum of each device's pytree."""
    return jax.lax.psum(tree, BATCH_AXIS) if batch_is_split() else tree


def whole_batch(x: jax.Array) -> jax.Array:
    """This device's [B / devices, ...] → [B, ...]."""
    return jax.lax.all_gather(x, BATCH_AXIS, tiled=True) if batch_is_split() else x


def own_draw(draw: Callable[..., jax.Array], key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """This device's rows `shape` of `draw(key, shape=…)` for the whole batch."""
    count = shape[0] * (jax.lax.axis_size(BATCH_AXIS) if batch_is_split() else 1)
    drawn = draw(key, shape=(count, *shape[1:]))
    return jax.lax.dynamic_slice_in_dim(drawn, first_example(shape[0]), shape[0])
