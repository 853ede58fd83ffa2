"""From a sheet to a list of transitions. The sheet is a table, a matrix or a log of visits."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.numbers import Number, currencies_in, decimal_mark, parse, parse_plain
from jaxgamma.io.sheet import (
    LEAK,
    LOG,
    TIMES,
    TITLE_LINES,
    Column,
    Date,
    Numeric,
    Sheet,
    Wanted,
    spelling_of,
    unguard,
)
from jaxgamma.model.validation import SUM_TOLERANCE
from jaxgamma.text import counted

_LISTED = 8
_DATE = re.compile(r"\d[-/.]\d\d?[-/.]|\d:|[A-Za-z]{2}|^\d{4}-\d\d$")
_MONTH = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d")  # As a number, 01.2024 is before 12.2023.
_MOST_SLACK = 0.02  # Probabilities further than this from summing to 1 are not merely rounded.


class Transitions(NamedTuple):
    """Each array has one element for each transition. The probabilities of a pair sum to 1."""

    states: list[str]
    """Those that have no transition of their own come last."""
    actions: list[str] | None
    """None for a chain."""
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    numbers: dict[str, np.ndarray]
    """The probability and, where the sheet has them, the other columns of numbers."""
    fault: Callable[[int, str], InputError]
    """An error that names the place of a transition."""
    notices: list[str]


class _Columns:
    """A sheet's columns by name."""

    def __init__(self, sheet: Sheet, wanted: Wanted) -> None:
        places = wanted.places(sheet.titles)
        for name in (name for name, found in places.items() if len(found) > 1):
            raise InputError(f"the column {name} appears twice in the header.")
        self.sheet, self.columns = sheet, {name: sheet.columns[i] for name, (i,) in places.items()}
        read = set(itertools.chain(*places.values()))
        self.unread = [i for i in range(len(sheet.titles)) if i not in read]

    def fault(self, row: int, text: str) -> InputError:
        named = (name for name in ("id", "state", "action") if name in self.columns)
        about = ", ".join(f"{name} {self.columns[name].text(row)!r}" for name in named)
        return InputError(f"{self.sheet.place(row)} ({about}): {text}.")

    def notices(self) -> list[str]:
        ignored = ", ".join(repr(self.sheet.titles[i]) for i in self.unread if self.sheet.titles[i])
        return [f"ignored the columns {ignored}."] if ignored else []

    def names(self, name: str, rows: Any = slice(None)) -> tuple[list[str], np.ndarray]:
        """The distinct names in a column, and each of those rows' position among them."""
        column = self.columns[name]
        texts, codes = column.texts(), column.codes[rows]
        for is_wrong, text in (
            ([not x for x in texts], self.sheet.empty),
            ([type(x) is Date for x in texts], "has become a date. Format the column as text"),
        ):
            for i in np.flatnonzero(np.array(is_wrong)[codes])[:1]:
                raise self.fault(np.arange(len(column.codes))[rows][i], f"{name} {text}")
        return list(map(unguard, texts)), codes

    def numbers(self, names: Iterable[str], rows: Any = None) -> dict[str, np.ndarray]:
        """The values of those columns, in all rows or in some."""
        columns = {
            x: self.columns[x] if rows is None else self.columns[x].only(rows) for x in names
        }
        self.mark = _decimal_mark_of(columns.values())

        def fault(row: int, text: str) -> InputError:
            return self.fault(row if rows is None else rows[row], text)

        return {
            x: _values(x, column, self.mark, fault, self.sheet.empty)
            for x, column in columns.items()
        }


def _decimal_mark_of(columns: Iterable[Column]) -> str | None:
    texts = itertools.chain(*(column.distinct for column in columns if not column.is_numeric))
    return decimal_mark(cell for cell in texts if type(cell) is not Numeric)


def _number(cell: str, mark: str | None) -> Number:
    return parse(cell, "." if type(cell) is Numeric else mark)


