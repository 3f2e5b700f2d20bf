"""A table gives the same rows and the same next times, however its time is written."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

from srwm_smt import InputError
from srwm_smt.data import series_files
from srwm_smt.tasks.series import Series

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Y = np.random.default_rng(0).normal(size=300).round(3)


def grid(start, step, zone=None):
    """The table's times, and the three that follow."""
    times = pd.date_range(start, periods=len(Y) + 3, freq=step, tz=zone)
    return times[:-3], times[-3:]


def read(path, **fields):
    return series_files.read(path, Series().model_dump() | fields)


def saved(folder, columns, kind="csv", seed=0):
    """With its rows shuffled."""
    frame, path = pd.DataFrame(columns).assign(y=Y).sample(frac=1, random_state=seed), folder / "a"
    if kind == "jsonl":
        rows = (json.dumps(x, default=str) + "\n" for x in frame.to_dict("records"))
        path.with_suffix(".jsonl").write_text("".join(rows))
    else:
        getattr(frame, f"to_{kind}")(path.with_suffix(f".{kind}"), index=False)
    return path.with_suffix(f".{kind}")


def assert_reads(path, later, **fields):
    found = read(path, **fields)
    assert found.fields["targets"] == ["y"]
    np.testing.assert_array_equal(found.values[:, 0], Y)
    assert [str(pd.Timestamp(x)) for x in found.later_times(0, 3)] == list(map(str, later))
    return found


