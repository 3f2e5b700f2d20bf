"""A table reads the same however it was saved, and an ambiguous one is refused."""

import datetime
import gzip
import json

import duckdb
import numpy as np
import pandas as pd
import pytest

from srwm_smt import InputError
from srwm_smt.data import frames, series_files, text_files
from srwm_smt.tasks import series_baselines, series_windows
from srwm_smt.tasks.series import Series

VALUES = np.random.default_rng(0).normal(size=(60, 2)).round(2) * [1000, 1]
TIMES = [datetime.datetime(2024, 1, 11) + datetime.timedelta(hours=i) for i in range(60)]


def lines(date="%Y-%m-%d %H:%M:%S", delimiter=",", number="{:.2f}".format):
    rows = ([t.strftime(date), *map(number, x)] for t, x in zip(TIMES, VALUES, strict=True))
    return [delimiter.join(row) for row in (["when", "load", "température"], *rows)]


def task(path, **fields):
    return Series().model_dump() | {"path": str(path)} | fields


def read(folder, content, name="table.csv", **fields):
    text = content if isinstance(content, bytes) else "\n".join(content).encode()
    (folder / name).write_bytes(text)
    return series_files.read(folder / name, task(folder / name, **fields))


def german(x):
    return f"{x:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "plain": lines(),
    "semicolons and decimal commas": lines("%d.%m.%Y %H:%M", ";", german),
    "quoted thousands": lines(number='"{:,.2f}"'.format),
    "UTF-16 with tabs": "\r\n".join(lines(delimiter="\t")).encode("utf-16"),
    "a byte-order mark": "\n".join(lines()).encode("utf-8-sig"),
    "titles": ["Load report,,", "Made by hand", "", *lines()],
    "empty rows": [x for line in lines() for x in (line, "", ",,")],
    "American dates": lines("%m/%d/%y %I:%M %p"),
    "named months": lines('"%b %d, %Y %H:%M"'),
    "a zone": lines("%Y-%m-%dT%H:%M:%SZ"),
    "newest first": lines()[:1] + lines()[:0:-1],
    "an index": [f"{i or ''},{line}," for i, line in enumerate(lines())],
    "Windows-1252": "\r\n".join(lines()).encode("cp1252"),
    "a row of units": [lines()[0], ",kW,°C", *lines()[1:]],
    "a row of dashes": [lines()[0], ",-,-", *lines()[1:]],
    "two levels of columns": ["Price,load,température", "Site,north,north", "when,,", *lines()[1:]],
    "gzip": gzip.compress("\n".join(lines()).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name, tmp_path):
    found = read(tmp_path, SAVED[name])
    np.testing.assert_allclose(found.values, VALUES, rtol=1e-12)
    assert found.fields["targets"] == ["load", "température"]
    assert found.later_times(0, 1) == [datetime.datetime(2024, 1, 13, 12)]


@pytest.mark.parametrize("name", ["a[1].parquet", "a.jsonl"])
def test_typed_files_read_as_csv_does(name, tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(lines()), "utf-8")
    kind = "parquet" if "parquet" in name else "json"
    duckdb.sql(f"COPY (FROM '{tmp_path}/a.csv') TO '{tmp_path / name}' (FORMAT {kind})")
    found = series_files.read(tmp_path / name, task(tmp_path / name, encoding="utf-8"))
    np.testing.assert_allclose(found.values, VALUES, rtol=1e-12)
    assert found.fields["interval"] == "3600 seconds"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (["t;x", "1;1.234", "2;5.678"], "line 2: '1.234' in column 'x'.*task.decimal"),
        (["d,x", "01/02/2024,1", "01/03/2024,2"], "line 2: '01/02/2024'.*task.date_format"),
        (["x,y", "1,2", "3,oops", "5,6"], "line 3: 'oops' in column 'y' is not a finite number"),
        (["x,y", "1,2", "3,inf", "5,6"], "line 3: 'inf'"),
        (["x,y", "1,2", "3,4", "5", "6,7"], "line 4, has 1 cells"),
        (["date,x", "2024-01-01,1", "soon,1", "2024-01-03,2"], "line 3: 'soon'.*not a time"),
        (["date,x", "2024-01-01,1", "2024-01-02,1"], "no measurements.*'x' \\(a constant"),
        (["date,x", "2024-01-01,1", "2024-01-01,2"], "line 2 has the same time as 3.*task.series"),
        (["x,x", "1,2"], "two columns named 'x'"),
        (["1.5,2", "3,4"], "needs a header"),
        (["x,y"], "has no rows"),
    ],
)
def test_an_ambiguous_or_faulty_table_is_refused_with_its_line(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **{"time": ["t"]} if ";" in content[0] else {})


