"""The one entry point of each operator, which checks its arguments."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import checks, devices, selection
from srwm_smt.ops.dispatch import dispatch
from srwm_smt.ops.selection import Choice
from srwm_smt.ops.steps import BLOCKS


def srwm(
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array | None = None,
    *,
    reset: jax.Array | None = None,
    gates: int = 4,
    writes: str = BLOCKS,
    radius: float = 0.0,
    implementation: str = "auto",
    interpret: Any = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs a self-referential weight matrix over sequences; `srwm_step` has the equations.

    Args:
        x: [B, T, H, d], used as it is: any activation is the caller's.
        w0: [H, d, m] or [B, H, d, m], with columns y, q, k, b; m = d_out + 2d + gates.
        state: [B, H, d, m], the offset W − w0. None means zeros.
        reset: [B, T] bool; zero the state before that step.
        gates: 4 for a gate to each block, or 1 for one gate to all.
        writes: the letters of "yqkb" whose blocks may change.
        radius: r > 0 keeps each head's ‖W − w0‖ below r, by dividing that offset by
            √(1 + ‖W − w0‖² / r²) after each write. 0 is the published, unbounded form.
        implementation: "scan", "cpu", "pallas_gpu", "pallas_tpu", or "auto", which `explain`
            describes. The kernels serve neither float64, which "auto" detects, nor forward-mode
            and higher-order derivatives, which it cannot.
        interpret: True runs a Pallas kernel in an interpreter, on any device. For "pallas_tpu"
            it may be a `pltpu.InterpretParams`. It has no effect on other implementations.

    Returns:
        y [B, T, H, d_out] in the dtype of x, and the last state, in float32 or wider.
    """
    if gates not in (1, 4):
        raise InputError(f"gates must be 4 or 1, got {gates!r}.")
    if not isinstance(writes, str) or not set(writes) <= set(BLOCKS):
        raise InputError(f"writes must be a string of letters from {BLOCKS!r}, got {writes!r}.")
    if not isinstance(radius, numbers.Real) or not 0 <= radius < math.inf:
        raise InputError(f"radius must be a positive Python number, or 0 for none, got {radius!r}.")
    batch, length, heads, d = checks.floats("x", x, B=None, T=None, H=None, d=None)
    per_example = {"B": batch} if getattr(w0, "ndim", 0) == 4 else {}
    m = checks.floats("w0", w0, **per_example, H=heads, d=d, m=None)[-1]
    if m <= 2 * d + gates:
        raise InputError(
            f"w0 must have m = d_out + 2d + gates columns, so more than {2 * d + gates} "
            f"for d={d} and gates={gates}, got {m}."
        )
    if state is not None:
        checks.floats("state", state, B=batch, H=heads, d=d, m=m)
    checks.reset(reset, batch, length)
    y, state = dispatch(
        "srwm",
        (x, w0, state),
        reset,
        d_out=m - 2 * d - gates,
        implementation=implementation,
        interpret=interpret,
        gates=gates,
        writes=writes,
        radius=float(radius),
    )
    return y.astype(jnp.result_type(x)), state


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    beta: jax.Array,
    state: jax.Array | None = None,
    *,
    reset: jax.Array | None = None,
    implementation: str = "auto",
    interpret: Any = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs the delta rule over sequences; `delta_rule_step` has the equations.

    Args:
        q: [B, T, H, d_k], unscaled: any feature map is the caller's.
        k: [B, T, H, d_k]. The state can blow up if β‖k‖² exceeds 2.
        v: [B, T, H, d_v].
        beta: [B, T, H], in (0, 1).
        state: [B, H, d_k, d_v]. None means zeros.
        reset: [B, T] bool; zero the state before that step.
        implementation: as for `srwm`, or "chunked", which serves all that "scan" does.
        interpret: as for `srwm`.

    Returns:
        y [B, T, H, d_v] in the dtype of v, and the last state, in float32 or wider.
    """
    batch, length, heads, d_k = checks.floats("q", q, B=None, T=None, H=None, d_k=None)
    checks.floats("k", k, B=batch, T=length, H=heads, d_k=d_k)
    d_v = checks.floats("v", v, B=batch, T=length, H=heads, d_v=None)[-1]
    checks.floats("beta", beta, B=batch, T=length, H=heads)
    if state is not None:
        checks.floats("state", state, B=batch, H=heads, d_k=d_k, d_v=d_v)
    checks.reset(reset, batch, length)
    y, state = dispatch(
        "delta_rule",
        (q, k, v, beta, state),
        reset,
        d_out=d_v,
        implementation=implementation,
        interpret=interpret,
    )
    return y.astype(jnp.result_type(v)), state


def explain(
    operator: Callable[..., Any], *arguments: Any, platform: str | None = None, **options: Any
) -> Choice:
    """Says which implementation `operator(*arguments, **options)` takes, and why. Nothing runs.

    Args:
        operator: `srwm` or `delta_rule`.
        arguments: its arrays, or `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda", "rocm" or "tpu". None means that of the default device.
        options: its keyword arguments.
    """
    if operator not in (srwm, delta_rule):
        raise InputError(f"explain takes ops.srwm or ops.delta_rule, got {operator!r}.")
    platform = platform or devices.default_platform()
    if platform not in (known := (*selection.KERNELS, "rocm")):
        raise unknown_name("platform", platform, known)
    arrays = {name: options.pop(name) for name, x in list(options.items()) if hasattr(x, "shape")}
    with selection.recording() as problems:
        jax.eval_shape(functools.partial(operator, **options), *arguments, **arrays)
    return selection.choose(problems[0], platform)
