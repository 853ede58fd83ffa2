"""Policies, starts and other arguments of a solver that are given by name or by label."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import as_array
from jaxgamma.model.labels import (
    Axis,
    Numbering,
    count_axes,
    from_polars,
    has_labels,
    in_order,
    is_pandas,
    labels,
    with_names,
)
from jaxgamma.model.mdp import MDP
from jaxgamma.model.solutions import in_order_of, is_solution
from jaxgamma.runtime.placement import broadcast

_OMITTED = -1


def states_of(mdp: MDP) -> Numbering:
    return Numbering("state", mdp.states, mdp.n_states)


def actions_of(mdp: MDP) -> Numbering:
    return Numbering("action", mdp.actions, mdp.n_actions)


def by_labels(mdp: MDP, x: Any, argument: str, axes: str) -> Any:
    """An array whose last axes are those, such as "S A F". Along S and A, pandas labels count."""
    if not has_labels(x):
        return as_array(argument, x)
    known = {"S": Axis(states_of(mdp)), "A": Axis(actions_of(mdp))}
    return in_order(argument, x, [known.get(axis) for axis in axes.split()])[0]


def features_by_pair(mdp: MDP, features: Any) -> Any:
    """`[S,F]` as `[S,A,F]`, and anything else as it is."""
    if count_axes(features) != 2:
        return features
    features = by_labels(mdp, features, "features", "S F")
    return broadcast(features[:, None], (len(features), mdp.n_actions, features.shape[1]))


def _keyed(mdp: MDP, x: Any, argument: str) -> dict[int, Any] | None:
    """The entries of a mapping or a Series, by the position of their state."""
    states = states_of(mdp)
    if isinstance(x, Mapping):
        numbers, entries = [states.position(key, argument) for key in x], x.values()
    elif is_pandas(x) and x.ndim == x.index.nlevels == 1:
        numbers, entries = states.positions(x.index, argument).tolist(), x
    else:
        return None
    if len(set(numbers)) < len(numbers):
        twice = states.names[np.bincount(numbers).argmax()]
        raise InputError(f"{argument} has the state {twice!r} more than once.")
    return dict(zip(numbers, entries, strict=True))


def by_state(mdp: MDP, x: Any, argument: str, absent: float | None = None) -> Any:
    """An array `[...,S]`. A state that a mapping or a Series leaves out gets `absent`, if given."""
    if has_labels(x):
        optional = () if absent is None else range(mdp.n_states)
        return 1.0 * in_order(argument, x, [Axis(states_of(mdp), optional)], absent or 0)[0]
    if (keyed := _keyed(mdp, x, argument)) is None:
        return as_array(argument, x)
    entries = [keyed.get(s, absent) for s in range(mdp.n_states)]
    for state, entry in zip(labels(mdp.states, mdp.n_states), entries, strict=True):
        if entry is None or np.ndim(entry):
            raise InputError(f"{argument} needs one number for the state {state!r}.")
    return 1.0 * as_array(argument, entries)


def numbered_policy(mdp: MDP, policy: Any, argument: str, steps: int = 0) -> Any:
    """A policy with numbers for its names, as an array.

    It may be one action for all states, a list of actions, or a mapping from states to actions or
    to their probabilities. A state with nothing to choose may be left out. It has `steps` axes
    of its own before that of the states.
    """
    if is_solution(policy):
        return as_array(argument, in_order_of(mdp, policy, argument).policy)
    if isinstance(policy, list | tuple) and any(map(is_solution, policy)):
        return as_array(argument, [numbered_policy(mdp, item, argument) for item in policy])
    policy = from_polars(policy)
    is_series = is_pandas(policy) and policy.ndim == policy.index.nlevels == 1
    if has_labels(policy) and not is_series:
        return _labelled_policy(mdp, policy, argument)
    keyed = _keyed(mdp, policy, argument)
    named = with_names(policy) if keyed is None else None
    if keyed is None and named is None:
        numbers = as_array(argument, policy)
        # What a solver returns is a JAX array, so those always hold positions.
        is_typed = not any(isinstance(x, jax.Array) for x in jax.tree.leaves(policy))
        if is_typed and numbers.dtype.kind in "iu" and numbers.size:
            _require_one_reading(mdp, numbers, argument, steps)
        return numbers
    reader = _PolicyReader(mdp, argument)
    return reader.listed(named) if keyed is None else reader.mapped(keyed)


def _require_one_reading(mdp: MDP, integers: np.ndarray, argument: str, steps: int) -> None:
    actions_of(mdp).require_unambiguous(int(integers.flat[0]), argument)
    size = mdp.n_states
    is_square = integers.shape[steps:][-2:] == (size, size) and mdp.n_actions == size > 1
    if is_square and is_one_hot(mdp, integers):
        raise InputError(
            f"{argument} holds integers of shape {integers.shape}, and there are as many states as "
            f"actions, so it has two readings. For one-hot probabilities, give floats, as in "
            f"np.array({argument}, float). For {size} policies of one action a state, give their "
            f"actions' names, or jnp.array({argument})."
        )


def _labelled_policy(mdp: MDP, policy: Any, argument: str) -> Any:
    """From a data frame, or a list of pandas objects. Floats are probabilities, as in an array."""
    if not is_pandas(policy):
        return as_array(argument, [numbered_policy(mdp, item, argument) for item in policy])
    if policy.ndim == 2 and policy.index.nlevels == 1 and policy.to_numpy().dtype.kind in "iu":
        actions = by_labels(mdp, policy, argument, "S")  # Each row is a policy.
        actions_of(mdp).require_unambiguous(int(actions.flat[0]), argument)
        return actions
    return 1.0 * by_labels(mdp, policy, argument, "S A")


class _PolicyReader:
    def __init__(self, mdp: MDP, argument: str) -> None:
        self.states, self.argument = labels(mdp.states, mdp.n_states), argument
        self.action, self.forced = actions_of(mdp), forced_actions(mdp)
        self.where = np.where if isinstance(self.forced, np.ndarray) else jnp.where

    def number(self, name: Any, s: int) -> int:
        if name is None or (not isinstance(name, str) and str(name) in ("nan", "<NA>")):
            if isinstance(self.forced, np.ndarray) and (self.forced[..., s] < 0).any():
                raise InputError(f"{self.argument} has no action for the state {self.states[s]!r}.")
            return _OMITTED
        return self.action.position(name, f"{self.argument}[state={self.states[s]!r}]")

    def listed(self, names: Any) -> Any:
        if names.ndim == 0:
            action = self.action.position(names.item(), self.argument)
            return self.where(self.forced < 0, action, self.forced)
        if names.shape[-1] != (size := len(self.states)):
            raise InputError(f"{self.argument} has {names.shape[-1]} actions, for {size} states.")
        return self.completed(np.vectorize(self.number, otypes=[int])(names, np.arange(size)))

    def completed(self, actions: np.ndarray) -> Any:
        omitted = actions == _OMITTED
        return self.where(omitted, self.forced, actions) if omitted.any() else actions

    def mapped(self, keyed: dict[int, Any]) -> Any:
        choices = [keyed.get(s) for s in range(len(self.states))]
        if not any(isinstance(x, Mapping) for x in choices):
            return self.completed(np.array([self.number(x, s) for s, x in enumerate(choices)]))
        # A last column holds the probability of the action that was left out.
        rows = [[0.0] * (len(self.action.names) + 1) for _ in choices]
        for s, choice in enumerate(choices):
            for name, share in choice.items() if isinstance(choice, Mapping) else [(choice, 1)]:
                rows[s][self.number(name, s)] += share
        table = as_array(self.argument, rows)
        is_forced = self.forced[..., None] == np.arange(len(self.action.names))
        return table[:, :-1] + is_forced * table[:, -1:]


def forced_actions(mdp: MDP) -> Any:
    """The action of each state that is terminal or has only one, and −1 elsewhere."""
    traced = any(isinstance(x, jax.core.Tracer) for x in (mdp.available, mdp.terminal))
    module: Any = jnp if traced else np
    available, ends = module.asarray(mdp.available), module.asarray(mdp.terminal)
    forced = module.where(ends | (available.sum(-1) == 1), available.argmax(-1), -1)
    first = forced.reshape(-1, mdp.n_states)[:1]
    return first[0] if not traced and len(first) and (forced == first).all() else forced


def numbered_states(mdp: MDP, start: Any) -> Any:
    """An array, in which names have become states, and a mapping from states a distribution."""
    states, start = states_of(mdp), from_polars(start)
    by_label = isinstance(start, Mapping) or (is_pandas(start) and start.ndim == 2)
    if not by_label and (named := with_names(start)) is not None:
        return np.vectorize(lambda key: states.position(key, "start"), otypes=[int])(named)
    numbers = by_state(mdp, start, "start", absent=0.0)
    is_integer = jnp.issubdtype(numbers.dtype, jnp.integer) and numbers.size > 0
    if is_integer and not isinstance(numbers, jax.core.Tracer) and not is_one_hot(mdp, numbers):
        states.require_unambiguous(int(np.ravel(numbers)[0]), "start")
    return numbers


def is_one_hot(mdp: MDP, x: Any) -> bool:
    """Whether concrete integers could be read as distributions over the states."""
    x = np.asarray(x)
    return x.shape[-1:] == (mdp.n_states,) and bool((x >= 0).all() and (x.sum(-1) == 1).all())
