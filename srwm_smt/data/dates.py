"""Days, clock times and zones as people write them, read by pandas. Times are seconds from 1970."""

import datetime
import re
import zoneinfo
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

DAY = 86400
STAMP = (
    r"^(?P<day>.*?\d.*?)(?:[T\s,_]+"
    r"(?P<clock>\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?)?\s*[AaPp][Mm]"
    r"|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?|\d\d?\.\d\d\.\d\d)"
    r"\s*(?P<zone>[A-Za-z][A-Za-z_/]*)?\s*(?P<shift>[-+]\d\d:?(?:\d\d)?)?(?:\[.*\])?)?$"
)
"""Splits a cell into its day, its clock time, the name of its zone and its offset from UTC."""

_MONTHS = ("%m", "%b", "%B")
_FORMATS = [
    *(form.format(month) for form in ("%Y {} %d", "%d {} %Y", "{} %d %Y") for month in _MONTHS),
    *(form.format(month) for form in ("%Y {}", "{} %Y") for month in _MONTHS),
    "%G W%V %u",
    "%Y D%j",
]
# Rewritten in turn, so that those few formats serve.
_SPELLINGS = [
    (r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(ST|ND|RD|TH)\b", ""),
    (r"(?<=\d)(?=[A-Z])|(?<=[A-Z]{3})(?=\d)|[-/.,\s年月日]+", " "),
    (r"^ +| +$", ""),
    (r"\bSEPT\b", "SEP"),
    (r"^(\d{4}) M ?(\d\d?)$", r"\1 \2"),
    (r"^([12]\d{3})(\d\d)(\d\d)?$", lambda x: " ".join(filter(None, x.groups()))),
    (r"^(Q\d) (\d+)$", r"\2 \1"),
    (r"^(\d{4}) Q([1-4])$", lambda x: f"{x[1]} {3 * int(x[2]) - 2}"),
    (r"W\d\d?$", r"\g<0> 1"),
]
_YEARS_AHEAD = 10


def seconds(times: Any) -> np.ndarray:
    """Of pandas's times as their clocks read; NaN where one is missing."""
    micro = pd.DatetimeIndex(times).tz_localize(None).to_numpy("datetime64[us]")
    return (micro - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def index(t: Any, zone: str = "") -> pd.DatetimeIndex:
    """The times `t`, which are UTC if there is a `zone`."""
    found = pd.DatetimeIndex(np.rint(np.asarray(t) * 1e6).astype("datetime64[us]"))
    return found.tz_localize("UTC").tz_convert(zone) if zone else found


def _readings(days: Sequence[str], short_year: str = r"(?<= )\d\d$") -> list[np.ndarray]:
    """Each way to read most of `days` in one format, among those that read the most."""
    text = pd.Series(list(days), dtype=object).str.upper()
    for pattern, replacement in _SPELLINGS:
        text = text.str.replace(pattern, replacement, regex=True)
    if not text.str.contains(r"\d{4}").any():
        # Without a day or a month's name, 10.12 is a number.
        text = _with_centuries(text.where(text.str.contains(r" .* |[A-Z]"), ""), short_year)

    def read(cells: pd.Series, form: str) -> np.ndarray:
        return seconds(pd.to_datetime(cells, format=form, errors="coerce"))

    found = [read(text, form) for form in _FORMATS if np.isfinite(read(text[:20], form)).any()]
    counts = [np.isfinite(x).sum() for x in found]
    best = [x for x, n in zip(found, counts, strict=True) if n == max(counts) and 2 * n > len(x)]
    return list({x.tobytes(): x for x in best}.values())


def _with_centuries(text: pd.Series, short_year: str) -> pd.Series:
    """Years of two digits become the shortest span that ends by about today."""
    years = np.unique(text.str.extract(f"({short_year})")[0].dropna().astype(int))
    if not len(years):
        return text
    last = years[np.diff(years, append=years[0] + 100).argmax()]
    limit = datetime.date.today().year + _YEARS_AHEAD
    latest = limit - (limit - last) % 100
    return text.str.replace(
        short_year, lambda x: str(latest - (last - int(x[0])) % 100), regex=True
    )


def likeliest(days: Sequence[str], is_monthly: bool | None = None) -> list[np.ndarray]:
    """The readings that space the days most evenly. Several remain if that does not decide."""

    def gaps(t: np.ndarray) -> np.ndarray:
        found = np.diff(np.unique(t[np.isfinite(t)]))
        return found if len(found) else np.ones(1)

    def unevenness(t: np.ndarray) -> float:
        return gaps(t).max() / gaps(t).min()

    found = _readings(days)
    if not any(re.search(r"\d{4}", day) for day in days):  # Seldom does a short year come first.
        most, least = np.isfinite(found[:1]).sum(), min(map(unevenness, found), default=np.inf)
        for t in _readings(days, r"^\d\d(?= )"):
            if np.isfinite(t).sum() >= most and 3 * unevenness(t) < least:
                return [t]
    found = [t for t in found if unevenness(t) <= 3 * min(map(unevenness, found))]
    return [t for t in found if (gaps(t).min() >= 28 * DAY) == is_monthly] or found


def are_dates(cells: Sequence[str]) -> bool:
    """Whether most of these cells are dates, with a clock time or none."""
    days = [found["day"] if (found := re.match(STAMP, cell)) else "" for cell in cells]
    return any(days) and bool(likeliest(days))


def clock_seconds(clocks: pd.Series) -> np.ndarray:
    """Since midnight, and 0 for an empty cell: spreadsheets leave midnight out."""
    codes, text = pd.factorize(clocks.astype(object).replace("", "0:00"))
    text = pd.Series(text, dtype=object).str.replace(r"^(\d+)\.(\d+)\.", r"\1:\2:", regex=True)
    late = text.str.startswith("24:").to_numpy(bool)
    text = "1970-01-01 " + text.str.replace("^24:", "00:", regex=True).str.replace(",", ".")
    return (seconds(pd.to_datetime(text, format="mixed", errors="coerce")) + late * DAY)[codes]


def shift_seconds(shifts: pd.Series) -> np.ndarray:
    """Of offsets from UTC such as +01:00, and 0 for an empty cell."""
    codes, text = pd.factorize(shifts)
    stamps = [f"1970-01-01T00:00{x}" for x in text]
    return -seconds(pd.to_datetime(stamps, format="mixed", utc=True, errors="coerce"))[codes]


def is_zone(name: str) -> bool:
    """Whether pandas knows a zone of this name."""
    try:
        return index([0], name).tz is not None
    except (KeyError, ValueError, TypeError, OSError):
        return False


def zone_of(t: np.ndarray, wall: np.ndarray, likely: str) -> str:
    """A zone in which clocks read `wall` at the instants `t`, or else ""."""

    def fits(zone: str) -> bool:
        return bool(np.abs(seconds(index(t, zone)) - wall).max() < 1)

    if likely and fits(likely):
        return likely
    if len(shifts := np.unique((wall - t).round())) == 1:
        return str(datetime.timezone(datetime.timedelta(seconds=shifts[0]))).removeprefix("UTC")
    # Many places keep the same clock, so a name such as CET is the least surprising.
    return next(filter(fits, sorted(zoneinfo.available_timezones(), key=_by_generality)), "")


def _by_generality(zone: str) -> tuple[bool, bool, str]:
    return not zone.isupper(), "/" not in zone, zone