def _values(
    name: str, column: Column, mark: str | None, fault: Callable[[int, str], InputError], empty: str
) -> np.ndarray:
    def refuse(code: Any, text: str) -> InputError:
        cell = column.text(row := int(np.argmax(column.codes == code)))
        return fault(row, f"{name} {cell!r} {text}" if cell else f"{name} {empty}")

    if column.is_numeric:
        values = column.distinct.astype(float)
    elif (values := parse_plain(column.distinct, mark)) is None:
        signs = currencies_in(column.distinct) if name == "reward" else set()
        if len(signs) > 1:
            raise InputError(
                f"the rewards are in several currencies: {' and '.join(sorted(signs))}."
            )
        values, sign = np.zeros(len(column.distinct)), "".join(signs)
        for code, cell in enumerate(column.distinct):
            try:
                bare = (
                    re.sub(rf"\s*{re.escape(sign)}\s*", "", cell, count=1)
                    if sign and sign in cell
                    else cell
                )
                values[code] = _number(bare, mark).value
            except InputError as error:
                raise refuse(code, str(error)) from None
    for code in np.flatnonzero(~(values < np.inf))[:1]:
        raise refuse(code, "is not a number")
    for code in np.flatnonzero((values < 0) & (name not in ("reward", "time")))[:1]:
        raise refuse(code, "is negative")
    return values[column.codes]


def _in_order_of_appearance(*parts: tuple[list[str], np.ndarray]) -> tuple[list[str], list[Any]]:
    """One numbering for the names in several columns, and each column in those numbers."""
    numbers: dict[str, int] = {}
    renumbered = []
    for names, codes in parts:
        first, table = np.full(len(names), len(codes)), np.zeros(len(names), int)
        np.minimum.at(first, codes, np.arange(len(codes)))
        for code in codes[np.sort(first[first < len(codes)])].tolist():
            table[code] = numbers.setdefault(names[code], len(numbers))
        renumbered.append(table[codes])
    return list(numbers), renumbered


def _actions(table: _Columns, rows: Any, count: int) -> tuple[list[str] | None, np.ndarray]:
    if "action" not in table.columns:
        return None, np.zeros(count, int)
    actions, (action,) = _in_order_of_appearance(table.names("action", rows))
    return actions, action


def _normalised(found: Transitions, slack: Callable[[int], float], hint: str = "") -> Transitions:
    """Forgive a sum that misses 1 only by the rounding of its digits, which `slack` gives."""
    probability, pairs = (
        found.numbers["probability"],
        found.state * (found.action.max() + 1) + found.action,
    )
    _, first, pair = np.unique(pairs, return_index=True, return_inverse=True)
    total = np.bincount(pair, probability)
    miss = np.abs(total - 1) - SUM_TOLERANCE
    in_doubt = np.flatnonzero(((miss > 0) & (miss <= _MOST_SLACK))[pair] & (probability % 1 > 0))
    allowed = np.bincount(pair[in_doubt], list(map(slack, in_doubt.tolist())), len(total))
    kind = "state and action" if found.actions else "state"
    for row in np.sort(first[miss > np.minimum(allowed, _MOST_SLACK)])[:1]:
        raise found.fault(
            row, f"the probabilities of this {kind} sum to {total[pair[row]]:.7g}, not 1{hint}"
        )
    notices = []
    for row in np.sort(first[miss > 0])[:1]:
        example = found.fault(row, f"the probabilities sum to {total[pair[row]]:.7g}")
        rounded = counted(int((miss > 0).sum()), "rounded distribution")
        notices.append(f"renormalised {rounded}, first on {example}")
    numbers = found.numbers | {"probability": probability / total[pair]}
    return found._replace(numbers=numbers, notices=found.notices + notices)


