"""Each study's smoke size writes its tables and figures, and their costs are counted right."""

import copy
import importlib

import jax
import pytest
from flax import nnx

import srwm_smt
from srwm_smt import load_config
from srwm_smt.config import VARIANTS, override
from srwm_smt.runs import methods
from srwm_smt.smt import settings
from srwm_smt.smt.experiment import SMTExperiment, build_model
from srwm_smt.smt.tasks import TASKS
from srwm_smt.sweeps import grid
from tests.helpers import ROOT

FOLDER = ROOT / "experiments" / "studies"
STUDIES = sorted(x.stem for x in FOLDER.glob("*.py") if "launch(run)" in x.read_text("utf-8"))


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.mark.study
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_writes_tables_and_figures(script, real_data, tmp_path, name, request):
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
    """Holds the configs of a study's first work, which is then not done."""


@pytest.mark.parametrize("size", VARIANTS)
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_begins_with_valid_configs_of_its_seed(script, monkeypatch, tmp_path, name, size):
    def sweep(config, workdir, *, seeds, over=None, tune=None, **_):
        assert tmp_path in workdir.parents
        cells = grid.cells(config, over or {}, tune or {}, seeds)
        raise Planned(*(override(copy.deepcopy(config), cell.overrides) for cell in cells))

    def experiment(self, config, data_dir):
        raise Planned(config)

    monkeypatch.setattr(srwm_smt, "sweep", sweep)
    monkeypatch.setattr(SMTExperiment, "__init__", experiment)
    monkeypatch.setattr(settings, "measured_fields", lambda task: {})  # It would read data.
    with pytest.raises(Planned) as planned:
        script(name).run(script("study").Study(size, tmp_path, seeds=[7]))
    configs = [methods.resolve(config) for config in planned.value.args]
    assert {config.seed for config in configs} == {7}
    assert len({config.to_json(sort_keys=True) for config in configs}) == len(configs)


def test_costs_follow_the_model_and_the_windows(script):
    config, costs = load_config("smt/tinystories:paper"), script("costs")
    task = TASKS.build("text", {**config.task, "data_dir": None})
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
