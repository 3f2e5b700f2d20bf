"""The trainer on a linear regression, with no method in the way."""

import contextlib
import dataclasses
import json
import shutil
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from srwm_smt import DivergenceError, InputError, nn
from srwm_smt.ops import sharding
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import mesh, optimizers
from srwm_smt.training.batches import Prefetched
from srwm_smt.training.checkpoints import read_deployed
from srwm_smt.training.progress_bar import ProgressBar
from srwm_smt.training.step import initial_state, make_step
from tests.helpers import assert_close, logged
from tests.training.regression import FIRST, PARAMS, SECOND, draw, loss, train


def one_step(phase, batch):
    state = initial_state(phase, PARAMS)
    return make_step(phase, state)(state, mesh.shard_batch(batch), jax.random.key(0))


def test_devices_together_take_the_whole_batchs_gradient():
    x, y, _ = draw(np.random.default_rng(0), 8)
    batch = x, y, np.arange(8) > 2  # One target on the first device, and four on the second.
    state, metrics = one_step(dataclasses.replace(FIRST, optimizer=optax.sgd(1.0)), batch)
    key = jax.random.fold_in(jax.random.key(0), 0)
    (value, _), gradients = jax.value_and_grad(loss, has_aux=True)(PARAMS, batch, key)
    assert jax.device_count() == 2
    assert_close(state.params, jax.tree.map(jnp.subtract, PARAMS, gradients), 1e-6)
    assert_close([metrics["loss"], metrics["max_input"]], [value, x.max()], 1e-6)


def test_accumulation_takes_the_same_step():
    x, y, _ = draw(np.random.default_rng(0), 16)
    phase = dataclasses.replace(
        FIRST,
        batch_size=16,
        optimizer=optax.sgd(1.0),
        loss=lambda params, batch, key: loss(params, batch, jax.random.key(0)),
    )
    batch = x, y, np.ones(16, bool)
    assert_close(one_step(dataclasses.replace(phase, accumulate=4), batch), one_step(phase, batch))


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(InputError, match=r"batch_size, 8, must be a multiple .*accumulate, 3"):
        dataclasses.replace(FIRST, accumulate=3)


def test_stopping_after_every_step_changes_nothing(tmp_path, capsys):
    _, undisturbed = train(tmp_path / "whole")
    for step in range(1, 8):
        progress, deployed = train(tmp_path / "parts", time_budget_seconds=1e-9)
        assert progress.step == step
        assert (f"Resuming from step {step - 1}" in capsys.readouterr().out) == (step > 1)
    chex.assert_trees_all_equal(deployed, undisturbed)
    whole, parts = (logged(tmp_path / name) for name in ("whole", "parts"))
    assert parts == whole
    assert sorted(path.name for path in (tmp_path / "parts/checkpoints").iterdir()) == ["6", "7"]
    assert list((tmp_path / "parts/tensorboard").glob("events.out.tfevents.*"))


