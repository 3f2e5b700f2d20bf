"""Compares a function with a float64 reference: its outputs, and the gradient of every input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from srwm_smt.errors import InputError
from srwm_smt.ops import checks, selection
from srwm_smt.ops.records import Operator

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
    """Draws an operator's arguments, at scales for which the recurrence stays stable.

    Args:
        operator: the name of a registered operator.
        batch: B.
        length: T.
        heads: H.
        d: the size of every other axis.
        d_out: the size of an axis named "d_out" or "d_v". None means d.
        gates: the value of that option, for an operator that has it.
        seed: for NumPy's generator.

    Returns:
        The float32 inputs in the operator's order, then a state: x, w0, state for `ops.srwm`,
        and q, k, v, beta, state for `ops.delta_rule`.
    """
    record = selection.find(operator)
    options = {name: gates if name == "gates" else x for name, x in record.options.items()}
    return draw(record, axis_sizes(record, batch, length, heads, d, d_out=d_out), options, seed)


def axis_sizes(operator: Operator, *shape: int, d_out: int | None = None) -> dict[str, int]:
    """The size of each of an operator's axes, from the B, T, H and d of `random_inputs`."""
    batch, length, heads, d = shape
    sizes = dict.fromkeys(" ".join([*operator.inputs.values(), operator.state]).split(), d)
    return sizes | {"B": batch, "T": length, "H": heads, "d_out": d_out or d, "d_v": d_out or d}


def draw(
    operator: Operator, sizes: Mapping[str, int], options: Mapping[str, Any], seed: int = 0
) -> tuple[np.ndarray, ...]:
    """As `random_inputs`, from a record and the size of each axis."""
    rng = np.random.default_rng(seed)
    if operator.random_inputs:
        return tuple(operator.random_inputs(rng, sizes, **options))
    if operator.derived_sizes:
        sizes = {**sizes, **operator.derived_sizes(sizes, **options)}
    arrays = (normal(rng, shape, sizes) for shape in (*operator.inputs.values(), operator.state))
    return tuple(x / max((*x.shape[-1:], 1)) ** 0.5 for x in arrays)


def normal(rng: np.random.Generator, shape: str, sizes: Mapping[str, int]) -> np.ndarray:
    """Standard normal float32 values in a shape such as "B T H d", with no optional axis."""
    return rng.standard_normal([sizes[x] for x in shape.split() if x != "B?"], np.float32)


def sparse_resets(batch: int, length: int) -> np.ndarray:
    """[B, T], with none in the last sequence.

    A state that is an offset, W − W₀, is so small soon after a reset that float32's rounding of W
    would look like a large relative error, unless one sequence keeps the state that it was given.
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
    """Checks a function's outputs and gradients against a reference that is run in float64.

    Args:
        function: from `arguments` to a pytree of float arrays.
        reference: the same computation. It must accept float64.
        arguments: float arrays. Bind anything else, such as resets, beforehand.
        tolerance: the largest relative error allowed. An array's relative error is its largest
            absolute error over its largest expected magnitude.

    Returns:
        The relative error of each "output i" and each "gradient i".

    Raises:
        AssertionError: if any error exceeds `tolerance`. The message names those arrays.
    """
    check_shapes(result_shapes(function, arguments), result_shapes(reference, arguments))
    cotangents = random_cotangents(reference, arguments)
    actual = both_passes(function)(cotangents, *arguments)
    found = errors(actual, in_float64(reference, cotangents, arguments))
    if wrong := [f"{name} by {error:.1e}" for name, error in found.items() if error > tolerance]:
        raise AssertionError(f"It differs from the reference in {', '.join(wrong)}.")
    return found
