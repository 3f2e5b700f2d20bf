"""Phases that a config lists or registers, and the diagnosis that ends a run."""

import json
import re

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import srwm_smt
from srwm_smt import InputError, load_config, smt
from srwm_smt.smt import diagnosis, recipes
from tests.helpers import PAPERS_NEEDLE, ROOT, TINY, examples, logged

OWN_TASK, _, OWN_PHASE, *_ = examples(ROOT / "docs/extending.md", "python")


def changed(before, after):
    pairs = (nnx.to_flat_state(nnx.state(x)) for x in (before, after))
    return {a[0][0] for a, b in zip(*pairs, strict=True) if (a[1][...] != b[1][...]).any()}


@pytest.mark.slow
def test_a_config_file_adds_a_phase_that_reads_the_teacher(tmp_path, monkeypatch):
    assert len(OWN_PHASE.splitlines()) < 40
    (file := tmp_path / "own.py").write_text(OWN_PHASE)
    short = TINY | {"distill.steps": 20, "distill.learning_rate": 0.01}
    run = srwm_smt.train(file, tmp_path / "with", short)
    before = srwm_smt.train(file, tmp_path / "without", short | {"phases": "smt,dmt"})
    lines = logged(tmp_path / "with")
    assert list(dict.fromkeys(x["phase"] for x in lines)) == ["smt", "dmt", "distill"]
    losses = [x["distill/loss"] for x in lines if "distill/loss" in x]
    assert losses[-1] < losses[0] / 2
    assert not changed(before.teacher, run.teacher)
    assert changed(before.model, run.model) == {"core", "embed", "head"}

    monkeypatch.delitem(smt.phases.PHASES.factories, "distill")
    assert srwm_smt.load(tmp_path / "with").evaluate() == run.results


def test_a_phase_trains_what_it_names_on_its_own_batches(tmp_path):
    def loss(model, batch, key):
        return -jax.nn.log_softmax(model.rnn(batch)[0])[..., 1].mean(), {"input": batch.mean()}

    def sevens(rng, size):
        return np.full((size, 3), 7)

    smt.register_phase("ones", lambda: smt.Phase(loss, ("rnn/head",), sevens, select=None))
    config = load_config("smt/needle", TINY | {"method": "bptt"}).unlock()
    config.phases, config.ones = ["ones"], {"steps": 4, "learning_rate": 1.0}
    run = srwm_smt.train(config, tmp_path / "trained")
    untrained = srwm_smt.train(config, tmp_path / "untrained", {"ones.learning_rate": 0})
    assert changed(untrained.model, run.model) == {"head"}
    assert run.model(sevens(None, 1))[0].argmax(-1).tolist() == [[1, 1, 1]]
    assert logged(tmp_path / "trained")[0]["ones/input"] == 7
    with pytest.raises(InputError, match="has no teacher"):
        _ = run.teacher


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"phases": "smt,dtm"}, "Unknown phase 'dtm'. Did you mean 'dmt'"),
        ({"phases": "smt,smt"}, "each phase once"),
        ({"phases": "dmt", "method": "bptt"}, "BPTT has no teacher"),
        ({"odd.module": "rnn/haed"}, "for odd to train 'rnn/haed'. Did you mean 'rnn/head'"),
        ({"odd.module": ""}, "must return an smt.Phase"),
        ({"odd.select": "los"}, "Unknown metric for odd to select by 'los'. Did you mean 'loss'"),
    ],
)
def test_mistakes_in_phases_are_named(tmp_path, changes, message):
    def odd(module, select):
        return module and smt.Phase(lambda *_: (0.0, {}), (module,), select=select)

    smt.register_phase("odd", odd)
    config = load_config("smt/needle", TINY | {"phases": "odd"}).unlock()
    config.odd = recipes.phase(steps=1, module="rnn", select="loss")
    with pytest.raises(InputError, match=message):
        srwm_smt.train(config, tmp_path, changes)