@pytest.mark.parametrize(
    "notes", [["Source: the grid"], ["Total,1,2", "", "* Provisional, see 3, 4, 5"], ["Notes,,"]]
)
def test_notes_below_a_table_are_left_out(notes, tmp_path):
    with pytest.warns(UserWarning, match="line 62, starts a note"):
        np.testing.assert_allclose(read(tmp_path, lines() + notes).values, VALUES, rtol=1e-12)


@pytest.mark.parametrize("index", ["when", None])
def test_two_levels_of_columns_read_alike_from_pandas_and_from_its_file(index, tmp_path):
    names = pd.MultiIndex.from_product([["load"], ["north", "south"]], names=["kind", "site"])
    frame = pd.DataFrame(VALUES, pd.Index(TIMES, name=index), names)
    for path in (frames.kept(frame), frame.to_csv(tmp_path / "a.csv") or tmp_path / "a.csv"):
        found = series_files.read(path, task(path))
        assert found.fields["targets"] == ["load north", "load south"]
        np.testing.assert_allclose(found.values, VALUES, rtol=1e-12)
        assert found.later_times(0, 1) == [datetime.datetime(2024, 1, 13, 12)]


@pytest.mark.parametrize("name", ["Temperature (°C)", "Umsatz €", "Größe", "Niño"])
def test_a_header_from_windows_keeps_its_letters(name, tmp_path):
    content = "\n".join([f"when,{name},x", *lines()[1:]]).encode("cp1252")
    assert read(tmp_path, content).fields["targets"] == [name, "x"]


