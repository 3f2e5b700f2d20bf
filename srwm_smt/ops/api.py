"""The one entry point of each operator: checks, dtypes and the choice of implementation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import checks, cpu, scan
from srwm_smt.ops.sharding import vary_like
from srwm_smt.ops.steps import BLOCKS

IMPLEMENTATIONS = ("auto", "scan", "cpu")


def srwm(
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array | None = None,
    *,
    reset: jax.Array | None = None,
    gates: int = 4,
    writes: str = BLOCKS,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs a self-referential weight matrix over sequences; `srwm_step` has the equations.

    Args:
        x: [B, T, H, d], used as it is: any activation is the caller's.
        w0: [H, d, m] or [B, H, d, m], with columns y, q, k, b; m = d_out + 2d + gates.
        state: [B, H, d, m], the offset W − w0. None means zeros.
        reset: [B, T] bool; zero the state before that step.
        gates: 4 for a gate to each block, or 1 for one gate to all.
        writes: the letters of "yqkb" whose blocks may change.
        implementation: "scan", "cpu", or "auto" for the fastest that fits. Float64, forward-mode
            and higher-order derivatives need "scan"; "auto" detects only the first.
        interpret: for Pallas kernels. It has no effect on "scan" and "cpu".

    Returns:
        y [B, T, H, d_out] in the dtype of x, and the last state, in float32 or wider.
    """
    del interpret
    if gates not in (1, 4):
        raise InputError(f"gates must be 4 or 1, got {gates!r}.")
    if not isinstance(writes, str) or not set(writes) <= set(BLOCKS):
        raise InputError(f"writes must be a string of letters from {BLOCKS!r}, got {writes!r}.")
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
    y, state = _dispatch("srwm", implementation, (x, w0, state), reset, gates=gates, writes=writes)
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
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs the delta rule over sequences; `delta_rule_step` has the equations.

    Args:
        q: [B, T, H, d_k], unscaled: any feature map is the caller's.
        k: [B, T, H, d_k]. The state can blow up if β‖k‖² exceeds 2.
        v: [B, T, H, d_v].
        beta: [B, T, H], in (0, 1).
        state: [B, H, d_k, d_v]. None means zeros.
        reset: [B, T] bool; zero the state before that step.
        implementation: as for `srwm`.
        interpret: as for `srwm`.

    Returns:
        y [B, T, H, d_v] in the dtype of v, and the last state, in float32 or wider.
    """
    del interpret
    batch, length, heads, d_k = checks.floats("q", q, B=None, T=None, H=None, d_k=None)
    checks.floats("k", k, B=batch, T=length, H=heads, d_k=d_k)
    d_v = checks.floats("v", v, B=batch, T=length, H=heads, d_v=None)[-1]
    checks.floats("beta", beta, B=batch, T=length, H=heads)
    if state is not None:
        checks.floats("state", state, B=batch, H=heads, d_k=d_k, d_v=d_v)
    checks.reset(reset, batch, length)
    y, state = _dispatch("delta_rule", implementation, (q, k, v, beta, state), reset)
    return y.astype(jnp.result_type(v)), state


def _dispatch(
    operator: str,
    implementation: str,
    floats: tuple[jax.Array | None, ...],
    reset: jax.Array | None,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    if implementation not in IMPLEMENTATIONS:
        raise unknown_name("implementation", implementation, IMPLEMENTATIONS)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(floats))
    floats = jax.tree.map(lambda x: jnp.asarray(x, dtype), floats)
    if implementation == "cpu":
        cpu.require(dtype)
    elif implementation == "auto" and not cpu.serves(dtype):
        implementation = "scan"
    if any(x.size == 0 for x in jax.tree.leaves(floats)):
        implementation = "scan"  # Nothing to compute, and kernels read "empty" as "absent".
    return _compiled(operator, implementation, **options)(*floats, reset)


@functools.cache
def _compiled(operator: str, implementation: str, **options: Any) -> Callable[..., Any]:
    """A jitted operator, so that eager calls compile once and stacked layers trace once."""
    reference = functools.partial(getattr(scan, operator), **options)
    kernel = functools.partial(getattr(cpu, operator), **options)

    def run(*arguments: Any) -> Any:
        arguments = vary_like(arguments, arguments)
        if implementation == "auto":
            return jax.lax.platform_dependent(*arguments, cpu=kernel, default=reference)
        return (kernel if implementation == "cpu" else reference)(*arguments)

    run.__name__ = f"{operator}_{implementation}"
    return jax.jit(run)
