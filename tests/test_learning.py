"""The bundled SMT configs train to scores that an untrained model fails."""

import re
import subprocess
import sys

import pytest

import srwm_smt
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.learning
def test_the_quickstart_retrieves_the_needle(tmp_path, monkeypatch):
    # The Makefile's own command, in a process with XLA as it comes.
    command = re.search(r"\nquickstart:.*\n.*/srwm-smt (.*)", (ROOT / "Makefile").read_text())[1]
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    subprocess.run([sys.executable, "-m", "srwm_smt", *command.split()], cwd=tmp_path, check=True)
    run = srwm_smt.load(tmp_path / "runs/needle")
    assert run.results["test/accuracy"] >= 0.99
    assert "after/bptt/accuracy" not in run.results
    assert run.sample("4 4 0 11 " + "2 9 5 " * 9 + "0", temperature=0).endswith("→ 11")


@pytest.mark.parametrize("method", [pytest.param("smt", marks=pytest.mark.learning), "bptt"])
def test_a_short_run_on_stories_beats_byte_frequencies(optimized, tinystories, tmp_path, method):
    changes = {"method": method, "smt.steps": 150, "dmt.steps": 40, "bptt.steps": 100}
    changes |= {"then_bptt": False, "pretrain.steps": 0}  # Or BPTT alone would pass.
    changes |= {"model.width": 48, "smt.eval_every": 0, "dmt.eval_every": 0, "bptt.eval_every": 0}
    run = srwm_smt.train("smt/text:smoke", tmp_path, changes, data_dir=tinystories.parent)
    assert run.results["test/loss"] < 2.6  # Byte frequencies score 3.07.
    assert srwm_smt.load(tmp_path).evaluate() == run.results


@pytest.mark.parametrize(
    ("task", "easier", "least", "answer_length"),
    [
        ("copy", {"task.length": 4}, 0.15, 2),  # Chance is 0.06.
        ("stack", {"task.length": 6, "model.updater": "gru"}, 0.7, 1),  # Chance is 0.25.
    ],
)
def test_a_short_run_on_a_generated_task_beats_chance_and_answers(
    optimized, tmp_path, task, easier, least, answer_length
):
    changes = {"model.width": 32, "model.heads": 2, "model.head_size": 16, "model.memory_tokens": 2}
    changes |= {"smt.steps": 400, "smt.learning_rate": 5e-3, "dmt.steps": 100}
    changes |= {"then_bptt": False, "pretrain.steps": 0}
    changes |= {"smt.eval_every": 0, "dmt.eval_every": 0, "eval.test_sequences": 512}
    run = srwm_smt.train(f"smt/{task}:smoke", tmp_path, changes | easier)
    assert run.results["test/accuracy"] >= least
    assert "target:" in (tmp_path / "report.html").read_text()
    assert len(run.sample("1 1 0").partition("→")[2].split()) == answer_length


def test_dmt_on_short_rollouts_retrieves_the_needle(optimized, tmp_path):
    shorter = {"task.length": 32, "dmt.block": 8, "pretrain.steps": 200, "dmt.steps": 500}
    config = ROOT / "experiments/studies/configs/needle_long.py"
    assert srwm_smt.train(config, tmp_path, shorter).results["test/accuracy"] >= 0.99