def test_a_save_in_the_background_is_not_spoilt_by_the_next_step(tmp_path):
    _, undisturbed = train(tmp_path, checkpoint_seconds=0)
    lines = logged(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/7")
    chex.assert_trees_all_equal(train(tmp_path)[1], undisturbed)
    assert logged(tmp_path) == lines


def test_lines_written_after_the_checkpoint_are_dropped(tmp_path):
    train(tmp_path / "whole")
    train(tmp_path / "killed", time_budget_seconds=1e-9)
    with (tmp_path / "killed/metrics.jsonl").open("a") as lines:
        lines.write(json.dumps({"step": 2, "phase": "first", "first/loss": 9}) + '\n{"step": 3, "p')
    train(tmp_path / "killed")
    whole, killed = (logged(tmp_path / name) for name in ("whole", "killed"))
    assert killed == whole


def test_the_last_phases_best_validation_is_deployed_and_frozen_weights_stay(tmp_path):
    seen, losses = [], iter([0.1, 0.2, 0.5, 0.9])

    def validate(params):
        seen.append(jax.tree.map(np.array, params))
        return {"loss": next(losses)}

    progress, deployed = train(tmp_path, validate=validate)
    assert (progress.step, progress.deployed_step, progress.deployed_badness) == (7, 6, 0.5)
    chex.assert_trees_all_equal(deployed, seen[2])
    np.testing.assert_array_equal(seen[1]["a/w"], seen[3]["a/w"])
    assert seen[1]["b/w"] != seen[3]["b/w"]


def test_a_phase_that_competes_must_beat_the_best_before_it(tmp_path):
    losses, phases = iter([0.1, 0.2, 0.5, 0.9]), [FIRST, dataclasses.replace(SECOND, competes=True)]
    progress, _ = train(tmp_path, phases=phases, validate=lambda params: {"loss": next(losses)})
    assert (progress.step, progress.deployed_step, progress.deployed_badness) == (7, 2, 0.1)
    assert progress.validations == {"first": {"loss": 0.2}, "second": {"loss": 0.9}}


def test_phases_that_are_done_end_early_or_never_begin_and_resume_alike(tmp_path):
    done = {"is_done": lambda metrics: True}
    third = dataclasses.replace(SECOND, name="third")
    phases = [dataclasses.replace(FIRST, **done), dataclasses.replace(SECOND, **done), third]
    progress, undisturbed = train(tmp_path / "whole", phases=phases)
    assert (progress.step, progress.ended_early) == (2 + 3, {"first": 2, "second": 0})
    assert {line["phase"] for line in logged(tmp_path / "whole")} == {"first", "third"}
    for step in (1, 2, 3, 4, 5, 5):
        progress, deployed = train(tmp_path / "parts", phases=phases, time_budget_seconds=1e-9)
        assert progress.step == step
    chex.assert_trees_all_equal(deployed, undisturbed)
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")


def test_the_bar_counts_the_later_phases_in_the_time_left():
    with ProgressBar(FIRST, done=0, steps_after=27) as bar:
        bar.start_t -= 60
        bar.update()
        bar.show(0.5)
        assert bar.postfix.startswith("loss 0.5000, 30:0")  # 3 + 27 steps, at a minute each.


def test_divergence_names_its_step_and_keeps_the_last_good_checkpoint(tmp_path):
    broken = dataclasses.replace(SECOND, loss=lambda p, batch, key: (p["b/w"] * jnp.nan, {}))
    with pytest.raises(DivergenceError, match="at step 5, in second"):
        train(tmp_path, phases=[FIRST, broken], checkpoint_seconds=0)
    progress, deployed = read_deployed(RunFolder(tmp_path))
    assert progress.step == 4
    chex.assert_tree_all_finite(deployed)


def test_a_sharded_state_is_split_and_takes_the_same_step():
    batch, phase = draw(np.random.default_rng(0), 8), dataclasses.replace(FIRST, shard_state=True)
    state, _ = sharded = one_step(phase, batch)
    for tree in (state.params, state.opt_state[0].mu):
        assert [shard.data.shape for shard in tree["a/w"].addressable_shards] == [(2,), (2,)]
    assert_close(sharded, one_step(FIRST, batch), 1e-6)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda key, x: nn.dropout(x, 0.5, key),
        lambda key, x: sharding.own_draw(jax.random.normal, key, x.shape),
    ],
)
def test_an_examples_noise_does_not_depend_on_the_devices(noisy):
    key, x = jax.random.key(0), jnp.ones((6, 32))
    alone = noisy(key, x)
    assert_close(mesh.mapped(noisy)(key, x), alone, 1e-6)
    assert len(np.unique(alone, axis=0)) == 6


def test_each_module_is_clipped_alone():
    gradients = {"a/x": jnp.array(30.0), "a/y": jnp.array(40.0), "b/x": jnp.array(0.5)}
    clipped, _ = optimizers._clip_each_module(1.0).update(gradients, optax.EmptyState())
    assert_close(clipped, {"a/x": 0.6, "a/y": 0.8, "b/x": 0.5})


@pytest.mark.parametrize(
    ("name", "middle", "end"), [("constant", 2, 2), ("cosine", 1, 0), ("linear", 1, 0)]
)
def test_schedules_warm_up_first(name, middle, end):
    rate = optimizers.schedule(name, 2.0, steps=100, warmup_share=0.1)
    rates = [rate(step) for step in (0, 10, 55, 100)]
    np.testing.assert_allclose(rates, [2 / 11, 2, middle, end], atol=1e-6)


def test_batches_are_drawn_side_by_side_and_come_in_order():
    together = threading.Barrier(2, timeout=60)

    def slow_draw(step):
        if step < 2:
            together.wait()
        return step

    with contextlib.closing(Prefetched(slow_draw, range(10))) as batches:
        assert [batches.next({}) for _ in range(10)] == list(range(10))


@pytest.mark.parametrize(("criterion", "step"), [(None, 6), (lambda metrics: -metrics["loss"], 4)])
def test_a_phase_says_what_is_deployed(tmp_path, criterion, step):
    losses, phase = iter([0.0, 2.0, 1.0]), dataclasses.replace(FIRST, steps=6, criterion=criterion)
    progress, _ = train(tmp_path, phases=[phase], validate=lambda _: {"loss": next(losses)})
    assert progress.deployed_step == step


def test_muon_orthogonalises_hidden_maps_alone():
    names = ("rnn/core/up/kernel", "rnn/head/linear/kernel", "teacher/convolution/kernel")
    gradient = np.float32(np.random.default_rng(0).normal(size=(4, 25)) * [[1], [2], [5], [10]])
    gradients = dict.fromkeys(names, gradient)
    muon = optimizers.muon(lambda _: 1.0, weight_decay=0, clip_norm=0, b2=0.9, eps=1e-8)
    updates, _ = muon.update(gradients, muon.init(gradients), gradients)
    np.testing.assert_allclose(np.linalg.svdvals(updates[names[0]]), 1, atol=0.35)
    for name in names[1:]:  # Adam's first step has the same size everywhere.
        steps = updates[name] * np.sign(gradient)
        np.testing.assert_allclose(steps, steps.mean(), rtol=1e-4)
