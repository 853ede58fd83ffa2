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
    is_pandas,
    labels_by_axis,
    names_from,
    notice_of_terminal_states,
)
from jaxgamma.model.terminal import declared_states
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.placement import known_value


def without_labels(
    arguments: Mapping[str, Any],
    states: Iterable[Any] | None,
    actions: Iterable[Any] | None,
    terminal: Any = None,
    layouts: Mapping[str, str] | None = None,
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as `MDP` takes arrays, and its keywords `states`, `actions` and `terminal`.

    Args:
        arguments: The transition, reward, discount, available and perhaps ends, in that order, by
            the names that messages should use.
        states: The names that the user gave, if any. Otherwise labels name the states.
        actions: The same for the actions.
        terminal: As for `MDP`. The states that have no row are added.
        layouts: The layouts other than "SAT", for the arguments that have labels.
    """
    if not any(map(has_labels, arguments.values())):
        named = {"states": states, "actions": actions, "terminal": terminal}
        return list(arguments.values()), named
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
    states = check_names("states", states, None)
    ranks = {name: _batch_axes(name, x, rank, states, found) for name, x in arguments.items()}
    ranks[first] = rank
    others = [_labels_of(x, ranks[name], layouts[name]) for name, x in list(arguments.items())[1:]]
    states = states or _state_names(first, found, others)
    actions = check_names("actions", actions, None) or _names("A", found, others)
    by_state = Numbering("state", states, _count(found, "ST", states))
    by_action = Numbering("action", actions, _count(found, "A", actions))
    check_names("states", states, by_state.count)
    check_names("actions", actions, by_action.count)

    stops = known_value(declared_states(by_state, terminal))
    by_instance = None if stops is None else np.reshape(stops, (-1, by_state.count))
    stopped = () if by_instance is None else np.flatnonzero(by_instance.all(0))

    def axis(kind: str, name: str) -> Axis:
        """Every argument may leave out the terminal states, and what the transition leaves out."""
        numbering = by_action if kind == "A" else by_state
        listed, every = found.get(kind), range(numbering.count)
        if name == first:
            return Axis(numbering, () if kind == "A" else every)
        given = numbering.positions(listed, first) if isinstance(listed, list) else every
        return Axis(numbering, set(every) - set(given) | set(stopped if kind == "S" else ()))

    arrays, steps = [], None
    for name, x in arguments.items():
        if has_labels(x):
            layout = layouts[name][: max(count_axes(x) - ranks[name], 0)]
            fill = 0 if name in (first, "available") else np.nan
            ordered = in_order(name, x, [axis(kind, name) for kind in layout], fill)
            shared = (None,) * (rank - ranks[name])
            x, given = (_rearranged(array[shared], layout) for array in ordered)
            steps = given if name == first else steps
        arrays.append(x)
    if steps is not None:
        arrays = _completed(dict(zip(arguments, arrays, strict=True)), steps)
        terminal = _with_rowless_states(terminal, first, steps, by_state)
    return arrays, {"states": states, "actions": actions, "terminal": terminal}


Found = dict[str, Any]
"""For each letter of a layout, the distinct labels in order of appearance, or else a length."""


def _batch_axes(name: str, x: Any, rank: int, states: Any, found: Found) -> int:
    """How many of an argument's axes are batch axes: all `rank` of them, or none.

    A Series goes by state, and so does a frame whose rows are labelled by states. The whole batch
    shares it. Only a Series that has no labels of its own may hold a number for each instance.
    """
    if not rank or not is_pandas(x):
        return rank
    rows = x.index.get_level_values(0)
    is_default = rows.dtype.kind == "i" and np.array_equal(rows, range(len(rows)))
    known = states or (isinstance(found["S"], list) and list(map(str, found["S"])))
    if count_axes(x) > 1:
        return 0 if known and not is_default and set(map(str, rows)) <= set(known) else rank
    if is_default and len(x) != _count(found, "ST", states):
        return rank
    if is_default and known and set(known) != set(map(str, rows)):
        raise InputError(
            f"{name} is a Series with no labels, which could go by state or by instance. Label it "
            f"by state, or for a batch, write {name}.to_numpy()."
        )
    return 0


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


def _completed(arguments: dict[str, Any], given: np.ndarray) -> list[Any]:
    """An action with no row is unavailable. `given` marks the entries that the transition had."""
    transition = next(iter(arguments.values()))

    def complete(name: str, x: Any) -> Any:
        """What a step that cannot happen holds does not matter."""
        if x is None or (array := as_array(name, x)).shape != transition.shape:
            return x
        module = jnp if isinstance(array, jax.Array) else np
        return module.where(module.isnan(array) & (transition == 0), 0, array)

    completed = {name: complete(name, x) for name, x in list(arguments.items())[1:]}
    available, has_row = arguments["available"], given.any(-1)
    if not has_row.all():
        listed = True if available is None else as_array("available", available) != 0
        available = has_row & listed
    return [transition, *(completed | {"available": available}).values()]


def _with_rowless_states(terminal: Any, name: str, given: np.ndarray, states: Numbering) -> Any:
    """`terminal`, and the states that have a column but no row."""
    declared, rowless = declared_states(states, terminal), ~given.any((-2, -1))
    if declared is not None and known_value(declared) is not None:
        rowless = rowless & ~np.asarray(declared)
    if not rowless.any():
        return terminal
    for *_, s in np.argwhere(rowless & ~given.any((-3, -2)))[:1]:
        raise InputError(f"{name} has no row and no column for the state {states.names[s]!r}.")
    names = [states.names[s] for s in np.unique(np.nonzero(rowless)[-1])]
    warnings.warn(f"{name}: {notice_of_terminal_states(names)}", stacklevel=4)
    return rowless if declared is None else rowless | declared
