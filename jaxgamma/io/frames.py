"""The cells of a data frame, or of sequences of states."""

from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.sheet import LOG, TITLE_LINES, Column, Sheet, Wanted, as_text, find_header


def read_frame(frame: Any, wanted: Wanted) -> Sheet:
    """Of pandas or Polars. Rows are counted from 0."""
    if hasattr(frame, "iloc"):
        is_dated = frame.index.dtype.kind == "M" or hasattr(frame.index, "to_timestamp")
        if (
            is_dated
            and "time" in wanted.optional
            and "time" not in wanted.places(list(map(as_text, [*frame.columns, frame.index.name])))
        ):
            frame = frame.rename_axis("time")
        titles, series = list(frame.columns), [x for _, x in frame.items()]
        if _index_is_data(frame, wanted):
            levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
            titles, series = [*frame.index.names, *titles], [*levels, *series]
        cells = [_cells_of(x) for x in series]
    elif hasattr(frame, "lazy"):
        frame = frame.lazy().collect()
        titles, series = frame.columns, list(frame)
        cells = [x.to_numpy() if x.dtype.is_numeric() else x.to_list() for x in frame]
    else:
        kind = type(frame).__name__
        raise InputError(
            f"it must be a path, or a data frame of pandas or Polars, not {kind}. "
            "For an array, call markov_chain or MDP."
        )
    sheet = Sheet(
        list(map(as_text, titles)),
        [
            Column.of(x)._replace(categories=_categories(y))
            for x, y in zip(cells, series, strict=True)
        ],
        np.arange(len(frame)),
        "row",
        is_frame=True,
    )
    top = [[x.text(row) for x in sheet.columns] for row in range(min(len(frame), TITLE_LINES))]
    header = find_header([[("its columns", sheet.titles), *(("", row) for row in top)]], wanted)
    if header.side is not None and (header.row or (header.is_bare and len(frame) != len(titles))):
        raise InputError(
            "a matrix needs the same names in its index and in its columns, and these differ."
        )
    if header.row:
        raise InputError(f"its titles are in row {header.row - 1}. Make them its columns.")
    kept = slice(header.side, None)
    shape: Any = {"is_matrix": header.side is not None, "is_bare": header.is_bare}
    return sheet._replace(titles=sheet.titles[kept], columns=sheet.columns[kept], **shape).tidied()


def read_sequences(source: Any) -> Sheet:
    """A log from a sequence of states, or from a list of such sequences."""

    def cells(x: Any) -> list[Any]:
        return (
            list(_cells_of(x))
            if hasattr(x, "isna")
            else x.tolist()
            if hasattr(x, "tolist")
            else list(x)
        )

    rows = cells(source)
    nested = [hasattr(x, "__len__") and not isinstance(x, str) for x in rows]
    if any(nested) and not all(nested):
        raise InputError("it must hold either states, or sequences of states.")
    sequences = list(map(cells, rows)) if any(nested) else [rows]
    states = [
        as_text(x.item() if isinstance(x, np.generic) else x) for row in sequences for x in row
    ]
    if not states:
        raise InputError("it holds no states.")
    ids = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    places = np.concatenate([np.arange(len(x)) for x in sequences])
    return Sheet(
        ["id", "state"], [Column.of(ids), Column.of(states)], places, "item", is_frame=True
    )


def _index_is_data(frame: Any, wanted: Wanted) -> bool:
    """Whether to read the index as a column.

    A table's index must have a name. A matrix uses its index, unless that is 0, 1, … and differs
    from the titles.
    """
    titles, index = list(map(as_text, frame.columns)), frame.index
    if (
        index.nlevels > 1
        and not any(index.names)
        and wanted.required == LOG.required
        and len(titles) == 1
    ):
        raise InputError('the levels of its index have no names. Name them "id" and "time".')
    if not wanted.missing(titles) or any(index.names) or wanted.required == LOG.required:
        return any(name is not None and name not in frame.columns for name in index.names)
    is_default = index.dtype.kind == "i" and np.array_equal(index, range(len(index)))
    return not is_default or set(titles) == set(map(as_text, index))


def _cells_of(series: Any) -> Any:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiu":
        return series.to_numpy()
    if series.dtype.kind == "m":
        return np.asarray(series) / np.timedelta64(1, "s")
    return np.where(series.isna(), None, series.astype(object))


def _categories(series: Any) -> tuple[str, ...]:
    """Those of pandas' categorical, or of Polars' Enum. Polars' Categorical has no order."""
    is_ordered = type(series.dtype).__name__ in ("CategoricalDtype", "Enum")
    return tuple(map(as_text, series.dtype.categories.to_list())) if is_ordered else ()
