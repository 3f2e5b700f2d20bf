"""Tests the kernels that a model will use on this machine's own device, before it trains."""

import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.errors import InputError, summary
from srwm_smt.ops import dispatch, fused_attention, parity, products, selection
from srwm_smt.ops.records import Call

BATCH, HEADS = 3, 3
LENGTH = 70  # Every kernel saves its state at least once in this many steps.
TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 5e-2
"""An accelerator's float32 products also round their operands, to TF32 or bfloat16."""


def verify_kernels(function: Callable[..., Any], *arguments: Any) -> None:
    """Checks against `scan` each implementation that `function(*arguments)` would run.

    One that does not compile or does not match is a warning, and `auto` avoids it for the rest
    of the process. One that was asked for by name is an error. The lead host prints each
    operator's implementation to standard error, with the reason if `auto` fell back to it.
    cuDNN's attention is checked likewise, against the plain equation.
    """
    fused_attention.asked.clear()
    calls = dispatch.calls_in(function, *arguments)
    # Training runs under `shard_map`, so a kernel sees one device.
    calls = [replace(x, devices=x.devices._replace(split=False)) for x in calls]
    for call in calls:
        _verify(call)
    for size in sorted(fused_attention.asked):
        _verify_attention(size)
    if jax.process_index() == 0:
        for line in dict.fromkeys(map(_described, calls)):
            print(line, file=sys.stderr)


def parity_errors(call: Call, implementation: str) -> dict[str, float]:
    """`check_parity` of an implementation against `scan`, on a small random case like `call`."""
    sizes = {**call.sizes, "B": BATCH, "T": min(call.sizes["T"], LENGTH)}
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


def attention_errors(dtype: str, size: int, tolerance: float) -> dict[str, float]:
    """`check_parity` at an odd length that reaches cuDNN: causal, and under a `vmap` over masks."""
    length = 79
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

    arrays = np.random.default_rng(0).standard_normal((3, BATCH, length, HEADS, size), np.float32)
    return parity.check_parity(fast, plain, list(arrays), tolerance=tolerance)


def _verify_attention(size: int) -> None:
    try:
        attention_errors("bfloat16", size, ROUNDED_TOLERANCE)
    except Exception as error:  # Each compiler raises its own kind.
        fused_attention.failed.add(size)
        jax.clear_caches()  # Cached traces still hold the kernel.
        fault = f"cuDNN's failed its check on this machine ({summary(error)})"
        warnings.warn(f"Attention falls back to XLA's: {fault}.", RuntimeWarning, stacklevel=3)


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
