"""From a log of visits, or of steps, to a list of transitions."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.reader import Columns, Transitions, actions_in, in_order_of_appearance, pairs_in
from jaxgamma.io.sheet import Sheet, Wanted, lacking, naming, spelling_of
from jaxgamma.io.times import OFFER, Clock, are_dates, read_dates
from jaxgamma.text import counted

_MISSING = "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null"
_SAME_GAP = 1e-6  # Gaps that differ by less than this share are equal.


class _Steps(NamedTuple):
    before: np.ndarray
    after: np.ndarray
    """The rows that each step joins."""
    notices: list[str]


def read_log(
    sheet: Sheet, wanted: Wanted, interval: Any, time_format: str | None, needs_discount: bool
) -> Transitions:
    """With a column next_state, each row is a step. Otherwise a step joins two rows of one id."""
    if not Wanted().missing(sheet.titles):
        raise InputError("this is a table of probabilities, counts or rates. Read it with load.")
    table = Columns(sheet, wanted)
    last = "next_state" if "next_state" in table.columns else "state"
    is_known = {name: ~_is_missing(table, name) for name in ("state", last)}
    if last == "state":
        before, after, notices = _consecutive(table, wanted, interval, time_format)
    elif interval not in (None, "any"):
        raise InputError("each row of this log is a step, so it takes no interval.")
    else:
        before, after, notices = np.arange(len(sheet.lines)), np.arange(len(sheet.lines)), []
    is_step = is_known["state"][before] & is_known[last][after]
    before, after = before[is_step], after[is_step]
    ending = _last_steps(table, is_known["state"], before)
    if not len(before) + len(ending):
        raise InputError("no two states follow each other, so there is no step to count.")
    seen = np.flatnonzero(is_known["state"])
    before = np.r_[before, ending]
    parts = table.names("state", before), table.names(last, after), table.names("state", seen)
    states, (state, following, visited) = in_order_of_appearance(*parts)
    following, after = np.r_[following, state[len(after) :]], np.r_[after, ending]
    _refuse_missing(table, "action", before)
    if not table.categories()[0]:
        uses, rows = np.r_[state, following, visited], np.r_[before, after, seen]
        _refuse_lookalikes(table, states, uses, rows)
    actions, action = actions_in(table, before)
    _, pair = pairs_in(state, action)
    numbers = table.numbers(["reward", *["discount"] * needs_discount, "terminated"], before)
    numbers["probability"] = 1 / np.bincount(pair)[pair]

    def fault(step: int, text: str) -> InputError:
        return table.fault(after[step], text)

    is_lost = ~(is_known["state"] & is_known[last])
    is_lost[ending] = False
    notices += _of_rows(table, is_lost, "a missing state, which no step enters or leaves")
    for name in sorted(table.columns.keys() & {"action", "reward"}):
        unused = ~_is_missing(table, name)
        unused[before] = False
        notices += _of_rows(table, unused, f"an unused {name}, because no step leaves from there")
    steps = states, actions, state, action, following
    return Transitions(*steps, numbers, fault, table.notices() + notices, table.categories())


def _last_steps(table: Columns, is_known: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The rows that act and end an episode, though no next state is logged. They stay in place."""
    if "terminated" not in table.columns:
        return steps[:0]
    if given := [name for name in ("action", "reward") if name in table.columns]:
        is_last = is_known & ~_is_missing(table, given[0])
    else:  # A state that no step leaves is terminal, and needs no step of its own.
        is_last = np.isin(table.columns["state"].codes, table.columns["state"].codes[steps])
    is_last[steps] = False
    rows = np.flatnonzero(is_last)
    return rows[table.numbers(["terminated"], rows)["terminated"] == 1]


def _refuse_missing(table: Columns, name: str, rows: np.ndarray) -> None:
    if name in table.columns:
        for row in rows[_is_missing(table, name)[rows]][:1]:
            is_marked = table.columns[name].text(row)
            raise table.fault(row, f"{name} {'is missing' if is_marked else table.sheet.empty}")


def _is_missing(table: Columns, name: str) -> np.ndarray:
    """A frame marks its missing values itself, so there a state may be named NA."""
    column, missing = table.columns[name], {"", *(() if table.sheet.is_frame else _MISSING)}
    return np.array([text in missing for text in column.texts()], bool)[column.codes]


def _of_rows(table: Columns, marked: np.ndarray, what: str) -> list[str]:
    if not (count := int(marked.sum())):
        return []
    first = table.sheet.place(int(marked.argmax()))
    return [f"{first} has {what}." + f" So do {counted(count - 1, 'more row')}." * (count > 1)]


def _refuse_lookalikes(table: Columns, states: list[str], numbers: Any, rows: Any) -> None:
    spellings: dict[str, str] = {}
    for number, name in enumerate(states):
        if (twin := spellings.setdefault(spelling_of(name), name)) != name:
            raise table.fault(
                rows[np.argmax(numbers == number)],
                f"the state {name!r} looks like the state {twin!r}. Spell them alike or, if they "
                "are two states, give them names that differ in more than case and spacing",
            )