CALENDARS = [
    ("2023-01-03", "B", None),
    ("2023-01-01", pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"), None),
    ("2023-01-02", pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri"), None),
    ("2023-01-02 16:00", "B", "America/New_York"),
    ("2023-01-02", "W-WED", None),
    ("2001-01-01", "28D", None),
    *(("1990-01-01", x, None) for x in ("MS", "ME", "BME", "BMS")),
    ("1990-01-15", pd.DateOffset(months=1), None),
    *(("1940-01-01", x, None) for x in ("QS", "QE")),
    *(("1700-01-01", x, None) for x in ("YS", "YE")),
    ("1990-01-01", "MS", "Europe/Berlin"),
    ("2023-01-01", "D", "Europe/Berlin"),  # The clocks go back between the next three.
    ("2023-06-11", "D", "Australia/Sydney"),
    ("2023-01-01", "D", "Asia/Kolkata"),
    ("2023-10-20", "h", "Europe/Berlin"),
    ("2023-01-01", "10ms", None),
]


@pytest.mark.parametrize("kind", ["csv", pytest.param("parquet", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("start", "step", "zone"), CALENDARS, ids=str)
def test_the_next_times_follow_the_calendar(start, step, zone, kind, tmp_path):
    times, later = grid(start, step, zone)
    assert_reads(saved(tmp_path, {"ds": times}, kind), later)


def test_hours_on_weekdays_skip_the_weekend(tmp_path):
    hours = pd.date_range("2024-01-03 12:00", periods=600, freq="h")
    hours = hours[hours.day_of_week < 5]
    assert_reads(saved(tmp_path, {"ds": hours[:300]}), hours[300:303])
    assert hours[300].weekday() == 0


def test_a_holiday_is_a_missing_business_day(tmp_path):
    days = pd.bdate_range("2024-01-01", periods=301).delete(7)
    with pytest.warns(UserWarning, match="1 steps of 1 days Mon Tue Wed Thu Fri have no row"):
        assert np.flatnonzero(np.isnan(read(saved(tmp_path, {"ds": days})).values)).tolist() == [7]


DAYS = ["%Y/%m/%d", "%d.%m.%Y", "%m-%d-%Y", "%m/%d/%y", "%d/%m/%y", "%y-%m-%d", "%Y%m%d"]
DAYS += ["%d-%b-%y", "%A, %B %d, %Y", "%d%b%Y", "%Y-%m-%dT00:00:00.000Z"]
SPELLINGS = [("1968-11-07", "D", x) for x in DAYS]
SPELLINGS += [("1961-01-01", "MS", x) for x in ("%Y-%m", "%b %Y", "%b-%y", "%m/%Y", "%YM%m")]
SPELLINGS += [("1961-01-01", "MS", x) for x in ("%d/%m/%Y", "%m/%d/%Y")]
SPELLINGS += [("2019-01-07", "W-MON", "%G-W%V")]
SPELLINGS += [("2024-01-05", "h", x) for x in ("%m/%d/%Y %I %p", "%d.%m.%Y %H.%M.%S")]


@pytest.mark.parametrize("kind", ["csv", pytest.param("jsonl", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("start", "step", "form"), SPELLINGS)
def test_any_spelling_of_a_date_is_read(start, step, form, kind, tmp_path):
    times, later = grid(start, step)
    assert_reads(saved(tmp_path, {"when": times.strftime(form)}, kind), later)


@pytest.mark.parametrize("form", ["{year}-Q{quarter}", "{year}Q{quarter}", "Q{quarter} {year}"])
def test_quarters_are_read(form, tmp_path):
    times, later = grid("1940-04-01", "QS")
    cells = [form.format(year=x.year, quarter=x.quarter) for x in times]
    assert_reads(saved(tmp_path, {"period": cells}), later)


@pytest.mark.parametrize("form", ["%m.%Y", "%Y.%m", "%Y%m"])
def test_months_that_look_like_numbers_are_read_under_the_name_of_a_time(form, tmp_path):
    times, later = grid("1961-01-01", "MS")
    assert_reads(saved(tmp_path, {"date": times.strftime(form)}), later)


def test_unix_times_and_a_spreadsheets_days_are_dates(tmp_path):
    times, later = grid("2023-01-03", "B")
    for unit in ("s", "ms"):
        assert_reads(saved(tmp_path, {"created_at": times.as_unit(unit).asi8}), later)
    assert_reads(saved(tmp_path, {"Date": (times - pd.Timestamp("1899-12-30")).days}), later)


def test_local_midnights_that_were_saved_as_utc_get_their_days_back(tmp_path):
    times, later = grid("2023-01-01", "D", "Europe/Berlin")
    assert_reads(saved(tmp_path, {"ds": times.tz_convert("UTC")}), later)


SPREAD = [
    ("MS", lambda t: {"Month": t.month, "Year": t.year}),
    ("MS", lambda t: {"Year": t.year, "Month": t.strftime("%B")}),
    ("QS", lambda t: {"year": t.year, "quarter": t.quarter}),
    ("B", lambda t: {"day": t.day, "month": t.month, "year": t.year}),
    ("D", lambda t: {"YEAR": t.year, "DOY": t.day_of_year}),
    ("h", lambda t: {"year": t.year, "month": t.month, "day": t.day, "hour": t.hour}),
    ("h", lambda t: {"date": t.normalize(), "hr": t.hour}),
    ("15min", lambda t: {"date": t.date, "hour": t.hour, "minute": t.minute}),
    ("15min", lambda t: {"Date": t.strftime("%d/%m/%Y"), "Time": t.strftime("%H:%M")}),
]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(("step", "parts"), SPREAD, ids=range(len(SPREAD)))
def test_a_time_in_several_columns_is_found(step, parts, kind, tmp_path):
    times, later = grid("1950-01-11", step)
    assert_reads(saved(tmp_path, parts(times), kind), later)


def test_columns_of_any_name_may_be_listed_as_the_time(tmp_path):
    t, later = grid("2020-01-11", "h")
    path = saved(tmp_path, {"c": t.day, "a": t.year, "b": t.month, "d": t.hour})
    assert_reads(path, later, time=list("abcd"))


@pytest.mark.parametrize("name", ["Year", "Jahr", "t", "Time (s)"])
def test_a_time_may_be_a_plain_number(name, tmp_path):
    found = read(saved(tmp_path, {name: 1700 + np.arange(300)}))
    np.testing.assert_array_equal(found.values[:, 0], Y)
    assert found.later_times(0, 2) == [2000, 2001]


def test_times_ids_and_constants_are_neither_forecast_nor_read(tmp_path):
    t, _ = grid("2020-01-11", "D")
    others = {"year": t.year, "weekday": t.day_of_week, "unix_time": t.as_unit("s").asi8}
    others |= {"No": np.arange(300) + 1, "orderId": Y.argsort() * 7, "lat": 52.5}
    path = saved(tmp_path, {"ds": t, **others, "visits": Y.argsort() % 9, "lead_time": Y**2})
    for fields in ({}, {"targets": ["y"]}):
        with pytest.warns(UserWarning, match=r"'No' \(a counter\), 'orderId' \(an id\), 'lat'"):
            found = read(path, **fields)
        assert sorted(series_files.columns(found.fields)) == ["lead_time", "visits", "y"]


def test_an_id_divides_a_table_that_has_no_time(tmp_path):
    pd.DataFrame({"unit_id": np.arange(300) % 3, "y": Y}).to_csv(tmp_path / "a.csv", index=False)
    np.testing.assert_array_equal(read(tmp_path / "a.csv").rows(1)[:, 0], Y[1::3])


def test_later_rows_keep_the_calendar_and_the_zone_of_training(tmp_path):
    times, later = grid("2023-01-01", "D", "Europe/Berlin")
    task = Series().model_dump() | read(saved(tmp_path, {"ds": times})).fields
    found = series_files.recent({"ds": list(map(str, times[-2:])), "y": Y[:2]}, task)
    assert list(map(str, found.later_times(0, 3))) == list(map(str, later))
    task |= {"interval": "1 months", "zone": ""}
    found = series_files.recent({"ds": ["01/02/2024", "01/03/2024"], "y": Y[:2]}, task)
    assert found.later_times(0, 1) == [datetime.date(2024, 4, 1)]
    with pytest.raises(InputError, match="The data frame, row 2: 'soon' in column 'ds'"):
        series_files.recent({"ds": ["2024-01-01", "soon", "2024-03-01"], "y": Y[:3]}, task)
