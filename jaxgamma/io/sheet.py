"""Finds the header of a table or a matrix, and the cells under it, whatever they came from."""

import datetime
import itertools
import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.errors import InputError

TITLE_LINES = 100
"""The header is among so many lines at the top."""
TIMES = "jump_duration", "discounted_jump_duration"
"""The columns of a model in continuous time."""
LEAK = "one_minus_jump_discount"
"""A further column of such a model, if its discounts are so near 1 that they have lost digits."""

DECLARED = "state_is_terminal"
"""The column that marks the rows of the states that were declared terminal."""
ZEROS = "", "-", "–", "—"
"""The cells of a matrix that count as 0."""
_RARE_COLUMNS = "idoutcome", *TIMES, LEAK, DECLARED
_OTHER_TITLES = {
    "state": ("from", "idstatefrom"),
    "next_state": ("to", "idstateto"),
    "probability": ("prob", "rate", "count"),
    "action": ("idaction",),
}
_FORMULA = tuple("=+-@")
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+|/\d+)? ?%?")
_LISTED_TITLES = 20
_MOST_MARGIN = 8  # Columns to the left of a matrix.


class Numeric(str):
    """A cell that held a number, and not text. Its decimal mark is a point."""


class Date(str):
    """A cell that held a date or a time."""


def as_text(cell: Any) -> str:
    """A cell of a workbook or a data frame. A whole number has no point, so that 1.0 names 1."""
    if isinstance(cell, Numeric | Date):
        return cell
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).strip()
    if isinstance(cell, float):
        return "" if cell != cell else Numeric(repr(float(cell) + 0.0).removesuffix(".0"))
    if isinstance(cell, datetime.date | datetime.time):
        return Date(cell)
    return "" if cell is None else Numeric(cell)


def key_of(title: str) -> str:
    """Case, spacing and punctuation do not matter in a header."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", title).casefold())


def guard(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return "'" + name if name.lstrip("'").lstrip().startswith(_FORMULA) else name


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(_FORMULA) else cell


class Column(NamedTuple):
    """Each distinct cell is kept, and later parsed, only once."""

    distinct: Any
    """Texts or, from a numeric column of a frame, an array of numbers."""
    codes: np.ndarray
    """For each row, the position of its cell among the distinct ones."""
    categories: tuple[str, ...] = ()
    """The names in their order, if the column of a frame gives one."""

    @classmethod
    def of(cls, cells: Any) -> "Column":
        """From a list, an array or a Series."""
        import pandas as pd

        cells = np.array(cells, object) if isinstance(cells, list) else cells
        is_numeric = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "fiu"
        codes, distinct = pd.factorize(cells, use_na_sentinel=not is_numeric)
        if is_numeric:
            return cls(np.asarray(distinct), codes)
        seen = np.asarray(distinct, object).tolist() + [None] * bool((codes < 0).any())
        # Plain ASCII, which nearly all cells are, needs only to be stripped.
        texts = [x.strip() if type(x) is str and x.isascii() else as_text(x) for x in seen]
        return cls(texts, np.where(codes < 0, len(seen) - 1, codes))

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.distinct, np.ndarray)

    def texts(self) -> list[str]:
        if not self.is_numeric:
            return self.distinct
        convert = as_text if self.distinct.dtype.kind == "f" else Numeric
        return list(map(convert, self.distinct.tolist()))

    def text(self, row: int) -> str:
        cell = self.distinct[self.codes[row]]
        return as_text(cell.item()) if self.is_numeric else cell

    def holds(self, text: str) -> np.ndarray:
        """Which rows have that text."""
        if self.is_numeric and (not text or not text[-1].isdigit()):
            return np.isnan(self.distinct)[self.codes] & (not text)
        if text not in (texts := self.texts()):
            return np.zeros(len(self.codes), bool)
        return np.array([cell == text for cell in texts])[self.codes]

    def only(self, rows: np.ndarray) -> "Column":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        kept = self.distinct[used] if self.is_numeric else [self.distinct[i] for i in used.tolist()]
        return Column(kept, codes, self.categories)


class Sheet(NamedTuple):
    titles: list[str]
    columns: list[Column]
    lines: np.ndarray
    unit: str
    """What `lines` counts: "line" or "row"."""
    is_matrix: bool = False
    """If so, the first column holds the states, and the other titles are the next states."""
    empty: str = "is empty"
    """What to say of a cell with no text."""
    is_bare: bool = False
    """Whether it is a matrix that lacks names along the top, down the side, or both."""
    header_line: int = 0
    is_frame: bool = False
    notices: tuple[str, ...] = ()

    def place(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def only(self, rows: np.ndarray) -> "Sheet":
        if rows.all():
            return self
        return self._replace(columns=[x.only(rows) for x in self.columns], lines=self.lines[rows])

    def tidied(self) -> "Sheet":
        """Without blank rows and repeated headers."""
        pairs = list(zip(self.columns, self.titles, strict=True))
        blank, repeated = np.ones((2, len(self.lines)), bool)
        repeated &= not self.is_bare and len(pairs) > 1
        for column, title in pairs:
            blank &= blank.any() and column.holds("")
            repeated &= repeated.any() and column.holds(title)
        if (blank | repeated).all():
            raise InputError("there are no rows under the header.")
        return self.only(~blank & ~repeated)


class Wanted(NamedTuple):
    """The columns that a kind of table has."""

    required: tuple[str, ...] = "state", "next_state", "probability"
    optional: tuple[str, ...] = "action", "reward", "discount", "terminated", *_RARE_COLUMNS
    columns: tuple[tuple[str, str], ...] = ()
    """Each of our titles that the user has mapped to one of the file's, or to "" for none."""

    def titled(self, columns: Any) -> "Wanted":
        if not isinstance(columns := {} if columns is None else columns, Mapping):
            raise InputError("columns must be a dict from our titles to those of the file.")
        for name in (name for name in columns if name not in self.required + self.optional):
            known = ", ".join(x for x in self.required + self.optional[:5] if x != "idoutcome")
            raise InputError(f"columns has the key {name!r}, but its keys are our titles: {known}.")
        return self._replace(columns=tuple((name, as_text(x)) for name, x in columns.items()))

    @property
    def is_log(self) -> bool:
        return self.required == LOG.required

    @property
    def reward(self) -> str:
        """The title of the column to read as the reward."""
        return dict(self.columns).get("reward", "reward")

    def places(self, header: Sequence[str]) -> dict[str, list[int]]:
        """For each column that the header has, its positions. Case and spacing do not matter."""
        keys = [key_of(x) or x for x in header]
        given = {name: key_of(title) or title for name, title in self.columns}
        taken = set(given.values())
        found: dict[str, list[int]] = {}
        for name in self.required + self.optional:
            usual = [x for x in (key_of(name), *_OTHER_TITLES.get(name, ())) if x not in taken]
            titles = [given[name]] if name in given else usual
            for title in (x for x in titles if x and x in keys):
                found.setdefault(name, [i for i, key in enumerate(keys) if key == title])
        return found

    def missing(self, header: Sequence[str]) -> list[str]:
        found = self.places(header)
        return [name for name in self.required if name not in found]


