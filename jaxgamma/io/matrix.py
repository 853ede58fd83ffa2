"""From a sheet that holds a matrix to a list of transitions."""

import collections
import itertools
import re

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.reader import (
    Columns,
    Transitions,
    decimal_mark_of,
    from_counts,
    in_order_of_appearance,
    normalised,
    number_in,
    values_in,
    with_zeros,
)
from jaxgamma.io.sheet import (
    Column,
    Date,
    Sheet,
    Wanted,
    are_numbers,
    looks_like_a_number,
    spelling_of,
    unguard,
    without_direction,
)
from jaxgamma.model.markov import MOST_SLACK, TRANSPOSED, is_transposed

_LISTED = 8
_FROM_ALONG_THE_TOP = (
    "its titles say that each column is a current state. Each row must be one. Transpose it."
)
_NO_MATRIX = (
    " If it is a table, say which column is which, as in columns={'state': ..., 'next_state': ..., "
    "'probability': ...} (--columns). If each row is an observed step, give from_log "
    "columns={'state': ..., 'action': ..., 'reward': ..., 'next_state': ...}."
)


def read_matrix(sheet: Sheet, values: str | None) -> Transitions:
    """A row for each state, and a column for each next state. An empty cell or a dash is 0."""
    filled = ~np.all([x.holds("") for x in sheet.columns[1:]], 0)
    sheet = sheet.only(filled)  # A row with a name alone is a note, or a state that has no row.
    if re.fullmatch(r"(?i)to[\W_]+from", sheet.titles[0]):
        raise InputError(_FROM_ALONG_THE_TOP)
    sheet = _with_plain_names(_with_names(sheet, values) if sheet.is_bare else sheet)
    table = Columns(sheet._replace(titles=["state"]), Wanted(("state",), ()))
    if dates := [title for title in sheet.titles[1:] if type(title) is Date]:
        raise InputError(f"the title {dates[0]} has become a date. Format the header as text.")
    titled = zip(sheet.titles[1:], sheet.columns[1:], strict=True)
    columns = [(unguard(title), x) for title, x in titled if title or not x.holds("").all()]
    names, codes = table.names("state")
    is_blank = np.stack([x.holds("") for _, x in columns], 1)
    cells, columns, mark, notices = _cells_of(table, columns, set(names))
    names, titles = [names[i] for i in codes], [title for title, _ in columns]
    rows, kept = _without_totals(cells, is_blank[:, : len(columns)], names, titles, values)
    if totals := {*itertools.compress(names, ~rows), *itertools.compress(titles, ~kept)}:
        kind = "column of totals" if rows.all() else "totals"
        notices.append(f"ignored the {kind} {' and '.join(map(repr, sorted(totals)))}.")
        table = Columns(table.sheet.only(rows), Wanted(("state",), ()))
        columns = [(title, x.only(rows)) for title, x in itertools.compress(columns, kept)]
    cells, side, titles = cells[rows][:, kept], table.names("state"), [x for x, _ in columns]
    top = titles, np.arange(len(titles))
    states, (row_state, column_state) = in_order_of_appearance(side, top)
    if "" in titles:
        raise InputError(f"column {titles.index('') + 2} of the matrix has numbers, but no name.")
    for kind, along in ("rows", row_state), ("columns", column_state):
        if (uses := np.bincount(along)).max() > 1:
            raise InputError(f"the state {states[uses.argmax()]!r} has {uses.max()} {kind}.")
    if never_entered := [repr(states[s]) for s in np.setdiff1d(row_state, column_state)]:
        listed = ", ".join(never_entered[:_LISTED]) + ", …" * (len(never_entered) > _LISTED)
        notices.append(f"these states have a row but no column, so nothing enters them: {listed}.")
    row, column = np.nonzero((cells != 0) | (np.arange(len(titles)) == 0))
    on_diagonal, entries = row_state[row] == column_state[column], cells[row, column]
    values = values or ("rates" if (entries[on_diagonal] < 0).any() else "probabilities")
    for i in np.flatnonzero((entries < 0) & ~(on_diagonal & (values == "rates")))[:1]:
        title, own = columns[column[i]]
        raise table.fault(row[i], f"in column {title!r}, the cell {own.text(row[i])!r} is negative")
    in_percent = values == "probabilities" and _is_in_percent(cells)

    def slack(i: int) -> float:
        cell = columns[column[i]][1].text(row[i])
        return number_in(type(cell)(cell + "%" * in_percent), mark).slack

    def fault(i: int, text: str) -> InputError:
        return table.fault(row[i], text)

    numbers = {"rate" if values == "rates" else "probability": entries / (100 if in_percent else 1)}
    steps = row_state[row], 0 * row, column_state[column]
    found = Transitions(states, None, *steps, numbers, fault, notices)
    if values != "probabilities":
        return from_counts(found) if values == "counts" else found
    has_empty_row = not cells.any(1).all()
    return normalised(found, slack, ". For a terminal state, leave its row out" * has_empty_row)


