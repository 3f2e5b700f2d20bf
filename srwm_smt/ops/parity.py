"""Holds a function to a float64 reference: its outputs, and the gradient of every input."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import checks

Function = Callable[..., Any]
"""Float arrays → a pytree of float arrays."""


def random_inputs(
    operator: str,
    batch: int,
    length: int,
    heads: int,
    d: int,
    *,
    d_out: int | None = None,
    gates: int = 4,
    seed: int = 0,
) -> tuple[np.ndarray, ...]:
    """An operator's float32 arguments in order, the state last, at scales that stay stable.

    For "srwm": x, w0, state. For "delta_rule": q, k, v, beta, state.
    """
    rng, sequence, d_out = np.random.default_rng(seed), (batch, length, heads), d_out or d

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return scale * rng.standard_normal(shape, np.float32)

    if operator == "srwm":
        matrix, scale = (heads, d, d_out + 2 * d + gates), d**-0.5
        x, w0 = normal(*sequence, d, scale=scale), normal(*matrix, scale=scale)
        return x, w0, normal(batch, *matrix, scale=scale / 4)
    if operator == "delta_rule":
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in normal(2, *sequence, d))
        beta = rng.random(sequence, np.float32)
        return q, k, normal(*sequence, d_out), beta, normal(batch, heads, d, d_out)
    raise unknown_name("operator", operator, ("srwm", "delta_rule"))


def sparse_resets(batch: int, length: int) -> np.ndarray:
    """[B, T], with none in the last sequence.

    The SRWM's state is W − W₀. Soon after a reset it is so small that float32's rounding of W
    would pass for a relative error, unless one sequence keeps the state that it was given.
    """
    reset = np.arange(batch * length).reshape(batch, length) % 23 == 3
    reset[-1] = False
    return reset


def both_passes(function: Function) -> jax.stages.Wrapped:
    """(cotangents, *arguments) → the outputs, and the gradient of each argument, under `jit`."""

    def run(cotangents: Any, *arguments: Any) -> dict[str, Any]:
        outputs, backward = jax.vjp(function, *arguments)
        cotangents = jax.tree.map(lambda c, y: c.astype(y.dtype), cotangents, outputs)
        return {"output": outputs, "gradient": backward(cotangents)}

    return jax.jit(run)


def random_cotangents(function: Function, arguments: Sequence[Any]) -> Any:
    """A pytree of float32 in the shapes of `function`'s outputs."""
    rng, outputs = np.random.default_rng(1), jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda y: rng.standard_normal(y.shape, np.float32), outputs)


def in_float64(reference: Function, cotangents: Any, arguments: Sequence[Any]) -> Any:
    """`both_passes` of `reference` in float64: on the default device, unless that is a TPU."""
    device = jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None)[0]
    wide = jax.tree.map(lambda x: np.asarray(x, np.float64), (cotangents, *arguments))
    with jax.enable_x64(True):
        return jax.device_get(both_passes(reference)(*jax.device_put(wide, device)))


def errors(actual: Any, expected: Any) -> dict[str, float]:
    """For each array, its largest error over its largest expected value; infinite for a NaN.

    Where all of an array should be zero, the error is absolute.
    """
    found = {}
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        error = np.abs(np.asarray(a, np.float64) - e).max(initial=0)
        error /= np.abs(e).max(initial=0) or 1
        name = jax.tree_util.keystr(path, simple=True, separator=" ")
        found[name] = float(error) if np.isfinite(error) else np.inf
    return found


def result_shapes(function: Function, arguments: Sequence[Any]) -> Any:
    """The shape of each result, after checking that the arguments are float arrays."""
    for i, x in enumerate(arguments):
        checks.float_array(f"argument {i}", x)
    return jax.tree.map(lambda y: list(y.shape), jax.eval_shape(function, *arguments))


def check_shapes(found: Any, wanted: Any) -> None:
    """Raises unless a function's `result_shapes` are its reference's."""
    if found != wanted:
        raise InputError(f"The function returns shapes {found}, and the reference {wanted}.")


def check_parity(
    function: Function, reference: Function, arguments: Sequence[Any], *, tolerance: float = 1e-4
) -> dict[str, float]:
    """Raises `AssertionError` unless `function` matches `reference` run in float64.

    Both take `arguments`, which are float arrays; bind anything else, such as resets, beforehand.
    Returns the relative error of each "output i" and each "gradient i".
    """
    check_shapes(result_shapes(function, arguments), result_shapes(reference, arguments))
    cotangents = random_cotangents(reference, arguments)
    actual = both_passes(function)(cotangents, *arguments)
    found = errors(actual, in_float64(reference, cotangents, arguments))
    if wrong := [f"{name} by {error:.1e}" for name, error in found.items() if error > tolerance]:
        raise AssertionError(f"It differs from the reference in {', '.join(wrong)}.")
    return found