def _consecutive(table: Columns, wanted: Wanted, interval: Any, time_format: str | None) -> _Steps:
    """The rows of each id in order of time or, with no times, in the order in which they stand."""
    absent = [name for name in ("id", "time") if name not in table.columns]
    unsaid = [name for name in absent if name not in dict(wanted.columns)]
    if unsaid and any(table.sheet.titles[i] for i in table.unread):
        advice = f" If the log has none, give {naming(wanted, dict.fromkeys(unsaid, ''))}."
        raise InputError(lacking(unsaid, table.sheet.titles, wanted) + advice)
    if "id" in absent:
        visitor = np.zeros(len(table.sheet.lines), int)
    else:
        _refuse_missing(table, "id", np.arange(len(table.sheet.lines)))
        names, codes = table.names("id")
        visitor = np.unique(names, return_inverse=True)[1][codes]
    if "time" in absent:
        if interval not in (None, "any") or time_format:
            raise InputError("interval and time_format need a column time.")
        order = np.argsort(visitor, kind="stable")
        if "id" in absent:  # Among states alone, an empty row is a missing state.
            goes_on = np.diff(table.sheet.lines) == 1
            what = "an empty row before it, which breaks the sequence"
            notices = _of_rows(table, np.r_[False, ~goes_on], what)
        else:
            goes_on, notices = np.diff(visitor[order]) == 0, []
        return _Steps(order[:-1][goes_on], order[1:][goes_on], notices)
    return _in_time(table, _clocks(table, time_format), visitor, interval)


def _in_time(table: Columns, clocks: list[Clock], visitor: np.ndarray, interval: Any) -> _Steps:
    codes = table.columns["time"].codes
    orders = [np.lexsort((clock.ticks[codes], visitor)) for clock in clocks]
    cause = "the order of day, month and year in these times is in doubt, and it changes the steps."
    doubt = InputError(f"{cause} {OFFER}")
    if any((order != orders[0]).any() for order in orders):
        raise doubt
    goes_on = np.diff(visitor[orders[0]]) == 0
    before, after = orders[0][:-1][goes_on], orders[0][1:][goes_on]
    for i in np.flatnonzero(clocks[0].ticks[codes[before]] == clocks[0].ticks[codes[after]])[:1]:
        twin, shown = table.sheet.place(before[i]), table.columns["time"].text(after[i])
        raise table.fault(after[i], f"{twin} has the same id and the time {shown}")
    if not len(before) or (isinstance(interval, str) and interval == "any"):
        return _Steps(before, after, [])
    readings, errors = [], []
    for clock in clocks:
        try:
            readings.append(_one_interval_apart(table, clock, _Steps(before, after, []), interval))
        except InputError as error:
            errors.append(error)
    if not readings or (errors and interval is None):
        raise errors[0]
    if any(not np.array_equal(x.before, readings[0].before) for x in readings):
        raise doubt
    return readings[0]


def _one_interval_apart(table: Columns, clock: Clock, steps: _Steps, interval: Any) -> _Steps:
    (ticks, length), codes = clock.counted_in(interval), table.columns["time"].codes
    gaps = (ticks[codes[steps.after]] - ticks[codes[steps.before]]).astype(float)
    counts = gaps / (length or gaps.min())
    rounding = 2 * np.spacing(np.abs(ticks).max()) if ticks.dtype.kind == "f" else 0
    same = _SAME_GAP + rounding / (length or gaps.min())
    is_one = np.abs(counts - 1) <= same
    if is_one.all():
        return steps
    first = steps.after[is_one.argmin()]
    are_whole = np.abs(counts - counts.round()) <= same * counts
    if length is None and is_one.mean() > 0.5 and are_whole.all():
        usual = clock.describe(gaps.min())
        raise table.fault(
            first,
            f"visits seem to be missing before this one, because most gaps are {usual}. To count "
            f'only those as steps, give interval={usual} (--interval). To count all, give "any"',
        )
    if length is None:
        return steps
    for i in np.flatnonzero((counts < 1) & ~is_one)[:1]:
        raise table.fault(steps.after[i], "it is less than one interval after the row before it")
    if not is_one.any():
        raise InputError(f"no two rows of one id are {interval} apart, so there is no step.")
    longer = counted(int((~is_one).sum()), "longer gap")
    notice = f"left out {longer}, first before {table.sheet.place(first)}."
    return _Steps(steps.before[is_one], steps.after[is_one], [notice])


def _clocks(table: Columns, time_format: str | None) -> list[Clock]:
    column = table.columns["time"]

    def fault(code: int, text: str) -> InputError:
        return table.fault(int(np.argmax(column.codes == code)), text)

    is_float = column.is_numeric and column.distinct.dtype.kind == "f"
    texts = [] if is_float and not time_format else column.texts()
    if "" in texts:
        raise fault(texts.index(""), f"time {table.sheet.empty}")
    if time_format or (texts and are_dates(texts)):
        return read_dates(list(map(str, texts)), time_format, fault)
    if texts and all(re.fullmatch(r"[+-]?[0-9]+", text) for text in texts):
        numbers = list(map(int, texts))  # A float would round a count of nanoseconds.
        least = min(numbers)
        return [Clock(np.array([x - least for x in numbers]))]
    ticks = np.zeros(len(column.distinct))
    ticks[column.codes] = table.numbers(["time"])["time"]
    return [Clock(ticks)]
