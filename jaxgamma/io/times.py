"""The times of a log: their order, and the gaps between them. One format must fit all of them."""

import datetime
import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.reader import Fault

_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
OFFER = 'Say how they are written, as in time_format="%d/%m/%Y" (--time-format).'

# The formats that pandas does not guess.
_ORDERS = "%m/%d/%y", "%d/%m/%y", "%y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%Y/%m/%d"
_DAYS = [order.replace("/", mark) for order in _ORDERS for mark in "/.-"]
_DAYS += ["%d %b %y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"]
_DAYS += ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"]
_HOURS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M%p", " %I:%M:%S %p", ", %I:%M %p"
_FORMATS = [day + hour for day in _DAYS for hour in _HOURS]
_FORMATS += ["%Y/%m", "%m/%Y", "%m-%Y", "%m.%Y"]
_FORMATS += ["%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%Y %b", "%Y %B"]
# Nobody writes the year, the day and then the month. The name of a zone is no offset. And pandas
# may take "am" for fixed text, which would put 12:30 am after 1:30 am.
_BAD_GUESS = re.compile("^[^md]*%Y.*%d.*%m|%[zZ]|%H.*(%p|[aApP][mM])")
# A time is never a fraction, so a slash makes it a date.
_SIGN_OF_A_DATE = re.compile(r"(?m)/|\d[-.] ?\d\d?[-.]|\d:|[A-Za-z]{2}|\d-?[QW]|Q\d|^\d+-\d")
_INTERVAL = re.compile(r"(\d+\.?\d*(?:e[-+]?\d+)?)? *([a-z]*?)s?")
_OFFSET = re.compile(
    r"(.*:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(?=[ZUG+-])(?:Z|UTC|GMT)?(?:([+-]\d\d?):?(\d\d)?)?"
)
_QUARTER = re.compile(r"(?i)(?:(\d{4})[- ]?Q([1-4])|Q([1-4])[- ]?(\d{4}))")
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_HALF_A_CENTURY = np.timedelta64(50 * 365, "D")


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
        found = _INTERVAL.fullmatch(str(interval).strip().lower())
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


def are_dates(texts: list[str]) -> bool:
    """Whether the times are no plain numbers. Those that could be either are refused."""

    def all_are(pattern: str) -> bool:
        return all(re.fullmatch(pattern, x) for x in texts)

    if any(map(all_are, (_YEAR + _MONTH + _DAY, _YEAR + _MONTH, rf"(0?[1-9]|1[0-2])\.{_YEAR}"))):
        return True
    # A spreadsheet drops the first zero of 01022024 and of 012024.
    day_and_month, years = f"({_DAY}{_MONTH}|{_MONTH}{_DAY}|[1-9]{_DAY})", {x[-2:] for x in texts}
    if (
        all_are(day_and_month + _YEAR)
        or (all_are(rf"(?=.{{6}}$){day_and_month}\d\d") and min(texts) < "1")
        or (all_are(f"({_MONTH}|[1-9]){_YEAR}") and len(years) > 1)
        or (all_are(rf"{_DAY}\.\d\d") and min(texts) < "1" and len(years) > 1)
        or (all_are(rf"{_YEAR}\.([1-9]|1[0-2])") and "10" in years and min(map(len, texts)) == 6)
    ):
        doubt = f"times such as {texts[0]} could be numbers or dates, in another order."
        raise InputError(f"{doubt} {OFFER}")
    return bool(_SIGN_OF_A_DATE.search("\n".join(texts)))


