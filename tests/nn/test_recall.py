"""An SRWM learns parity and recall. Gated DeltaNet learns recall, and trains in each method."""

import pytest

import srwm_smt
from srwm_smt.doctor import training
from srwm_smt.training import parameters
from tests.helpers import TINY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "core", [{}, {"core.name": "srwm", "core.short_convolution": True}], ids=["gated", "srwm"]
)
def test_it_recalls_eight_pairs(optimized, tmp_path, core):
    assert srwm_smt.train("formal/mqar", tmp_path, core).results["test/accuracy"] >= 0.99


@pytest.mark.parametrize(
    "config",
    [lambda: srwm_smt.load_config("smt/needle:smoke", TINY), training._fewshot, training._agent],
    ids=["smt", "fewshot", "rl"],
)
def test_each_method_trains_it(config, tmp_path):
    core = {"core.name": "gated_deltanet", "core.negative_eigenvalues": True, "core.layers": 1}
    run = srwm_smt.train(config(), tmp_path, core)
    assert run.results["finished"]
    params = parameters.split(srwm_smt.load(tmp_path).model)[0]
    (scale,) = (x for name, x in params.items() if name.endswith("head_norm/scale"))
    assert (scale != 1).all()  # It starts at 1.


@pytest.mark.parametrize(
    ("changes", "accuracy"),
    [
        pytest.param({}, 1, marks=pytest.mark.learning),
        ({"core.writes": "y"}, 1),
        ({"core.unit_heads": 0}, 1),
        ({"core.unit_heads": 0, "core.writes": "y"}, 0),
    ],
    ids=["both", "a unit head", "self-reference", "neither"],
)
def test_parity_needs_self_reference_or_a_unit_head(optimized, tmp_path, changes, accuracy):
    results = srwm_smt.train("formal/parity", tmp_path, changes).results
    assert results["test/accuracy"] == pytest.approx(accuracy, abs=0.01)
