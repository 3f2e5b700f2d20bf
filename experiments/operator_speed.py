"""Times each implementation against a plain scan under autodiff, which keeps every step's matrix.

    python experiments/operator_speed.py
    python experiments/operator_speed.py --keep_freed_memory
    SRWM_SMT_MAX_ISA=avx2 python experiments/operator_speed.py

All take [B, T, H, ·] arrays and return y and the gradient of every input. Last comes the time to
stream one token through a core, and through its linear maps alone.
"""

import statistics
import timeit
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags

from srwm_smt import bench, nn, ops

_ROUNDS = flags.DEFINE_integer("rounds", 7, "Rounds of timing; the median is reported.")
_KEEP = flags.DEFINE_bool("keep_freed_memory", False, "Tune the allocator, as the commands do.")
_SHAPES = [(128, 6, 16, 16), (16, 50, 16, 16), (32, 150, 16, 16), (8, 1024, 16, 16)]
_TOKENS = 1000


def plain_srwm(x: jax.Array, w0: jax.Array) -> jax.Array:
    return ops.unroll(ops.srwm_step, jnp.broadcast_to(w0, (len(x), *w0.shape)), x)[0]


def plain_delta_rule(*inputs: jax.Array) -> jax.Array:
    batch, _, heads, d = inputs[0].shape
    zeros = jnp.zeros((batch, heads, d, d), inputs[0].dtype)
    return ops.unroll(lambda f, x: ops.delta_rule_step(f, *x), zeros, inputs)[0]


def linear_maps(params: Any, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
    for mixer, ff in zip(params["mixers"].values(), params["feedforwards"].values(), strict=True):
        x = x @ mixer["out"]["kernel"] @ ff["up"]["kernel"] @ ff["down"]["kernel"]
    return x, state


def microseconds_a_token() -> dict[str, float]:
    """Through two SRWM layers of width 128, waiting for each output."""
    core = nn.as_functions(nn.SRWM, 128, layers=2)
    params = core.init(jax.random.key(0))
    arguments = params, jnp.ones((1, 1, 128)), core.initial_state(params, 1)
    steps = {"core": jax.jit(core.apply), "linear maps": jax.jit(linear_maps)}

    def seconds(step: Any) -> float:
        return timeit.timeit(lambda: step(*arguments)[0].block_until_ready(), number=_TOKENS)

    rounds = [{name: seconds(x) for name, x in steps.items()} for _ in range(_ROUNDS.value + 1)]
    return {x: round(1e6 / _TOKENS * statistics.median(r[x] for r in rounds[1:])) for x in steps}


def main(_: list[str]) -> None:
    if _KEEP.value:
        bench.keep_freed_memory()
    rows = []
    for name, plain in (("srwm", plain_srwm), ("delta_rule", plain_delta_rule)):
        rows += bench.run([name], _SHAPES, _ROUNDS.value, baselines={"plain": plain})
    print(bench.machine(), bench.table(rows), sep="\n\n")
    print("\nMicroseconds a token:", microseconds_a_token())


if __name__ == "__main__":
    app.run(main)
