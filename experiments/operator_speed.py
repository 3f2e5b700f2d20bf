"""Times the `cpu` kernels against a plain scan under autodiff, and compares working memory.

    python experiments/operator_speed.py
    SRWM_SMT_MAX_ISA=avx2 python experiments/operator_speed.py

Both sides take [B, T, H, ·] arrays and return y and the gradient of every input.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags

from srwm_smt import ops
from srwm_smt.ops import cpu

_ROUNDS = flags.DEFINE_integer("rounds", 7, "Rounds of timing; the median is reported.")
_HEADS = flags.DEFINE_integer("heads", 16, "H.")
_HEAD_SIZE = flags.DEFINE_integer("head_size", 16, "d.")
_SHAPES = ((2048, 6), (256, 50), (512, 150), (128, 1024))  # B·H and T
_KERNEL_CALLS_PER_ROUND = 5


def plain_srwm(x: jax.Array, w0: jax.Array) -> tuple[jax.Array, jax.Array]:
    return ops.unroll(ops.srwm_step, jnp.broadcast_to(w0, (len(x), *w0.shape)), x)


def plain_delta_rule(*inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    batch, _, heads, d = inputs[0].shape
    zeros = jnp.zeros((batch, heads, d, d))
    return ops.unroll(lambda f, x: ops.delta_rule_step(f, *x), zeros, inputs)


def arguments(operator: str, batch: int, length: int) -> tuple[jax.Array, ...]:
    """A cotangent for y, then the operator's inputs."""
    heads, d = _HEADS.value, _HEAD_SIZE.value
    d_y, q, k, v = jax.random.normal(jax.random.key(0), (4, batch, length, heads, d))
    if operator == "srwm":
        return d_y, v, jax.random.normal(jax.random.key(1), (heads, d, 3 * d + 4)) / d**0.5
    return d_y, jax.nn.softmax(q), jax.nn.softmax(k), v, jax.nn.sigmoid(q[..., 0])


def compile_both_passes(operator: Callable[..., Any], inputs: tuple[jax.Array, ...]) -> Any:
    def both_passes(d_y: jax.Array, *inputs: jax.Array) -> Any:
        y, backward = jax.vjp(lambda *xs: operator(*xs)[0], *inputs)
        return y, backward(d_y)

    return jax.jit(both_passes).lower(*inputs).compile()


def milliseconds(function: Any, inputs: tuple[jax.Array, ...]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*inputs))
    return 1e3 * (time.perf_counter() - start)


def main(_: list[str]) -> None:
    print(f"JAX {jax.__version__}, {cpu.instruction_set()}, d = {_HEAD_SIZE.value}\n")
    print("| Operator | B·H, T | Plain, ms | `cpu`, ms | Ratio | Plain, MB | `cpu`, MB |")
    print("|---|---|---|---|---|---|---|")
    for name, reference in (("srwm", plain_srwm), ("delta_rule", plain_delta_rule)):
        for heads, length in _SHAPES:
            inputs = arguments(name, heads // _HEADS.value, length)
            native = functools.partial(getattr(ops, name), implementation="cpu")
            plain, kernel = (compile_both_passes(f, inputs) for f in (reference, native))
            slow, fast = [], []
            for _ in range(_ROUNDS.value):  # In turns, so that both meet the same machine.
                slow.append(milliseconds(plain, inputs))
                fast += [milliseconds(kernel, inputs) for _ in range(_KERNEL_CALLS_PER_ROUND)]
            a, b = statistics.median(slow), statistics.median(fast)
            memory = (f.memory_analysis().temp_size_in_bytes / 1e6 for f in (plain, kernel))
            figures = f"{a:.1f} | {b:.2f} | {a / b:.0f} | " + " | ".join(f"{m:.1f}" for m in memory)
            print(f"| `{name}` | {heads}, {length} | {figures} |", flush=True)


if __name__ == "__main__":
    app.run(main)
