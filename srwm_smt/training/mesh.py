"""Data parallelism: one mesh axis, and reductions over the whole batch.

The reductions also work outside the training step, where the batch is not split.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "data"


def data_mesh() -> Mesh:
    """All devices along one axis."""
    return jax.make_mesh((jax.device_count(),), (AXIS,), axis_types=(AxisType.Auto,))


def replicated() -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(data_mesh(), PartitionSpec())


def on_one_device(tree: Any) -> Any:
    """A copy for work that is not data-parallel: XLA cannot split a TPU kernel among devices."""
    return jax.device_put(tree, jax.local_devices()[0])


def shard_batch(batch: Any) -> Any:
    """Splits a pytree of [B, ...] among the devices."""
    return jax.device_put(batch, NamedSharding(data_mesh(), PartitionSpec(AXIS)))


def summed(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Jits (params, batch) → sums over the batch, with each device summing its own share."""
    return _over_devices(lambda params, batch: total(function(params, batch)), PartitionSpec())


def mapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Jits (params, batch) → a pytree of [B, ...], with each device taking its own share."""
    return _over_devices(function, PartitionSpec(AXIS))


def in_batches(function: Callable[[np.ndarray], Any], count: int, batch_size: int) -> Any:
    """Joins `function(rows)` over the rows 0 to `count`, into a pytree of NumPy [count, ...].

    Every call has one shape, which the devices can share: the last row fills the last batch.
    """
    batch_size += -batch_size % jax.device_count()
    parts: list[Any] = []
    for start in range(0, count, batch_size):
        running = function(np.minimum(np.arange(start, start + batch_size), count - 1))
        parts[-1:] = [*jax.device_get(parts[-1:]), running]  # The device is one batch ahead.
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def _over_devices(function: Callable[..., Any], out: PartitionSpec) -> Callable[..., Any]:
    specs = (PartitionSpec(), PartitionSpec(AXIS))
    return jax.jit(
        jax.shard_map(function, mesh=data_mesh(), in_specs=specs, out_specs=out, check_vma=False)
    )


def _is_split() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def total(tree: Any) -> Any:
    """The sum of each device's pytree."""
    return jax.lax.psum(tree, AXIS) if _is_split() else tree


def batch_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of `values` where `mask` (same shape) holds, on all devices; 0 if nowhere."""
    summed, count = total((jnp.where(mask, values, 0).sum(), mask.sum()))
    return summed / jnp.maximum(count, 1)


def whole_batch(x: jax.Array) -> jax.Array:
    """This device's [B / devices, ...] → [B, ...]."""
    return jax.lax.all_gather(x, AXIS, tiled=True) if _is_split() else x


def device_key(key: jax.Array) -> jax.Array:
    """A key that differs between devices, for noise on each example."""
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS)) if _is_split() else key
