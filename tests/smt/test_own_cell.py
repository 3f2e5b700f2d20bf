"""The teacher and the losses in a user's own loop, with a user's own cell."""

import json
import runpy
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from srwm_smt import InputError, smt
from tests.helpers import ROOT, assert_close, normal

KEY = jax.random.key(0)
INPUTS, MASK = normal(0, 4, 5, 3), np.arange(20).reshape(4, 5) % 7 < 5
MEMORIES = {"a": normal(1, 4, 5, 3), "b": (normal(2, 4, 5, 2, 3),)}
INITIAL = jax.tree.map(lambda x: 2 * x[:, 0], MEMORIES)


def cell(weight):
    def step(state, x):
        a = jnp.tanh(weight * state["a"] + x)
        return {"a": a, "b": (state["b"][0] / 2 + a[:, None],)}

    return step


def in_a_loop(weight, own_states, truncate=None):
    state, errors = INITIAL, []
    for t in range(5):
        if truncate and t % truncate == 0:
            state = jax.lax.stop_gradient(state)
        new, label = cell(weight)(state, INPUTS[:, t]), jax.tree.map(lambda x: x[:, t], MEMORIES)  # noqa: B023
        squares = ((new["a"] - label["a"]) ** 2).sum(1)
        errors.append((squares + ((new["b"][0] - label["b"][0]) ** 2).sum((1, 2))) / 9)
        state = new if own_states else label
    return jnp.stack(errors, 1)[MASK].mean()


class LossesTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_dynamics_loss_steps_from_the_teachers_memories(self):
        def loss(weight):
            return smt.dynamics_loss(cell(weight), INITIAL, INPUTS, MEMORIES, mask=MASK)

        expected = jax.value_and_grad(in_a_loop)(0.7, own_states=False)
        assert_close(self.variant(jax.value_and_grad(loss))(0.7), expected)

    @chex.variants(with_jit=True, without_jit=True)
    def test_rollout_loss_steps_from_the_cells_own_states(self):
        for truncate in (1, 2, None):

            def loss(weight, memories, truncate=truncate):
                options = {"truncate": truncate, "mask": MASK}
                return smt.rollout_loss(cell(weight), INITIAL, INPUTS, memories, **options)

            value, (gradient, to_teacher) = self.variant(jax.value_and_grad(loss, (0, 1)))(
                0.7, MEMORIES
            )
            assert_close((value, gradient), jax.value_and_grad(in_a_loop)(0.7, True, truncate))
            assert not any(x.any() for x in jax.tree.leaves(to_teacher))


def small_teacher(**options):
    return smt.Teacher(5, 8, context=4, head_size=4, encoder_layers=1, rngs=nnx.Rngs(0), **options)


@pytest.mark.slow
def test_an_axis_of_the_users_own_gives_the_whole_batchs_loss_and_gradient():
    teacher, tokens = small_teacher(), np.random.default_rng(0).integers(5, size=(4, 5))
    batch = smt.Sequences(tokens, tokens[::-1], np.ones((4, 5), bool), MASK)

    def loss(teacher, batch, axis_name=None):
        memories, options = teacher.encode(batch.inputs), {"mask": batch.target_mask}
        options["axis_name"] = axis_name
        given = (lambda m, x: m * x[:, None, None] / 4, memories[:, 0], batch.inputs, memories)
        return (
            teacher.decoder_scores(memories, batch, future=3, axis_name=axis_name)["loss"]
            + smt.dynamics_loss(*given, **options)
            + smt.rollout_loss(*given, **options)
            + smt.uniformity_loss(memories, KEY, **options)
        )

    def on_each(teacher, batch):
        return jax.lax.pmean(loss(teacher, batch, "mine"), "mine")

    devices = jax.sharding.Mesh(jax.devices(), ("mine",))
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("mine")), "out_specs": PartitionSpec()}
    sharded = jax.shard_map(on_each, mesh=devices, **specs)
    found, expected = (jax.jit(jax.value_and_grad(f))(teacher, batch) for f in (sharded, loss))
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize("encoder", ["one_pass", "windowed"])
def test_a_memory_depends_on_its_context_alone(encoder):
    teacher, tokens = small_teacher(encoder=encoder, normalize=jnp.tanh), np.zeros((2, 9), int)
    tokens[1, 2] = 1
    memories = jax.jit(teacher.encode)(tokens)
    chex.assert_shape(memories, (2, 9, 2, 8))
    assert abs(memories).max() < 1
    differs = abs(memories[0] - memories[1]).max((1, 2)) > 1e-6
    np.testing.assert_array_equal(np.flatnonzero(differs), [2, 3, 4, 5])
    assert_close(teacher.encode(tokens, times=np.array([1, 5])), memories[:, [1, 5]])


