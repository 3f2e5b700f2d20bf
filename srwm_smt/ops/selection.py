"""Which implementations can serve a call, and which of them `auto` takes on each platform."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import cpu
from srwm_smt.ops.devices import Devices
from srwm_smt.ops.pallas import operators as pallas

KERNELS = {"cpu": "cpu", "cuda": "pallas_gpu", "tpu": "pallas_tpu"}
IMPLEMENTATIONS = ("scan", "chunked", *KERNELS.values())

_LARGEST_D = {"srwm": 64, "delta_rule": 128}
_LARGEST_D_OUT = 256
_LEAST_CAPABILITY = 8.0
_FEWEST_STEPS_TO_CHUNK = 8
_SMALL_D = 16


class Problem(NamedTuple):
    """All that decides the choice of implementation for one call, and which code of it runs."""

    operator: str
    asked: str
    d: int
    d_out: int
    length: int
    dtype: Any
    resets: bool
    options: tuple[tuple[str, Any], ...]
    interpret: Any
    devices: Devices


class Choice(NamedTuple):
    """An implementation's name, and why it is taken."""

    implementation: str
    reason: str


failed: dict[tuple[str, str], str] = {}
"""(operator, implementation) → how it failed a check on this process's own device."""

_recorded = contextvars.ContextVar[list[Problem] | None]("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Problem]]:
    """Collects the problems that are passed to `choose` inside it."""
    problems: list[Problem] = []
    token = _recorded.set(problems)
    try:
        yield problems
    finally:
        _recorded.reset(token)


def choose(problem: Problem, platform: str) -> Choice:
    """The implementation for a computation that is lowered for `platform`."""
    if (problems := _recorded.get()) is not None and problem not in problems:
        problems.append(problem)
    if problem.asked not in ("auto", *IMPLEMENTATIONS):
        raise unknown_name("implementation", problem.asked, ("auto", *IMPLEMENTATIONS))
    if problem.asked != "auto":
        if reason := obstacle(problem.asked, problem):
            raise InputError(f"The `{problem.asked}` implementation {reason}.")
        return Choice(problem.asked, "It was named.")
    candidates = [KERNELS[platform]] if platform in KERNELS else []
    reasons = [] if candidates else ["There is no kernel for this platform."]
    for name in candidates + ["chunked"] * (problem.operator == "delta_rule"):
        if not (reason := obstacle(name, problem) or _drawback(name, problem, platform)):
            return Choice(name, " ".join(reasons) or f"It is the kernel for {platform}.")
        reasons.append(f"`{name}` {reason}.")
    return Choice("scan", " ".join(reasons))


def obstacle(implementation: str, problem: Problem) -> str | None:
    """Why `implementation` cannot serve, as the rest of a sentence about it; None if it can."""
    if implementation == "chunked" and problem.operator != "delta_rule":
        return "serves the delta rule only"
    if implementation not in KERNELS.values():
        return None
    if problem.dtype != jnp.float32:
        return f"computes in float32; for {problem.dtype} use `scan`"
    if implementation == "cpu":
        return cpu.missing(warn=problem.asked == "auto")
    if problem.d > _LARGEST_D[problem.operator] or problem.d_out > _LARGEST_D_OUT:
        return (
            f"serves head sizes up to {_LARGEST_D[problem.operator]} and outputs up to "
            f"{_LARGEST_D_OUT} wide, not {problem.d} and {problem.d_out}"
        )
    capability = problem.devices.capability or _LEAST_CAPABILITY
    if implementation == "pallas_gpu" and capability < _LEAST_CAPABILITY and not problem.interpret:
        return f"needs compute capability {_LEAST_CAPABILITY}, and this GPU has {capability}"
    return None


def _drawback(implementation: str, problem: Problem, platform: str) -> str | None:
    """Why `auto` passes over an implementation that a user may still name."""
    kind, capability, split, explicit = problem.devices
    if (problem.operator, implementation) in failed:
        return failed[problem.operator, implementation]
    if explicit:
        return "cannot follow an explicit sharding; call it inside `shard_map`"
    if implementation == "chunked" and problem.length < _FEWEST_STEPS_TO_CHUNK:
        return f"gains nothing on fewer than {_FEWEST_STEPS_TO_CHUNK} steps"
    if implementation == "chunked" and platform == "cpu" and problem.d <= _SMALL_D:
        return f"gains little on a CPU at head sizes up to {_SMALL_D}"
    if not implementation.startswith("pallas"):
        return None
    if implementation == "pallas_gpu" and capability is None:
        return "needs an NVIDIA GPU of a known kind, from the abstract mesh or the local device"
    if implementation == "pallas_tpu":
        if kind and not kind.startswith("TPU"):
            return f"needs a TPU, and the mesh has {kind}"
        # Should the outer jit turn out to span them, the kernel would not compile.
        if split is None and jax.default_backend() == "tpu" and jax.device_count() > 1:
            split = True
    if split:
        return "cannot be split among devices by XLA; call it inside `shard_map`"
    return pallas.missing(implementation)
