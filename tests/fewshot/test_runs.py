"""Whole few-shot runs, on a small folder of patterns."""

import json
import re

import chex
import jax
import numpy as np
import pytest
from PIL import Image

import srwm_smt
from srwm_smt import InputError, cli, load_config
from srwm_smt.config import bundled
from srwm_smt.fewshot import classify
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.training import loop
from tests.helpers import encoded, logged, pattern, pattern_files, write_files


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("patterns"), pattern_files(60, 5))


def configured(patterns, name="fc100", **changes):
    settings = {"data.path": patterns, "episode.ways": 3, "episode.shots": 1, "core.layers": 1}
    settings |= {"episode.queries": 3, "data.mirror": False, "train.feature_noise": 0.1}
    return load_config(f"fewshot/{name}:smoke", settings | changes)


LEARNS = {
    **{"pretrain.steps": 40, "pretrain.batch_size": 32, "pretrain.eval_every": 0},
    **{"train.steps": 400, "train.batch_size": 32, "train.learning_rate": 0.01},
    **{"train.eval_every": 200, "model.width": 32, "eval.test_episodes": 512},
}


@pytest.fixture(scope="module")
def trained(patterns, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    return workdir, srwm_smt.train(configured(patterns, **LEARNS), workdir)


def weights(run):
    return jax.device_get(run._params)


def test_a_staged_run_learns_new_classes_and_reports(trained, capsys):
    workdir, run = trained
    accuracy = run.results["test/accuracy"]
    assert accuracy > 0.8
    error = (accuracy * (1 - accuracy) / 512) ** 0.5
    assert run.results["test/accuracy_ci95"] == pytest.approx(1.96 * error, rel=0.01)
    cli.main(["eval", f"--workdir={workdir}"])
    assert json.loads(capsys.readouterr().out) == run.results
    page = (workdir / "report.html").read_text()
    assert (page.count("data:image/png"), page.count("<figcaption>Gates of layer")) == (4, 1)
    with pytest.raises(InputError, match="a fewshot run, which cannot sample"):
        run.sample()


@pytest.mark.slow
@pytest.mark.parametrize("incremental", ["domain", "class"])
def test_a_core_keeps_earlier_tasks_of_another_data_set(trained, patterns, tmp_path, incremental):
    files = {f"d{c}/{i}.png": encoded(pattern(200 + c, i)) for c in range(8) for i in range(3)}
    changes = {"episode.tasks": 2, "episode.ways": 2, "episode.incremental": incremental}
    changes |= {"test_data.path": write_files(tmp_path / "other", files), "episode.queries": 4}
    changes |= {"vision.init_from": trained[0], "train.optimizer": "muon", "train.steps": 800}
    run = srwm_smt.train(configured(patterns, **LEARNS | changes), tmp_path / "run")
    assert list(run._experiment.sets["test"][0].classes) == [f"d{c}" for c in range(8)]
    assert min(run.results[f"test/task_{i}_accuracy"] for i in (1, 2)) > 0.7
    labels = run.classify({"a": [pattern(7, 0)], "b": [pattern(8, 0)]}, [pattern(8, 1)]).labels
    assert labels == ["b"]


def test_a_loaded_run_classifies_a_users_images_without_its_data(trained, patterns, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(pattern(100, 0)))
    examples = {
        "a": [tmp_path / "a.png"],
        ("b", 2): [Image.fromarray(pattern(101, i)).resize((40, 30)) for i in range(3)],
    }
    moved = patterns.rename(tmp_path / "moved")
    try:
        images = np.stack([pattern(100 + i % 2, 10 + i) for i in range(34)])
        found = srwm_smt.load(trained[0]).classify(examples, images)
    finally:
        moved.rename(patterns)
    assert found.labels == ["a", ("b", 2)] * 17
    chex.assert_shape(found.probabilities, (34, 2))
    np.testing.assert_allclose(found.probabilities.sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({i: [pattern(i, 0)] for i in range(4)}, "from 2 to 3 labels"),
        ({"a": "a.png", "b": ["b.png"]}, r"examples\['a'\] must be a list"),
        ({"a": pattern(0, 0), "b": ["b.png"]}, r"for one, pass \[image\]"),
        ({"a": [], "b": ["b.png"]}, r"examples\['a'\] must be a list"),
        ({"a": ["a.png"], "b": ["b.png"]}, "a.png cannot be read"),
    ],
)
def test_bad_examples_are_named(trained, examples, message):
    with pytest.raises(InputError, match=message):
        trained[1].classify(examples, [pattern(0, 0)])


