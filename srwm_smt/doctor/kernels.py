"""Each fast implementation against its plain form in float64, gradients included."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt import ops
from srwm_smt.doctor import Check, Row
from srwm_smt.errors import InputError
from srwm_smt.ops import convolution, devices, parity, products, selection
from srwm_smt.ops.pallas import operators as pallas

_BATCH, _HEADS = 3, 3
_TOLERANCE = 1e-3
# An accelerator's float32 products also round their operands, to TF32 or bfloat16.
_ROUNDED_TOLERANCE = 5e-2
# The operator, its steps, head size and options. Seventy steps pass a snapshot in every kernel.
_CASES: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "srwm": ("srwm", 70, 16, {}),
    "srwm, one step": ("srwm", 1, 16, {}),
    "srwm, bounded": ("srwm", 70, 16, {"radius": 16.0}),
    "srwm, d = 64": ("srwm", 70, 64, {}),
    "delta_rule": ("delta_rule", 70, 16, {}),
    "delta_rule, d = 128": ("delta_rule", 70, 128, {}),
}


def checks() -> dict[str, Check]:
    platform = devices.default_platform()
    found: dict[str, Check] = {}
    if kernel := selection.KERNELS.get(platform):
        for name, case in _CASES.items():
            found[f"{name} ({kernel})"] = functools.partial(_operator, kernel, *case)
    found["delta_rule (chunked)"] = functools.partial(_operator, "chunked", *_CASES["delta_rule"])
    found["convolution and pooling"] = _convolution
    for dtype in ("float32", "bfloat16"):
        found[f"attention in {dtype}"] = functools.partial(_attention, dtype)
    return found


def _compared(
    function: parity.Function, reference: parity.Function, arguments: Sequence[Any], limit: float
) -> Row:
    error = max(parity.check_parity(function, reference, arguments, tolerance=limit).values())
    return {"detail": f"Relative error {error:.0e}, of {limit:.0e} allowed.", "error": error}


def _operator(implementation: str, name: str, length: int, d: int, options: dict[str, Any]) -> Row:
    arguments = parity.random_inputs(name, _BATCH, length, _HEADS, d)
    reset = parity.sparse_resets(_BATCH, length)
    operator = functools.partial(getattr(ops, name), reset=reset, **options)
    if reason := _unavailable(getattr(ops, name), arguments, implementation):
        warnings.warn(reason, RuntimeWarning, stacklevel=1)
        return {"detail": "Not run, and training takes plain JAX."}
    kernel, scan = (functools.partial(operator, implementation=x) for x in (implementation, "scan"))
    return _compared(kernel, scan, arguments, _TOLERANCE)


def _unavailable(operator: parity.Function, arguments: Sequence[Any], name: str) -> str | None:
    if name.startswith("pallas") and (reason := pallas.missing(name)):
        return f"The `{name}` implementation {reason}."
    try:
        ops.explain(operator, *arguments, implementation=name)
    except InputError as error:
        return str(error)
    return None


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _limit(dtype: str) -> float:
    is_exact = dtype == "float32" and devices.default_platform() == "cpu"
    return _TOLERANCE if is_exact else _ROUNDED_TOLERANCE


def _convolution() -> Row:
    # Side by side: a maximum of rounded values could fall on another pixel.
    def layers(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> Any:
        return convolution.convolve(x, kernel, bias), convolution.overlapping_pool(x)

    arguments = _normal((_BATCH, 11, 11, 16), (3, 3, 16, 24), (24,))
    return _compared(layers, layers, arguments, _limit("float32"))  # float64 takes XLA's own.


def _attention(dtype: str) -> Row:
    """At an odd length that reaches cuDNN: causal, and then under a `vmap` over masks."""
    length, size = 79, 64
    masks = np.arange(length) % np.arange(2, 2 + 2 * _BATCH).reshape(2, _BATCH, 1, 1) != 1

    def fast(*arrays: jax.Array) -> Any:
        q, k, v = (x.astype(dtype) for x in arrays)
        masked = jax.vmap(lambda mask: products.attention(q, k, v, mask, causal=False, fuse=True))
        return products.attention(q, k, v, None, causal=True, fuse=True), masked(masks)

    def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        def attend(visible: Any) -> jax.Array:
            scores = jnp.einsum("bqhd,blhd->bhql", q, k) / size**0.5
            return jnp.einsum("bhql,blhd->bqhd", jax.nn.softmax(scores, where=visible[:, None]), v)

        return attend(np.tri(length, dtype=bool)[None]), jax.vmap(attend)(masks)

    return _compared(fast, plain, _normal(*[(_BATCH, length, _HEADS, size)] * 3), _limit(dtype))
