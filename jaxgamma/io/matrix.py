"""From a sheet that holds a matrix to a list of transitions."""

import collections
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
_TOTALS = "total", "totals", "grandtotal", "sum", "all"


def read_matrix(sheet: Sheet, values: str | None) -> Transitions:
    """A row for each state, and a column for each next state. An empty cell or a dash is 0."""
    filled = ~np.all([x.holds("") for x in sheet.columns[1:]], 0)
    sheet = sheet.only(filled)  # A row with a name alone is a note, or a state that has no row.
    if values in ("counts", "rates") and re.fullmatch(r"(?i)to\W+from", sheet.titles[0]):
        raise InputError(_FROM_ALONG_THE_TOP)  # No sums can show which way these go.
    sheet = _with_plain_names(_with_names(sheet, values) if sheet.is_bare else sheet)
    sheet, of_totals = _without_totals(sheet)
    table = Columns(sheet._replace(titles=["state"]), Wanted(("state",), ()))
    if dates := [title for title in sheet.titles[1:] if type(title) is Date]:
        raise InputError(f"the title {dates[0]} has become a date. Format the header as text.")
    columns = [
        (unguard(title), x)
        for title, x in zip(sheet.titles[1:], sheet.columns[1:], strict=True)
        if not x.holds("").all() or title
    ]
    side = table.names("state")
    cells, columns, mark, notices = _cells_of(table, columns, set(side[0]), values)
    notices += of_totals
    titles = [title for title, _ in columns]
    states, (row_state, column_state) = in_order_of_appearance(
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

    probability = {
        "rate" if values == "rates" else "probability": entries / (100 if in_percent else 1)
    }
    found = Transitions(
        states, None, row_state[row], 0 * row, column_state[column], probability, fault, notices
    )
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
        if all(map(looks_like_a_number, names)) and not all(map(str.isdigit, names)):
            raise InputError(f"the matrix has {size + 1} rows of numbers, but {size} columns.")
        side = Column.of([re.sub(r"(?i)^to[\s:_]+", "from ", x) for x in names])
        return sheet._replace(titles=["", *names], columns=[side, *sheet.columns])
    if (
        not top[0]
        and len(top) == size + 1
        and not all(map(looks_like_a_number, filter(None, top + down_the_side)))
    ):
        raise InputError(
            f"the names along the top, such as {top[1]!r}, are not those down the side, such as "
            f"{down_the_side[0]!r}. Make them the same, or remove one of the two."
        )
    is_corner = len(top) > 2 and top[1:] == down_the_side and len(set(top[1:])) == size
    if is_corner and values is None and not set(top) <= {"0", "1"}:
        return sheet  # The corner holds a number, and so do the names.
    if (
        len(top) - size not in (1, 2)
        or sheet.is_frame
        or not all(map(looks_like_a_number, filter(None, top[1:])))
    ):
        raise InputError(
            f"the matrix has {len(top)} columns, and {size} rows under its first. It must be "
            "square, apart from any names along the top or down the side."
        )
    columns = [
        Column.of([x, *map(y.text, range(size))]) for x, y in zip(top, sheet.columns, strict=True)
    ]
    if len(top) == size + 1:
        columns.insert(0, Column.of(list(map(str, range(size + 1)))))
    titles = [re.sub(r"(?i)^from[\s:_]+", "to ", columns[0].text(row)) for row in range(size + 1)]
    return sheet._replace(
        titles=["", *titles], columns=columns, lines=np.r_[sheet.header_line, sheet.lines]
    )


def _without_totals(sheet: Sheet) -> tuple[Sheet, list[str]]:
    """Without a last row that holds the sum of each column, as a pivot table has."""
    name, body = (
        sheet.columns[0].text(len(sheet.lines) - 1),
        list(map(with_zeros, sheet.columns[1:])),
    )
    if len(sheet.lines) < 3 or spelling_of(name) not in _TOTALS:
        return sheet, []
    table = Columns(sheet._replace(titles=["state"]), Wanted(("state",), ()))
    mark = decimal_mark_of(body)
    cells = np.stack(
        [values_in("the cell", x, mark, table.fault, sheet.empty, True) for x in body], 1
    )
    has_column = name == sheet.titles[-1] and np.allclose(cells[:, :-1].sum(1), cells[:, -1])
    if not np.allclose(cells[:-1].sum(0), cells[-1]):
        return sheet, []
    kept = slice(-1 if has_column else None)
    sheet = sheet._replace(titles=sheet.titles[kept], columns=sheet.columns[kept])
    return sheet.only(sheet.lines != sheet.lines[-1]), [f"ignored the totals {name!r}."]


def _with_plain_names(sheet: Sheet) -> Sheet:
    """Without "From" and "To". A title that differs from a row's name only in case is that name."""
    side, titles = sheet.columns[0], sheet.titles[1:]
    names = side.texts()
    if all(
        without_direction(x, word) != x
        for word, xs in (("to", names), ("from", titles))
        for x in xs
        if x
    ):
        raise InputError(_FROM_ALONG_THE_TOP)
    if not set(names) & set(titles):
        if all(without_direction(x, "from") != x for x in names if x):
            names = [without_direction(x, "from") for x in names]
        titles = [without_direction(x, "to") for x in titles]
    spellings = collections.Counter(map(spelling_of, names))
    known = {spelling_of(x): x for x in names if spellings[spelling_of(x)] == 1 and x not in titles}
    titles = [x if x in names else known.get(spelling_of(x), x) for x in titles]
    return sheet._replace(
        titles=["", *titles], columns=[side._replace(distinct=names), *sheet.columns[1:]]
    )


def _cells_of(
    table: Columns, columns: list[tuple[str, Column]], row_names: set[str], values: str | None
) -> tuple[np.ndarray, list[tuple[str, Column]], str | None, list[str]]:
    """A matrix's numbers, columns, decimal mark and notices. Totals and remarks are left out."""
    notices = []
    while (
        len(columns) > 1
        and columns[-1][0] not in row_names
        and not any(map(looks_like_a_number, columns[-1][1].texts()))
    ):
        notices.append(f"ignored the column {columns.pop()[0]!r}, which holds no numbers.")
    columns = [(title, with_zeros(column)) for title, column in columns]
    mark, empty = decimal_mark_of(column for _, column in columns), table.sheet.empty
    each = (
        values_in(f"in column {t!r}, the cell", x, mark, table.fault, empty, signed=True)
        for t, x in columns
    )
    cells, last = np.stack(list(each), 1), columns[-1][0]
    sums = np.stack([cells[:, :-1].sum(1), cells[:, -1]])
    is_total = any((np.abs(sums / whole - 1) <= MOST_SLACK).all() for whole in (1, 100))
    is_total &= values in (None, "probabilities")
    is_total |= spelling_of(last) in _TOTALS and np.allclose(*sums)  # Of counts.
    if last not in row_names and is_total:
        notices.append(f"ignored the column of totals {last!r}.")
        return cells[:, :-1], columns[:-1], mark, notices
    return cells, columns, mark, notices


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