def _with_names(sheet: Sheet, values: str | None) -> Sheet:
    """A matrix that does not have the same names on both sides. Its shape says which it has."""
    top, size = sheet.titles, len(sheet.lines)
    down_the_side = [sheet.columns[0].text(row) for row in range(size)]
    if size == len(top):
        names = [top[0].removeprefix("# "), *top[1:]]  # As NumPy writes a header.
        if are_numbers(names) and not all(map(str.isdigit, names)):
            raise InputError(f"the matrix has {size + 1} rows of numbers, but {size} columns.")
        side = Column.of([re.sub(r"(?i)^to[\s:_]+", "from ", x) for x in names])
        return sheet._replace(titles=["", *names], columns=[side, *sheet.columns])
    if not top[0] and len(top) == size + 1 and not are_numbers(top + down_the_side):
        raise InputError(
            f"the names along the top, such as {top[1]!r}, are not those down the side, such as "
            f"{down_the_side[0]!r}. Make them the same, or remove one of the two."
        )
    is_corner = len(top) > 2 and top[1:] == down_the_side and len(set(top[1:])) == size
    if is_corner and values is None and not set(top) <= {"0", "1"}:
        return sheet  # The corner holds a number, and so do the names.
    if len(top) - size not in (1, 2) or sheet.is_frame or not are_numbers(top[1:]):
        raise InputError(
            f"the matrix has {len(top)} columns, and {size} rows under its first. It must be "
            f"square, apart from any names along the top or down the side.{_NO_MATRIX}"
        )
    titled = zip(top, sheet.columns, strict=True)
    columns = [Column.of([first, *map(x.text, range(size))]) for first, x in titled]
    if len(top) == size + 1:
        columns.insert(0, Column.of(list(map(str, range(size + 1)))))
    titles = [re.sub(r"(?i)^from[\s:_]+", "to ", columns[0].text(row)) for row in range(size + 1)]
    lines = np.r_[sheet.header_line, sheet.lines]
    return sheet._replace(titles=["", *titles], columns=columns, lines=lines)


