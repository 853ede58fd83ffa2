"""Matches names, and the labels of data frames, with a model's states and actions."""

import collections
import difflib
import functools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import as_array
from jaxgamma.text import printable

Names = tuple[str, ...] | None

_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_LISTED = 8
_UNLABELLED = "(no labels)"  # The name of a pandas axis that is matched by position.


def labels(names: Names, count: int) -> tuple[str, ...]:
    """The names, or the positions as text where there are none."""
    return names or tuple(map(str, range(count)))


def check_names(field: str, names: Iterable[Any] | None, count: int | None) -> Names:
    """The names as text, one for each state or action."""
    if names is None:
        return None
    if isinstance(names, str) or not np.iterable(names):
        raise InputError(f"{field} must be a list of names, not the single text {names!r}.")
    text = tuple(map(str, names))
    if count not in (None, len(text)):
        raise InputError(f"{field} has {len(text)} names, but the model has {count} {field}.")
    for name, uses in collections.Counter(text).most_common(1):
        if uses > 1:
            raise InputError(f"{field} has the name {name!r} {uses} times.")
    return text


class Numbering:
    """Finds the position of a state or an action. `kind` says which of the two."""

    def __init__(self, kind: str, names: Names, count: int) -> None:
        self.kind, self.count, self._given = kind, count, names

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return labels(self._given, self.count)

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @functools.cached_property
    def _by_value(self) -> dict[float, int]:
        """The positions of the names that are numbers."""
        return {float(x): i for i, x in enumerate(self._given or ()) if _NUMBER.fullmatch(x)}

    @functools.cached_property
    def is_ambiguous(self) -> bool:
        """Whether some name is a number other than its position, so an integer could be either."""
        return any(value != position for value, position in self._by_value.items())

    def position(self, key: Any, argument: str) -> int:
        """The position that a name or an integer stands for."""
        if isinstance(key, int | np.integer):
            self.require_unambiguous(int(key), argument)
        return self._find(key, argument)

    def require_unambiguous(self, number: int, argument: str) -> None:
        if not self.is_ambiguous:
            return
        readings = []
        if 0 <= number < self.count:
            readings.append(f"{self.names[number]!r} for the {self.kind} at position {number}")
        if number in self._by_value:
            readings.append(f"{self.names[self._by_value[number]]!r} for the one of that name")
        raise InputError(
            f"{argument} has the integer {number}, which could be a position or a name, because "
            f"the {self.kind}s are named by numbers. Give a name as text: "
            f"{', or '.join(readings) or f'such as {self.names[0]!r}'}."
        )

    def positions(self, index: Iterable[Any], argument: str) -> np.ndarray:
        """The positions that the labels of a pandas axis stand for. A label is first a name."""
        return np.array([self._find(label, argument) for label in index], int)

    def _find(self, key: Any, argument: str) -> int:
        if str(key) in self._by_name:
            return self._by_name[str(key)]
        if isinstance(key, int | float | np.number) and key in self._by_value:
            return self._by_value[key]  # type: ignore[index]
        if isinstance(key, int | np.integer) and 0 <= key < self.count and not self.is_ambiguous:
            return int(key)
        near = difflib.get_close_matches(str(key), self.names[:10_000], 1)
        listed = ", ".join(map(repr, self.names[:_LISTED])) + ", …" * (self.count > _LISTED)
        hint = f"Did you mean {near[0]!r}?" if near else f"The {self.kind}s are {listed}."
        shown = key.item() if isinstance(key, np.generic) else key
        raise InputError(f"{argument} has {shown!r}, which is no {self.kind} of this model. {hint}")


class Axis(NamedTuple):
    """An axis of an argument that runs over states or over actions."""

    numbering: Numbering
    optional: Collection[int] = ()
    """The positions whose label may be missing."""


def is_pandas(x: Any) -> bool:
    return hasattr(x, "iloc")


def _is_polars_frame(x: Any) -> bool:
    return "polars" in sys.modules and isinstance(x, sys.modules["polars"].DataFrame)


