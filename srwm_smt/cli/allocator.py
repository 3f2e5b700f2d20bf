"""Tunes the C allocator for XLA on a CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Tells glibc to reuse large blocks, so that a step does not fault its scratch space in anew.

    It does nothing with another C library, or if the user has set any MALLOC_ variable.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # Never. The largest count, 2 GB, is less than some steps need.
    mallopt(_M_ARENA_MAX, 1)  # Other arenas map their large blocks whatever the settings.
