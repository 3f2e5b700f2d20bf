"""Forecasting a table, from the command to the forecast's file."""

import csv
import datetime

import numpy as np
import pandas as pd
import pytest

import srwm_smt
from srwm_smt import InputError, cli, load_config, smt
from srwm_smt.runs import methods
from srwm_smt.smt import recipes
from srwm_smt.tasks import TASKS
from srwm_smt.tasks.forecaster import Forecaster
from tests.helpers import TINY
from tests.tasks.helpers import built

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
    found = built(config.task).held_out("test", 0)
    own, is_missing = found.inputs.reshape(len(found.inputs), 12, 2, 2)[:, :, 0].transpose(2, 0, 1)
    assert is_missing.mean(0).tolist() == [1, 1] + [0] * 10
    np.testing.assert_allclose(found.targets[:, :-1], own[:, 3:].reshape(-1, 3, 3))
    np.testing.assert_allclose(found.targets[:, -1], own[:, 5:8])

    def weekly(inputs):
        last_week = inputs.reshape(len(inputs), 12, 2, 2)[:, 5:8, 0, 0]
        return np.stack([last_week, np.ones_like(last_week)], 1)[:, None]

    metrics = source.metrics(weekly, "test", 0)
    assert metrics["baseline/seasonal/season"] == 7
    assert max(metrics["mse"], metrics["baseline/seasonal/mse"]) < 1e-12
    assert metrics["baseline/last_value/mse"] > 1e-3


@pytest.mark.slow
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
    metrics = source.metrics(lambda x: np.ones((len(x), 1, 2, 24)), "test", 0)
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


SMALL = TINY | SIZES | {"method": "bptt", "core.name": "lstm"}


def shops(sizes):
    days, rng = pd.bdate_range("2023-01-02", periods=150), np.random.default_rng(0)
    parts = (
        {"shop": name, "day": days, "sales": size * rng.gamma(9, size=150) / 9}
        | {"guests": size * rng.gamma(3, size=150)}
        for name, size in sizes.items()
    )
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)


@pytest.fixture(scope="module")
def of_shops(tmp_path_factory):
    def train(**given):
        fields = SMALL | {"task.series": "shop", "task.targets": "sales"} | given.pop("fields", {})
        return srwm_smt.train("smt/series", tmp_path_factory.mktemp("run"), fields, **given)

    return train(data=shops({"kiosk": 2, "store": 2e4})), train


def ways_in(frame, folder, rng):
    """The same table in other orders, spellings and formats."""
    for i in range(2):
        rows = frame.sample(frac=1, random_state=rng)
        spelt = rows.assign(day=rows["day"].dt.strftime(["%m-%d-%Y", "%d %b %y"][i]))
        spelt.to_csv(folder / f"{i}.csv.gz", index=False, sep=";", decimal=",")
        spelt.to_json(folder / f"{i}.jsonl", orient="records", lines=True, double_precision=15)
        rows.set_index("day").to_parquet(folder / f"{i}.parquet")
        yield from (folder / f"{i}.{kind}" for kind in ("csv.gz", "jsonl", "parquet"))
    spelt.to_json(folder / "columns.json", double_precision=15)
    yield from (folder / "columns.json", rows, spelt, rows.set_index(["shop", "day"]))
    yield rows.assign(day=rows["day"].dt.to_period("D"))
    yield rows.set_index(rows["day"].to_numpy()).drop(columns="day")
    yield {name: list(column) for name, column in spelt.items()}


def test_a_table_gives_one_forecast_whatever_its_order_spelling_format_or_way_in(
    of_shops, tmp_path
):
    (run, train), frame = of_shops, shops({"kiosk": 2, "store": 2e4})
    expected = run.predict(frame)
    assert expected.times["store"] == [
        datetime.date(2023, 7, 31),
        *(datetime.date(2023, 8, x) for x in (1, 2)),
    ]
    for source in ways_in(frame, tmp_path, np.random.default_rng(0)):
        found = run.predict(source)
        np.testing.assert_allclose(found[:3], expected[:3], rtol=1e-5)
        assert found.times == expected.times
    from_file = train(fields={"task.path": tmp_path / "0.csv.gz"})
    np.testing.assert_allclose(from_file.predict(frame)[:3], expected[:3], rtol=1e-5)
    untimed = frame[frame["shop"] == "kiosk"][["sales", "guests"]]
    np.testing.assert_allclose(run.predict(untimed).value, expected.value[0], rtol=1e-5)


def test_the_size_of_a_series_changes_only_the_size_of_its_forecast(of_shops):
    (run, train), frame = of_shops, shops({"kiosk": 2, "store": 2e4})
    level = train(data=shops({"kiosk": 2, "store": 2}))
    for name in ("test/mse", "test/coverage_90", "baseline/linear/mse", "baseline/last_value/mae"):
        assert level.results[name] == pytest.approx(run.results[name], rel=1e-4)
    assert 1.5 < run.results["baseline/last_value/mse"] < 3  # For white noise it is 2.
    new = run.predict(shops({"a stall": 2e-3, "b": 2e4}))
    np.testing.assert_allclose(
        np.array(new[:3])[:, 0] * 1000, np.array(run.predict(frame)[:3])[:, 0], rtol=1e-4
    )


def test_a_run_on_a_data_frame_needs_it_only_to_evaluate(of_shops, tmp_path, monkeypatch):
    (run, _), frame = of_shops, shops({"kiosk": 2, "store": 2e4})
    run.export(tmp_path / "a.safetensors")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    alone = srwm_smt.load(tmp_path / "a.safetensors")
    np.testing.assert_array_equal(alone.predict(frame).high, run.predict(frame).high)
    with pytest.raises(InputError, match="came from Python"):
        alone.evaluate()
    assert srwm_smt.load(tmp_path / "a.safetensors", data=frame).evaluate() == run.results


def test_a_registered_task_replaces_a_bundled_one_and_its_fields(monkeypatch):
    monkeypatch.setitem(TASKS.factories, "series", None)
    smt.register_task("series", lambda horizon: None)
    config = methods.resolve(recipes.own_task("series", length=8, horizon="far"))
    assert config.task.to_dict() == {
        "name": "series",
        "length": 8,
        "most_targets": 0,
        "horizon": "far",
    }
