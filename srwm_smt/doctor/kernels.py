"""Each fast implementation against its plain form in float64, gradients included."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from srwm_smt.doctor import Check, Row, warn
from srwm_smt.ops import convolution, devices, dispatch, parity, selection
from srwm_smt.ops.records import Implementation, Operator
from srwm_smt.ops.verification import (
    BATCH,
    HEADS,
    LENGTH,
    ROUNDED_TOLERANCE,
    TOLERANCE,
    attention_errors,
    parity_errors,
)


def checks() -> dict[str, Check]:
    found: dict[str, Check] = {}
    for name, operator in selection.OPERATORS.items():
        _, *fast = selection.implementations(operator, devices.default_platform()).values()
        cases = {f"{name}, {label}": case for label, case in operator.doctor_cases.items()}
        for label, case in {name: (LENGTH, 16, {}), **cases}.items():
            for x in fast:
                found[f"{label} ({x.name})"] = functools.partial(_operator, operator, x, *case)
    found["convolution and pooling"] = _convolution
    for dtype in ("float32", "bfloat16"):
        found[f"attention in {dtype}"] = functools.partial(_attention, dtype)
    return found


def _row(errors: dict[str, float], limit: float) -> Row:
    error = max(errors.values())
    return {"detail": f"Relative error {error:.0e}, of {limit:.0e} allowed.", "error": error}


def _operator(
    operator: Operator, implementation: Implementation, length: int, d: int, options: Any
) -> Row:
    sizes = parity.axis_sizes(operator, BATCH, length, HEADS, d)
    options = {**operator.options, **options}
    call = dispatch.describe(operator, *parity.draw(operator, sizes, options), **options)
    call = replace(call, implementation=implementation.name, resets=implementation.resets)
    if reason := selection.unsupported(implementation, call):
        warn(f"The `{implementation.name}` implementation {reason}.")
        return {"detail": "Not run; training falls back to plain JAX."}
    return _row(parity_errors(call, implementation.name), TOLERANCE)


def _limit(dtype: str) -> float:
    is_exact = dtype == "float32" and devices.default_platform() == "cpu"
    return TOLERANCE if is_exact else ROUNDED_TOLERANCE


def _convolution() -> Row:
    # Not composed: after rounding, the maximum could fall on another pixel.
    def layers(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> Any:
        return convolution.convolve(x, kernel, bias), convolution.overlapping_pool(x)

    # In float64, as the reference, the same layers use XLA's operations.
    rng, limit = np.random.default_rng(0), _limit("float32")
    shapes = (BATCH, 11, 11, 16), (3, 3, 16, 24), (24,)
    arguments = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return _row(parity.check_parity(layers, layers, arguments, tolerance=limit), limit)


def _attention(dtype: str) -> Row:
    return _row(attention_errors(dtype, 64, _limit(dtype)), _limit(dtype))
