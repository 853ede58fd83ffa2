"""Turns a constructor's pandas arguments into arrays and names.

A *layout* lists an argument's axes after the batch axes: S for the state, A for the action, and T
for the next state. An argument may stop after any of them.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import as_array
from jaxgamma.model.labels import (
    Axis,
    Numbering,
    check_names,
    count_axes,
    from_polars,
    has_labels,
    in_order,
    labels_by_axis,
    names_from,
    notice_of_terminal_states,
)
from jaxgamma.model.transitions import form_of


def without_labels(
    arguments: Mapping[str, Any],
    states: Iterable[Any] | None,
    actions: Iterable[Any] | None,
    layouts: Mapping[str, str] | None = None,
    no_discount: float = 1.0,
) -> tuple[Any, ...]:
    """The arguments as `MDP` takes arrays, and then the states and the actions.

    Args:
        arguments: The transition, reward, discount, available and perhaps ends, in that order, by
            the names that messages should use.
        states: The names that the user gave, if any. Otherwise labels name the states.
        actions: The same for the actions.
        layouts: The layouts other than "SAT", for the arguments that have labels.
        no_discount: The discount of a terminal state.
    """
    if not any(map(has_labels, arguments.values())):
        return *arguments.values(), states, actions
    arguments = {name: from_polars(x) for name, x in arguments.items()}
    layouts = dict.fromkeys(arguments, "SAT") | dict(layouts or {})
    first, transition = next(iter(arguments.items()))
    if has_labels(transition):
        rank = count_axes(transition) - len(layouts[first])
        if rank < 0:
            raise InputError(
                f"{first} is a data frame, so its rows need a MultiIndex of state and action, and "
                "its columns must be the next states. For [S, S], use markov_chain."
            )
        found = _labels_of(transition, rank, layouts[first])
    else:
        *batch, n_states, n_actions, _ = form_of(transition).checked_shape()
        rank, found = len(batch), {"S": n_states, "A": n_actions}
    others = [_labels_of(x, rank, layouts[name]) for name, x in list(arguments.items())[1:]]
    states = check_names("states", states, None) or _state_names(first, found, others)
    actions = check_names("actions", actions, None) or _names("A", found, others)
    by_state = Numbering("state", states, _count(found, "ST", states))
    by_action = Numbering("action", actions, _count(found, "A", actions))
    check_names("states", states, by_state.count)
    check_names("actions", actions, by_action.count)

    def axis(kind: str, name: str) -> Axis:
        """Every argument may leave out what the transition leaves out."""
        numbering = by_action if kind == "A" else by_state
        listed, every = found.get(kind), range(numbering.count)
        if name == first or not isinstance(listed, list):
            return Axis(numbering, every if name == first and kind != "A" else ())
        return Axis(numbering, set(every) - set(numbering.positions(listed, first)))

    arrays, steps = [], None
    for name, x in arguments.items():
        if has_labels(x):
            layout = layouts[name][: max(count_axes(x) - rank, 0)]
            fill = 0 if name in (first, "available") else np.nan
            ordered = in_order(name, x, [axis(kind, name) for kind in layout], fill)
            x, given = (_rearranged(array, layout) for array in ordered)
            steps = given if name == first else steps
        arrays.append(x)
    if steps is not None:
        arrays = _completed(dict(zip(arguments, arrays, strict=True)), steps, by_state, no_discount)
    return *arrays, states, actions


Found = dict[str, Any]
"""For each letter of a layout, the distinct labels in order of appearance, or else a length."""


def _labels_of(x: Any, rank: int, layout: str) -> Found:
    found: Found = {}
    for axis, new in labels_by_axis(x):
        if 0 <= axis - rank < len(layout):
            old = found.get(kind := layout[axis - rank], [])
            both = isinstance(old, list) and isinstance(new, list)
            found[kind] = list(dict.fromkeys([*old, *new])) if both else new  # type: ignore[misc]
    return found


def _names(kinds: str, found: Found, others: list[Found]) -> tuple[str, ...] | None:
    """From the first axis of those kinds whose labels are more than positions."""
    count = _count(found, kinds, None)
    names = (names_from(x.get(kind), count) for x in (found, *others) for kind in kinds)
    return next(filter(None, names), None)


def _state_names(argument: str, found: Found, others: list[Found]) -> tuple[str, ...] | None:
    """As in a table: the rows in their order, and then the next states that have no row."""
    rows, columns = found.get("S"), found.get("T")
    if isinstance(rows, list) and isinstance(columns, list):
        names = tuple(dict.fromkeys(map(str, rows + columns)))
        if len(names) == 2 * len(rows) == 2 * len(columns):  # It is square, and no label matches.
            for default, other in (rows, columns), (columns, rows):
                if default == list(range(len(rows))) and all(isinstance(x, str) for x in other):
                    return tuple(other)
            if len(rows) > 1:
                raise InputError(
                    f"{argument} has rows such as {rows[0]!r} and columns such as {columns[0]!r}, "
                    "and no label is both. Give its rows and its columns the same labels."
                )
        if names != tuple(map(str, range(len(names)))):
            return names
    return _names("ST", found, others)


def _count(found: Found, kinds: str, names: tuple[str, ...] | None) -> int:
    """An axis with no labels fixes the number of states or actions. Otherwise the names do."""
    axes = [found[kind] for kind in kinds if kind in found] or [1]
    lengths = [x for x in axes if isinstance(x, int)]
    return lengths[0] if lengths else len(names or {str(label) for x in axes for label in x})


def _rearranged(x: Any, layout: str) -> Any:
    """In the layout SAT."""
    return x[..., None, :] if layout == "ST" else x.swapaxes(-3, -2) if layout == "AST" else x


def _completed(
    arguments: dict[str, Any], given: np.ndarray, states: Numbering, no_discount: float
) -> list[Any]:
    """An action with no row is unavailable, and a state with no row is terminal.

    `given` marks the entries of the transition that the user gave.
    """
    (first, transition), (second, reward), (third, discount), *_ = arguments.items()
    available = arguments["available"]
    has_row: Any = given.any(-1)
    ends = ~has_row.any(-1)
    for *_, s in np.argwhere(ends & ~given.any((-3, -2)))[:1]:
        raise InputError(f"{first} has no row and no column for the state {states.names[s]!r}.")

    def complete(name: str, x: Any, at_the_end: float) -> Any:
        array = as_array(name, x)
        module = jnp if isinstance(array, jax.Array) else np
        if array.shape == transition.shape:  # What a step that cannot happen holds does not matter.
            array = module.where(module.isnan(array) & (transition == 0), 0, array)
        elif not ends.any():
            return x
        array = array.reshape(array.shape + (1,) * (transition.ndim - array.ndim))
        try:
            return module.where(ends[..., None, None], at_the_end, array)
        except ValueError:
            return x  # The constructor names the shapes.

    paid = as_array(second, reward)
    if paid.shape[: ends.ndim] == ends.shape and not isinstance(paid, jax.core.Tracer):
        nonzero = (np.nan_to_num(paid, neginf=0) != 0).reshape(*ends.shape, -1).any(-1)
        for *_, s in np.argwhere(ends & nonzero)[:1]:
            raise InputError(
                f"{second} is not 0 in the state {states.names[s]!r}, which is terminal because "
                f"{first} has no row for it. Give it a row, or no reward."
            )
    reward, discount = complete(second, reward, 0.0), complete(third, discount, no_discount)
    rest = [x if x is None else complete("ends", x, 0) for x in list(arguments.values())[4:]]
    if has_row.all():
        return [transition, reward, discount, available, *rest]
    stays = ends[..., None] & (np.arange(has_row.shape[-1]) == 0)
    if ends.any():
        names = [states.names[s] for s in np.unique(np.nonzero(ends)[-1])]
        warnings.warn(f"{first}: {notice_of_terminal_states(names)}", stacklevel=4)
    returns = stays[..., None] & np.eye(states.count, dtype=bool)[:, None]
    mask = has_row if available is None else has_row & (as_array("available", available) != 0)
    return [transition + returns, reward, discount, mask | stays, *rest]
