"""Traces and compiles all that a run will compute, so that a run that starts can finish."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from srwm_smt.training import costs, memory


class Program(NamedTuple):
    """One jitted function that a run calls.

    Attributes:
        title: starts a sentence about it, such as "The evaluation".
        fields: the config fields with which its memory grows.
        traced: compiling this fills the cache that the function's own calls use.
        arguments: the arrays or shapes that it was traced on.
    """

    title: str
    fields: Sequence[str]
    traced: jax.stages.Traced
    arguments: Any


def trace(title: str, fields: Sequence[str], jitted: Any, *args: Any, **options: Any) -> Program:
    """The `Program` of `jitted(*args, **options)`."""
    return Program(title, fields, jitted.trace(*args, **options), args)


def check_shapes(program: Program, config: ConfigDict) -> None:
    """Refuses at once what plainly cannot fit. A compiler could take minutes to find out."""
    least = max(memory.size(program.arguments), costs.largest_result(program.traced.jaxpr))
    memory.check(program.title, least * _copies(program), config, program.fields)


def compile_all(programs: Sequence[Program], config: ConfigDict) -> None:
    """Compiles each, and refuses one that by the compiler's count does not fit."""
    # A GPU's compiler times its kernels, which a second one would disturb.
    workers = None if jax.default_backend() == "cpu" else 1
    pool = ThreadPoolExecutor(workers, thread_name_prefix="compile")
    try:
        jobs = [pool.submit(program.traced.lower().compile) for program in programs]
        for program, job in zip(programs, jobs, strict=True):
            with memory.explained(config, program.fields):
                use = job.result().memory_analysis()
            if use is not None:
                needed = use.argument_size_in_bytes + use.temp_size_in_bytes
                needed += use.output_size_in_bytes - use.alias_size_in_bytes
                memory.check(program.title, needed * _copies(program), config, program.fields)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _copies(program: Program) -> int:
    """How many of the program's devices draw on one memory."""
    devices = jax.tree.leaves(program.arguments)[0].sharding.num_devices
    return min(devices, jax.local_device_count()) if jax.default_backend() == "cpu" else 1
