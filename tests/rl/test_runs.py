import base64
import contextlib
import io

import jax
import numpy as np
import pytest
from PIL import Image

import srwm_smt
from srwm_smt import load_config
from srwm_smt.environments import procgen
from srwm_smt.rl.experiment import RLExperiment
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints
from srwm_smt.training.step import initial_state, make_step, state_shapes
from tests.helpers import assert_close


def check_run(run, folder, games):
    folder = RunFolder.at(folder)
    assert run.results["finished"]
    assert run.results["deployed_step"] == run.results["step"]
    page, animations = folder.report.read_text("utf-8"), folder.read("analysis.json")["animations"]
    assert list(animations) == games
    for game, gif in animations.items():
        assert f"{game}: test" in page
        assert f"<figcaption>{game}</figcaption>" in page
        assert gif in page
    # An untrained agent can lose Leaper in two steps, so not every episode is long.
    frames = [Image.open(io.BytesIO(base64.b64decode(x))).n_frames for x in animations.values()]
    assert np.median(frames) > 5
    line = folder.read_metrics()[0]
    assert line["train/frames_per_second"] > 0
    assert 0 < line["train/learner_waiting_share"] < 1
    assert 0 < line["train/actor_inference_share"] < 1


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return srwm_smt.sweep("rl/recall:smoke", tmp_path_factory.mktemp("sweep"), success=0.0)


def test_a_run_reports_and_evaluates_again_to_the_same_metrics(swept):
    folder = swept.report.parent / swept.cells[0]["folder"]
    run = srwm_smt.load(folder)
    check_run(run, folder, ["recall"])
    assert run.results["test/score"] == 100 * run.results["test/recall/return"]
    assert run.evaluate() == run.results
    with pytest.raises(srwm_smt.InputError, match="cannot sample"):
        run.sample()


def test_a_stopped_run_resumes_with_its_optimiser_and_step_count(tmp_path, capsys):
    config = load_config("rl/recall:smoke", {"time_budget_seconds": 1e-6})
    phase = (experiment := RLExperiment(config)).phases()[0]

    def saved():
        like = state_shapes(phase, experiment.initial_params)
        state = checkpoints.resume(RunFolder(tmp_path), lambda _: like).state
        _, adam, _, schedule = state.opt_state
        return [int(x) for x in (state.step, adam.count, schedule.count)], adam

    assert not srwm_smt.train(config, tmp_path).results["finished"]
    counts, before = saved()
    assert counts == [1, 1, 1]
    srwm_smt.train(config, tmp_path)
    assert "Resuming from step 1" in capsys.readouterr().out
    counts, after = saved()
    assert counts == [2, 2, 2]
    # Adam's moments moved by one gradient from the saved ones.
    name = "policy/kernel"
    gradient = (after.mu[name] - 0.9 * before.mu[name]) / 0.1
    assert_close(after.nu[name], 0.999 * before.nu[name] + 0.001 * gradient**2)


def test_the_loss_is_a_sum_whatever_the_devices_and_micro_batches():
    whole = RLExperiment(load_config("rl/recall:smoke"))
    (phase,), params = whole.phases(), whole.initial_params
    with contextlib.closing(phase.collect(np.random.SeedSequence(0), 1)) as batches:
        batch = batches.next(params)
    (loss, _), gradients = jax.jit(jax.value_and_grad(phase.loss, has_aux=True))(
        params, jax.device_get(batch), None
    )
    norm = np.sqrt(sum(np.square(g).sum() for g in gradients.values()))

    (split,) = RLExperiment(load_config("rl/recall:smoke", {"train.accumulate": 2})).phases()
    state = initial_state(split, params)
    _, metrics = make_step(split, state)(state, batch, jax.random.key(0))
    assert_close((metrics["loss"], metrics["gradient_norm"]), (loss, norm))


def test_a_sweep_of_agents_picks_by_score(swept):
    assert swept.settings[0]["picked"]
    assert "test/score, by seed" in swept.report.read_text("utf-8")


@pytest.mark.slow
@pytest.mark.learning
def test_an_agent_learns_to_recall(optimized, tmp_path):
    changes = {"core.name": "deltanet", "core.heads": 4, "core.layers": 1, "train.steps": 400}
    changes |= {"env.least_delay": 3, "env.most_delay": 5, "train.unroll": 20}
    run = srwm_smt.train(load_config("rl/recall", changes | {"train.eval_every": 0}), tmp_path)
    assert run.results["test/score"] > 90


@pytest.mark.slow
@pytest.mark.parametrize("name", ["easy", "memory", "expert"])
def test_each_procgen_smoke_plays_the_real_games(envpool, name, tmp_path):
    run = srwm_smt.train(f"rl/procgen_{name}:smoke", tmp_path)
    env, results = run.config.env, run.results
    games = env.games.split(",")
    check_run(run, tmp_path, games)
    for split in ("train", "valid", "test"):
        scores = [procgen.score(x, env.mode, results[f"{split}/{x}/return"]) for x in games]
        assert results[f"{split}/score"] == pytest.approx(np.mean(scores), abs=0.5)
    assert results["test/score"] == pytest.approx(
        np.mean([results[f"test/score_{i}"] for i in (1, 2, 3)])
    )
