"""The Pallas back ends as implementations of an operator, and the calls that each supports."""

import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax

from srwm_smt.ops.records import Call, Implementation

_LEAST_CAPABILITY = 8.0
_FIRST_MOSAIC_JAX = (0, 11)
# In the order that `auto` tries them.
_BACKENDS = {
    "pallas_mosaic": ("mosaic", "cuda"),
    "pallas_gpu": ("triton", "cuda"),
    "pallas_tpu": ("tpu", "tpu"),
}


def implementations(function: Callable[..., Any], **largest: int) -> Iterator[Implementation]:
    """Those of (a back end, *an operator's arguments) → its results, up to these sizes of axes."""
    for name, (backend, platform) in _BACKENDS.items():
        yield Implementation(
            name,
            functools.partial(_run, function, backend),
            platform=platform,
            unsupported=functools.partial(_unsupported, backend, platform, largest),
            avoid=_unknown_gpu if platform == "cuda" else None,
            resets=True,
            masks=True,
            interpret=True,
        )


def _backend(name: str) -> ModuleType:
    # On demand, so that a JAX without one back end still has the others.
    return importlib.import_module(f"{__package__}.{name}")


def _run(function: Callable[..., Any], backend: str, *arrays: Any, **options: Any) -> Any:
    return function(_backend(backend), *arrays, **options)


def _unsupported(backend: str, platform: str, largest: dict[str, int], call: Call) -> str | None:
    if call.dtype != "float32":
        return f"computes in float32; for {call.dtype} use `scan`"
    for axis, limit in largest.items():
        if call.sizes[axis] > limit:
            return f"supports {axis} up to {limit}; got {call.sizes[axis]}"
    if platform == "cuda" and not call.interpret:
        capability = call.devices.capability or _LEAST_CAPABILITY
        if capability < _LEAST_CAPABILITY:
            return f"needs compute capability {_LEAST_CAPABILITY}, and this GPU has {capability}"
        if backend == "mosaic" and jax.__version_info__ < _FIRST_MOSAIC_JAX:
            return f"needs JAX 0.11 or later, and this is {jax.__version__}"
    try:
        _backend(backend)
    except ImportError as error:
        return f"is not available with JAX {jax.__version__}: {error}"
    return None


def _unknown_gpu(call: Call) -> str | None:
    reason = "needs an NVIDIA GPU of a known kind, from the abstract mesh or the local device"
    return None if call.devices.capability else reason
