"""Data parallelism: one mesh axis, and reductions over the whole batch.

The reductions also work outside the training step, where the batch is not split.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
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
    return jax.jit(
        jax.shard_map(
            lambda params, batch: jax.lax.psum(function(params, batch), AXIS),
            mesh=data_mesh(),
            in_specs=(PartitionSpec(), PartitionSpec(AXIS)),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
    )


def _is_split() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def batch_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of `values` where `mask` (same shape) holds, on all devices; 0 if nowhere."""
    total, count = jnp.where(mask, values, 0).sum(), mask.sum()
    if _is_split():
        total, count = jax.lax.psum((total, count), AXIS)
    return total / jnp.maximum(count, 1)


def whole_batch(x: jax.Array) -> jax.Array:
    """This device's [B / devices, ...] → [B, ...]."""
    return jax.lax.all_gather(x, AXIS, tiled=True) if _is_split() else x


def device_key(key: jax.Array) -> jax.Array:
    """A key that differs between devices, for noise on each example."""
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS)) if _is_split() else key