def test_random_cut_points_score_no_target_past_the_end():
    teacher, tokens = small_teacher(), np.arange(6).reshape(1, 6) % 5
    batch = smt.Sequences(tokens, tokens, tokens >= 0, tokens >= 0)
    memory = teacher.encode(tokens)[:, 5:]
    score = jax.jit(lambda batch, t: teacher.decoder_scores(memory, batch, future=4, times=t))
    expected = -jax.nn.log_softmax(teacher.read(memory))[0, 0, 0]
    assert_close(score(batch, jnp.array([5]))["loss"], expected)


def test_a_memory_is_cut_into_the_states_arrays_and_normalised():
    like, memory = (np.zeros((1, 2)), np.zeros((1, 2, 2))), jnp.arange(12.0).reshape(2, 2, 3)
    step = smt.on_memories(lambda s, x: (s[0] + x, -s[1]), like, normalize=lambda m: 2 * m)
    np.testing.assert_array_equal(step(memory, 10.0)[1], [[32, 34, -16], [-18, -20, -22]])
    scaled = smt.on_memories(lambda s, x: s, like)(memory, None)
    assert_close(jnp.square(scaled).mean(-1), np.ones((2, 2)))


FLAT = normal(0, 4, 5, 2, 3)


@pytest.mark.parametrize("loss", [smt.dynamics_loss, smt.rollout_loss])
@pytest.mark.parametrize(
    ("step", "initial", "memories", "message"),
    [
        (lambda s, x: (s, x), FLAT[:, 0], FLAT, "must return its new state alone"),
        (lambda s, x: s[:, :1], FLAT[:, 0], FLAT, r"\[4, 2, 3\], got \[4, 1, 3\]"),
        (cell(1.0), INITIAL, FLAT, "see smt.on_memories"),
        (lambda s, x: s, (), (), "Only a state of float arrays can be taught"),
        (lambda s, x: s, np.zeros(4, int), FLAT, "Only a state of float arrays"),
        (lambda s, x: s, FLAT[:, 0], FLAT[:, :4], r"one length T, got \[4, 5\]"),
        (smt.on_memories(cell(1.0), INITIAL), FLAT[:, 0], FLAT, "width = 6 numbers, got 9"),
        (smt.on_memories(lambda s, x: (s, x), FLAT[0]), FLAT[:, 0], FLAT, "new state alone"),
    ],
)
def test_a_cell_that_cannot_be_taught_is_refused(loss, step, initial, memories, message):
    with pytest.raises(InputError, match=message):
        loss(step, initial, INPUTS, memories)


@pytest.mark.slow
def test_the_example_teaches_a_gru():
    script = ROOT / "experiments/own_cell.py"
    assert len(script.read_text("utf-8").splitlines()) <= 80
    printed = subprocess.run([sys.executable, script], capture_output=True, check=True).stdout
    assert json.loads(printed)["test/accuracy"] >= 0.99


@pytest.mark.slow
def test_the_example_teaches_an_lstm_whose_state_is_a_pair(optimized):
    main = runpy.run_path(str(ROOT / "experiments/own_cell.py"))["main"]
    assert main(nnx.LSTMCell)["test/accuracy"] >= 0.99
