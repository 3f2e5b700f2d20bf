"""Tries the kernels that a model will use on this machine's own device, before it trains."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax

from srwm_smt.errors import InputError, summary
from srwm_smt.ops import api, devices, parity, selection

_BATCH, _HEADS = 3, 3
_MOST_STEPS = 70  # Past a snapshot, in every kernel.
_TOLERANCE = 1e-3


def verify_kernels(function: Callable[..., Any], *arguments: Any) -> None:
    """Checks against `scan` each kernel that `function(*arguments)` would run, and names it.

    A kernel that does not compile or does not match is a warning, and `auto` avoids it for the
    rest of the process. One that was asked for by name is an error. The lead host prints each
    operator's implementation to standard error, with the reason if `auto` fell back to it.
    """
    with selection.recording() as problems:
        # Wrapped, since a trace that JAX has cached would record nothing.
        jax.eval_shape(lambda *xs: function(*xs), *arguments)
    # Training runs under `shard_map`, so a kernel sees one device.
    problems = [x._replace(devices=x.devices._replace(split=False)) for x in problems]
    for problem in problems:
        _verify(problem)
    if jax.process_index() == 0:
        for line in dict.fromkeys(map(_described, problems)):
            print(line, file=sys.stderr)


def _described(problem: selection.Problem) -> str:
    name, reason = selection.choose(problem, devices.default_platform())
    if problem.asked == "auto" and name not in selection.KERNELS.values():
        return f"Kernel: ops.{problem.operator} falls back to plain JAX (`{name}`). {reason}"
    return f"Kernel: ops.{problem.operator} uses `{name}`."


def _verify(problem: selection.Problem) -> None:
    name = selection.choose(problem, devices.default_platform()).implementation
    if name not in selection.KERNELS.values() or not (fault := _fault(name, problem)):
        return
    fault = f"failed its check against `scan` on this machine ({fault})"
    if problem.asked != "auto":
        raise InputError(f"The `{name}` implementation {fault}.")
    selection.failed[problem.operator, name] = fault
    jax.clear_caches()  # Their traces hold the kernel.
    instead = selection.choose(problem, devices.default_platform()).implementation
    message = f"ops.{problem.operator} falls back to `{instead}`: `{name}` {fault}."
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _fault(implementation: str, problem: selection.Problem) -> str | None:
    options, length = dict(problem.options), min(problem.length, _MOST_STEPS)
    sizes = {"d_out": problem.d_out, "gates": options.get("gates", 4)}
    arguments = parity.random_inputs(problem.operator, _BATCH, length, _HEADS, problem.d, **sizes)
    if problem.resets:
        options["reset"] = parity.sparse_resets(_BATCH, length)
    operator = functools.partial(getattr(api, problem.operator), **options)
    kernel = functools.partial(operator, implementation=implementation, interpret=problem.interpret)
    scan = functools.partial(operator, implementation="scan")
    try:
        parity.check_parity(kernel, scan, arguments, tolerance=_TOLERANCE)
    except Exception as error:  # Each compiler raises its own kind.
        return summary(error)
    return None
