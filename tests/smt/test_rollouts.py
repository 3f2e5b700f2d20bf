"""Chunks and rematerialisation change the memory needed, and no value."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from srwm_smt import load_config, smt
from srwm_smt.smt import losses
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.training import mesh
from tests.helpers import ROOT, TINY, assert_close
from tests.marks import cases

CONTEXT, KEY = 3, jax.random.key(0)
ONE_PASS = {"model.encoder": "one_pass", "model.encoder_layers": 2}
RECIPE = {"model.encoder": "recurrent", "model.updater": "gated", "dmt.sweeps": 1}
PAPERS_STACK = str(ROOT / "experiments/studies/configs/stack.py")


def last_phase(changes):
    config = load_config(PAPERS_STACK, TINY | {"model.context": CONTEXT} | changes)
    experiment = SMTExperiment(config, Path())
    phase = experiment.phases()[-1]
    return experiment, phase, phase.draw(np.random.default_rng(1), 8)


def assert_same_on_two_devices(experiment, phase, batch, reference):
    def chunked(params, batch):
        found = jax.value_and_grad(lambda p: phase.loss(p, batch, KEY)[0])(params)
        return jax.lax.pmean(found, mesh.AXIS)

    specs = {"in_specs": (PartitionSpec(), PartitionSpec(mesh.AXIS)), "out_specs": PartitionSpec()}
    sharded = jax.shard_map(chunked, mesh=mesh.data_mesh(), check_vma=False, **specs)
    whole = jax.value_and_grad(lambda p: reference(experiment.model(p), jax.device_put(batch)))
    params = experiment.initial_params
    assert_close(jax.jit(sharded)(params, batch), jax.jit(whole)(params), 1e-3)


def whole_rollout_loss(model, batch, every, truncate):
    """DMT from the public, plain functions."""
    rnn, steps = model.rnn, batch.take(slice(CONTEXT - 1, None))
    times = np.arange(steps.inputs.shape[1])
    labels = model.teacher.encode(batch.inputs, batch.input_mask, times=CONTEXT - 1 + times)
    first, x = jax.lax.stop_gradient(labels[:, 0]), rnn.embed(steps.inputs[:, 1:])
    start = jnp.where(steps.input_mask[:, :1, None], first, rnn.core.empty_memory())
    mask = steps.input_mask & (times % every == 0)
    options = {"truncate": truncate or None, "mask": mask[:, 1:]}
    dynamics = smt.rollout_loss(rnn.core.update, start, x, labels[:, 1:], **options)
    dynamics *= mask[:, 1:].sum() / mask.sum()  # The trainer counts m_0 too, which has no error.
    memories = jnp.concatenate([start[:, None], smt.roll_out(rnn.core.update, start, x)], 1)
    predictions = rnn.head(rnn.core.read(jax.lax.stop_gradient(memories)))
    scores = rnn.head.scores(predictions, steps.targets)
    return 10 * dynamics + scores["loss"].mean(where=steps.target_mask)


@cases(
    "every truncate more",
    [
        (1, 1, {"model.bottleneck": 2}),
        (3, 2, {}),
        (2, 0, {"model.remat": 4}),
        (16, 1, {}),
        (4, 2, {}),
        (3, 2, ONE_PASS),
        (3, 2, RECIPE),
    ],
    quick=lambda every, truncate, more: every == 4 or more is ONE_PASS,
)
def test_dmt_in_chunks_on_two_devices_is_the_whole_rollouts(every, truncate, more):
    changes = {"dmt.label_every": every, "dmt.truncate": truncate, "dmt.start_share": 0.5}
    experiment, phase, batch = last_phase(changes | more | {"task.length": 12, "dmt.rollout": 8})
    assert 0 < batch.input_mask[:, CONTEXT - 1].mean() < 1

    whole = functools.partial(whole_rollout_loss, every=every, truncate=truncate)
    assert_same_on_two_devices(experiment, phase, batch, whole)


def step_by_step(model, batch, truncate):
    """Any core's loss as its equation reads, by BPTT or from a teacher."""
    rnn, state, outputs = model.rnn, None, []
    for t in range(batch.inputs.shape[1]):
        if truncate and t % truncate == 0:
            state = jax.lax.stop_gradient(state)
        advance = rnn.core if model.teacher is None else rnn.core.memories
        output, state = advance(rnn.embed(batch.inputs[:, t : t + 1]), state)
        outputs.append(output)
    outputs, dynamics = jnp.concatenate(outputs, 1), 0
    if model.teacher is not None:
        labels = jax.lax.stop_gradient(model.teacher.encode(batch.inputs, batch.input_mask))
        dynamics = jnp.square(outputs - labels).mean((2, 3)).mean(where=batch.input_mask)
        outputs = rnn.core.read(jax.lax.stop_gradient(outputs))
    scores = rnn.head.scores(rnn.head(outputs), batch.targets)
    return 10 * dynamics + scores["loss"].mean(where=batch.target_mask)


@cases(
    "method core truncate",
    [("smt", "srwm", 3), ("smt", "lstm", 0), ("bptt", "deltanet", 2), ("bptt", "memory", 3)],
    quick=lambda method, core, truncate: core in ("srwm", "deltanet"),
)
def test_any_core_in_chunks_on_two_devices_is_the_step_by_step_loss(method, core, truncate):
    changes = {"method": method, "core.name": core, "core.layers": 1, "task.length": 5}
    experiment, phase, batch = last_phase(
        changes | {"dmt.truncate": truncate, "bptt.truncate": truncate}
    )
    whole = functools.partial(step_by_step, truncate=truncate)
    assert_same_on_two_devices(experiment, phase, batch, whole)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dynamics_loss", {"phases": "smt"}),
        ("rollout_loss", {}),
        ("rollout_loss", {"dmt.sweeps": 1}),
        ("rollout_loss", {"core.name": "lstm"}),
    ],
)
def test_the_trainers_loss_is_built_on_the_public_one(name, changes, monkeypatch):
    experiment, phase, batch = last_phase(changes)
    public = getattr(smt, name)

    def zero(*arguments, **options):
        return 0.0, public(*arguments, **options)[1]

    assert getattr(losses, name) is public
    monkeypatch.setattr(losses, name, zero)
    error = jax.jit(lambda *x: phase.loss(*x, KEY)[1]["dynamics_loss"])
    assert error(experiment.initial_params, batch) == 0


def compiled_gradient(changes):
    experiment, phase, batch = last_phase(changes)
    gradient = jax.jit(jax.grad(lambda params, batch: phase.loss(params, batch, KEY)[0]))
    compiled = gradient.lower(experiment.initial_params, batch).compile()
    run = functools.partial(compiled, experiment.initial_params, batch)
    return run, compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_dmts_memory_grows_with_the_reach_of_its_gradients_and_not_the_rollout():
    short, long, far = (
        compiled_gradient({"dmt.rollout": rollout, "dmt.truncate": truncate})[1]
        for rollout, truncate in [(32, 8), (256, 8), (256, 64)]
    )
    assert long < 1.1 * short
    assert far > 4 * long


@pytest.mark.slow
def test_remat_gives_bptts_gradients_in_less_memory():
    (plain, much), (remat, little) = (
        compiled_gradient({"method": "bptt", "task.length": 66, "model.remat": x}) for x in (0, 8)
    )
    assert_close(remat(), plain())
    assert little < much / 3