def has_labels(x: Any) -> bool:
    """Whether `x` is a pandas Series or a data frame, or a list with one in it."""
    if "pandas" not in sys.modules and "polars" not in sys.modules:
        return False
    if isinstance(x, list | tuple):
        return any(map(has_labels, x))
    return is_pandas(x) or _is_polars_frame(x)


def from_polars(x: Any) -> Any:
    """A frame of Polars as pandas would hold it. Anything else is returned as it is.

    The columns of text label the rows. If they leave one column, the result is a Series.
    """
    if not _is_polars_frame(x):
        return x
    import pandas

    rows = pandas.RangeIndex(len(x), name=_UNLABELLED)
    frame = pandas.DataFrame({column.name: column.to_numpy() for column in x}, rows)
    if x.columns == [f"column_{i}" for i in range(x.width)]:  # These are the titles by default.
        frame.columns = pandas.RangeIndex(x.width, name=_UNLABELLED)
    text = [title for title in frame.columns[:-1] if frame[title].dtype.kind == "O"]
    return frame.set_index(text).squeeze("columns") if text else frame


def _levels(x: Any) -> list[Any]:
    """The labels of a pandas object, by axis. Each level of a MultiIndex counts as an axis."""
    return [index.get_level_values(i) for index in x.axes for i in range(index.nlevels)]


def count_axes(x: Any) -> int:
    if isinstance(x, list | tuple) and x:
        return 1 + count_axes(x[0])
    return len(_levels(x)) if is_pandas(x := from_polars(x)) else np.ndim(x)


def labels_by_axis(x: Any, first: int = 0) -> Iterator[tuple[int, Sequence[Any] | int]]:
    """The distinct labels along each axis of `x`, or the length of an axis that has none."""
    if is_pandas(x := from_polars(x)):
        for axis, level in enumerate(_levels(x), first):
            yield axis, len(level) if level.name == _UNLABELLED else level.unique().tolist()
    elif has_labels(x):
        yield first, len(x)
        for item in x:
            yield from labels_by_axis(item, first + 1)


def names_from(labels: Any, count: int) -> Names:
    """The names that an axis's labels give to so many states or actions. Positions give none."""
    if not isinstance(labels, list) or {str(x) for x in labels} <= set(map(str, range(count))):
        return None
    if len(labels) != count:
        raise InputError(f"The labels {labels[:_LISTED]} are on an axis of length {count}.")
    return tuple(map(str, labels))


def in_order(
    argument: str, x: Any, axes: Sequence[Axis | None], fill: float = np.nan
) -> tuple[Any, np.ndarray]:
    """`x` as an array whose entries are where their labels say, and which entries were given.

    `axes` describes the last axes of `x`. Any other axis, or one that is None, keeps its order.
    """
    if not has_labels(x):
        array = as_array(argument, x)
        return array, np.ones(array.shape, bool)
    if not is_pandas(x := from_polars(x)):
        items, given = zip(*(in_order(argument, item, axes, fill) for item in x), strict=True)
        return as_array(argument, list(items)), np.array(given)
    levels = _levels(x)
    described = ([None] * len(levels) + list(axes))[-len(levels) :]
    flat = len(levels) == x.ndim
    found = [_place(argument, *pair, flat) for pair in zip(levels, described, strict=True)]
    places, shape = zip(*found, strict=True)
    # The levels of a frame's rows broadcast against those of its columns.
    row_levels = x.index.nlevels if x.ndim == 2 else 0
    index = tuple(p[:, None] if i < row_levels else p for i, p in enumerate(places))
    uses = np.zeros(shape, int)
    np.add.at(uses, index, 1)
    for repeated in np.argwhere(uses > 1)[:1]:
        pairs = zip(described, repeated, strict=True)
        what = [f"{a.numbering.kind} {a.numbering.names[i]!r}" for a, i in pairs if a]
        raise InputError(
            f"{argument} has the {' and '.join(what) or 'same labels'} more than once."
        )
    values = _values(argument, x)
    empty = np.zeros((), values.dtype) if uses.all() else np.array(fill, (1.0 * values).dtype)
    array = np.full(shape, empty)
    array[index] = values
    return array, uses > 0