def read_table(sheet: Sheet, wanted: Wanted, needs_discount: bool) -> Transitions:
    """A row for each transition."""
    table = _Columns(sheet, wanted)
    if "idoutcome" in table.columns and (count := len(set(table.columns["idoutcome"].texts()))) > 1:
        raise InputError(
            f"it holds {count} models, one for each idoutcome. Load one at a time. In "
            'pandas: [jg.load(rows, discount=0.9) for _, rows in table.groupby("idoutcome")]'
        )
    if "reward" not in table.columns:
        _require_no_reward(table, wanted)
    if sum(name in table.columns for name in TIMES) == 1:
        raise InputError(f"a model in continuous time needs both columns {' and '.join(TIMES)}.")
    states, (state, following) = _in_order_of_appearance(
        table.names("state"), table.names("next_state")
    )
    actions, action = _actions(table, slice(None), len(state))
    names = "probability", "reward", *["discount"] * needs_discount, *TIMES, LEAK
    if "terminated" in table.columns:
        table.columns["terminated"] = _with_truth_as_numbers(table.columns["terminated"])
    numbers = table.numbers(name for name in (*names, "terminated") if name in table.columns)
    for row in np.flatnonzero(numbers.get("terminated", 0) > 1)[:1]:
        raise table.fault(row, "terminated must be true, false or a probability")
    for row in np.flatnonzero(numbers["probability"] > 1 + SUM_TOLERANCE)[:1]:
        raise table.fault(row, f"probability {table.columns['probability'].text(row)!r} is above 1")
    if "discount" in numbers:
        _refuse_rates(table, numbers["discount"])
    # Whoever picks one column as the reward knows that there are others.
    is_chosen = wanted.reward != "reward" and ("discount" in table.columns or not needs_discount)
    notices = [] if is_chosen else table.notices()
    found = Transitions(states, actions, state, action, following, numbers, table.fault, notices)
    hint = "" if actions else ". If the model has several actions, the table needs a column action"
    return _normalised(
        found, lambda row: _number(table.columns["probability"].text(row), table.mark).slack, hint
    )


def _with_truth_as_numbers(column: Column) -> Column:
    """An empty cell is false."""
    if column.is_numeric:
        return _with_zeros(column)
    numbers = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}
    return column._replace(distinct=[numbers.get(x.casefold(), x) for x in column.distinct])


def _require_no_reward(table: _Columns, wanted: Wanted) -> None:
    """A table may have no reward, unless a column of numbers that is not read might hold it."""

    def might_be_the_reward(i: int) -> bool:
        texts, codes = table.sheet.columns[i].texts(), table.sheet.columns[i].codes
        if i == 0 and table.sheet.titles[0] in ("", "Unnamed: 0") and all(map(str.isdigit, texts)):
            return len(texts) < len(codes)  # Row numbers, as pandas and R write them, never repeat.
        return any(re.fullmatch(r"[\W_eE]*\d[\d\W_eE]*", text) for text in texts)

    others = [repr(table.sheet.titles[i]) for i in table.unread if might_be_the_reward(i)]
    if others or wanted.reward != "reward":
        hint = f" To take one of {', '.join(others)} as the reward, use reward= (--reward)."
        hint += " If there is no reward, remove the other columns of numbers." * (
            wanted.reward == "reward"
        )
        raise InputError(f"the header has no column {wanted.reward}.{hint if others else ''}")


def _refuse_rates(table: _Columns, discounts: np.ndarray) -> None:
    """Refuse a discount of 50% or less that is written in per cent. It may be an interest rate."""
    column = table.columns["discount"]
    if column.is_numeric:
        return
    in_percent = np.array(["%" in cell for cell in column.distinct])[column.codes]
    all_zero = not discounts[in_percent].any()
    for row in np.flatnonzero(in_percent & ((discounts > 0) & (discounts <= 0.5) | all_zero))[:1]:
        share = discounts[row]
        raise table.fault(
            row,
            f"discount {column.text(row)!r} could be the factor {share:g}, or a rate, whose factor "
            f"is 1/(1 + {share:g}) = {1 / (1 + share):.6g}. Write the factor as a plain number",
        )


