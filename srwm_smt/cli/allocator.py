"""Tunes the C allocator for XLA on a CPU."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Tells glibc to reuse large blocks, so that a step does not fault its scratch space in anew.

    It does nothing with another C library, if the user has set any MALLOC_ variable, or where JAX
    may take an accelerator, whose many host threads would queue for the one arena.
    """
    if _may_use_accelerator():
        return
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # Never. The largest count, 2 GB, is less than some steps need.
    mallopt(_M_ARENA_MAX, 1)  # Other arenas map their large blocks whatever the settings.


def _may_use_accelerator() -> bool:
    """Without asking JAX: the threads that it starts would get arenas of their own."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] != "cpu"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return bool(plugins or importlib.util.find_spec("libtpu"))
