"""Refuses what cannot fit in a device's memory, and names the config fields to lower."""

import contextlib
import math
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt.errors import InputError, summary

Module = TypeVar("Module", bound=nnx.Module)

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def capacity() -> float:
    """The bytes that one device may use. The devices of a CPU all draw on that one amount."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
            limits.append(int(Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)


def size(tree: Any) -> int:
    """The bytes that one device holds of a pytree of arrays or their shapes."""

    def of(x: Any) -> int:
        is_placed = getattr(x, "sharding", None) is not None
        return math.prod(x.sharding.shard_shape(x.shape) if is_placed else x.shape)

    return sum(of(x) * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def check(what: str, needed: int, config: ConfigDict, fields: Sequence[str]) -> None:
    """Raises if `what` needs more bytes than `capacity`. `fields` are those that it grows with."""
    if needed > (available := capacity()):
        kind = jax.local_devices()[0].device_kind.replace("cpu", "CPU")
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, and the {kind} has "
            f"{available / 1e9:,.1f} GB. {_advice(config, fields)}"
        )


def built(make: Callable[[], Module], config: ConfigDict, fields: Sequence[str]) -> Module:
    """`make()`, once its shapes show that the parameters fit."""
    # A user's module may read its own random numbers, and then has no shapes without them.
    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        check("The model", size(jax.eval_shape(lambda: nnx.state(make()))), config, fields)
    return make()


@contextlib.contextmanager
def explained(config: ConfigDict, fields: Sequence[str]) -> Iterator[None]:
    """Turns an allocation that fails, on the host or on a device, into a user's error."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            advice = _advice(config, fields)
            raise InputError(f"The run is out of memory ({summary(error)}). {advice}") from error
        raise


def _advice(config: ConfigDict, fields: Sequence[str]) -> str:
    values = [f"{name} ({config[name]})" for name in fields if config[name] > 1]
    return f"Lower one of {', '.join(values)}."