def read_dates(texts: list[str], time_format: str | None, fault: Fault) -> list[Clock]:
    """A clock for each format that fits all the texts."""
    has_offset = time_format is not None and "%z" in time_format.lower()
    plain, offsets = (texts, 0) if has_offset else _without_offsets(texts)
    if time_format in ("%d%m%Y", "%m%d%Y", "%d%m%y", "%m%d%y", "%m%Y", "%m%y"):
        # Without its first zero, 01122024 would be read as the eleventh day of February.
        plain = [x.zfill(len(time_format) + 2 * ("Y" in time_format)) for x in plain]
    plain = plain if time_format else _as_months(plain)
    patterns = [time_format] if time_format else _formats_for(plain[0])
    readings = {pattern: _parsed(plain, pattern) for pattern in patterns}
    fitting = {pattern: x for pattern, x in readings.items() if not np.isnat(x).any()}
    if not fitting:
        code = max((int(np.isnat(x).argmax()) for x in readings.values()), default=0)
        if time_format:
            raise fault(code, f"time {texts[code]!r} does not fit the format {time_format}")
        wrong = "is neither a plain number nor a date with its year and no name of a zone"
        wrong = "is not written like the times before it" if code else wrong
        raise fault(code, f"time {texts[code]!r} {wrong}. {OFFER[:-1]}")
    spans = [np.ptp(x) for pattern, x in fitting.items() if "%y" in pattern and not time_format]
    if any(span > _HALF_A_CENTURY for span in spans):
        doubt = "with years of two digits, the century of these times is in doubt."
        raise InputError(f"{doubt} {OFFER}")
    distinct = {x.astype("M8[us]").tobytes(): x for x in fitting.values()}
    return [_clock(x, offsets) for x in distinct.values()]


def _parsed(texts: list[str], pattern: str) -> np.ndarray:
    """In UTC. A text that does not fit gives NaT."""
    import pandas as pd

    try:
        dates = pd.to_datetime(texts, format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"time_format is {pattern!r}, which is no format of strptime.") from error
    return dates.tz_localize(None).to_numpy()


def _formats_for(text: str) -> list[str]:
    """The formats that may fit a column that starts with this text."""
    from pandas.tseries.api import guess_datetime_format

    if text.isdigit():
        return ["%Y%m%d" if len(text) == 8 else "%Y%m"]
    if re.match(r"\d{4}-\d\d(-\d\d([T ][\d:.]+)?)?$", text):
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(text, dayfirst) or "" for dayfirst in (False, True)]
    guesses = [x for x in guesses if "%Y" in x and not _BAD_GUESS.search(x)]
    return [x for x in dict.fromkeys(guesses + _FORMATS) if not np.isnat(_parsed([text], x)[0])]


def _as_months(texts: list[str]) -> list[str]:
    """Quarters, and seasons such as 2021/22, by their first month."""
    if len(quarters := [x for x in map(_QUARTER.fullmatch, texts) if x]) == len(texts):
        return [f"{x[1] or x[4]}-{3 * int(x[2] or x[3]) - 2:02}" for x in quarters]
    are_pairs = all(re.fullmatch(r"\d{4}[-/](\d\d){1,2}", x) for x in texts)
    are_seasons = are_pairs and all((int(x[:4]) + 1 - int(x[5:])) % 100 == 0 for x in texts)
    are_no_months = are_seasons and any(int(x[5:]) > 12 for x in texts)
    return [f"{x[:4]}-01" for x in texts] if are_no_months else texts


def _without_offsets(texts: list[str]) -> tuple[list[str], Any]:
    """The times as a clock on the wall shows them, and their offsets from UTC in seconds."""
    if not re.search(r":\d\d[^-+ZUG\n]*[-+ZUG]", "\n".join(texts)):
        return texts, 0
    found = [x for x in map(_OFFSET.fullmatch, texts) if x]
    if 0 < len(found) < len(texts):
        raise InputError("some times have a time zone and others have none. Give all or none.")
    offsets = [3600 * int(x[2]) + 60 * int(x[2][0] + (x[3] or "0")) if x[2] else 0 for x in found]
    return ([x[1] for x in found], np.array(offsets)) if found else (texts, 0)


def _clock(dates: np.ndarray, offsets: Any) -> Clock:
    seconds, days = (dates - dates.min()) / np.timedelta64(1, "s"), dates.astype("M8[D]")
    if np.ptp(dates - days) or len(np.unique(days)) < len(np.unique(seconds - offsets)):
        return Clock(seconds - offsets, True)
    # These are whole days, and a day counts as 24 hours in summer too.
    months = days.astype("M8[M]")
    are_last_days = ((days + np.timedelta64(1, "D")).astype("M8[M]") != months).all()
    is_monthly = not np.ptp(days - months) or are_last_days
    return Clock(seconds, True, months.astype(int) if is_monthly else None)
