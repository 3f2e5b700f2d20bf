"""Tunes the C allocator for XLA on a CPU."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_ARENA_BYTES = 64 << 20


def keep_freed_memory(*, one_arena: bool = True) -> None:
    """Makes glibc reuse large blocks, which saves page faults in every step on a CPU.

    Call it before JAX's first computation, as the commands do. It does nothing with another
    C library, if any MALLOC_ variable is set, or where JAX may use an accelerator.

    Args:
        one_arena: also reuses blocks over 64 MB, but threads then contend for one heap. Pass
            False if the CPU is split into several JAX devices.
    """
    is_chosen = any(name.startswith("MALLOC_") for name in os.environ)
    if is_chosen or platform.libc_ver()[0] != "glibc" or _may_use_accelerator():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # Never. The largest count, 2 GB, is less than some steps need.
    if one_arena:
        mallopt(_M_ARENA_MAX, 1)
    else:
        mallopt(_M_TOP_PAD, _ARENA_BYTES)  # Or an arena gives back a heap that falls empty.


def release_freed_memory() -> None:
    """Gives freed pages back once. No step would reuse those of the compiler's threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _may_use_accelerator() -> bool:
    """Without asking JAX: the threads that it starts would get arenas of their own."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] != "cpu"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return bool(plugins or importlib.util.find_spec("libtpu"))
