"""Runs a checked call on the implementation that `selection` chooses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.ops import chunked, cpu, devices, scan, selection
from srwm_smt.ops.pallas import operators as pallas
from srwm_smt.ops.sharding import vary_like

_MODULES = {"scan": scan, "chunked": chunked, "cpu": cpu}
_PLATFORMS = (*selection.KERNELS, "default")


def dispatch(
    operator: str,
    floats: tuple[jax.Array | None, ...],
    reset: jax.Array | None,
    *,
    d_out: int,
    implementation: str,
    interpret: Any,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`floats` are the operator's float arguments in order, the first of them [B, T, H, d]."""
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(floats))
    floats = jax.tree.map(lambda x: jnp.asarray(x, dtype), floats)
    _, length, _, d = jax.tree.leaves(floats)[0].shape
    problem = selection.Problem(
        operator=operator,
        asked=implementation,
        d=d,
        d_out=d_out,
        length=length,
        dtype=dtype,
        resets=reset is not None,
        options=tuple(options.items()),
        interpret=interpret,
        devices=devices.seen_from(floats),
    )
    chosen, _ = zip(*map(functools.partial(selection.choose, problem), _PLATFORMS), strict=True)
    if any(x.size == 0 for x in jax.tree.leaves(floats)):
        chosen = ("scan",)  # Nothing to compute, and kernels read "empty" as "absent".
    return _compiled(operator, chosen, interpret, **options)(*floats, reset)


@functools.cache
def _compiled(
    operator: str, chosen: tuple[str, ...], interpret: Any, **options: Any
) -> Callable[..., Any]:
    """A jitted operator, so that eager calls compile once and stacked layers trace once."""

    def function(name: str) -> Callable[..., Any]:
        if name in _MODULES:
            return functools.partial(getattr(_MODULES[name], operator), **options)
        return functools.partial(getattr(pallas, operator), name, interpret, **options)

    functions = {name: function(name) for name in chosen}

    def run(*arguments: Any) -> Any:
        arguments = vary_like(arguments, arguments)
        default = chosen[-1]
        if len(functions) == 1:
            return functions[default](*arguments)
        others = {p: functions[n] for p, n in zip(_PLATFORMS, chosen, strict=True) if n != default}
        return jax.lax.platform_dependent(*arguments, default=functions[default], **others)

    run.__name__ = operator
    return jax.jit(run)
