"""The gated cell's CPU kernel and its plain form, against the equations in float64."""

import chex
import jax
import numpy as np
import pytest

from srwm_smt import ops
from srwm_smt.ops import cpu, gated
from srwm_smt.ops.cpu.library import INSTRUCTION_SETS
from srwm_smt.training import costs
from tests.helpers import assert_close, normal


def problem(batch, length, n=48, inputs=16, hidden=80):
    first, second = normal(0, n + inputs, hidden) / 8, normal(1, hidden, 2 * n) / 8
    weights = gated.Weights(first, second, normal(2, hidden), normal(3, 2 * n) - 1)
    return normal(4, batch, n), normal(5, batch, length, inputs), weights


def by_the_equations(m, x, weights):
    (w1, w2, b1, b2), memories = (np.float64(w) for w in weights), []
    for t in range(x.shape[1]):
        a = np.hstack([m, x[:, t]]) @ w1 + b1
        gelu = a * (1 + np.tanh(np.sqrt(2 / np.pi) * (a + 0.044715 * a**3))) / 2
        gate, candidate = np.split(gelu @ w2 + b2, 2, axis=1)
        z = 1 / (1 + np.exp(-gate))
        m = (1 - z) * m + 2 * z * candidate
        memories.append(m := m / np.sqrt(np.square(m).mean(1, keepdims=True)))
    return np.stack(memories, 1)


@pytest.mark.parametrize("size", [(43, 9), (2, 3), (3, 1), (30, 5, 10, 6, 7)])
def test_the_memories_follow_the_equations(size):
    memories = jax.jit(gated.unroll)(*problem(*size))
    chex.assert_shape(memories, (*size[:2], None))
    assert_close(memories, by_the_equations(*problem(*size)), 1e-5)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("batch", "length", "truncate"), [(43, 9, 4), (1, 150, None), (301, 1, None)]
)
def test_the_kernels_gradient_is_autodiffs(monkeypatch, instructions, batch, length, truncate):
    if reason := cpu.missing() or (
        jax.default_backend() != "cpu" and "the default device is not a CPU"
    ):
        pytest.skip(reason)
    monkeypatch.setenv("SRWM_SMT_MAX_ISA", instructions)
    if cpu.instruction_set() != instructions:
        pytest.skip(f"this processor has no {instructions}")

    def plain(m, x, weights, truncate):
        return ops.unroll(lambda m, x: (gated.step(m, x, weights),) * 2, m, x, truncate=truncate)[0]

    def traced(unroll):
        weights = normal(6, batch, length, 48)
        loss = lambda arrays: (unroll(*arrays, truncate=truncate) * weights).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(loss)).trace(arrays)

    arrays = problem(batch, length)
    ours, autodiff = traced(gated.unroll), traced(plain)
    assert "srwm_smt_gated" in str(ours.jaxpr)
    assert costs.model_flops(ours.jaxpr) == costs.model_flops(autodiff.jaxpr)
    assert_close(*(x.lower().compile()(arrays) for x in (ours, autodiff)), 2e-5)
