"""Data parallelism: one mesh axis over all hosts' devices, and how arrays are laid out on it."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from srwm_smt.ops import sharding

AXIS = sharding.BATCH_AXIS


def data_mesh() -> Mesh:
    """All devices along one axis, slice after slice. To JAX, each GPU node is a slice too."""
    return _mesh_of(tuple(jax.devices()))


@functools.lru_cache(maxsize=1)
def _mesh_of(devices: tuple[Any, ...]) -> Mesh:
    slices = collections.defaultdict(list)
    for device in devices:
        slices[getattr(device, "slice_index", 0)].append(device)
    # `make_mesh` orders one slice by its links, and refuses several. Unlike
    # `create_hybrid_device_mesh`, this also takes slices of unequal sizes.
    ordered = [jax.make_mesh((len(x),), (AXIS,), devices=x) for _, x in sorted(slices.items())]
    return Mesh(np.concatenate([x.devices for x in ordered]), (AXIS,), axis_types=(AxisType.Auto,))


def replicated() -> NamedSharding:
    """The sharding with a full copy on every device."""
    return NamedSharding(data_mesh(), PartitionSpec())


def laid_out(tree: Any, *, split: bool, devices: Mesh | None = None) -> Any:
    """The shapes of `tree`, with shardings.

    With `split`, each array is sharded along its longest axis that the device count divides.
    """
    devices = devices or data_mesh()

    def shape_of(x: Any) -> jax.ShapeDtypeStruct:
        fitting = [i for i, size in enumerate(x.shape) if split and size % devices.size == 0]
        before = [None] * max(fitting, key=x.shape.__getitem__, default=0)
        spec = PartitionSpec(*before, AXIS) if fitting else PartitionSpec()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(devices, spec))

    return jax.tree.map(shape_of, tree)


def whole(tree: Any) -> Any:
    """With every sharded array gathered onto every device. All hosts must take part in that."""
    return jax.tree.map(
        lambda x: x if x.is_fully_replicated else jax.device_put(x, replicated()), tree
    )


def on_one_device(tree: Any, device: Any = None) -> Any:
    """For work that is not data-parallel: XLA cannot shard a TPU kernel among devices."""
    local = jax.tree.map(lambda x: x.addressable_data(0), whole(tree))
    return jax.device_put(local, device or jax.local_devices()[0])


def on_all_devices(key: jax.Array) -> jax.Array:
    """Replicates a key that has the same value on every host."""
    return jax.jit(jax.random.clone, out_shardings=replicated())(key)


def shapes_on_one_device(tree: Any) -> Any:
    """The shapes and shardings of what `on_one_device` gives."""
    place = SingleDeviceSharding(jax.local_devices()[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), tree)


def batch_shapes(example: Any, batch_size: int, devices: Mesh | None = None) -> Any:
    """The shapes and shardings of what `shard_batch` gives, from any number of example rows."""
    rows = NamedSharding(devices or data_mesh(), PartitionSpec(AXIS))

    def shape_of(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), dtype, sharding=rows)

    return jax.tree.map(shape_of, example)


def rounded_up(batch_size: int) -> int:
    """The next multiple of the device count."""
    return batch_size + -batch_size % jax.device_count()


def own_rows(batch_size: int) -> Any:
    """An index of the rows of a batch that this host's devices take."""
    if jax.process_count() == 1:
        return slice(None)
    is_own = [device.process_index == jax.process_index() for device in data_mesh().devices.flat]
    return np.flatnonzero(np.repeat(is_own, batch_size // len(is_own)))


def own_shard(batch: Any) -> Any:
    """A pytree of [B, ...] → its `own_rows`."""
    return jax.tree.map(lambda x: x[own_rows(len(x))], batch)


def shard_batch(shard: Any) -> Any:
    """This host's rows of a batch → the pytree of [B, ...], sharded over all devices."""
    rows = NamedSharding(data_mesh(), PartitionSpec(AXIS))
    if jax.process_count() == 1:
        return jax.device_put(shard, rows)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(rows, x), shard)


def per_device(
    function: Callable[[Any, Any], Any], out: PartitionSpec, devices: Mesh | None = None
) -> Callable[[Any, Any], Any]:
    """Maps `function(replicated arguments, a shard of the batch)` over the devices.

    It is unchecked, so that a user's model needs no annotations of what varies between devices.
    """
    on, specs = devices or data_mesh(), (PartitionSpec(), PartitionSpec(AXIS))
    return jax.shard_map(function, mesh=on, in_specs=specs, out_specs=out, check_vma=False)


def summed(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Jits (params, batch) → sums over the batch, with each device summing its own shard."""
    total = per_device(lambda *both: sharding.total(function(*both)), PartitionSpec())
    return jax.jit(total, out_shardings=replicated())


def mapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Jits (params, batch) → a replicated pytree of [B, ...]; each device computes its shard."""
    return jax.jit(per_device(function, PartitionSpec(AXIS)), out_shardings=replicated())


def in_batches(function: Callable[[np.ndarray], Any], count: int, batch_size: int) -> Any:
    """Joins `function(rows)` over the rows 0 to `count`, into a pytree of NumPy [count, ...].

    Every call has one batch size, which the device count divides. The last row pads the last batch.
    """
    batch_size = rounded_up(batch_size)
    parts: list[Any] = []
    for start in range(0, count, batch_size):
        running = function(np.minimum(np.arange(start, start + batch_size), count - 1))
        parts[-1:] = [*jax.device_get(parts[-1:]), running]  # The device is one batch ahead.
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)
