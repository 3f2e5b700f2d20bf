"""Sets the process up for training on a CPU.

SMT's operations are too small for one device to spread them over the cores, so the CPU is split
into several JAX devices, which share each batch. The vision nets fill the cores as they are.
"""

import contextlib
import math
import os
from collections.abc import Iterable

import jax
from ml_collections import ConfigDict

from srwm_smt.allocator import keep_freed_memory
from srwm_smt.config import flatten
from srwm_smt.runs import methods

# Each device holds its own copy of the parameters and of the optimiser's state.
_MOST_DEVICES = 8


def device_count(configs: Iterable[ConfigDict | dict], cores: int) -> int:
    """The most devices, up to one a core, that divide every micro-batch of these configs."""
    resolved = [methods.completed(config) for config in configs]
    if any(config.experiment != "smt" for config in resolved):
        return 1
    # A wrong name or size is for `train` to refuse.
    phases = [
        x[name]
        for x in resolved
        for name in methods.phase_names(x)
        if f"{name}.accumulate" in flatten(x)
    ]
    common = math.gcd(*(phase.batch_size // max(phase.accumulate, 1) for phase in phases))
    return max(n for n in range(1, min(cores, _MOST_DEVICES) + 1) if common % n == 0)


def use_all(configs: Iterable[ConfigDict | dict]) -> None:
    """Tunes the allocator, and splits the CPU unless the user chose a count or JAX has started."""
    is_chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = device_count(configs, cores or 1)
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)
    keep_freed_memory(one_arena=jax.config.values["jax_num_cpu_devices"] < 2)
