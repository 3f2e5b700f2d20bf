"""Parallel rollouts against sequential ones."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import InputError, load_config, smt
from srwm_smt.runs import methods
from srwm_smt.smt.experiment import SMTExperiment
from tests.helpers import TINY, assert_close, normal

BATCH, LENGTH = 2, 11
WEIGHTS, INPUTS = 0.6 * normal(0, 3, 3), normal(1, BATCH, LENGTH, 3)
INITIAL = {"h": normal(2, BATCH, 3), "sum": normal(3, BATCH, 1, 2)}
ZEROS = jax.tree.map(lambda x: np.zeros((BATCH, LENGTH, *x.shape[1:]), np.float32), INITIAL)


def cell(weights, state, x):
    h = jnp.tanh(state["h"] @ weights + x)
    return {"h": h, "sum": state["sum"] + h[:, None, :2]}  # A sum forgets no error.


def sequential(weights=WEIGHTS, initial=INITIAL, **options):
    return smt.roll_out(functools.partial(cell, weights), initial, INPUTS, **options)


def parallel(weights=WEIGHTS, initial=INITIAL, guess=ZEROS, **options):
    step = functools.partial(cell, weights)
    return smt.parallel_roll_out(step, initial, INPUTS, guess, **options)


def gradients(roll_out, **options):
    def loss(*arguments):
        return sum(jnp.sin(x).sum() for x in roll_out(*arguments, **options).values())

    return jax.jit(jax.grad(loss, (0, 1)))(WEIGHTS, INITIAL)


@pytest.mark.parametrize(("sweeps", "block"), [(1, 4), (2, 3), (5, 1)])
def test_each_jacobi_sweep_makes_one_more_block_exact(sweeps, block):
    errors = np.abs(parallel(sweeps=sweeps, block=block)["sum"] - sequential()["sum"])
    np.testing.assert_array_equal(errors.max((0, 2, 3)) < 1e-5, np.arange(LENGTH) < sweeps * block)


@pytest.mark.parametrize("method", ["jacobi", "newton"])
def test_the_true_rollout_is_a_fixed_point(method):
    assert_close(parallel(guess=sequential(), sweeps=2, block=2, method=method), sequential())


@pytest.mark.parametrize("block", [1, 2])
def test_newton_finds_the_rollout_and_its_gradient_before_jacobi_could(block):
    options = {"sweeps": 7 // block + 1, "block": block, "method": "newton"}
    assert_close(parallel(**options), sequential())
    assert_close(gradients(parallel, **options), gradients(sequential), 1e-3)


def test_truncated_gradients_are_the_sequential_ones():
    found = gradients(parallel, sweeps=3, block=4, truncate=2)
    assert_close(found, gradients(sequential, truncate=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sweeps": 0}, "at least 1, got 0"), ({"sweeps": 1, "method": "deer"}, "method 'deer'")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        parallel(**options)


@pytest.mark.parametrize(
    ("changes", "sweeping"),
    [
        (
            {"phases": "dmt", "dmt.truncate": 1, "dmt.label_every": 2, "dmt.start_share": 0.5},
            {"dmt.sweeps": 3, "dmt.block": 3},
        ),
        pytest.param(
            {"method": "bptt"},
            {"bptt.sweeps": 3, "bptt.block": 4, "bptt.sweep_method": "newton"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dmt", "bptt"],
)
def test_enough_sweeps_give_a_phase_its_sequential_loss_and_gradient(changes, sweeping):
    def both(overrides):
        experiment = SMTExperiment(load_config("smt/stack", TINY | changes | overrides), Path())
        (phase,) = experiment.phases()
        batch = phase.draw(np.random.default_rng(0), 4)
        differentiated = jax.jit(jax.value_and_grad(phase.loss, has_aux=True))
        value, gradient = differentiated(experiment.initial_params, batch, jax.random.key(0))
        return value, jnp.concatenate([x.ravel() for x in gradient.values()])

    assert_close(both(sweeping), both({}))


def test_sweeps_are_refused_for_other_cores():
    with pytest.raises(InputError, match=r"bptt\.sweeps needs the memory core, got 'srwm'"):
        methods.resolve(load_config("formal/parity", {"bptt.sweeps": 2}))


def test_the_sweeps_of_a_phase_that_does_not_run_are_ignored():
    changes = {"method": "bptt", "core.name": "srwm", "dmt.sweeps": 1}
    assert methods.resolve(load_config("smt/needle_long", changes)).core.name == "srwm"
