"""Finds the compiled kernels and registers them with XLA, or says why it cannot."""

import ctypes
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import devices
from srwm_smt.ops.sharding import vary_like

_TARGETS = "srwm_smt_recurrence", "srwm_smt_images", "srwm_smt_gated", "srwm_smt_rows"
RECURRENCE, IMAGES, GATED, ROWS = _TARGETS
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_PATH = Path(__file__).with_name("libkernels.so")
_REBUILD = (
    "To build it for this jaxlib, install a C++17 compiler and setuptools, then install srwm_smt "
    "again with `pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir`."
)


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The registered library, or the reason that there is none."""
    if not _PATH.exists():
        return f"it was not built when srwm_smt was installed. {_REBUILD}"
    try:
        # Before its backend exists jaxlib only queues a handler, and one that it then rejects
        # takes the whole backend down. Afterwards a rejection is an exception, here.
        jax.devices("cpu")
        library = ctypes.CDLL(str(_PATH))
        for name in _TARGETS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (AttributeError, OSError, RuntimeError) as error:
        return f"it does not load with jaxlib {jaxlib.__version__} ({error}). {_REBUILD}"
    return library


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"Using the slower `scan` or `chunked`, not the CPU kernel: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=8)  # The operator's caller.


def missing(*, warn: bool = False) -> str | None:
    """Why there are no kernels; None if there are. With `warn` that is reported once, on a CPU."""
    library = _load()
    if not isinstance(library, str):
        return None
    if warn and jax.default_backend() == "cpu":
        _warn_once(library)
    return f"is not available: {library.removesuffix('.')}"


def serves(x: jax.Array) -> bool:
    """Whether `x` is for a CPU that has the kernels, and fits their float32."""
    fit = x.size > 0 and x.dtype != jnp.float64
    return fit and devices.target_platform() == "cpu" and not missing()


def instruction_set() -> str:
    """The best that this processor has, and that `SRWM_SMT_MAX_ISA` allows."""
    limit = os.environ.get("SRWM_SMT_MAX_ISA") or INSTRUCTION_SETS[-1]
    if limit not in INSTRUCTION_SETS:
        raise unknown_name("SRWM_SMT_MAX_ISA", limit, INSTRUCTION_SETS)
    library = _load()
    if isinstance(library, str):
        raise InputError(f"The `cpu` implementation {missing()}.")
    best = library.srwm_smt_instruction_set()
    return INSTRUCTION_SETS[min(best, INSTRUCTION_SETS.index(limit))]


def call(target: str, vmap_method: str, shapes: Any, arrays: Any, **attributes: Any) -> list[Any]:
    """A custom call with float32 results. None, as an array or a shape, goes as an empty array."""
    arrays = [jnp.zeros(0, jnp.float32) if x is None else x for x in arrays]
    types = [jax.ShapeDtypeStruct(shape or (0,), jnp.float32) for shape in shapes]
    attributes["instruction_set"] = np.int64(INSTRUCTION_SETS.index(instruction_set()))
    function = jax.ffi.ffi_call(target, types, vmap_method=vmap_method)
    results = vary_like(function(*vary_like(arrays, arrays), **attributes), arrays)
    return [x if shape else None for x, shape in zip(results, shapes, strict=True)]
