"""An interval holds as many targets as it says."""

import json

import numpy as np
import pytest

import srwm_smt
from srwm_smt.smt import intervals
from tests.helpers import TINY, normal

SMALL = {name: x for name, x in TINY.items() if name != "task.length"}
SMALL |= {"method": "bptt", "core.name": "lstm", "eval.test_sequences": 0, "eval.batch_size": 256}


def data():
    """One target with a heavy tail, and one of another size with none."""
    rng = np.random.default_rng(0)
    targets = (np.stack([rng.lognormal(0, 2, 2000), rng.random(2000)], -1) for _ in range(3))
    return [(normal(i, 2000, 3, 1), y) for i, y in enumerate(targets)]


def inside(found, y):
    return ((found.low <= y) & (y <= found.high)).mean(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    srwm_smt.train("smt/sequences", path := tmp_path_factory.mktemp("run"), SMALL, data=data())
    return path


def test_each_target_is_covered_as_asked_and_the_run_reports_it(folder, tmp_path):
    srwm_smt.load(folder).export(tmp_path / "a.safetensors")
    run, (x, y) = srwm_smt.load(tmp_path / "a.safetensors"), data()[2]
    for coverage in (0.5, 0.7, 0.9):
        assert inside(run.predict(x, coverage=coverage), y) == pytest.approx(
            [coverage] * 2, abs=0.045
        )
    assert run.results["test/coverage_90"] == pytest.approx(
        inside(run.predict(x), y).mean(), abs=1e-3
    )
    assert "test/coverage_90" in (folder / "report.html").read_text("utf-8")
    raw = srwm_smt.load(folder, overrides={"eval.calibrate": False})
    assert np.abs(inside(raw.predict(x, coverage=0.5), y) - 0.5).max() > 0.2


def test_the_calibration_of_other_weights_is_never_used(folder):
    (x, _), stored = data()[2], json.loads((folder / "intervals.json").read_text())
    expected = srwm_smt.load(folder).predict(x[:4])
    (folder / "intervals.json").write_text(json.dumps({"step": 1, "quantiles": intervals.GAUSSIAN}))
    np.testing.assert_array_equal(
        srwm_smt.load(folder, data=data()).predict(x[:4]).low, expected.low
    )
    with pytest.warns(UserWarning, match="stopped before it calibrated"):
        found = srwm_smt.load(folder).predict(x[:4])
    assert np.isnan(found.low).all()
    np.testing.assert_array_equal(found.value, expected.value)
    (folder / "intervals.json").write_text(json.dumps(stored))


def test_gaussian_residuals_give_gaussian_widths():
    found = intervals.calibrate([np.abs(normal(i, 10_000, 1)) for i in range(9)])
    widths = [intervals.half_widths(found, x)[0] for x in (0.6827, 0.9, 0.9973)]
    assert widths == pytest.approx([1, 1.645, 3], rel=0.02)
