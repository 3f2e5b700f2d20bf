"""The library's recipe: its sizes, its teacher, and what a run says of itself."""

from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import srwm_smt
from srwm_smt import load_config, smt
from srwm_smt.nn import chrono
from srwm_smt.run_folder import NO_BETTER, RunFolder
from srwm_smt.runs import methods
from srwm_smt.runs.preparing import prepare
from srwm_smt.smt import diagnosis, networks, objectives, rollouts, standard
from srwm_smt.smt.phases import PHASES
from srwm_smt.tasks import trivial
from srwm_smt.training import costs, step
from tests.helpers import TINY, assert_close, normal


def resolved(folder, data, **overrides):
    config = load_config("smt/sequences", overrides)
    return prepare(config, RunFolder(folder), folder, data).config


def test_sizes_follow_the_data_unless_they_are_set(tmp_path):
    x = np.random.default_rng(0).integers(9, size=(100, 40))
    sparse, dense = resolved(tmp_path, (x, x[:, 0])), resolved(tmp_path, (x, x))
    assert methods.phase_names(sparse) == ["pretrain", "smt", "dmt", "bptt"]
    assert (sparse.model.width, sparse.bptt.scored, sparse.model.standardize_ids) == (64, 1, True)
    assert (dense.model.width, dense.bptt.scored, dense.model.standardize_ids) == (128, 0, False)
    assert (dense.bptt.rollout, dense.bptt.steps) == (40, 1000)  # There is little data.
    masked = resolved(tmp_path, (x, np.where(np.arange(40) < 3, x, -1)), **{"model.width": 16})
    assert (masked.model.width, masked.model.ff_width, masked.bptt.scored) == (16, 128, 3)


@pytest.mark.parametrize("name", ["text", "tokens", "vectors"])
def test_no_phase_on_stored_data_reads_more_than_its_window(name):
    config = srwm_smt.load_config(f"smt/{name}", {"task.length": 4096})
    for phase in standard.PHASES:
        window = PHASES.build(phase, {**config[phase], "config": config}).batches
        assert window.memories <= 65


def test_a_large_vocabulary_shortens_the_budget():
    def steps(name, **task):
        return srwm_smt.load_config(name, {f"task.{k}": x for k, x in task.items()}).bptt.steps

    texts = [steps("smt/text", tokenizer=x) for x in ("bytes", "bpe:2048", "openai-community/gpt2")]
    assert texts == [steps("smt/tokens", vocabulary=x) for x in (256, 2048, 50257)]
    assert texts[0] > texts[1] > texts[2]


def test_a_later_run_keeps_what_bptt_has_learned():
    def phases(**overrides):
        return methods.phase_names(load_config("smt/copy", overrides))

    assert phases(init_from="a") == phases(method="bptt") == ["bptt"]
    assert phases(teacher_from="a") == ["dmt", "bptt"]
    assert phases(init_from="a", then_bptt=False) == ["dmt"]


@pytest.mark.slow
def test_every_step_costs_in_proportion_to_the_length():
    def sizes(length):
        batches = {f"{x}.batch_size": 8 for x in ("pretrain", "smt", "dmt", "bptt")}
        config = methods.resolve(load_config("smt/needle_long", {"task.length": length} | batches))
        experiment = methods.experiment(config, Path())
        steps = (step.traced_step(x, experiment.initial_params) for x in experiment.phases())
        counts = costs.model_flops, costs.largest_result
        return np.array([[count(x.traced.jaxpr) for count in counts] for x in steps])

    assert (sizes(2048) <= 4 * sizes(512)).all()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_moving_average_is_its_recurrence(monkeypatch, platform):
    monkeypatch.setattr(chrono.devices, "target_platform", lambda: platform)
    rate, value, expected = abs(np.tanh(normal(0, 2, 7, 3))), normal(1, 2, 7, 3), [0]
    for t in range(7):
        expected.append((1 - rate[:, t]) * expected[-1] + rate[:, t] * value[:, t])
    found = jax.jit(lambda *both: chrono.moving_average(*both))(rate, value)
    assert_close(found, np.stack(expected[1:], 1), 1e-6)


def test_the_recurrent_teacher_reads_the_past_and_no_padding():
    teacher = smt.Teacher(5, 8, context=16, encoder="recurrent", rngs=nnx.Rngs(0))
    encode = jax.jit(lambda *both: teacher.encode(*both))
    x, real = np.random.default_rng(0).integers(5, size=(2, 12)), np.ones((2, 12), bool)
    memories = encode(x, real)
    chex.assert_shape(memories, (2, 12, 2, 8))
    changed = encode(np.where(np.arange(12) == 4, (x + 1) % 5, x), real)
    np.testing.assert_array_equal(changed[:, :4], memories[:, :4])
    assert abs(changed - memories).max((0, 2, 3))[4:].min() > 1e-3
    padded = encode(np.roll(x, 3, 1), real & (np.arange(12) >= 3))
    assert_close(padded[:, 3:], memories[:, :-3], 1e-5)