def test_true_and_false_are_numbers_in_a_file_as_in_a_frame(tmp_path):
    frame = pd.DataFrame({"x": [0.5, 2, 1], "open": [True, False, True]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    for path in (tmp_path / "a.csv", frames.kept(frame)):
        assert series_files.read(path, task(path)).values[:, 1].tolist() == [1, 0, 1]


@pytest.mark.slow
def test_a_table_larger_than_any_buffer_is_read_whole(tmp_path):
    count = 250_000
    rows = f"TIMESTAMP '2000-01-01' + to_minutes(i) AS ds, sqrt(i) AS y FROM range({count}) t(i)"
    duckdb.sql(f"COPY (SELECT {rows} ORDER BY hash(i)) TO '{tmp_path}/a.csv'")
    found = series_files.read(tmp_path / "a.csv", task(""))
    np.testing.assert_allclose(found.values[:, 0], np.sqrt(np.arange(count)), rtol=1e-12)


@pytest.mark.slow
def test_wide_and_long_records_are_read(tmp_path):
    wide = np.random.default_rng(0).normal(size=(3, 250))
    records = [json.dumps({f"x{i}": x for i, x in enumerate(row)}) for row in wide]
    np.testing.assert_array_equal(read(tmp_path, records, "a.jsonl").values, wide)
    (tmp_path / "a.csv").write_text("text,n\n" + f"{'é' * 3_000_000},1\n" * 9, "utf-8")
    assert len(text_files.read_tokens(tmp_path / "a.csv", "utf-8", "text")) == 9 * 6_000_001


@pytest.mark.parametrize("rows", [slice(45, None), slice(0, None)])
def test_rows_of_a_test_file_are_not_trained_on(rows, tmp_path):
    (tmp_path / "all.csv").write_text("\n".join(lines()), "utf-8")
    (tmp_path / "test.csv").write_text("\n".join(lines()[:1] + lines()[1:][rows]), "utf-8")
    fields = task(tmp_path / "all.csv", test_path=tmp_path / "test.csv", history=4, horizon=2)
    if not rows.start:
        with pytest.raises(InputError, match="hold the same examples"):
            series_windows.splits(fields)
        return
    parts = series_windows.splits(fields)
    np.testing.assert_allclose(
        np.vstack([parts[x].rows(0) for x in ("train", "valid", "test")]), VALUES
    )


def test_a_field_settles_an_ambiguity(tmp_path):
    content = ["d;x", "01/02/2024;1.234", "01/03/2024;5.678"]
    found = read(tmp_path, content, decimal=",", date_format="%d/%m/%Y")
    assert found.values.tolist() == [[1234], [5678]]
    assert found.later_times(0, 2) == [datetime.date(2024, month, 1) for month in (4, 5)]
    with pytest.raises(InputError, match=r"task\.targets 'lod'\. Did you mean 'load'"):
        read(tmp_path, lines(), targets=["lod"], encoding="utf-8")


def test_missing_cells_and_rows_are_nan_and_series_are_cut_at_the_same_time(tmp_path):
    rows = [f"{t},007,{t}" for t in range(40) if t != 3] + [f"{t},b,{-t}" for t in range(20, 40)]
    rows[5] = "6,007,N/A"
    fields = {"time": ["t"], "series": "shop", "history": 4, "horizon": 2}
    with pytest.warns(UserWarning, match="1 steps of 1 units have no row"):
        found = read(tmp_path, ["t,shop,x", *rows], **fields)
    assert (found.names, found.lengths) == (["007", "b"], [40, 20])
    assert np.flatnonzero(np.isnan(found.values)).tolist() == [3, 6]
    with pytest.warns(UserWarning, match="no row"):
        parts = series_windows.splits(task(tmp_path / "table.csv", **fields))
    for split, (first, last) in {"valid": (28, 31), "test": (32, 39)}.items():
        windows = parts[split][np.arange(len(parts[split]))]
        assert set(np.abs(windows[:, 4:]).ravel()) == set(range(first, last + 1))
        assert (np.abs(np.diff(windows, axis=1)) == 1).all()
    trained = [x for x in range(28) if x not in (3, 6)] + [-x for x in range(20, 28)]
    np.testing.assert_allclose(parts["train"].moments(), [[np.mean(trained)], [np.std(trained)]])


def test_rows_at_another_interval_than_in_training_are_refused(tmp_path):
    fields = {"targets": ["load"], "time": ["when"], "interval": "86400 seconds"}
    with pytest.raises(InputError, match="must be 86400 seconds apart"):
        read(tmp_path, lines(), encoding="utf-8", **fields)


def test_the_baselines_find_the_season_and_continue_a_line():
    t = np.arange(200)[:, None] + np.arange(16)
    values = (np.array([0, 3, -1, 2, -4])[t % 5] + 0.01 * t)[..., None]
    fitted = series_baselines.fit([(values[:, :12], values[:, 12:])])
    found = fitted.forecasts(values[:, :12])
    assert fitted.season == 5
    np.testing.assert_allclose(found["last_value"], values[:, [11] * 4])
    np.testing.assert_allclose(found["seasonal"], values[:, 12:] - 0.05, atol=1e-9)
    np.testing.assert_allclose(found["linear"], values[:, 12:], atol=1e-6)


def test_json_records_keep_their_order(tmp_path):
    content = [json.dumps({"x": x}) for x in (3, None, 1.5)]
    np.testing.assert_array_equal(read(tmp_path, content, "a.jsonl").values[:, 0], [3, np.nan, 1.5])