def test_a_delayed_run_is_shown_each_examples_label_one_step_late(tmp_path, monkeypatch):
    def answer(build, params, support, shown, owners, queries):
        classes = np.take_along_axis(owners.argmax(-1), shown[:, 1:], axis=1)
        assert (support[..., 0] == np.array([153, 0])[classes]).all()  # Inverted, as Omniglot is.
        return np.eye(2)[(queries[:, 0] == 0).astype(int)]

    experiment = FewShotExperiment(load_config("fewshot/delayed:smoke"), tmp_path)
    monkeypatch.setattr(experiment, "features_of", lambda params, images, source: images[:, 0, 0])
    monkeypatch.setattr(classify, "_answer", answer)
    grey, white = np.full((4, 4), 0.4), np.ones((4, 4))
    found = classify.classify(experiment, {}, {"grey": [grey], "white": [white]}, [white], "")
    assert found.labels == ["white"]


def test_every_example_is_shown_and_no_class_is_favoured():
    owners, items = classify._support([1, 70, 3], 5, 2)
    assert len(set(np.bincount(owners.ravel()))) == 1
    for owner, members in enumerate([range(1), range(1, 71), range(71, 74)]):
        assert set(items[owners == owner].ravel()) == set(members)


def test_a_core_with_no_memory_stays_at_chance_on_a_shared_vision_net(trained, patterns, tmp_path):
    changes = {"core.name": "fake_sr", "vision.init_from": trained[0]}
    run = srwm_smt.train(configured(patterns, **LEARNS | changes), tmp_path)
    assert run.results["step"] == 400
    assert run.results["test/accuracy"] == pytest.approx(1 / 3, abs=0.07)
    key = "test/nearest_mean_accuracy"
    assert run.results[key] == trained[1].results[key] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False], ids=["staged", "end to end"])
