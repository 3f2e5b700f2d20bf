"""Each fast implementation against its plain form in float64, gradients included."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.doctor import Check, Row, warn
from srwm_smt.ops import convolution, devices, dispatch, parity, products, selection
from srwm_smt.ops.records import Implementation, Operator
from srwm_smt.ops.verification import BATCH, HEADS, LENGTH, TOLERANCE, parity_errors

# An accelerator's float32 products also round their operands, to TF32 or bfloat16.
_ROUNDED_TOLERANCE = 5e-2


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


def _compared(function: Any, reference: Any, dtype: str, *shapes: tuple[int, ...]) -> Row:
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in shapes]
    is_exact = dtype == "float32" and devices.default_platform() == "cpu"
    limit = TOLERANCE if is_exact else _ROUNDED_TOLERANCE
    return _row(parity.check_parity(function, reference, arguments, tolerance=limit), limit)


def _convolution() -> Row:
    # Not composed: after rounding, the maximum could fall on another pixel.
    def layers(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> Any:
        return convolution.convolve(x, kernel, bias), convolution.overlapping_pool(x)

    # In float64, as the reference, the same layers use XLA's operations.
    return _compared(layers, layers, "float32", (BATCH, 11, 11, 16), (3, 3, 16, 24), (24,))


def _attention(dtype: str) -> Row:
    """At an odd length that reaches cuDNN: causal, and then under a `vmap` over masks."""
    length, size = 79, 64
    masks = np.arange(length) % np.arange(2, 2 + 2 * BATCH).reshape(2, BATCH, 1, 1) != 1

    def fast(*arrays: jax.Array) -> Any:
        q, k, v = (x.astype(dtype) for x in arrays)
        masked = jax.vmap(lambda mask: products.attention(q, k, v, mask, causal=False, fuse=True))
        return products.attention(q, k, v, None, causal=True, fuse=True), masked(masks)

    def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        def attend(visible: Any) -> jax.Array:
            scores = jnp.einsum("bqhd,blhd->bhql", q, k) / size**0.5
            return jnp.einsum("bhql,blhd->bqhd", jax.nn.softmax(scores, where=visible[:, None]), v)

        return attend(np.tri(length, dtype=bool)[None]), jax.vmap(attend)(masks)

    return _compared(fast, plain, dtype, *[(BATCH, length, HEADS, size)] * 3)