LOG = Wanted(("state",), ("id", "time", "next_state", "action", "reward", "discount", "terminated"))

Rows = list[tuple[str, list[str]]]
"""The top rows of a file or a sheet, each with its place."""


class Header(NamedTuple):
    reading: int
    """Which of the ways to split the rows into cells."""
    row: int
    side: int | None = None
    """For a matrix, the column that holds the states."""
    lacks_corner: bool = False
    is_bare: bool = False


class IsLog(InputError):
    """A log of visits was given in place of a model."""


def find_header(readings: Sequence[Rows], wanted: Wanted) -> Header:
    """The first row that has the required titles or, failing that, the top row of a matrix."""
    rows = [
        (Header(reading, row), place, cells)
        for row, alternatives in enumerate(zip(*readings, strict=True))
        for reading, (place, cells) in enumerate(alternatives)
    ]
    if complete := [x for x in rows if not wanted.missing(x[2])]:
        # A log needs so few titles that a line above its header may have them too.
        return max(complete, key=lambda x: wanted.is_log and len(wanted.places(x[2])))[0]
    _, place, cells = max(
        rows, key=lambda x: (len(wanted.places(x[2])), sum(map(bool, x[2]))), default=(0, "", [])
    )
    if not wanted.is_log:
        of_a_log = LOG._replace(columns=wanted.columns).places(cells)
        flags = (i for i, x in enumerate(cells) if key_of(x) in ("done", "truncated"))
        is_all_known = len(set(flags).union(*of_a_log.values())) == len(cells)
        has_steps = "next_state" in of_a_log and is_all_known
        if "state" in of_a_log and (of_a_log.keys() & {"time", "id"} or has_steps):
            question = about_done(cells, wanted)
            raise IsLog(f"{place}: this is a log. Read it with from_log. {question}".strip())
        for lines in readings:
            _require_a_header([(place, cells) for place, cells in lines if any(cells)])
        for find in (_find_matrix, _find_bare_matrix) * (len(wanted.missing(cells)) > 1):
            each = enumerate(find([cells for _, cells in lines]) for lines in readings)
            if found := [x._replace(reading=reading) for reading, x in each if x]:
                return min(found, key=lambda x: x.row)  # A wrong delimiter may find one lower down.
    absent = wanted.missing(cells)
    advice = " A log of visits has the columns id, time and state instead." * (len(absent) > 1)
    raise InputError(f"{place or 'it is empty'}: {lacking(absent, cells, wanted)}{advice}")


