"""Times whole cores, with their norms, projections and feedforward sublayers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt import nn
from srwm_smt.bench.timing import Row, median_ms, memory
from srwm_smt.nn.cores import make_core
from srwm_smt.ops import parity

_SHAPE = (16, 256, 8, 16)
_SIDE = 2048


def run(names: Sequence[str], shapes: Sequence[Sequence[int]], rounds: int) -> list[Row]:
    """A row for each core at each (B, T, H, d), with its defaults and a width of H·d.

    "share" is its rate, counting 6 operations for each token and weight of a linear map, over that
    of a large matrix product in the same rounds.
    """
    square, rows = jnp.ones((_SIDE, _SIDE)), list[Row]()
    product = jax.jit(jnp.matmul).lower(square, square).compile()
    calls: dict[Any, Any] = {"product": (product, (square, square))}
    for shape in shapes or [_SHAPE]:
        batch, length, heads, d = shape
        x = jnp.asarray(np.random.default_rng(0).standard_normal((batch, length, heads * d), "f"))
        for name in names:
            init, apply, _ = nn.as_functions(make_core, name, heads * d, heads=heads)
            params = jax.jit(init)(jax.random.key(0))
            both = parity.both_passes(functools.partial(_outputs, apply)).lower(x, params, x)
            calls[len(rows)] = (compiled := both.compile()), (x, params, x)
            work = 6 * batch * length * _linear_weights(params)
            rows.append({"core": name, "shape": shape, "work": work} | memory(compiled))
    times = median_ms(calls, 3 * rounds)  # Each call takes most of a round.
    for i, row in enumerate(rows):
        row["total_ms"] = times[i]
        row["share"] = row.pop("work") / times[i] / (2 * _SIDE**3 / times["product"])
    return rows


def _outputs(apply: Any, params: Any, x: jax.Array) -> jax.Array:
    return apply(params, x)[0]


def _linear_weights(params: Any) -> int:
    paths = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(params)}
    return sum(x.size for path, x in paths.items() if "kernel" in path and "conv" not in path)