def _place(argument: str, level: Any, axis: Axis | None, flat: bool) -> tuple[np.ndarray, int]:
    """Where each of the labels goes, and the length of the axis."""
    codes, distinct = level.factorize(use_na_sentinel=False)
    if axis is None or level.name == _UNLABELLED:
        return (np.arange(len(level)), len(level)) if flat else (codes, len(distinct))
    numbering = axis.numbering
    positions = numbering.positions(distinct, argument)
    for missing in np.setdiff1d(np.arange(numbering.count), positions):
        if missing not in axis.optional:
            name = numbering.names[missing]
            raise InputError(f"{argument} has no entry for the {numbering.kind} {name!r}.")
    return positions[codes], numbering.count


def _values(argument: str, x: Any) -> np.ndarray:
    """NumPy has no dtype for nullable or mixed columns, so those become floats."""
    if (values := x.to_numpy()).dtype != object:
        return as_array(argument, values)
    try:
        return x.astype(float).to_numpy()
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} must hold real numbers ({error}).") from None


def notice_of_terminal_states(names: Sequence[str], most: int = 100) -> str:
    """A misspelt next state becomes a terminal state, so the user is told which they are."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return printable(f"Terminal states: {', '.join(names[:most]) or 'none'}{more}.")


def with_names(x: Any) -> np.ndarray | None:
    """An array of objects, if `x` has text in it."""
    if isinstance(x, np.ndarray):
        return x.astype(object) if x.dtype.kind in "OUT" else None
    leaves = jax.tree.leaves(x.to_list() if hasattr(x, "to_list") else x)
    return np.array(x, object) if any(isinstance(leaf, str) for leaf in leaves) else None


def has_names(x: Any) -> bool:
    return with_names(x) is not None


def numbered(numbering: Numbering, x: Any, name: str) -> Any:
    """States or actions, given by name or by number, as a signed integer array."""
    kind, x = numbering.kind, x.to_numpy() if is_pandas(x) else x
    if (named := with_names(x)) is not None:
        return np.vectorize(lambda key: numbering.position(key, name), otypes=[int])(named)
    numbers = as_array(name, x)
    if not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise InputError(f"{name} must be names or integers, not {numbers.dtype}.")
    if not isinstance(numbers, jax.core.Tracer) and numbers.size:
        numbering.require_unambiguous(int(np.ravel(numbers)[0]), name)
        for wrong in np.extract((numbers < 0) | (numbers >= numbering.count), numbers)[:1]:
            raise InputError(f"{name} is {wrong}, but the {kind}s are 0 to {numbering.count - 1}.")
    return numbers if numbers.dtype.kind == "i" else numbers.astype(np.int32)


def state_mask(states: Numbering, given: Any, name: str) -> Any:
    """Booleans `[...,S]`, from a state, a list of states or a mask."""
    given, size = list(given) if isinstance(given, Set | range) else given, states.count
    if has_labels(given) and np.asarray(given).dtype == bool:
        return in_order(name, given, [Axis(states, range(size))], 0)[0] > 0
    given = given.to_numpy() if is_pandas(given) else given
    if not has_names(given) and (array := as_array(name, given)).dtype == bool:
        if array.shape[-1:] != (size,):
            raise InputError(f"{name} has shape {array.shape}, but a mask must be [..., {size}].")
        return array
    if not has_names(given) and not array.size:
        return np.zeros(size, bool)
    numbers = numbered(states, given, name)
    if numbers.ndim > 1:
        raise InputError(f"{name} must be a state or a list of them. For a batch, give booleans.")
    if isinstance(numbers, jax.core.Tracer):
        return (numbers.reshape(-1, 1) == np.arange(size)[None]).any(0)
    if numbers.size == size > 2 and numbers.max() <= 1 and not has_names(given):
        raise InputError(f"{name} could be a mask or a list of states. For a mask, give booleans.")
    return np.isin(np.arange(size), numbers)
