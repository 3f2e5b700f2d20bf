"""Tests the kernels that a model will use on this machine's own device, before it trains."""

import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from srwm_smt.errors import InputError, summary
from srwm_smt.ops import dispatch, parity, selection
from srwm_smt.ops.records import Call

BATCH, HEADS = 3, 3
LENGTH = 70  # Every kernel saves its state at least once in this many steps.
TOLERANCE = 1e-3


def verify_kernels(function: Callable[..., Any], *arguments: Any) -> None:
    """Checks against `scan` each implementation that `function(*arguments)` would run.

    One that does not compile or does not match is a warning, and `auto` avoids it for the rest
    of the process. One that was asked for by name is an error. The lead host prints each
    operator's implementation to standard error, with the reason if `auto` fell back to it.
    """
    calls = dispatch.calls_in(function, *arguments)
    # Training runs under `shard_map`, so a kernel sees one device.
    calls = [replace(x, devices=x.devices._replace(split=False)) for x in calls]
    for call in calls:
        _verify(call)
    if jax.process_index() == 0:
        for line in dict.fromkeys(map(_described, calls)):
            print(line, file=sys.stderr)


def parity_errors(call: Call, implementation: str) -> dict[str, float]:
    """`check_parity` of an implementation against `scan`, on a small random case like `call`."""
    sizes = {**call.sizes, "B": BATCH, "H": HEADS, "T": min(call.sizes["T"], LENGTH)}
    sparse = parity.sparse_resets(BATCH, sizes["T"])
    flags: dict[str, Any] = {"reset": sparse} if call.resets else {}
    flags |= {"mask": ~np.roll(sparse, 2, axis=1)} if call.masks else {}
    function = functools.partial(dispatch.apply, call.operator, **flags, **call.options)
    return parity.check_parity(
        functools.partial(function, implementation=implementation, interpret=call.interpret),
        functools.partial(function, implementation="scan"),
        parity.draw(call.operator, sizes, call.options),
        tolerance=TOLERANCE,
    )


def _described(call: Call) -> str:
    (name, reason), operator = selection.choose(call), call.operator
    if call.implementation == "auto" and not selection.implementations(operator)[name].platform:
        return f"Kernel: ops.{operator.name} falls back to plain JAX (`{name}`). {reason}"
    return f"Kernel: ops.{operator.name} uses `{name}`."


def _verify(call: Call) -> None:
    while (name := selection.choose(call).implementation) != "scan":
        try:
            parity_errors(call, name)
            return
        except Exception as error:  # Each compiler raises its own kind.
            fault = f"failed its check against `scan` on this machine ({summary(error)})"
        if call.implementation != "auto":
            raise InputError(f"The `{name}` implementation {fault}.")
        selection.failed[call.operator, name] = fault
        jax.clear_caches()  # Cached traces still hold the kernel.
        instead = selection.choose(call).implementation
        message = f"ops.{call.operator.name} falls back to `{instead}`: `{name}` {fault}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
