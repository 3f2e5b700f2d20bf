"""The bundled configs learn what the docs say they do."""

import subprocess
import sys

import pytest

import srwm_smt


@pytest.mark.slow
def test_tinystories_smoke_beats_byte_frequencies(optimized, tinystories, tmp_path):
    results = srwm_smt.train("smt/tinystories:smoke", tmp_path, data_dir=tinystories.parent).results
    assert results["test/loss"] < 3.0
    assert srwm_smt.load(tmp_path).evaluate() == results


@pytest.mark.slow
def test_the_quickstart_retrieves_the_needle(tmp_path, monkeypatch):
    # In a process of its own, as `make quickstart` runs it.
    flags = ["--config=smt/needle", f"--workdir={tmp_path}"]
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    subprocess.run([sys.executable, "-m", "srwm_smt", "train", *flags], check=True)
    run = srwm_smt.load(tmp_path)
    assert run.results["test/accuracy"] >= 0.99
    assert run.sample("4 4 0 11 " + "2 9 5 " * 9 + "0", temperature=0).endswith("→ 11")


@pytest.mark.slow
def test_bptt_learns_text(optimized, tinystories, tmp_path):
    run = srwm_smt.train("smt/tinystories_bptt:smoke", tmp_path, data_dir=tinystories.parent)
    assert run.results["test/loss"] < 3.0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "updater", "answer_length"),
    [
        ("copy", "transformer", 8),
        ("stack", "mlp", 1),
        ("parity", "gru", 1),
        ("keys_values", "transformer", 1),
        ("modular", "transformer", 1),
    ],
)
def test_every_generated_task_trains_and_answers(tmp_path, task, updater, answer_length):
    config = srwm_smt.load_config(f"smt/{task}:smoke", {"model.updater": updater})
    run = srwm_smt.train(config, tmp_path)
    assert run.results["finished"]
    assert "target:" in (tmp_path / "report.html").read_text()
    assert len(run.sample("1 1 0").partition("→")[2].split()) == answer_length


@pytest.mark.slow
def test_every_split_and_parallel_dmt_retrieve_the_needle(optimized, tmp_path):
    shorter = {"task.length": 32, "dmt.block": 8, "pretrain.steps": 200, "dmt.steps": 500}
    assert srwm_smt.train("smt/needle_long", tmp_path, shorter).results["test/accuracy"] >= 0.99
