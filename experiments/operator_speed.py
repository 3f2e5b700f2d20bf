"""Times each implementation against a plain scan under autodiff, which keeps every step's matrix.

    python experiments/operator_speed.py
    SRWM_SMT_MAX_ISA=avx2 python experiments/operator_speed.py

All take [B, T, H, ·] arrays and return y and the gradient of every input.
"""

import jax
import jax.numpy as jnp
from absl import app, flags

from srwm_smt import bench, ops

_ROUNDS = flags.DEFINE_integer("rounds", 7, "Rounds of timing; the median is reported.")
_SHAPES = [(128, 6, 16, 16), (16, 50, 16, 16), (32, 150, 16, 16), (8, 1024, 16, 16)]


def plain_srwm(x: jax.Array, w0: jax.Array) -> jax.Array:
    return ops.unroll(ops.srwm_step, jnp.broadcast_to(w0, (len(x), *w0.shape)), x)[0]


def plain_delta_rule(*inputs: jax.Array) -> jax.Array:
    batch, _, heads, d = inputs[0].shape
    zeros = jnp.zeros((batch, heads, d, d), inputs[0].dtype)
    return ops.unroll(lambda f, x: ops.delta_rule_step(f, *x), zeros, inputs)[0]


def main(_: list[str]) -> None:
    rows = []
    for name, plain in (("srwm", plain_srwm), ("delta_rule", plain_delta_rule)):
        rows += bench.run([name], _SHAPES, _ROUNDS.value, baselines={"plain": plain})
    print(bench.machine(), bench.table(rows), sep="\n\n")


if __name__ == "__main__":
    app.run(main)
