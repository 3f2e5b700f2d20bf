"""The registered operators, and which implementation `auto` takes for a call."""

import functools
from typing import Any, NamedTuple

import jax

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops.records import Call, Implementation, Operator
from srwm_smt.ops.sequence import unroll

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

OPERATORS: dict[str, Operator] = {}
IMPLEMENTATIONS: set[str] = set()
"""The name of every implementation of any registered operator."""

failed: dict[tuple[Operator, str], str] = {}
"""(operator, implementation) → how it failed a check on this process's own device."""

REMAT_STEPS = 64


class Choice(NamedTuple):
    """An implementation's name, and why it is chosen."""

    implementation: str
    reason: str


def find(name: str) -> Operator:
    """The registered operator of this name."""
    if name not in OPERATORS:
        raise unknown_name("operator", name, OPERATORS)
    return OPERATORS[name]


def has_time(operator: Operator) -> list[bool]:
    """For each input, whether it starts with [B, T]."""
    return [axes.split()[:2] == ["B", "T"] for axes in operator.inputs.values()]


def _scan(
    operator: Operator, *arrays: Any, reset: Any, mask: Any = None, **options: Any
) -> tuple[Any, Any]:
    *inputs, state = arrays
    sequences = [x if timed else None for x, timed in zip(inputs, has_time(operator), strict=True)]

    def step(state: Any, now: list[Any]) -> tuple[Any, Any]:
        now = [whole if x is None else x for x, whole in zip(now, inputs, strict=True)]
        return operator.step(state, *now, **options)

    return unroll(step, state, sequences, reset=reset, mask=mask, remat=REMAT_STEPS)


def implementations(operator: Operator, platform: str | None = None) -> dict[str, Implementation]:
    """By name, "scan" and then the others: all of them, or those that run on `platform`."""
    scan = operator.scan or functools.partial(_scan, operator)
    every = (Implementation("scan", scan, resets=True, masks=True), *operator.implementations)
    return {x.name: x for x in every if not platform or x.platform in (None, platform)}


def choose(call: Call) -> Choice:
    """The implementation for a call that is lowered for `call.platform`."""
    name, known = call.implementation, implementations(call.operator)
    if name in known:
        if reason := unsupported(known[name], call):
            raise InputError(f"The `{name}` implementation {reason}.")
        return Choice(name, "It was named.")
    if name != "auto":
        raise unknown_name(f"{call.operator.name} implementation", name, ("auto", *known))
    _, *candidates = implementations(call.operator, call.platform).values()
    has_kernel = any(x.platform for x in candidates)
    reasons = [] if has_kernel else ["There is no kernel for this platform."]
    for x in candidates:
        if not (reason := _avoided(x, call) or unsupported(x, call)):
            return Choice(x.name, " ".join(reasons) or f"It is preferred on {call.platform}.")
        reasons.append(f"`{x.name}` {reason}.")
    return Choice("scan", " ".join(reasons))


def unsupported(implementation: Implementation, call: Call) -> str | None:
    """Why `implementation` cannot run `call`, as the rest of a sentence about it; else None."""
    if call.resets and not implementation.resets:
        return "does not support `reset`"
    if call.masks and not implementation.masks:
        return "does not support `mask`"
    return implementation.unsupported(call) if implementation.unsupported else None


def _avoided(implementation: Implementation, call: Call) -> str | None:
    """Why `auto` skips an implementation that a user may still name."""
    kind, _, split, explicit = call.devices
    if fault := failed.get((call.operator, implementation.name)):
        return fault
    if explicit:
        return "does not support explicit sharding; call it inside `shard_map`"
    if implementation.platform == "tpu":
        if kind and not kind.startswith("TPU"):
            return f"needs a TPU, and the mesh has {kind}"
        # If the outer jit turned out to span the chips, the kernel would not compile.
        if split is None and jax.default_backend() == "tpu" and jax.device_count() > 1:
            split = True
    if split and implementation.platform not in (None, "cpu"):
        return "cannot be partitioned by XLA; call it inside `shard_map`"
    return implementation.avoid(call) if implementation.avoid else None
