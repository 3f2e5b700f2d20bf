"""Measures functions that compute the same thing."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from srwm_smt.errors import InputError, summary
from srwm_smt.ops import parity

Row = dict[str, Any]

# A quick call is repeated for this long in each round, so that it is timed warm.
_LEAST_SECONDS = 0.05


def compare(
    functions: Mapping[str, parity.Function], arguments: Sequence[Any], *, rounds: int = 5
) -> list[Row]:
    """Times each function on the default device, and finds its memory and its error.

    Args:
        functions: by name, each from `arguments` to a pytree of float arrays. The first is the
            baseline for speed, and in float64 the reference for error.
        arguments: float arrays; bind anything else beforehand.
        rounds: how often to time each. They are interleaved, so all see the same load.

    Returns:
        A row for each function, with its name as "implementation". Times are medians, and all
        but "forward_ms" describe the forward and backward passes together: "total_ms", "ratio"
        (the baseline's time over this one's), "peak_mb", "working_mb" (the peak less arguments
        and results) and "error" (the largest that `check_parity` would find). A function after
        the first that cannot be traced, compiled or run has a "failure" instead.
    """
    if not functions or rounds < 1:
        raise InputError(f"Need 1 or more functions and rounds; got {len(functions)} and {rounds}.")
    baseline, reference = next(iter(functions.items()))
    shapes = parity.result_shapes(reference, arguments)
    for function in functions.values():
        try:
            found = parity.result_shapes(function, arguments)
        except Exception:  # It fails again below, and gets its row there.
            continue
        parity.check_shapes(found, shapes)
    cotangents = parity.random_cotangents(reference, arguments)
    expected = parity.in_float64(reference, cotangents, arguments)
    cotangents, arguments = jax.device_put((cotangents, arguments))

    rows: dict[str, Row] = {}
    calls = {}
    for name, function in functions.items():
        try:
            forward = jax.jit(function).lower(*arguments).compile()
            both = parity.both_passes(function).lower(cotangents, *arguments).compile()
            error = max(parity.errors(both(cotangents, *arguments), expected).values())
        except Exception as failure:  # One broken kernel must not lose the others' results.
            if name == baseline:
                raise
            rows[name] = {"failure": summary(failure)}
            continue
        rows[name] = memory(both) | {"error": error}
        calls[name, "forward_ms"] = forward, arguments
        calls[name, "total_ms"] = both, (cotangents, *arguments)

    for (name, column), milliseconds in median_ms(calls, rounds).items():
        rows[name][column] = milliseconds
    for row in rows.values():
        if "total_ms" in row:
            row["ratio"] = rows[baseline]["total_ms"] / row["total_ms"]
    return [{"implementation": name} | row for name, row in rows.items()]


def median_ms(calls: Mapping[Any, tuple[Any, Sequence[Any]]], rounds: int) -> dict[Any, float]:
    """The time of each pair of a function and its arguments, over interleaved rounds."""
    times: dict[Any, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            times[key] += _seconds(*call)
    return {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}


def memory(compiled: Any) -> Row:
    """XLA's own account of the device memory that a compiled function needs."""
    sizes = compiled.memory_analysis()
    working = sizes.temp_size_in_bytes
    peak = working + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    return {"peak_mb": peak / 1e6, "working_mb": working / 1e6}


def _seconds(function: parity.Function, arguments: Sequence[Any]) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < _LEAST_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - start)
    return seconds