def test_a_delayed_run_resumes_exactly(patterns, tmp_path, monkeypatch, frozen):
    changes = {"second_data.path": patterns, "episode.shots": 5, "episode.trim": 4}
    changes |= {
        "vision.frozen": frozen,
        "pretrain.steps": 2 * frozen,
        "curriculum.steps": 2 * frozen,
    }
    changes |= {"core.layers": 1 + frozen, "train.recall_weight": float(frozen)}
    changes |= {"vision.dropout": 0.1, "train.accumulate": 2, "episode.trim_together": not frozen}
    config = configured(patterns, "delayed", **changes)
    whole = srwm_smt.train(config, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(
            loop._Loop, "wants_to_stop_and_to_save", lambda self: (self.progress.step == 7, False)
        )
        assert srwm_smt.train(config, tmp_path / "broken").results["step"] == 7
    resumed = srwm_smt.train(config, tmp_path / "broken")
    chex.assert_trees_all_equal(weights(resumed), weights(whole))
    logs = [logged(tmp_path / name) for name in ("whole", "broken")]
    assert logs[0] == logs[1]
    assert "valid/folder2_second/occurrence_5" in logs[0][-1]
    start = whole._experiment.initial_params
    assert all((weights(whole)[x] != start[x]).any() for x in start if "blocks/3/norm" in x)
    page = (tmp_path / "whole/report.html").read_text()
    for title in ("folder2, by position", "folder, by occurrence", "folder2, first"):
        assert f"<figcaption>{title}<" in page


def test_training_never_draws_a_held_out_image(patterns, tmp_path):
    experiment = FewShotExperiment(configured(patterns, **{"vision.frozen": False}), tmp_path)
    (train,), (valid,), (test,) = experiment.sets.values()
    assert [len(x.classes) for x in (train, valid, test)] == [36, 12, 12]
    allowed = {pattern(int(name[1:]), i).tobytes() for name in train.classes for i in range(5)}
    assert len(train.classes | valid.classes | test.classes) == 60
    for phase in experiment.phases():
        batch = phase.draw(np.random.default_rng(0), 512, *phase.tables(experiment.initial_params))
        assert {x.tobytes() for x in batch.inputs.reshape(-1, 16, 16, 3)} == allowed


def test_the_papers_streams_share_their_trim_within_a_micro_batch(patterns, tmp_path):
    changes = {"data.path": patterns, "second_data.path": patterns, "images.size": 16}
    changes |= {"episode.shots": 5, "episode.trim": 20, "model.width": 16}
    experiment = FewShotExperiment(load_config("fewshot/delayed:paper", changes), tmp_path)
    lengths = experiment._draw(np.random.default_rng(0), 32, "train").real.sum(1)
    assert len(set(lengths[::2])) == len(set(lengths[1::2])) == 1
    assert lengths[0] != lengths[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode.shots": 5}, r"class 'c\d+' in the train split of .* has 5 images.* needs 6"),
        ({"episode.ways": 21}, "has 60 classes, and 21-way episodes need"),
        ({"data.test_classes": 2}, "the test split of .* has 2 classes"),
        ({"data.path": "", "data.name": "omniglott"}, "Did you mean 'omniglot'"),
        ({"images.size": 8}, "images.size must be"),
        ({"second_data.name": "fc100"}, "second_data needs the delayed protocol"),
        ({"train.recall_weight": 1.0}, "needs the delayed protocol"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(patterns, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        srwm_smt.train(configured(patterns, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [x for x in bundled() if re.match("fewshot/(?!features|backb)", x)]
)
def test_every_smoke_variant_runs_on_the_real_files(real_data, tmp_path, name):
    real_data("omniglot", "miniimagenet", "cifar100", "mnist")
    cli.main(["train", f"--config={name}:smoke", f"--workdir={tmp_path}"])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["finished"]
    chance = np.log(load_config(name).episode.ways)
    assert results["test/loss"] == pytest.approx(chance, abs=0.5)
    # Ten steps teach no classes, but they move every weight, and undo a random start's confidence.
    run = srwm_smt.load(tmp_path)
    start = run._experiment.initial_params
    assert not [name for name, x in weights(run).items() if (x == start[name]).all()]
    untrained = run._experiment.evaluate(start, "test")["loss"]
    assert results["test/loss"] < max(untrained - 0.01, chance + 0.01)
    assert "An episode" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("core", "vision"),
    [
        pytest.param("sr_deltanet", "res12", marks=pytest.mark.slow),
        *((core, "conv4") for core in ("deltanet", "lstm", "feedforward")),
    ],
)
def test_any_core_and_vision_net_fit_a_stream_in_bfloat16(patterns, tmp_path, core, vision):
    changes = {"core.name": core, "vision.name": vision, "core.layers": 2, "vision.frozen": False}
    changes |= {"second_data.name": "", "episode.trim": 1, "dtype": "bfloat16"}
    experiment = FewShotExperiment(configured(patterns, "delayed", **changes), tmp_path)
    params, phase = experiment.initial_params, experiment.phases()[-1]
    batch = phase.draw(np.random.default_rng(0), 2, *phase.tables(params))
    gradient = jax.grad(phase.loss, has_aux=True)
    gradients, _ = jax.eval_shape(gradient, params, batch, jax.random.key(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(gradients, params)
