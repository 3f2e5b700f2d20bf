"""Turns an operator's record into a function, which checks a call and runs an implementation."""

import contextvars
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import checks, devices, selection
from srwm_smt.ops.records import Call, Operator
from srwm_smt.ops.sequence import where_rows
from srwm_smt.ops.sharding import vary_like

_PLATFORMS = (*selection.PLATFORMS, "default")
_recorded = contextvars.ContextVar[list[Call] | None]("recorded", default=None)


def register_operator(operator: Operator) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Makes a sequence operation from a record, and adds it to the benchmarks and the doctor.

    Registering a name again replaces its record, so a notebook cell may run twice.

    Args:
        operator: the record.

    Returns:
        A function (*inputs, state=None, *, reset=None, mask=None, implementation="auto",
        interpret=False, **options) → (y [B, T, ...], the last state), both in float32 or wider.
        Its keywords are as for `srwm`, and it works under `jit`, `grad`, `vmap` and `shard_map`.
    """
    shapes, state = [x.split() for x in operator.inputs.values()], operator.state.split()
    if not any(selection.has_time(operator)):
        raise InputError(f'inputs must have a shape that starts with "B T"; got {operator.inputs}.')
    if state[:1] != ["B"] or not (operator.derived_sizes or set(state) <= set().union(*shapes)):
        raise InputError(f"state must start with B and use the inputs' axes; got {state}.")
    names = ["auto", "scan", *(x.name for x in operator.implementations)]
    if len(set(names)) < len(names):
        raise InputError(f"implementations must have distinct names; got {names}.")
    for x in operator.implementations:
        if x.platform not in (None, *selection.PLATFORMS):
            raise unknown_name("platform", x.platform, selection.PLATFORMS)
    selection.OPERATORS[operator.name] = operator
    selection.IMPLEMENTATIONS.update(names[1:])
    return functools.partial(apply, operator)


def apply(
    operator: Operator,
    /,
    *arrays: Any,
    state: jax.Array | None = None,
    reset: jax.Array | None = None,
    mask: jax.Array | None = None,
    implementation: str = "auto",
    interpret: Any = False,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """Runs `operator`, as `register_operator` describes. The state may be the last of `arrays`."""
    if state is None and len(arrays) == len(operator.inputs) + 1:
        arrays, state = arrays[:-1], arrays[-1]
    if len(arrays) != len(operator.inputs):
        raise TypeError(f"{operator.name} takes {list(operator.inputs)}; got {len(arrays)} arrays.")
    for name in options.keys() - operator.options.keys():
        known = ("reset", "mask", "state", *operator.options)
        raise unknown_name(f"{operator.name} option", name, known)
    options = {**operator.options, **options}
    sizes: dict[str, int] = {}
    for (name, axes), x in zip(operator.inputs.items(), arrays, strict=True):
        sizes = checks.float_sizes(name, x, axes, sizes)
    if operator.derived_sizes:
        sizes |= operator.derived_sizes(sizes, **options)
    if state is not None:
        checks.float_sizes("state", state, operator.state, sizes)
    checks.flags(sizes["B"], sizes["T"], reset=reset, mask=mask)

    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((arrays, state)))
    floats = jax.tree.map(lambda x: jnp.asarray(x, dtype), (*arrays, state))
    resets, masks = reset is not None, mask is not None
    seen, platform = devices.seen_from(floats), devices.default_platform()
    call = Call(
        operator, sizes, options, implementation, resets, interpret, dtype, seen, platform, masks
    )
    if (calls := _recorded.get()) is not None and call not in calls:
        calls.append(call)
    lowerings = [replace(call, platform=name) for name in _PLATFORMS]
    chosen, _ = zip(*map(selection.choose, lowerings), strict=True)
    if 0 in sizes.values():
        chosen = ("scan",)  # There is nothing to compute, and kernels read "empty" as "absent".
    state_shape = tuple(sizes[axis] for axis in operator.state.split())
    return _compiled(operator, chosen, interpret, **options)(state_shape, *floats, reset, mask)


@functools.cache
def _compiled(
    operator: Operator, chosen: tuple[str, ...], interpret: Any, /, **options: Any
) -> Callable[..., Any]:
    """A jitted operator, so that eager calls compile once and stacked layers trace once."""

    def implemented(name: str, state_shape: tuple[int, ...], *arguments: Any) -> Any:
        x, (*inputs, state, reset, mask) = selection.implementations(operator)[name], arguments
        if state is None and not x.optional_state:
            state = vary_like(jnp.zeros(state_shape, inputs[0].dtype), inputs)
        keywords = {"reset": reset} if x.resets else {}
        keywords |= {"interpret": interpret} if x.interpret else {}
        if mask is None:
            return x.function(*inputs, state, **keywords, **options)
        timed = zip(inputs, selection.has_time(operator), strict=True)
        inputs = [where_rows(mask, array, 0) if has_time else array for array, has_time in timed]
        y, last = x.function(*inputs, state, mask=mask, **keywords, **options)
        if state is not None:  # Exactly as it was, without an implementation's rounding.
            last = where_rows((mask if reset is None else mask | reset).any(1), last, state)
        return where_rows(mask, y, 0), last

    def run(state_shape: tuple[int, ...], *arguments: Any) -> Any:
        functions = {name: functools.partial(implemented, name, state_shape) for name in chosen}
        arguments, default = vary_like(arguments, arguments), chosen[-1]
        if len(functions) == 1:
            return functions[default](*arguments)
        others = {p: functions[n] for p, n in zip(_PLATFORMS, chosen, strict=True) if n != default}
        return jax.lax.platform_dependent(*arguments, default=functions[default], **others)

    run.__name__ = operator.name
    return jax.jit(run, static_argnums=0)


def calls_in(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Call]:
    """The distinct operator calls that `function` makes. It is traced, and nothing runs."""
    calls: list[Call] = []
    token = _recorded.set(calls)
    try:
        # Wrapped, since a trace that JAX has cached would record nothing.
        jax.eval_shape(functools.partial(function), *arguments, **keywords)
    finally:
        _recorded.reset(token)
    return calls


def describe(operator: Operator, *arrays: Any, **keywords: Any) -> Call:
    """The `Call` that `auto` would see for these arguments."""
    scan = functools.partial(apply, operator, implementation="scan", **keywords)
    return replace(calls_in(scan, *arrays)[0], implementation="auto")


def explain(
    operator: Callable[..., Any], *arguments: Any, platform: str | None = None, **options: Any
) -> selection.Choice:
    """Says which implementation `operator(*arguments, **options)` takes, and why. Nothing runs.

    Args:
        operator: `srwm`, `delta_rule` or a function from `register_operator`.
        *arguments: its arrays, or `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda", "rocm" or "tpu". None means that of the default device.
        **options: its keyword arguments.

    Returns:
        A named tuple of two strings, `implementation` and `reason`.
    """
    platform = platform or devices.default_platform()
    if platform not in selection.PLATFORMS:
        raise unknown_name("platform", platform, selection.PLATFORMS)
    arrays = {name: options.pop(name) for name, x in list(options.items()) if hasattr(x, "shape")}
    calls = callable(operator) and calls_in(
        functools.partial(operator, **options), *arguments, **arrays
    )
    if not calls or len(calls) > 1:
        raise InputError(f"operator must be a registered operator's function; got {operator!r}.")
    return selection.choose(replace(calls[0], platform=platform))
