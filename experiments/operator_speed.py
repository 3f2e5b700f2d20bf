"""Times the `cpu` kernels against a plain scan under autodiff, which keeps every step's matrix.

    python experiments/operator_speed.py
    SRWM_SMT_MAX_ISA=avx2 python experiments/operator_speed.py

Both sides take [B, T, H, ·] arrays and return y and the gradient of every input.
"""

import jax
import jax.numpy as jnp
from absl import app, flags

from srwm_smt import bench, ops
from srwm_smt.bench import suite

_ROUNDS = flags.DEFINE_integer("rounds", 7, "Rounds of timing; the median is reported.")


def plain_srwm(x: jax.Array, w0: jax.Array) -> jax.Array:
    return ops.unroll(ops.srwm_step, jnp.broadcast_to(w0, (len(x), *w0.shape)), x)[0]


def plain_delta_rule(*inputs: jax.Array) -> jax.Array:
    batch, _, heads, d = inputs[0].shape
    zeros = jnp.zeros((batch, heads, d, d), inputs[0].dtype)
    return ops.unroll(lambda f, x: ops.delta_rule_step(f, *x), zeros, inputs)[0]


def main(_: list[str]) -> None:
    rows = []
    for name, plain in (("srwm", plain_srwm), ("delta_rule", plain_delta_rule)):
        operator = getattr(ops, name)
        functions = {"plain": plain, "cpu": lambda *xs, f=operator: f(*xs, implementation="cpu")[0]}
        for shape in suite.SHAPES["srwm"][:4]:
            arguments = bench.random_inputs(name, *shape)[:-1]
            measured = bench.compare(functions, arguments, rounds=_ROUNDS.value)
            rows += [{"operator": name, "shape": shape} | row for row in measured]
    print(suite.machine(), bench.table(rows), sep="\n\n")


if __name__ == "__main__":
    app.run(main)
