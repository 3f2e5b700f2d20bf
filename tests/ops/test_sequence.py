import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import InputError, ops
from tests.helpers import assert_close, normal


def running_sum(total, x):
    return total + x, total + x


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_reset_applies_before_its_step_and_to_its_row(self):
        reset = np.array([[0, 0, 1, 0], [0, 0, 0, 0]], bool)
        unroll = self.variant(lambda s, x: ops.unroll(running_sum, s, x, reset=reset))
        y, last = unroll(np.full(2, 10.0), np.ones((2, 4)))
        np.testing.assert_array_equal(y, [[11, 12, 1, 2], [11, 12, 13, 14]])
        np.testing.assert_array_equal(last, [2, 14])


@pytest.mark.parametrize("remat", [None, 3])
@pytest.mark.parametrize(
    ("truncate", "reached"),
    [(None, [1] * 7), (1, [0, 0, 0, 0, 0, 0, 1]), (4, [0, 0, 0, 0, 1, 1, 1]), (7, [1] * 7)],
)
def test_truncation_cuts_gradients_at_multiples(truncate, reached, remat):
    def last(x):
        return ops.unroll(running_sum, jnp.zeros(1), x, truncate=truncate, remat=remat)[1][0]

    total, gradient = jax.jit(jax.value_and_grad(last))(jnp.ones((1, 7)))
    assert total == 7
    np.testing.assert_array_equal(gradient[0], reached)


def test_the_first_segment_reaches_the_initial_state():
    def total(state):
        return ops.unroll(running_sum, state, jnp.ones((1, 7)), truncate=3)[0].sum()

    assert jax.grad(total)(jnp.zeros(1)) == 3


def cell(state, x):
    h = jnp.tanh(state["h"] * x["a"] + x["b"][:, None])
    return {"h": h}, (h.sum(-1), h[:, :2])


@pytest.mark.parametrize("remat", [1, 4, 5, 99])
def test_rematerialisation_changes_no_value_and_no_gradient(remat):
    inputs, state = {"a": normal(0, 2, 10, 3), "b": normal(1, 2, 10)}, {"h": normal(2, 2, 3)}
    reset = normal(3, 2, 10) > 1

    def loss(arguments, remat):
        state, inputs, fresh = arguments
        results = ops.unroll(cell, state, inputs, reset=reset, reset_state=fresh, remat=remat)
        return sum(jnp.square(x).sum() for x in jax.tree.leaves(results))

    arguments = state, inputs, {"h": normal(4, 3)}
    both = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(both(arguments, remat), both(arguments, None), 1e-5)


def test_rematerialisation_saves_memory():
    def working_memory(remat):
        def loss(x):
            inputs = {"a": x[..., None], "b": x}
            return ops.unroll(cell, {"h": jnp.ones((2, 512))}, inputs, remat=remat)[0][0].sum()

        compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((2, 1024))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert working_memory(32) < working_memory(None) / 8


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (np.ones(3), {}, r"inputs must be arrays of \[B, T, ...\]"),
        ((np.ones((2, 3)), np.ones((2, 4))), {}, "with one B and T"),
        (np.ones((2, 3)), {"truncate": 0}, "truncate must be None or a positive"),
        (np.ones((2, 3)), {"remat": 1.5}, "remat must be None or a positive"),
    ],
)
def test_bad_arguments_are_named(inputs, options, message):
    with pytest.raises(InputError, match=message):
        ops.unroll(running_sum, np.ones(2), inputs, **options)
