"""What `srwm-smt bench` measures: every implementation that this machine can run."""

import functools
import platform
from collections.abc import Sequence
from typing import Any

import jax
import tqdm

from srwm_smt import __version__, ops
from srwm_smt.bench.timing import Row, compare
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import cpu, devices, parity, selection

Shape = tuple[int, ...]
"""B, T, H and d."""

# Few-shot episodes, an RL unroll and a delayed-label stream, then long sequences.
_SMALL_HEADS = [(128, 6, 16, 16), (16, 50, 16, 16), (32, 150, 16, 16)]
_SMALL_HEADS += [(8, 1024, 16, 16), (8, 10240, 16, 16)]
SHAPES = {
    "srwm": _SMALL_HEADS,
    "delta_rule": [*_SMALL_HEADS, (2, 1024, 8, 64), (2, 10240, 8, 64), (2, 1024, 8, 128)],
}


def parse_shape(text: str) -> Shape:
    """Reads BxTxHxd."""
    sizes = text.strip().lower().split("x")
    if len(sizes) != 4 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise InputError(f"A shape is B, T, H and d, written as 8x1024x16x16, got {text!r}.")
    return tuple(map(int, sizes))


def run(operators: Sequence[str], shapes: Sequence[Shape], rounds: int) -> list[Row]:
    """The rows of `compare` for each operator and shape. No shapes means those of `SHAPES`."""
    for operator in operators:
        if operator not in SHAPES:
            raise unknown_name("operator", operator, SHAPES)
    cases = [(name, shape) for name in operators for shape in shapes or SHAPES[name]]
    rows = []
    for name, shape in tqdm.tqdm(cases, unit="shape", leave=False, disable=None):
        operator, arguments = getattr(ops, name), parity.random_inputs(name, *shape)[:-1]
        functions = {
            implementation: functools.partial(_y_alone, operator, implementation)
            for implementation in _runnable(operator, arguments)
        }
        case = {"operator": name, "shape": shape}
        rows += [case | row for row in compare(functions, arguments, rounds=rounds)]
    return rows


def machine() -> dict[str, Any]:
    """What the figures were measured on."""
    device = jax.local_devices()[0].device_kind
    if jax.default_backend() == "cpu" and not cpu.missing():
        device += f" ({cpu.instruction_set()})"
    versions = {"jax": jax.__version__, "python": platform.python_version()}
    return {"device": device, "srwm_smt": __version__} | versions


def _y_alone(operator: parity.Function, implementation: str, *arguments: Any) -> jax.Array:
    return operator(*arguments, implementation=implementation)[0]


def _runnable(operator: parity.Function, arguments: Sequence[Any]) -> list[str]:
    with selection.recording() as problems:
        ops.explain(operator, *arguments)
    names = ["scan", "chunked", selection.KERNELS.get(devices.default_platform())]
    return [name for name in names if name and not selection.obstacle(name, problems[0])]
