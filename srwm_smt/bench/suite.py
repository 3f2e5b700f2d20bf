"""What `srwm-smt bench` measures: every implementation that this machine can run."""

import functools
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import tqdm

from srwm_smt import __version__
from srwm_smt.bench.timing import Row, compare
from srwm_smt.errors import InputError
from srwm_smt.ops import cpu, dispatch, parity, selection
from srwm_smt.ops.records import Operator

Shape = tuple[int, ...]
"""B, T, H and d."""


def parse_shape(text: str) -> Shape:
    """Reads BxTxHxd."""
    sizes = text.strip().lower().split("x")
    if len(sizes) != 4 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise InputError(f"A shape must be BxTxHxd, written as 8x1024x16x16, got {text!r}.")
    return tuple(map(int, sizes))


def run(
    operators: Sequence[str] | None = None,
    shapes: Sequence[Shape] = (),
    rounds: int = 3,
    *,
    baselines: Mapping[str, parity.Function] | None = None,
) -> list[Row]:
    """Times every implementation that the default device can run, as `srwm-smt bench` does.

    Args:
        operators: names of registered operators. None means all of them.
        shapes: tuples (B, T, H, d). By default, each operator's `benchmark_shapes`.
        rounds: as for `compare`.
        baselines: your own functions by name, each from the operator's inputs to y. They come
            first, so that ratios and errors are relative to the first of them and not to "scan".

    Returns:
        The rows of `compare` for each operator and shape, with the keys "operator" and "shape".
    """
    records = map(selection.find, selection.OPERATORS if operators is None else operators)
    cases = [(x, shape) for x in records for shape in shapes or x.benchmark_shapes]
    rows = []
    for operator, shape in tqdm.tqdm(cases, unit="shape", leave=False, disable=None):
        *inputs, _ = parity.draw(operator, parity.axis_sizes(operator, *shape), operator.options)
        call, functions = dispatch.describe(operator, *inputs), dict(baselines or {})
        for name, x in selection.implementations(operator, call.platform).items():
            if not selection.unsupported(x, call):
                functions[name] = functools.partial(_y_alone, operator, name)
        case = {"operator": operator.name, "shape": shape}
        rows += [case | row for row in compare(functions, inputs, rounds=rounds)]
    return rows


def machine() -> dict[str, Any]:
    """Describes what the benchmarks run on.

    Returns:
        The "device", with the instruction set on a CPU, and the versions of "srwm_smt", "jax"
        and "python".
    """
    device = jax.local_devices()[0].device_kind
    if jax.default_backend() == "cpu" and not cpu.missing():
        device += f" ({cpu.instruction_set()})"
    versions = {"jax": jax.__version__, "python": platform.python_version()}
    return {"device": device, "srwm_smt": __version__} | versions


def _y_alone(operator: Operator, implementation: str, *arguments: Any) -> jax.Array:
    return dispatch.apply(operator, *arguments, implementation=implementation)[0]
