import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from srwm_smt import load_config
from srwm_smt.nn.basic import unit_rms
from srwm_smt.smt import updaters
from srwm_smt.smt.model import build_model
from srwm_smt.training import parameters
from tests.helpers import assert_close, normal
from tests.marks import cases
from tests.tasks.helpers import built

MEMORY, X = unit_rms(normal(0, 2, 3, 2, 4)), normal(1, 2, 3, 4)


def build(kind):
    return kind((2, 4), parameters=2000, layers=2, dtype=jnp.float32, rngs=nnx.Rngs(0))


@cases("variant", ["cpu", "paper"], quick="cpu".__eq__)
def test_the_updaters_have_the_same_size(variant):
    def count(kind):
        config = load_config(f"smt/stack:{variant}", {"model.updater": kind})
        task = built(config.task)
        model = nnx.eval_shape(lambda: build_model(config, task, nnx.Rngs(0)))
        return parameters.count(model.rnn.core.updater)

    assert [count("mlp"), count("gru")] == pytest.approx([count("transformer")] * 2, rel=0.02)


@pytest.mark.parametrize("kind", [updaters.MLPUpdater, updaters.GRUUpdater])
def test_each_example_gets_its_own_memory(kind):
    update = jax.jit(build(kind).__call__)
    memory = update(MEMORY, X)
    chex.assert_equal_shape([memory, MEMORY])
    assert_close(memory[1, 2], update(MEMORY[1, 2], X[1, 2]))
    assert abs(update(MEMORY, -X) - memory).max((2, 3)).min() > 1e-3


def test_the_grus_gates_keep_or_forget_the_memory():
    gru = build(updaters.GRUUpdater)
    gru.gates.last.bias[...] = jnp.repeat(jnp.array([0.0, -50]), 8)
    assert_close(gru(MEMORY, X), MEMORY)
    gru.gates.last.bias[...] = jnp.repeat(jnp.array([-50.0, 50]), 8)
    assert_close(gru(MEMORY, X), gru(-MEMORY, X))