def read_matrix(sheet: Sheet) -> Transitions:
    """A row for each state, and a column for each next state. An empty cell or a dash is 0."""
    filled = ~np.all([x.holds("") for x in sheet.columns[1:]], 0)
    sheet = sheet.only(filled)  # A row with a name alone is a note, or a state that has no row.
    table = _Columns(sheet._replace(titles=["state"]), Wanted(("state",), ()))
    if dates := [title for title in sheet.titles[1:] if type(title) is Date]:
        raise InputError(f"the title {dates[0]} has become a date. Format the header as text.")
    columns = [
        (unguard(title), x)
        for title, x in zip(sheet.titles[1:], sheet.columns[1:], strict=True)
        if not x.holds("").all() or title
    ]
    side = table.names("state")
    cells, columns, mark, notices = _cells_of(table, columns, set(side[0]))
    titles = [title for title, _ in columns]
    states, (row_state, column_state) = _in_order_of_appearance(
        side, (titles, np.arange(len(titles)))
    )
    if "" in titles:
        raise InputError(f"column {titles.index('') + 2} of the matrix has numbers, but no name.")
    for kind, numbers in ("rows", row_state), ("columns", column_state):
        if (uses := np.bincount(numbers)).max() > 1:
            raise InputError(f"the state {states[uses.argmax()]!r} has {uses.max()} {kind}.")
    never_entered = [states[s] for s in np.setdiff1d(row_state, column_state)]
    if never_entered:
        listed = ", ".join(map(repr, never_entered[:_LISTED])) + ", …" * (
            len(never_entered) > _LISTED
        )
        notices.append(f"these states have a row but no column, so nothing enters them: {listed}.")
    in_percent = _is_in_percent(cells)
    row, column = np.nonzero((cells > 0) | (np.arange(len(titles)) == 0))

    def slack(i: int) -> float:
        cell = columns[column[i]][1].text(row[i])
        return _number(type(cell)(cell + "%" * in_percent), mark).slack

    def fault(i: int, text: str) -> InputError:
        return table.fault(row[i], text)

    probability = {"probability": cells[row, column] / (100 if in_percent else 1)}
    found = Transitions(
        states, None, row_state[row], 0 * row, column_state[column], probability, fault, notices
    )
    has_empty_row = not cells.any(1).all()
    return _normalised(found, slack, ". For a terminal state, leave its row out" * has_empty_row)


def _cells_of(
    table: _Columns, columns: list[tuple[str, Column]], row_names: set[str]
) -> tuple[np.ndarray, list[tuple[str, Column]], str | None, list[str]]:
    """A matrix's numbers and columns, its decimal mark, and notices. Row totals are left out."""
    columns = [(title, _with_zeros(column)) for title, column in columns]
    mark, empty = _decimal_mark_of(column for _, column in columns), table.sheet.empty
    each = (_values(f"in column {t!r}, the cell", x, mark, table.fault, empty) for t, x in columns)
    cells, last = np.stack(list(each), 1), columns[-1][0]
    for whole in 1, 100:
        sums = np.stack([cells[:, :-1].sum(1), cells[:, -1]])
        if last not in row_names and (np.abs(sums / whole - 1) <= _MOST_SLACK).all():
            return cells[:, :-1], columns[:-1], mark, [f"ignored the column of totals {last!r}."]
    return cells, columns, mark, []


def _with_zeros(column: Column) -> Column:
    if column.is_numeric:
        return column._replace(distinct=np.where(np.isnan(column.distinct), 0, column.distinct))
    return column._replace(
        distinct=["0" if x in ("", "-", "–", "—") else x for x in column.distinct]
    )


