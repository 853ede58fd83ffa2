"""From a sheet to a list of transitions: what all readers share, and the reader of tables."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.numbers import Number, currencies_in, decimal_mark, parse, parse_plain
from jaxgamma.io.sheet import (
    DECLARED,
    LEAK,
    TIMES,
    ZEROS,
    Column,
    Date,
    Numeric,
    Sheet,
    Wanted,
    about_done,
    key_of,
    naming,
    unguard,
)
from jaxgamma.model.markov import MOST_SLACK
from jaxgamma.model.validation import SUM_TOLERANCE
from jaxgamma.text import counted

_NEVER_NEGATIVE = "probability", "discount", "terminated", *TIMES, LEAK, DECLARED

Fault = Callable[[int, str], InputError]
"""Makes an error that names the place of a row or of a transition."""


class Transitions(NamedTuple):
    """Each array has one element for each transition. The probabilities of a pair sum to 1."""

    states: list[str]
    actions: list[str] | None
    """None for a chain."""
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    numbers: dict[str, np.ndarray]
    """The probability or the rate and, where the sheet has them, the other columns of numbers."""
    fault: Fault
    notices: list[str]
    categories: tuple[tuple[str, ...], tuple[str, ...]] = (), ()
    """The states and the actions in their order, if the columns of a frame give one."""


class Columns:
    """A sheet's columns by name."""

    def __init__(self, sheet: Sheet, wanted: Wanted) -> None:
        places = wanted.places(sheet.titles)
        for name in (name for name, found in places.items() if len(found) > 1):
            raise InputError(f"the column {name} appears twice in the header.")
        for name, title in (x for x in wanted.columns if x[1] and x[0] not in (*places, "reward")):
            raise InputError(
                f"columns gives {title!r} for {name}, but the header has no such title."
            )
        if "terminated" in wanted.optional and (question := about_done(sheet.titles, wanted)):
            raise InputError(question)
        self.titles = {name: sheet.titles[i] for name, (i,) in places.items()}
        self.sheet, self.columns = sheet, {name: sheet.columns[i] for name, (i,) in places.items()}
        for name in self.columns.keys() & {"terminated", DECLARED}:
            self.columns[name] = with_truth_as_numbers(self.columns[name])
        read = set(itertools.chain(*places.values()))
        self.unread = [i for i in range(len(sheet.titles)) if i not in read]

    def fault(self, row: int, text: str) -> InputError:
        named = (name for name in ("id", "state", "action") if name in self.columns)
        about = ", ".join(f"{name} {self.columns[name].text(row)!r}" for name in named)
        return InputError(f"{self.sheet.place(row)} ({about}): {text}.")

    def notices(self) -> list[str]:
        ignored = ", ".join(repr(self.sheet.titles[i]) for i in self.unread if self.sheet.titles[i])
        return [*self.sheet.notices, *([f"ignored the columns {ignored}."] if ignored else [])]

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

    def categories(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        def of(*names: str) -> tuple[str, ...]:
            columns = (self.columns[name] for name in names if name in self.columns)
            return tuple(dict.fromkeys(x for column in columns for x in column.categories))

        return of("state", "next_state"), of("action")

    def numbers(self, names: Iterable[str], rows: Any = None) -> dict[str, np.ndarray]:
        """The values of those of these columns that the sheet has, in all rows or in some."""
        columns = {name: self.columns[name] for name in names if name in self.columns}
        if rows is not None:
            columns = {name: column.only(rows) for name, column in columns.items()}
        self.mark = decimal_mark_of(columns.values())

        def fault(row: int, text: str) -> InputError:
            return self.fault(row if rows is None else rows[row], text)

        numbers = {
            name: values_in(name, column, self.mark, fault, self.sheet.empty)
            for name, column in columns.items()
        }
        for row in np.flatnonzero(numbers.get("terminated", 0) > 1)[:1]:
            raise fault(row, "terminated must be true, false or a probability")
        if "discount" in numbers:
            _refuse_interest_rates(columns["discount"], numbers["discount"], fault)
        return numbers


def decimal_mark_of(columns: Iterable[Column]) -> str | None:
    texts = itertools.chain(*(column.distinct for column in columns if not column.is_numeric))
    return decimal_mark(cell for cell in texts if type(cell) is not Numeric)


def number_in(cell: str, mark: str | None) -> Number:
    return parse(cell, "." if type(cell) is Numeric else mark)


def values_in(name: str, column: Column, mark: str | None, fault: Fault, empty: str) -> np.ndarray:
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
            if sign and sign in cell:
                cell = re.sub(rf"\s*{re.escape(sign)}\s*", "", cell, count=1)
            try:
                values[code] = number_in(cell, mark).value
            except InputError as error:
                raise refuse(code, str(error)) from None
    for code in np.flatnonzero(~(values < np.inf))[:1]:
        raise refuse(code, "is not a number")
    for code in np.flatnonzero((values < 0) & (name in _NEVER_NEGATIVE))[:1]:
        raise refuse(code, "is negative")
    return values[column.codes]


def in_order_of_appearance(*parts: tuple[list[str], np.ndarray]) -> tuple[list[str], list[Any]]:
    """One numbering for the names in several columns, and each column in those numbers."""
    import pandas as pd

    numbers: dict[str, int] = {}
    renumbered = []
    for names, codes in parts:
        table = np.zeros(len(names), int)
        for code in pd.unique(codes).tolist():
            table[code] = numbers.setdefault(names[code], len(numbers))
        renumbered.append(table[codes])
    return list(numbers), renumbered


def actions_in(table: Columns, rows: np.ndarray) -> tuple[list[str] | None, np.ndarray]:
    if "action" not in table.columns:
        return None, np.zeros(len(rows), int)
    actions, (action,) = in_order_of_appearance(table.names("action", rows))
    return actions, action


def pairs_in(state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first transition of each pair of state and action, and the pair of each transition."""
    pairs = state * (action.max() + 1) + action
    return np.unique(pairs, return_index=True, return_inverse=True)[1:]


def normalised(found: Transitions, slack: Callable[[int], float], hint: str = "") -> Transitions:
    """Forgive a sum that misses 1 only by the rounding of its digits, which `slack` gives."""
    probability = found.numbers["probability"]
    first, pair = pairs_in(found.state, found.action)
    total = np.bincount(pair, probability)
    miss = np.abs(total - 1) - SUM_TOLERANCE
    in_doubt = np.flatnonzero(((miss > 0) & (miss <= MOST_SLACK))[pair] & (probability % 1 > 0))
    allowed = np.bincount(pair[in_doubt], list(map(slack, in_doubt.tolist())), len(total))
    kind = "state and action" if found.actions else "state"
    for row in np.sort(first[miss > np.minimum(allowed, MOST_SLACK)])[:1]:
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


def from_counts(found: Transitions) -> Transitions:
    """Its "probability" holds counts."""
    counts, (_, pair) = found.numbers["probability"], pairs_in(found.state, found.action)
    total = np.bincount(pair, counts)[pair]
    for row in np.flatnonzero(total == 0)[:1]:
        raise found.fault(row, "all its counts are 0. For a terminal state, leave its row out")
    return found._replace(numbers=found.numbers | {"probability": counts / total})


def read_table(
    sheet: Sheet, wanted: Wanted, needs_discount: bool, values: str | None
) -> Transitions:
    """A row for each transition."""
    table = Columns(sheet, wanted)
    if "idoutcome" in table.columns and (count := len(set(table.columns["idoutcome"].texts()))) > 1:
        raise InputError(
            f"it holds {count} models, one for each idoutcome. Load one at a time. In "
            'pandas: [jg.load(rows, discount=0.9) for _, rows in table.groupby("idoutcome")]'
        )
    if "reward" not in table.columns and wanted.reward:
        _require_no_reward(table, wanted)
    if sum(name in table.columns for name in TIMES) == 1:
        raise InputError(f"a model in continuous time needs both columns {' and '.join(TIMES)}.")
    both = table.names("state"), table.names("next_state")
    states, (state, following) = in_order_of_appearance(*both)
    actions, action = actions_in(table, np.arange(len(state)))
    steps = states, actions, state, action, following
    names = "probability", "reward", *["discount"] * needs_discount, *TIMES, LEAK
    # Unless the user says what the column of probabilities holds, its title does.
    values = values or {"rate": "rates", "count": "counts"}.get(key_of(table.titles["probability"]))
    if values == "rates":
        for name in sorted(table.columns.keys() & {*names[1:], "discount", "terminated"})[:1]:
            raise InputError(
                f"beside rates, the column {name} could belong to a jump or to a unit of time. "
                "Remove it, or build the model with from_rates."
            )
        table.columns["rate"] = table.columns["probability"]
        rates = table.numbers(["rate"])
        for row in np.flatnonzero((rates["rate"] < 0) & (state != following))[:1]:
            raise table.fault(row, f"rate {table.columns['rate'].text(row)!r} is negative")
        return Transitions(*steps, rates, table.fault, table.notices(), table.categories())
    numbers, cells = table.numbers([*names, "terminated", DECLARED]), table.columns["probability"]
    is_too_large = (numbers["probability"] > 1 + SUM_TOLERANCE) & (values != "counts")
    for row in np.flatnonzero(is_too_large)[:1]:
        text = f"probability {cells.text(row)!r} is above 1. For counts or rates, give values="
        raise table.fault(row, text)
    # Whoever picks one column as the reward knows that there are others.
    is_chosen = wanted.reward != "reward" and ("discount" in table.columns or not needs_discount)
    notices = list(sheet.notices) if is_chosen else table.notices()
    found = Transitions(*steps, numbers, table.fault, notices, table.categories())
    if values == "counts":
        return from_counts(found)
    hint = "" if actions else ". If the model has several actions, the table needs a column action"
    return normalised(found, lambda row: number_in(cells.text(row), table.mark).slack, hint)


def with_truth_as_numbers(column: Column) -> Column:
    """An empty cell is false."""
    if column.is_numeric:
        return with_zeros(column)
    numbers = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}
    return column._replace(distinct=[numbers.get(x.casefold(), x) for x in column.distinct])


def _require_no_reward(table: Columns, wanted: Wanted) -> None:
    """A table may have no reward, unless a column of numbers that is not read might hold it."""

    def might_be_the_reward(i: int) -> bool:
        texts, codes = table.sheet.columns[i].texts(), table.sheet.columns[i].codes
        if i == 0 and table.sheet.titles[0] in ("", "Unnamed: 0") and all(map(str.isdigit, texts)):
            return len(texts) < len(codes)  # Row numbers, as pandas and R write them, never repeat.
        return any(re.fullmatch(r"[\W_eE]*\d[\d\W_eE]*", text) for text in texts)

    others = [repr(table.sheet.titles[i]) for i in table.unread if might_be_the_reward(i)]
    if others or wanted.reward != "reward":
        hint = f" To take one of {', '.join(others)} as the reward, use reward= (--reward)."
        hint += f" If there is none, give {naming(wanted, {'reward': ''})}."
        raise InputError(f"the header has no column {wanted.reward}.{hint if others else ''}")


def _refuse_interest_rates(column: Column, discounts: np.ndarray, fault: Fault) -> None:
    """Refuse a discount of 50% or less that is written in per cent. It may be an interest rate."""
    if column.is_numeric:
        return
    in_percent = np.array(["%" in cell for cell in column.distinct])[column.codes]
    all_zero = not discounts[in_percent].any()
    for row in np.flatnonzero(in_percent & ((discounts > 0) & (discounts <= 0.5) | all_zero))[:1]:
        share = discounts[row]
        raise fault(
            row,
            f"discount {column.text(row)!r} could be the factor {share:g}, or a rate, whose factor "
            f"is 1/(1 + {share:g}) = {1 / (1 + share):.6g}. Write the factor as a plain number",
        )


def with_zeros(column: Column) -> Column:
    if column.is_numeric:
        return column._replace(distinct=np.where(np.isnan(column.distinct), 0, column.distinct))
    return column._replace(distinct=["0" if x in ZEROS else x for x in column.distinct])
