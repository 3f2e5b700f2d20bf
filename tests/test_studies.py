"""Each study's smoke size writes its tables and plots, and their costs are counted right."""

import copy
import importlib

import jax
import numpy as np
import pytest
from flax import nnx

import srwm_smt
from srwm_smt import InputError, load_config, smt
from srwm_smt.config import VARIANTS, override
from srwm_smt.runs import inheriting, methods
from srwm_smt.smt.model import build_model
from srwm_smt.sweeps import grid
from srwm_smt.tasks import arrays
from tests.helpers import ROOT, TINY
from tests.tasks.helpers import built

FOLDER = ROOT / "experiments" / "studies"
STUDIES = sorted(x.stem for x in FOLDER.glob("*.py") if "launch(run)" in x.read_text("utf-8"))


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.mark.study
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_writes_tables_and_plots(script, real_data, tmp_path, name, request):
    if name == "procgen":
        request.getfixturevalue("envpool")
    else:
        real_data("tinystories", "omniglot", "miniimagenet")
    script(name).run(script("study").Study("smoke", tmp_path))
    tables = [table.read_text("utf-8") for table in tmp_path.glob("*.md")]
    assert tables
    assert all(len(x.splitlines()) > 2 and "diverged" not in x and "nan" not in x for x in tables)
    assert list(tmp_path.glob("*.png"))


class Planned(Exception):
    """Holds the configs of a study's first sweep, which then does not run."""


@pytest.mark.parametrize("size", VARIANTS)
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_begins_with_valid_configs_of_its_seed(script, monkeypatch, tmp_path, name, size):
    def sweep(config, workdir, *, seeds, over=None, tune=None, **_):
        assert tmp_path in workdir.parents
        cells = grid.cells(config, over or {}, tune or {}, seeds)
        raise Planned(*(override(copy.deepcopy(config), cell.overrides) for cell in cells))

    monkeypatch.setattr(srwm_smt, "sweep", sweep)
    for task in (arrays.Tokens, arrays.Vectors):
        monkeypatch.setattr(task, "measured", lambda self: {})  # It would read data.
    with pytest.raises(Planned) as planned:
        script(name).run(script("study").Study(size, tmp_path, seeds=[7]))
    configs = [methods.resolve(config) for config in planned.value.args]
    for given, config in zip(planned.value.args, configs, strict=True):
        assert not methods.unused_fields(config).keys() & inheriting.chosen(given)
    assert {config.seed for config in configs} == {7}
    assert len({config.to_json(sort_keys=True) for config in configs}) == len(configs)


def test_costs_follow_the_model_and_the_windows(script):
    config, costs = load_config("smt/text:paper"), script("costs")
    task = built(config.task)
    core = nnx.eval_shape(lambda: build_model(config, task, nnx.Rngs(0))).rnn.core
    updater, readout = (
        sum(x.size for x in jax.tree.leaves(part) if x.ndim == 2)
        for part in (core.updater, core.readout)
    )
    assert costs.of_step(config, "bptt") == (
        128 * 256,
        6 * (256 * updater + readout),
        6 * 128 * 256 * (17 * updater + 16 * readout),
    )
    assert costs.of_step(config, "smt") == (
        128 * 319,
        12 * updater,
        6 * 128 * (2 * 272 * updater + 79 * readout + 17 * updater),
    )
    assert costs.until(config, 150_002).tokens == 150_000 * 128 * 319 + 2 * 32 * 511


@pytest.mark.slow
def test_the_drift_curve_averages_to_the_reported_drift(script, tmp_path):
    run = srwm_smt.train("smt/needle:smoke", tmp_path, TINY)
    curve = script("drift").drift_by_step(run)
    np.testing.assert_allclose(curve.mean(), run.results["test/drift"], rtol=1e-4)


def test_the_training_sequences_of_a_file_join_up_to_its_stream(tmp_path):
    np.save(tmp_path / "ids.npy", ids := np.arange(2000) % 50)
    config = load_config("smt/tokens:smoke", {"task.path": tmp_path / "ids.npy", "task.length": 7})
    train = smt.task_sequences(config, "train")
    stream = train.inputs[train.input_mask]
    assert len(stream) > 1700
    np.testing.assert_array_equal(stream, ids[: len(stream)])
    assert smt.task_sequences(config, "test", 3).inputs.shape == (3, 7)
    with pytest.raises(InputError, match="data split 'train'"):
        smt.task_sequences(load_config("smt/needle"), "train")
