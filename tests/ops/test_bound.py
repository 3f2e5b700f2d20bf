"""What `radius` promises. test_operators.py compares the implementations under it."""

import functools

import numpy as np
import pytest
from flax import nnx

from srwm_smt import bench, ops
from srwm_smt.nn.cores import make_core
from tests.helpers import assert_close, normal
from tests.ops.test_memory import working_memory


def test_each_step_is_the_published_one_and_then_a_shrinking():
    x, w0, offset = normal(0, 2, 4, 3, 5), normal(1, 3, 5, 19), np.zeros((2, 3, 5, 19), np.float32)
    outputs = []
    for t in range(4):
        y, offset = ops.srwm(x[:, t : t + 1], w0, offset, implementation="scan")
        offset /= np.sqrt(1 + np.linalg.norm(offset, axis=(2, 3), keepdims=True) ** 2 / 1.5**2)
        outputs.append(y)
    bounded = ops.srwm(x, w0, radius=1.5, implementation="scan")
    assert_close(bounded, (np.concatenate(outputs, 1), offset))


def test_it_holds_on_inputs_that_blow_up_the_published_form():
    x, w0 = normal(0, 1, 20_000, 32, 16), normal(1, 32, 16, 52) / 4
    assert not np.abs(ops.srwm(x, w0)[1]).max() < 1000 * np.abs(w0).max()
    y, offset = ops.srwm(x, w0, radius=8)
    assert 1 < np.linalg.norm(offset, axis=(2, 3)).max() < 8
    limit = np.linalg.norm(x, axis=-1) * (np.linalg.norm(w0, axis=(1, 2)) + 8)
    assert (np.linalg.norm(y, axis=-1) < limit).all()


def test_the_cpu_kernel_needs_no_more_memory(use):
    arguments = bench.random_inputs("srwm", 2, 256, 3, 16)
    plain, bounded = (
        working_memory(functools.partial(ops.srwm, radius=r, **use("cpu")), arguments)
        for r in (0, 8)
    )
    assert bounded == plain


@pytest.mark.parametrize("name", ["srwm", pytest.param("sr_deltanet", marks=pytest.mark.slow)])
def test_a_core_passes_it_on(name):
    def offset_and_gates(radius):
        core = make_core(name, 8, heads=2, layers=1, radius=radius, rngs=nnx.Rngs(0))
        (state,), gates = core(x := normal(0, 1, 20, 8))[1], core.inspect(x).gates
        return np.linalg.norm(state if name == "srwm" else state[0], axis=(2, 3)).max(), gates

    (free, free_gates), (held, held_gates) = offset_and_gates(0), offset_and_gates(0.05)
    assert held < 0.05 < free
    assert np.abs(free_gates - held_gates).max() > 1e-3