@pytest.mark.slow
def test_a_run_streams_its_metrics_and_opens_with_overrides(tmp_path, capsys):
    seen = []
    run = srwm_smt.train("smt/needle", tmp_path, TINY, on_metrics=lambda *both: seen.append(both))
    lines = logged(tmp_path)
    assert [step for _, step in seen] == [*(x["step"] for x in lines), 6]
    assert seen[0][0]["smt/loss"] == pytest.approx(lines[0]["smt/loss"])
    assert seen[-1][0]["test/loss"] == run.results["test/loss"]
    assert all(isinstance(x, int | float) for metrics, _ in seen for x in metrics.values())

    assert "test/primed_accuracy" not in run.results  # The context spans all 8 inputs.
    longer = srwm_smt.load(tmp_path, overrides={"task.length": 12})
    assert longer.results is None
    assert "test/primed_accuracy" in longer.evaluate()
    chex.assert_trees_all_equal(nnx.state(longer.teacher), nnx.state(run.teacher))
    with pytest.raises(InputError, match="has another size"):
        srwm_smt.load(tmp_path, overrides={"model.width": 4})
    with pytest.raises(InputError, match=r"does not use task\.label_noise"):
        srwm_smt.load(tmp_path, overrides={"task.name": "parity"})

    first, *_ = json.loads((tmp_path / "diagnosis.json").read_text())
    assert f"Diagnosis: {first}" in capsys.readouterr().err
    assert first in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("accuracies", "future", "expected"),
    [
        ((1, 1, 1, 1), 1, ["No stage loses much"]),
        ((1, 1, 0.2, 1), 1, ["No stage loses much"]),
        ((0.5, 0.5, 0.5, 0.5), 32, ["teacher costs 0.5. Unless"]),
        ((1, 0.4, 0.3, 0.3), 1, ["update costs 0.6. .*smt.future \\(1\\)", "drift costs 0.1"]),
        ((1, 0.9, 0.3, 0.3), 32, ["drift costs 0.6. Try a larger dmt.steps", "update costs 0.1"]),
        ((1, None, 0.3, 0.3), 32, ["drift costs 0.7. .*core.width"]),
        ((1, 1, 1, 0.8), 32, ["readout costs 0.2. .*dmt.learning_rate"]),
    ],
)
def test_the_diagnosis_names_the_worst_stage_first(accuracies, future, expected):
    stages = ("teacher_decoder_", "one_step_", "rollout_", "")
    results = {f"valid/{k}accuracy": x for k, x in zip(stages, accuracies, strict=True) if x}
    results |= {"valid/teacher_decoder_loss": 0.1, "valid/trivial_loss": 1, "valid/drift": 0.1}
    results |= {"valid/memory_variance": 0.5, "valid/loss": 0.1, "valid/trivial_accuracy": 0.1}
    results |= {name.replace("valid/", "test/"): x for name, x in results.items()}
    config = load_config(PAPERS_NEEDLE, {"smt.future": future})
    (_, _, *lines), _ = diagnosis.diagnose(results, {}, config)
    for line, pattern in zip(lines, expected, strict=True):
        assert re.search(pattern, line)


@pytest.mark.slow
def test_a_delayed_echo_is_learned(optimized, tmp_path):
    (file := tmp_path / "echo.py").write_text(OWN_TASK)
    assert srwm_smt.train(file, tmp_path / "run").results["test/accuracy"] >= 0.99


@pytest.mark.slow
def test_a_short_future_is_diagnosed(optimized, tmp_path):
    (file := tmp_path / "echo.py").write_text(OWN_TASK)
    srwm_smt.load_config(file)  # Which registers the task.
    config = recipes.synthetic("echo", length=16, delay=3)
    recipes.shrink(config)
    run = srwm_smt.train(config, tmp_path / "run", {"smt.future": 1, "model.updater": "gru"})
    assert run.results["test/accuracy"] < 0.99
    assert "raise smt.future" in (tmp_path / "run/diagnosis.json").read_text()