def _is_in_percent(cells: np.ndarray) -> bool:
    """Whether most rows of a matrix sum to 100. A transposed matrix, or counts, are refused."""

    def sums_to(total: int, axis: int) -> bool:
        return bool((np.abs(cells.sum(axis) / total - 1) <= _MOST_SLACK).all())

    if sums_to(1, 1) or sums_to(100, 1):
        return sums_to(100, 1)
    if sums_to(1, 0) or sums_to(100, 0):
        raise InputError(
            "the columns of this matrix are probability distributions, and its rows are not. Each "
            "row must be the current state, and each column the next state. Transpose it."
        )
    is_percent = bool((np.abs(cells.sum(1) - 100) <= 100 * _MOST_SLACK).mean() > 0.5)
    if (cells % 1 == 0).all() and cells.max() > 1 and not is_percent:
        raise InputError(
            "the cells of this matrix look like counts, and not probabilities. Divide each row by "
            "its sum or, if you have the observations themselves, use from_log."
        )
    return is_percent


def read_log(sheet: Sheet) -> Transitions:
    """A row for each visit. A step goes from a row of one `id` to its next row in time."""
    table = _Columns(sheet, LOG)
    names, codes = table.names("id")
    visitor, time = np.unique(names, return_inverse=True)[1][codes], _time_ranks(table)
    order = np.lexsort((time, visitor))
    goes_on = np.diff(visitor[order]) == 0
    before, after = order[:-1][goes_on], order[1:][goes_on]
    for i in np.flatnonzero(time[before] == time[after])[:1]:
        shown = table.columns["time"].text(after[i])
        raise table.fault(
            after[i], f"{sheet.place(before[i])} has the same id and the time {shown}"
        )
    if not len(before):
        raise InputError("no id has two rows, so there is no step to count.")
    parts = (table.names("state", rows) for rows in (before, after, order))
    states, (state, following, _) = _in_order_of_appearance(*parts)
    actions, action = _actions(table, before, len(before))
    pair = np.unique(state * (action.max() + 1) + action, return_inverse=True)[1]
    numbers = table.numbers(table.columns.keys() & {"reward"}, before)
    numbers["probability"] = 1 / np.bincount(pair)[pair]

    def fault(step: int, text: str) -> InputError:
        return table.fault(after[step], text)

    notices = table.notices()
    spellings: dict[str, str] = {}
    for name in states:
        if (twin := spellings.setdefault(spelling_of(name), name)) != name:
            notices.append(f"{twin!r} and {name!r} look alike, and were counted as two states.")
    return Transitions(states, actions, state, action, following, numbers, fault, notices)


def _time_ranks(table: _Columns) -> np.ndarray:
    """Numbers that are in the order of the rows' times, and equal where those are."""
    column = table.columns["time"]
    if column.is_numeric and column.distinct.dtype.kind != "f":
        return column.codes
    texts = [] if column.is_numeric else column.distinct
    if texts and all(re.fullmatch(r"[+-]?[0-9]+", text) for text in texts):
        times: list[Any] = list(map(int, texts))  # A float would round a count of nanoseconds.
    elif any(map(_DATE.search, texts[:TITLE_LINES])) or (
        texts and all(map(_MONTH.fullmatch, texts))
    ):
        times = [_date(table, code) for code in range(len(texts))]
        if len({time.tzinfo is None for time in times}) > 1:
            raise InputError("some times have a time zone and others have none. Give all or none.")
    else:
        return table.numbers(["time"])["time"]
    ranks = {time: rank for rank, time in enumerate(sorted(set(times)))}
    return np.array([ranks[time] for time in times])[column.codes]


def _date(table: _Columns, code: int) -> datetime.datetime:
    text = (column := table.columns["time"]).distinct[code]
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(re.sub(r"^\d{4}-\d\d$", r"\g<0>-01", text))
    row, example = int(np.argmax(column.codes == code)), "such as 2024-03-31 or 2024-03-31T14:05"
    raise table.fault(row, f"time {text!r} is neither a plain number nor an ISO date, {example}")
