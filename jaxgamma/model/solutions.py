"""A solution remembers its model's names, so that another model can take it by those names."""

import functools
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.labels import Names, labels
from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.placement import is_cheap_to_read, known_value, to_device, to_host

T = TypeVar("T")


def is_solution(x: Any) -> bool:
    """Whether it is the result of a solver, which may stand for its policy."""
    return isinstance(x, tuple) and {"policy", "status"} <= set(getattr(x, "_fields", ()))


def is_plan(x: Any) -> bool:
    """Whether it is a solution that has a policy for each step."""
    return is_solution(x) and np.ndim(getattr(x, "utility", 0)) == np.ndim(x.status) + 2


class _Named:
    """What a named tuple needs, to hold names that are not among its fields."""

    _names: tuple[Names, Names]

    def _replace(self, **fields: Any) -> Any:
        return _named(super()._replace(**fields), self._names)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        plain: Any = type(self).__bases__[1]
        return _named, (plain._make(self), self._names)


@functools.cache
def _with_room_for_names(plain: Any) -> Any:
    """A subclass of that named tuple. To JAX its names are static, as a model's are."""
    kind = type(plain.__name__, (_Named, plain), {"__doc__": plain.__doc__})
    keys = list(map(jax.tree_util.GetAttrKey, plain._fields))
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda x: (list(zip(keys, x, strict=True)), x._names),
        lambda names, fields: _named(plain._make(fields), names),
    )
    return kind


def _named(solution: Any, names: tuple[Names, Names]) -> Any:
    kind: Any = type(solution)
    found = (kind if isinstance(solution, _Named) else _with_room_for_names(kind))._make(solution)
    found._names = names
    return found


def with_names_of(mdp: MDP, solution: T) -> T:
    """The solution, which remembers the model's names if it has any."""
    return _named(solution, (mdp.states, mdp.actions)) if mdp.states or mdp.actions else solution


def _places(own: Names, count: int, theirs: Names) -> np.ndarray | None:
    """Where each of a model's names is among a solution's, or −1. None means "by position"."""
    if theirs is None or theirs == labels(own, count):
        return None
    if own is None and not all(map(str.isdigit, theirs)):
        return None
    positions = {name: i for i, name in enumerate(theirs)}
    return np.array([positions.get(name, -1) for name in labels(own, count)])


def in_order_of(mdp: MDP, solution: Any, argument: str) -> Any:
    """A solution in this model's order of states and actions.

    It may have more states than the model, and may lack terminal ones. If either of the two has no
    names, they are matched by position, unless the solution's names are numbers.
    """
    their_states, their_actions = getattr(solution, "_names", (None, None))
    states = _places(mdp.states, mdp.n_states, their_states)
    actions = _places(mdp.actions, mdp.n_actions, their_actions)
    if states is None and actions is None:
        return solution
    if states is not None:
        terminal = known_value(mdp.terminal)
        needed = np.True_ if terminal is None else ~np.asarray(terminal)
        for *_, s in np.argwhere((states < 0) & needed)[: int(terminal is not None)]:
            raise InputError(
                f"{argument} is the solution of a model that has no state "
                f"{labels(mdp.states, mdp.n_states)[s]!r}. To match by position, pass its policy."
            )

    def picked(x: Any, places: np.ndarray | None, axis: int, absent: float) -> Any:
        if places is None:
            return x
        is_there = (places >= 0).reshape((1,) * (x.ndim + axis) + (-1,) + (1,) * (-1 - axis))
        return xp.where(is_there, xp.take(x, places, axis), absent)

    is_mixed = solution.policy.dtype.kind == "f"
    with host(concrete := is_cheap_to_read(solution)):
        fields = (to_host(solution) if concrete else solution)._asdict()
        rank = fields["policy"].ndim - is_mixed
        for name in fields.keys() & {"utility", "gain", "bias"}:
            if fields[name].ndim == rank:
                fields[name] = picked(fields[name], states, -1, 0)
        if "q" in fields:
            fields["q"] = picked(picked(fields["q"], states, -2, 0), actions, -1, -np.inf)
        policy = picked(fields["policy"], states, -1 - is_mixed, 0 if is_mixed else -1)
        if actions is not None:
            renumbered = _places(their_actions, 0, labels(mdp.actions, mdp.n_actions))
            assert renumbered is not None
            if concrete:
                _require_actions(policy, renumbered, their_actions, argument)
            if is_mixed:
                policy = picked(policy, actions, -1, 0)
            else:
                policy = xp.where(policy < 0, -1, xp.take(renumbered.astype(np.int32), policy))
    found = type(solution)._make((fields | {"policy": policy}).values())
    found = _named(found, (mdp.states, mdp.actions))
    return to_device(found, like=solution) if concrete else found


def _require_actions(policy: Any, renumbered: np.ndarray, names: Any, argument: str) -> None:
    taken = np.nonzero(policy > 0)[-1] if policy.dtype.kind == "f" else policy[policy >= 0]
    for action in taken[renumbered[taken] < 0][:1]:
        raise InputError(
            f"{argument} is a solution that takes the action {names[action]!r}, which this model "
            "does not have. To match by position, pass its policy."
        )
