"""The cells of a data frame, or of sequences of states."""

from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.sheet import TITLE_LINES, Column, Sheet, Wanted, as_text, find_header


def read_frame(frame: Any, wanted: Wanted) -> Sheet:
    """Of pandas or Polars. Rows are counted from 0."""
    if hasattr(frame, "iloc"):
        named = list(map(as_text, [*frame.columns, frame.index.name]))
        lacks_time = wanted.is_log and "time" not in wanted.places(named)
        if lacks_time and holds_times(frame.index):
            frame = frame.rename_axis("time")
        titles, series = list(frame.columns), [x for _, x in frame.items()]
        if _index_is_data(frame, wanted):
            levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
            titles, series = [*frame.index.names, *titles], [*levels, *series]
    elif hasattr(frame, "lazy"):
        frame = frame.lazy().collect()
        titles, series = frame.columns, list(map(_from_polars, frame))
    else:
        kind = type(frame).__name__
        raise InputError(
            f"it must be a path, or a data frame of pandas or Polars, not {kind}. "
            "For an array, call markov_chain or MDP."
        )
    titles = list(map(as_text, titles))
    for i in wanted.places(titles).get("time", ()):
        series[i] = _as_moments(series[i])
    columns = [Column.of(x)._replace(categories=_categories(x)) for x in series]
    sheet = Sheet(titles, columns, np.arange(len(frame)), "row", is_frame=True)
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
        if hasattr(x, "isna"):
            return list(np.where(x.isna(), None, x.astype(object)))
        return x.tolist() if hasattr(x, "tolist") else list(x)

    rows = cells(source)
    nested = [hasattr(x, "__len__") and not isinstance(x, str) for x in rows]
    if any(nested) and not all(nested):
        raise InputError("it must hold either states, or sequences of states.")
    sequences = list(map(cells, rows)) if any(nested) else [rows]
    states = [as_text(x.item() if isinstance(x, np.generic) else x) for xs in sequences for x in xs]
    if not states:
        raise InputError("it holds no states.")
    ids = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    places = np.concatenate([np.arange(len(x)) for x in sequences])
    columns = [Column.of(ids), Column.of(states)]
    return Sheet(["id", "state"], columns, places, "item", is_frame=True)


def _index_is_data(frame: Any, wanted: Wanted) -> bool:
    """Whether to read the index as a column.

    A table's index must have a name. A matrix uses its index, unless that is 0, 1, … and differs
    from the titles.
    """
    titles, index = list(map(as_text, frame.columns)), frame.index
    if wanted.is_log and index.nlevels > 1 and not any(index.names) and len(titles) == 1:
        raise InputError('the levels of its index have no names. Name them "id" and "time".')
    if not wanted.missing(titles) or any(index.names) or wanted.is_log:
        return any(name is not None and name not in frame.columns for name in index.names)
    is_default = index.dtype.kind == "i" and np.array_equal(index, range(len(index)))
    return not is_default or set(titles) == set(map(as_text, index))


def holds_times(index: Any) -> bool:
    return index.inferred_type.startswith(("date", "period", "timedelta"))


def _as_moments(series: Any) -> Any:
    """A period counts from its start, and a duration from an arbitrary day."""
    import pandas as pd

    if isinstance(series.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(series).start_time
    is_duration = pd.api.types.infer_dtype(series).startswith("timedelta")
    return pd.Timestamp("2000-01-01") + pd.TimedeltaIndex(series) if is_duration else series


def _from_polars(series: Any) -> Any:
    """As a Series of pandas. Polars' own conversion needs PyArrow."""
    import pandas as pd

    if (kind := type(series.dtype).__name__) == "Enum":
        return pd.Series(pd.Categorical(series.to_list(), series.dtype.categories.to_list()))
    if series.dtype.is_float() or (series.dtype.is_numeric() and not series.null_count()):
        return pd.Series(series.to_numpy())
    # As objects, the two times in the repeated hour of autumn would be equal.
    cells = series.to_list()
    return pd.Series(list(map(as_text, cells)) if kind == "Datetime" else cells, dtype=object)


def _categories(series: Any) -> tuple[str, ...]:
    return tuple(map(as_text, getattr(series.dtype, "categories", ())))