def _require_a_header(rows: Rows) -> None:
    """The first two rows of a table with no header have their numbers and names in like places.

    So may two lines of a title, but they are not as wide as the last row.
    """
    if len(rows) < 2 or not all(top := rows[0][1]) or len(top) != len(rows[-1][1]):
        return
    first, second = ([are_numbers([x]) for x in row] for _, row in rows[:2])
    if first == second and first[-1] and not all(first[1:]):
        titles = ["state", "action", "next_state", "probability", "reward", "discount"]
        listed = ",".join(titles[: len(top)] if len(top) > 3 else titles[:1] + titles[2:4])
        raise InputError(f"{rows[0][0]}: the header is missing. Add titles such as {listed}.")


def about_done(titles: Sequence[str], wanted: Wanted) -> str:
    """The question that a column `done` raises, unless the user has answered it."""
    done = [x for x in titles if key_of(x) == "done" and x not in dict(wanted.columns).values()]
    if not done or "terminated" in dict(wanted.columns) or "terminated" in wanted.places(titles):
        return ""
    ends, not_ = (naming(wanted, {"terminated": x}) for x in (done[0], ""))
    return (
        f"The column {done[0]} may mark an end, after which nothing is earned, or only a time "
        f"limit. If it is an end, give {ends}. If not, give {not_}."
    )


def naming(wanted: Wanted, more: Mapping[str, str]) -> str:
    """The argument, and the options, that map those titles too."""
    every = dict(wanted.columns) | dict(more)
    options = " ".join(f"--columns {shlex.quote(f'{name}={x}')}" for name, x in every.items())
    return f"columns={ {name: x or None for name, x in every.items()} } ({options})"


def lacking(names: list[str], titles: list[str], wanted: Wanted) -> str:
    """Says which columns a header lacks, and how to name them."""
    known = set(itertools.chain(*wanted.places(titles).values()))
    spare = [x for i, x in enumerate(titles) if x and i not in known]
    example = {x: spare[0] if len(spare) == 1 == len(names) else "..." for x in names}
    listed = ", ".join(repr(x[:40]) for x in titles[:_LISTED_TITLES] if x) or "none"
    return (
        f"the header has no column {', '.join(names)}. Its titles are {listed}. "
        f"Say which is which with {naming(wanted, example)}."
    )


def looks_like_a_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def are_numbers(cells: Sequence[str]) -> bool:
    """Whether the cells could be the entries of a matrix."""
    return all(x in ZEROS or looks_like_a_number(x) for x in cells)


def without_direction(name: str, word: str = "from|to") -> str:
    """ "From A" and "To A" are both A."""
    return re.sub(rf"(?i)^({word})[\s:_]+", "", name) if type(name) is str else name


def _find_bare_matrix(rows: list[list[str]]) -> Header | None:
    """The first row of a block of numbers, or the row of names above it."""
    filled = [(row, cells) for row, cells in enumerate(rows) if sum(map(bool, cells)) > 1]
    for (row, cells), (_, below) in itertools.pairwise(filled):
        side = min(next(i for i, x in enumerate(line) if x) for line in (cells, below))
        numbers = [x for x in below[side + 1 :] if x not in ZEROS]
        if len(cells) == len(below) and numbers and are_numbers(numbers):
            has_side = not are_numbers([below[side]])
            if not has_side or are_numbers(cells[side + 1 :]):
                return Header(0, row, side, is_bare=True)
    return None


def _find_matrix(rows: list[list[str]]) -> Header | None:
    """Some name along the top comes again down the side, and the first row below holds numbers."""
    for row, cells in enumerate(rows):
        below = [x for x in rows[row + 1 :] if sum(map(bool, x)) > 1]
        if not below:
            return None
        lacks_corner = any(below[0][len(cells) :]) and len(below[0]) == len(cells) + 1
        cells = [""] * lacks_corner + cells
        for side in range(min(len(cells), _MOST_MARGIN)):
            if looks_like_a_number(cells[side]) and are_numbers(cells[side:]):
                continue  # Only the shape can say whether these are names.
            names = {spelling_of(without_direction(x)) for x in cells[side + 1 :] if x}
            first = [x for x in below[0][side + 1 :] if x not in ZEROS]
            has_numbers = 2 * sum(any(map(str.isdigit, x)) for x in first) > len(first)
            down_the_side = {spelling_of(without_direction(x[side])) for x in below if x[side:]}
            if len(names) > 1 and has_numbers and names & down_the_side:
                return Header(0, row, side, lacks_corner)
    return None


def collect(
    header: Header, titles: list[str], columns: list[Column], lines: Any, unit: str, line: int
) -> Sheet:
    """From the columns under a header that is on that `line`. Those past its end are dropped."""
    titles = [""] * header.lacks_corner + titles
    kept = slice(header.side, max(i for i, title in enumerate(titles) if title) + 1)
    shape: Any = {"is_matrix": header.side is not None, "is_bare": header.is_bare}
    return Sheet(titles[kept], columns[kept], np.asarray(lines), unit, header_line=line, **shape)


def spelling_of(name: str) -> str:
    """Names with one spelling differ only in case, in spacing or in a final ".0"."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    return "".join(c for c in letters if c.isprintable() and c != " ").removesuffix(".0")
