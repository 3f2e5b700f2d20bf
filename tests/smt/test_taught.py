"""Runs in which a teacher's memories train another core than SMT's own."""

import chex
import numpy as np
import pytest

import srwm_smt
from srwm_smt.run_folder import RunFolder
from srwm_smt.training.checkpoints import read_deployed
from tests.helpers import TINY


def train(folder, changes):
    small = {"core.layers": 1, "core.width": 12, "pretrain.steps": 2, "pretrain.batch_size": 4}
    config = srwm_smt.load_config("smt/needle_srwm", TINY | small | changes)
    run = srwm_smt.train(config, folder)
    _, params = read_deployed(RunFolder(folder))
    return run, {name: x for name, x in params.items() if name.startswith("teacher/")}


@pytest.mark.slow
def test_another_core_learns_from_the_same_unchanged_teacher(tmp_path):
    run, teacher = train(tmp_path / "teacher", {"dmt.steps": 0})
    assert run.results["step"] == 2 + 3
    changes = {"core.name": "lstm", "teacher_from": str(tmp_path / "teacher"), "dmt.truncate": 3}
    run, after = train(tmp_path / "pupil", changes | {"seed": 1})
    chex.assert_trees_all_equal(after, teacher)
    assert run.results["step"] == 3
    assert np.isfinite([run.results["test/drift"], run.results["test/teacher_loss"]]).all()

    inputs = np.array([[3, 0, 7, 2, 0]])
    _, state = run.model(inputs[:, :2])
    chex.assert_trees_all_close(
        run.model(inputs[:, 2:], state)[0], run.model(inputs)[0][:, 2:], atol=1e-5
    )


@pytest.mark.slow
def test_an_srwm_learns_to_retrieve_from_beyond_its_gradients(optimized, tmp_path):
    changes = {"task.length": 16, "task.symbols": 4, "dmt.truncate": 4}
    changes |= {"pretrain.steps": 400, "smt.steps": 100, "dmt.steps": 500}
    changes |= {"eval.test_sequences": 256}
    run = srwm_smt.train(srwm_smt.load_config("smt/needle_srwm", changes), tmp_path)
    assert run.results["test/accuracy"] > 0.9