def _without_totals(
    cells: np.ndarray, is_blank: np.ndarray, names: list[str], titles: list[str], values: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns to keep. Totals come first or last, and are known by their sums.

    A state's numbers may add up by chance. So totals have no namesake on the other axis, except
    the totals there. Where two totals meet, the cell may be empty if the diagonal is not.
    """

    def is_total(x: np.ndarray, i: int, name: str, across: np.ndarray) -> bool:
        slack = MOST_SLACK * np.abs(x[i]) if (x % 1).any() else 0
        adds_up = (np.abs(x.sum(0) - 2 * x[i]) <= slack + 1e-9).all() and x[i].any()
        return bool(adds_up) and name not in across

    def is_whole(x: np.ndarray) -> bool:
        return any((np.abs(x / whole - 1) <= MOST_SLACK).all() for whole in (1, 100))

    last_row, last_column = len(names) - 1, len(titles) - 1
    corners = (last_row, last_column), (0, 0), (last_row, 0), (0, last_column)
    for row, column in *corners, (None, last_column), (None, 0), (last_row, None), (0, None):
        rows, kept, full = np.arange(len(names)) != row, np.arange(len(titles)) != column, cells
        if max(len(names) * (row is not None), len(titles) * (column is not None)) < 3:
            continue  # Two lines that are alike make no total.
        if (row, column) in corners and is_blank[row, column] and cells.trace():
            full = cells + np.outer(~rows, ~kept) * cells[row].sum()
        if row is not None and not is_total(full, row, names[row], np.array(titles)[kept]):
            continue
        if column is None or (
            is_total(full.T, column, titles[column], np.array(names)[rows])
            and (values in ("counts", "rates") or is_whole(full[rows, column]))
        ):
            return rows, kept
    return np.ones(len(names), bool), np.ones(len(titles), bool)


def _with_plain_names(sheet: Sheet) -> Sheet:
    """Without "From" and "To". A title that differs from a row's name only in case is that name."""
    side, titles = sheet.columns[0], sheet.titles[1:]
    names = side.texts()
    if _all_start_with("to", names) and _all_start_with("from", titles):
        raise InputError(_FROM_ALONG_THE_TOP)
    if not set(names) & set(titles):
        if _all_start_with("from", names):
            names = [without_direction(x, "from") for x in names]
        titles = [without_direction(x, "to") for x in titles]
    spellings = collections.Counter(map(spelling_of, names))
    known = {spelling_of(x): x for x in names if spellings[spelling_of(x)] == 1 and x not in titles}
    titles = [x if x in names else known.get(spelling_of(x), x) for x in titles]
    columns = [side._replace(distinct=names), *sheet.columns[1:]]
    return sheet._replace(titles=["", *titles], columns=columns)


def _all_start_with(word: str, names: list[str]) -> bool:
    return all(without_direction(x, word) != x for x in names if x)


def _cells_of(
    table: Columns, columns: list[tuple[str, Column]], row_names: set[str]
) -> tuple[np.ndarray, list[tuple[str, Column]], str | None, list[str]]:
    """A matrix's numbers, columns, decimal mark and notices. Remarks are left out."""
    notices = list(table.sheet.notices)
    while len(columns) > 1 and columns[-1][0] not in row_names:
        if any(map(looks_like_a_number, columns[-1][1].texts())):
            break
        notices.append(f"ignored the column {columns.pop()[0]!r}, which holds no numbers.")
    columns = [(title, with_zeros(column)) for title, column in columns]
    mark, empty = decimal_mark_of(column for _, column in columns), table.sheet.empty
    each = [
        values_in(f"in column {t!r}, the cell", x, mark, table.fault, empty) for t, x in columns
    ]
    return np.stack(each, 1), columns, mark, notices


def _is_in_percent(cells: np.ndarray) -> bool:
    """Whether most rows of a matrix sum to 100. A transposed matrix, or counts, are refused."""
    is_square = len(cells) == cells.shape[1]
    rows_are_off = not any((np.abs(cells.sum(1) / x - 1) <= MOST_SLACK).all() for x in (1, 100))
    if (is_square or rows_are_off) and (is_transposed(cells) or is_transposed(cells / 100)):
        raise InputError(TRANSPOSED)
    is_percent = bool((np.abs(cells.sum(1) - 100) <= 100 * MOST_SLACK).mean() > 0.5)
    if (cells % 1 == 0).all() and cells.max() > 1 and not is_percent:
        raise InputError(
            "the cells of this matrix look like counts, and not probabilities. If they are, give "
            'values="counts" (--values counts).'
        )
    return is_percent
