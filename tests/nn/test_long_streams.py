"""By default, every core and shipped model stays finite on a stream of any length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import srwm_smt
from srwm_smt import nn
from srwm_smt.nn.cores import CORES, make_core
from tests.helpers import normal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]
PART = 2000


def largest_output(model, inputs, steps):
    """`inputs(seed)` gives a constant stream and one of noise, for `PART` steps."""
    state, largest, call = model.initial_state(2), [], jax.jit(lambda *x: model(*x))
    for seed in range(steps // PART):
        outputs, state = call(*inputs(seed), state)
        largest.append(np.abs(outputs).max())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    return np.max(largest)


def vectors(width):
    return lambda seed: [np.stack([np.ones((PART, width), np.float32), normal(seed, PART, width)])]


def ids(count):
    return lambda seed: [np.random.default_rng(seed).integers(count, size=(2, PART)) * [[0], [1]]]


@pytest.mark.parametrize("core", [nn.SRWM, nn.SRDeltaNet])
def test_only_the_published_layer_leaves_the_radius(core):
    def moved(**settings):
        _, state = core(128, rngs=nnx.Rngs(0), **settings)(jnp.ones((1, 20 * PART, 128)))
        return np.linalg.norm([jax.tree.leaves(x)[0] for x in state], axis=(-2, -1)).max()

    assert moved() < 16
    assert not moved(radius=0) < 16


@pytest.mark.parametrize("name", sorted(CORES.factories))
def test_a_core_stays_finite_for_a_million_steps(name):
    core = make_core(name, 32, rngs=nnx.Rngs(0), heads=2, window=8)
    assert largest_output(core, vectors(32), 10**6) < 1e4


@pytest.mark.parametrize("name", ["parity", "omniglot", "shakespeare"])
def test_a_shipped_model_stays_finite_for_a_million_steps(name):
    model = srwm_smt.load(f"pretrained:{name}").model
    inputs = ids(2 if name == "parity" else 65)
    if name == "omniglot":
        inputs = lambda seed: vectors(model.vision.features)(seed) + ids(20)(seed)  # noqa: E731
    assert largest_output(model, inputs, 10**6) < 1e4
