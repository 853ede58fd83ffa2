"""The times of a log: their order, and the gaps between them."""

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from dateutil import parser

from jaxgamma.errors import InputError

_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_THREE_NUMBERS = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b")
_MONTH = re.compile(r"(0?[1-9]|1[0-2])\.((?:19|20)\d\d)")  # As a number, 01.2024 is below 12.2023.
_FIRST_DAY = datetime.datetime(2000, 1, 1)


class Clock(NamedTuple):
    """One reading of the distinct times."""

    ticks: np.ndarray
    """Numbers, or the seconds since the earliest date."""
    is_calendar: bool = False
    months: np.ndarray | None = None
    """The same in months, if all the dates are at the same point of their months."""

    def counted_in(self, interval: Any) -> tuple[np.ndarray, float | None]:
        """The times in the unit that suits `interval`, and that interval in the same unit."""
        if interval is None:
            return self.ticks if self.months is None else self.months, None
        if isinstance(interval, np.timedelta64):
            interval = interval.astype("m8[us]").item()
        if isinstance(interval, datetime.timedelta):
            interval = f"{interval.total_seconds():f} seconds"
        found = re.fullmatch(
            r"(\d+\.?\d*(?:e[-+]?\d+)?)? *([a-z]*?)s?", str(interval).strip().lower()
        )
        count, unit = (float(found[1] or bool(found[2])), found[2]) if found else (0, "")
        if count and unit in _MONTHS and self.is_calendar and self.months is None:
            raise InputError("an interval in months needs dates on the same day of each month.")
        if count and unit in _MONTHS and self.months is not None:
            return self.months, count * _MONTHS[unit]
        if count and (unit in _SECONDS if self.is_calendar else not unit):
            return self.ticks, count * _SECONDS.get(unit, 1)
        kind = 'a time such as "1 day" or "3 months"' if self.is_calendar else "a number above 0"
        raise InputError(
            f'interval is {interval!r}, but for these times it must be {kind}, or "any".'
        )

    def describe(self, gap: float) -> str:
        """A gap in the unit of `counted_in(None)`, as `interval` takes it."""
        if not self.is_calendar:
            return f"{gap:.10g}"
        units = _SECONDS if self.months is None else _MONTHS
        unit = next((name for name, size in units.items() if gap % size == 0), "second")
        return f'"{gap / units[unit]:.10g} {unit}{"s" * int(gap != units[unit])}"'


def spelt_out(texts: list[str]) -> list[str]:
    """Dates that look like numbers, such as 20240131, as dates. Those in doubt are refused."""

    def all_are(pattern: str) -> bool:
        return bool(texts) and all(re.fullmatch(pattern, x) for x in texts)

    year, month, day = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
    if all_are(f"{year}{month}{day}") or all_are(f"{year}{month}"):
        return [f"{x[:4]}-{x[4:6]}-{x[6:] or '01'}" for x in texts]
    parts = {x.partition(".")[2] for x in texts}
    if (
        (all_are(rf"{year}\.([1-9]|1[0-2])") and "10" in parts and min(map(len, parts)) == 1)
        or (all_are(rf"{day}\.{month}") and len(parts) > 1 and min(texts) < "1")
        or all_are(f"({day}{month}|{month}{day}){year}")
    ):
        raise InputError(
            f"times such as {texts[0]} could be numbers or dates, in another order. For dates, "
            "write them as in 2024-03-31."
        )
    return texts


def are_dates(texts: list[str]) -> bool:
    """A time is never a fraction, so a slash makes it a date."""
    is_date = re.compile(r"/|\d[-.]\d\d?[-.]|\d:|[A-Za-z]{2}|\d{4}-?[QW]|Q\d|^\d{4}-\d").search
    return any(map(is_date, texts)) or all(map(_MONTH.fullmatch, texts))


def read_dates(texts: list[str], fault: Callable[[int, str], InputError]) -> list[Clock]:
    """One clock for each order of day, month and year that all the dates allow."""
    seasons = [re.fullmatch(r"(\d{4})[-/](\d\d|\d{4})", x) for x in texts]
    follow = all(x and (int(x[1]) + 1) % 100 == int(x[2]) % 100 for x in seasons)
    if follow and any(x and int(x[2]) > 12 for x in seasons):  # As in 2021/22.
        texts = [f"{x[:4]}-01-01" for x in texts]
    fields = [x.groups() for x in map(_THREE_NUMBERS.match, texts) if x]
    orders = [
        (day == 0, day == 2)
        for day, month in ((1, 0), (0, 1), (2, 1))
        if all(
            0 < int(x[month]) <= 12 and 0 < int(x[day]) <= 31 and len(x[day]) < 3 for x in fields
        )
    ]
    if not orders:
        raise InputError("the dates do not all have their day and month in one order.")
    clocks, errors = [], []
    for order in orders if fields else orders[:1]:
        try:
            clocks.append(_clock([_date(x, code, order, fault) for code, x in enumerate(texts)]))
        except InputError as error:
            errors.append(error)
    if not clocks:
        raise errors[0]
    return clocks


def _date(text: str, code: int, order: tuple[bool, bool], fault: Any) -> datetime.datetime:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    quarter = re.fullmatch(r"(?i)(?:(\d{4})[- ]?)?Q([1-4])(?:[- ]?(\d{4}))?", text)
    plain = f"{quarter[1] or quarter[3]}-{3 * int(quarter[2]) - 2:02}" if quarter else text
    plain = f"{month[2]}-{int(month[1]):02}" if (month := _MONTH.fullmatch(text)) else plain
    day_first, year_first = order if _THREE_NUMBERS.match(text) else (False, False)
    with contextlib.suppress(ValueError, OverflowError):
        # What the text leaves out is taken from the default. That must not be its year or month.
        found, other = (
            parser.parse(plain, default=x, dayfirst=day_first, yearfirst=year_first)
            for x in (_FIRST_DAY, _FIRST_DAY.replace(year=2004, month=3))
        )
        if found == other or (plain.isdigit() and found.year == other.year):
            return found
    raise fault(code, f"time {text!r} is neither a plain number nor a date with its year")


def _clock(dates: list[datetime.datetime]) -> Clock:
    if len({x.tzinfo is None for x in dates}) > 1:
        raise InputError("some times have a time zone and others have none. Give all or none.")
    months = None
    if len({x.time() for x in dates}) == 1 and len({x.date() for x in dates}) == len(set(dates)):
        dates = [x.replace(tzinfo=None) for x in dates]  # A day counts as 24 hours in summer too.
        are_last_days = all((x + datetime.timedelta(1)).day == 1 for x in dates)
        if are_last_days or len({x.day for x in dates}) == 1:
            months = np.array([12 * x.year + x.month for x in dates])
    first = min(dates)
    return Clock(np.array([(x - first).total_seconds() for x in dates]), True, months)
