"""The grids of time on which a table's rows may lie."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from srwm_smt.data import dates
from srwm_smt.data.dates import DAY

ROWS = "1 rows"
_WEEK = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
_MONTHLY = ("MS", "ME", "BME", "BMS")


@dataclasses.dataclass(frozen=True)
class Calendar:
    """Steps of `size` units.

    Attributes:
        size: of a step.
        unit: "seconds"; "days" or "months" by the local clock; "years" or "units" of a column of
            plain numbers; or "rows", where there is no grid.
        weekdays: those that count, such as "Mon Tue Wed Thu Fri". Empty means all.
        zone: if there is one, times are UTC, and clocks and days are this zone's.
    """

    size: float
    unit: str
    weekdays: str = ""
    zone: str = ""

    @classmethod
    def named(cls, interval: str, zone: str = "") -> "Calendar":
        """From a config's `task.interval`."""
        size, unit, *weekdays = interval.split()
        return cls(float(size), unit, " ".join(weekdays), zone)

    def __str__(self) -> str:
        return f"{self.size:.15g} {self.unit} {self.weekdays}".strip()

    @property
    def _week(self) -> np.busdaycalendar:
        return np.busdaycalendar(self.weekdays or "1111111")

    def _positions(self, t: np.ndarray) -> np.ndarray:
        """In this unit; NaN on a weekday that does not count."""
        if self.unit == "months":
            return dates.index(t, self.zone).tz_localize(None).to_period("M").asi8.astype(float)
        if self.unit != "days":
            return t
        whole, part = np.divmod(dates.seconds(dates.index(t, self.zone)) / DAY, 1)
        days = whole.astype("datetime64[D]")
        # From before any day: counted backwards, a range leaves out its other end.
        count = np.busday_count(np.datetime64("0001-01-01"), days, busdaycal=self._week)
        return np.where(np.is_busday(days, busdaycal=self._week), count + part, np.nan)

    def steps(self, t: np.ndarray, origin: float) -> np.ndarray:
        """The steps from `origin` to each of the times `t`; NaN where one is off the grid."""
        steps = (self._positions(t) - self._positions(np.array([origin]))) / self.size
        slack = 0.01 / (max(self.size, 1) if self.unit == "days" else 1)
        return np.where(np.abs(steps - steps.round()) <= slack, steps.round(), np.nan)

    def after(self, last: float, count: int, recent: list[float]) -> list[Any]:
        """The next `count` times. `recent` ones show which day of a month the rows take."""
        ahead = self.size * np.arange(1, count + 1)
        if self.unit in ("rows", "years"):
            return [int(x) for x in ahead + last * (self.unit == "years")]
        if self.unit == "units":
            return [float(f"{last + x:.15g}") for x in ahead]
        start = dates.index([last], self.zone).tz_localize(None)[0]
        if self.unit == "seconds":
            times = dates.index(last + ahead, self.zone)
        else:
            times = (self._days if self.unit == "days" else self._months)(start, ahead, recent)
            times = times.tz_localize(self.zone or None, np.ones(count, bool), "shift_forward")
        has_clock = start != start.normalize() or (self.unit == "seconds" and self.size % DAY)
        if self.zone or has_clock or self.size % 1:
            return list(times.to_pydatetime())
        return list(times.date)

    def _days(self, start: pd.Timestamp, ahead: np.ndarray, _: list[float]) -> pd.DatetimeIndex:
        clock = (start - start.normalize()).total_seconds()
        whole, clocks = np.divmod((clock + ahead * DAY).round(3), DAY)
        days = np.busday_offset(start.date(), whole.astype(int), busdaycal=self._week)
        return dates.index(dates.seconds(days) + clocks)

    def _months(self, start: Any, ahead: np.ndarray, recent: list[float]) -> pd.DatetimeIndex:
        seen = dates.index(recent, self.zone).tz_localize(None)
        for offset in map(pd.tseries.frequencies.to_offset, _MONTHLY):
            if all(map(offset.is_on_offset, [start, *seen])):
                return pd.DatetimeIndex([start + int(n) * offset for n in ahead])
        day = int(seen.day.max()) if start.is_month_end else start.day
        return pd.DatetimeIndex([start + pd.DateOffset(months=int(n), day=day) for n in ahead])


def candidates(t: np.ndarray, gap: float, unit: str, zone: str) -> list[Calendar]:
    """The grids that hold the sorted times `t`, the fullest first.

    `gap` is the most common time between rows, and `unit` "seconds" if those are dates.
    """
    found = [Calendar(gap, unit)]
    if unit == "seconds":
        days = round(gap / DAY) if gap > 0.9 * DAY else gap / DAY
        local = Calendar(days, "days", zone=zone)
        found = [Calendar(gap, unit, zone=zone), local][:: 1 if days % 1 else -1]
        weekdays = _WEEK[np.unique(dates.index(t, zone).day_of_week)]
        if days >= 28:
            months = Calendar(round(days * 12 / 365.25), "months", "", zone)
            found = [local, months][:: 1 if len(t) > 5 else -1]
        elif days < 7 and len(weekdays) < 7 and t[-1] - t[0] >= 9 * DAY:
            found += [Calendar(min(days, 1), "days", " ".join(weekdays), zone)]
    spans = {x: x.steps(t, t[0]).max() for x in found}
    return sorted((x for x in found if np.isfinite(spans[x])), key=spans.__getitem__)
