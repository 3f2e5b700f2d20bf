"""Forecasting a table, from the command to the forecast's file."""

import csv
import datetime

import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError, cli, load_config, smt
from srwm_smt.runs import methods
from srwm_smt.smt import recipes
from srwm_smt.smt.forecasts import Forecaster
from srwm_smt.smt.task_fields import TASK_FIELDS
from srwm_smt.smt.tasks import TASKS
from tests.helpers import TINY

SIZES = {"task.history": 10, "task.length": 4, "task.horizon": 3}


def table(path, days=80):
    """Two shops' weekly sales, far from 0, and a price."""
    rows = [
        f"{datetime.date(2024, 1, 1) + datetime.timedelta(i)},{shop},{base + i % 7},{i % 2}"
        for i in range(days)
        for shop, base in (("=north", 1e9), ("south", 1e9 + 100))
    ]
    path.write_text("\n".join(["day,shop,<b>$sales$,price", *rows]))
    return {"task.path": path, "task.series": "shop", "task.targets": "<b>$sales$"}


def test_a_sequence_holds_its_history_and_targets_what_follows(tmp_path):
    config = methods.resolve(load_config("smt/series", table(tmp_path / "a.csv") | SIZES))
    assert (config.task.inputs, config.task.time) == (("price",), ("day",))
    source = Forecaster(config.task.to_dict())
    found = source.held_out("test", 0)
    own, is_missing = found.inputs.reshape(len(found.inputs), 12, 2, 2)[:, :, 0].transpose(2, 0, 1)
    assert is_missing.mean(0).tolist() == [1, 1] + [0] * 10
    np.testing.assert_allclose(found.targets[:, :-1], own[:, 3:].reshape(-1, 3, 3))
    np.testing.assert_allclose(found.targets[:, -1], own[:, 5:8])

    def weekly(inputs):
        last_week = inputs.reshape(len(inputs), 12, 2, 2)[:, 5:8, 0, 0]
        return np.stack([last_week, np.ones_like(last_week)], 1)

    metrics = source.metrics(weekly, "test", 0)
    assert (metrics["baseline/seasonal/season"], metrics["coverage_90"]) == (7, 1)
    assert max(metrics["mse"], metrics["baseline/seasonal/mse"]) < 1e-12
    assert metrics["baseline/last_value/mse"] > 1e-3


def test_an_exported_run_forecasts_a_file_in_its_units(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = srwm_smt.train("smt/series", "run", TINY | table(tmp_path / "a.csv") | SIZES)
    assert "&lt;b&gt;$sales$" in (tmp_path / "run/report.html").read_text("utf-8")
    run.export("model.safetensors")
    (tmp_path / "a.csv").unlink()
    table(tmp_path / "recent.csv", days=7)
    cli.main(["predict", "--workdir=model.safetensors", "--input=recent.csv", "--output=out.csv"])
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["shop", "day", "<b>$sales$", "<b>$sales$_low", "<b>$sales$_high"]
    assert [row[:2] for row in rows[2:4]] == [["'=north", "2024-01-10"], ["south", "2024-01-08"]]
    value, low, high = np.array([row[2:] for row in rows], float).T
    np.testing.assert_allclose(value - 1e9, [3] * 3 + [103] * 3, atol=20)
    assert ((low < value) & (value < high)).all()
    recent = np.stack([1e9 + np.arange(7), np.arange(7) % 2], -1)
    np.testing.assert_allclose(run.predict(recent).value[:, 0] - 1e9, value[:3] - 1e9, atol=1e-4)
    with pytest.raises(InputError, match=r"\[rows, columns\]"):
        run.predict(recent[:, :1])


def test_the_baselines_on_etth1_are_the_published_ones(real_data):
    path = real_data("ett") / "ett/ETTh1.csv"
    task = methods.resolve(load_config("smt/etth1", {"task.path": path})).task
    source = Forecaster(task.to_dict())
    metrics = source.metrics(lambda x: np.ones((len(x), 2, 24)), "test", 0)
    assert len(source.parts["test"]) == 2857
    found = [metrics[f"baseline/{x}/mse"] for x in ("last_value", "seasonal", "linear")]
    assert found == pytest.approx([1.222, 0.424, 0.309], abs=5e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_short_run_on_etth1_beats_the_seasonal_baseline(real_data, tmp_path):
    steps = {"smt.steps": 1000, "dmt.steps": 200}
    results = srwm_smt.train("smt/etth1", tmp_path, steps, data_dir=real_data("ett")).results
    assert results["test/mse"] < results["baseline/seasonal/mse"]
    assert results["test/coverage_90"] == pytest.approx(0.9, abs=0.05)


def test_a_program_may_still_register_its_own_task_as_series(monkeypatch):
    monkeypatch.setitem(TASKS.factories, "series", None)
    monkeypatch.setitem(TASK_FIELDS, "series", None)
    smt.register_task("series", lambda horizon: None)
    config = methods.resolve(recipes.own_task("series", length=8, horizon="far"))
    assert config.task.to_dict() == {"name": "series", "length": 8, "horizon": "far"}