def test_a_rare_id_starts_larger_and_an_unseen_one_as_it_was():
    x = np.array([[0] + [1] * 9 + [2]])
    sample = smt.Sequences(x, x, x < 2, x < 2)
    scaled = networks.standardize_ids({"rnn/embed/embedding": np.ones((3, 1))}, sample)
    assert_close(scaled["rnn/embed/embedding"][:, 0], np.sqrt([5, 5 / 9, 1]), 1e-6)


def test_reading_out_only_the_targets_changes_no_loss_or_gradient():
    config = methods.resolve(load_config("smt/stack", TINY))
    experiment = methods.experiment(config, Path())
    batch = experiment.held_out("valid")

    def found(scored):
        options = {"rollout": rollouts.Sequential(), "truncate": None, "scored": scored}

        def loss(params):
            return objectives.bptt_loss(experiment.model(params), batch, key, **options)[0]

        return jax.jit(jax.value_and_grad(loss))(experiment.initial_params)

    key = jax.random.key(0)
    assert_close(found(4), found(0), 1e-5)  # Eight steps hold at most four pops.


def test_the_trivial_baseline_is_the_best_constant_or_the_last_input():
    x, y = np.array([[0, 1, 1, 2], [2, 2, 0, 0]]), np.array([[1, 1, 2, 1], [2, 0, 0, 9]])
    batch = smt.Sequences(x, y, y < 99, y < 9)
    found = trivial.scores(batch, is_next=False, whole_sequences=False)
    entropy = -(3 * np.log(3 / 7) + 4 * np.log(2 / 7)) / 7
    assert found == pytest.approx({"trivial_accuracy": 3 / 7, "trivial_loss": entropy})
    assert trivial.scores(batch, is_next=False, whole_sequences=True)["trivial_accuracy"] == 0
    ramp, every = np.arange(5.0)[None, :, None], np.ones((1, 4), bool)
    batch = smt.Sequences(ramp[:, :-1], ramp[:, 1:], every, every)
    errors = [trivial.scores(batch, is_next=x, whole_sequences=False) for x in (False, True)]
    assert [x["trivial_squared_error"] for x in errors] == [1.25, 1]


def diagnosed(loss, **of_teacher):
    rnn = {"loss": loss, "accuracy": 1 - loss / 3, "trivial_loss": 2.0, "trivial_accuracy": 0.25}
    stages = {f"{x}_accuracy": 1.0 for x in ("teacher_decoder", "one_step", "rollout")}
    taught = rnn | stages | {"drift": 0.1, "memory_variance": 0.3, "teacher_decoder_loss": 0.0}
    results = {f"{split}/{name}": x for split in ("valid", "test") for name, x in rnn.items()}
    results |= {"step": 100, "deployed_step": 100}
    validations = {"dmt": taught | of_teacher, "bptt": rnn}
    sentences, changes = diagnosis.diagnose(results, validations, load_config("smt/needle_long"))
    return " ".join(sentences), changes


def test_the_diagnosis_names_chance_first_and_then_its_cause():
    text, changes = diagnosed(2.0, teacher_decoder_loss=2.0)
    assert text.startswith(NO_BETTER)
    assert ("teacher is at chance" in text, [*changes]) == (True, ["pretrain.steps"])
    text, changes = diagnosed(2.0, memory_variance=1e-5)
    assert ("collapsed" in text, changes) == (True, {"smt.uniformity_weight": 0.01})
    text, changes = diagnosed(1.0, teacher_decoder_loss=2.0)  # BPTT has done without the teacher.
    assert (NO_BETTER in text, [*changes]) == (False, ["bptt.steps"])
    assert diagnosed(0.001)[1] == {}


@pytest.mark.slow
@pytest.mark.learning
def test_an_easy_task_of_unequal_lengths_ends_early_and_says_what_it_beat(optimized, tmp_path):
    rng, inputs, labels = np.random.default_rng(0), [], []
    for length in rng.integers(20, 60, 4000):
        inputs.append(x := rng.integers(2, 8, length))
        labels.append(cue := rng.integers(2))
        x[rng.integers(5)] = cue
    run = srwm_smt.train("smt/sequences", tmp_path, data=(inputs, labels))
    assert run.results["test/accuracy"] >= 0.99
    assert run.results["test/trivial_accuracy"] < 0.6
    assert run.results["finished"]
    assert run.results["step"] < run.config.bptt.steps / 2
    page = (tmp_path / "report.html").read_text()
    assert "after/pretrain/accuracy" in page
    assert NO_BETTER not in page
