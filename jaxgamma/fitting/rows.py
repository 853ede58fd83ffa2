"""Checks on rows of evidence. A fault is an error that names its row or, under `jit`, NaN."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import as_array
from jaxgamma.model.labels import (
    Axis,
    Numbering,
    has_labels,
    in_order,
    is_pandas,
    labels_by_axis,
    with_names,
)
from jaxgamma.model.mdp import MDP
from jaxgamma.model.naming import actions_of, numbered_policy, states_of
from jaxgamma.model.policy import is_deterministic
from jaxgamma.model.solutions import is_solution
from jaxgamma.model.validation import Fault, at_fault, first_fault, non_negative, sums_to_one
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.placement import is_concrete, known_value
from jaxgamma.solvers.trajectories import Trajectory

_UNDEFINED = -2  # A state that is out of range, and is not the −1 of padding.


class AxisLabels(NamedTuple):
    """The labels along one axis of a field of some evidence, which has met no model yet."""

    field: str
    axis: int
    of_actions: bool
    labels: tuple[Any, ...]

    def positions(self, mdp: MDP) -> np.ndarray:
        numbering = actions_of(mdp) if self.of_actions else states_of(mdp)
        positions = numbering.positions(self.labels, self.field)
        for missing in np.setdiff1d(np.arange(numbering.count), positions)[:1]:
            name = numbering.names[missing]
            raise InputError(f"{self.field} has no entry for the {numbering.kind} {name!r}.")
        return positions

    def for_model(self, x: Any, mdp: MDP) -> Array:
        return jnp.take(x, np.argsort(self.positions(mdp)), self.axis)


def detach_labels(field: str, x: Any, state_axis: int) -> tuple[Any, tuple[AxisLabels, ...]]:
    """An array, and the labels of its axis of states and of any axis of actions after that."""
    if not has_labels(x):
        return x, ()
    found = {axis: labels for axis, labels in labels_by_axis(x) if isinstance(labels, list)}
    own = [i for i in found if i >= state_axis]
    kept = tuple(AxisLabels(field, i, i > state_axis, tuple(found[i])) for i in own)
    kinds = {False: "state", True: "action"}
    names = [(kinds[a.of_actions], tuple(map(str, a.labels))) for a in kept]
    axes = [Axis(Numbering(kind, texts, len(texts))) for kind, texts in names]
    return in_order(field, x, axes)[0], kept


class Coded(NamedTuple):
    """A field of evidence, or one column of it, that holds states or actions.

    If they were given by name, the field holds positions in `names`, or −1 for padding.
    """

    field: str
    column: int | None
    of_actions: bool
    names: tuple[Any, ...] | None
    """None if they were given as integers."""

    def for_model(self, codes: Any, mdp: MDP) -> Array:
        numbering = actions_of(mdp) if self.of_actions else states_of(mdp)
        place = (..., self.column) if self.column is not None else ...
        if self.names is None:
            known = known_value(codes)
            example = 0 if known is None else int(np.asarray(known)[place].flat[0])
            numbering.require_unambiguous(example, self.field)
            return codes
        positions = [*(numbering.position(name, self.field) for name in self.names), -1]
        codes = jnp.asarray(codes)
        return codes.at[place].set(jnp.asarray(positions, codes.dtype)[codes[place]])


class NamedPolicies(NamedTuple):
    """Policies that were given by name. Their field holds positions in this list."""

    field: str
    pickled: bytes
    """The list, in a form that JAX can hash and compare."""

    def for_model(self, codes: Any, mdp: MDP) -> Array:
        each = [numbered_policy(mdp, x, self.field) for x in pickle.loads(self.pickled)]
        if not all(map(is_deterministic, each)):
            each = [jax.nn.one_hot(x, mdp.n_actions) if is_deterministic(x) else x for x in each]
        if len({x.shape for x in each}) > 1:
            raise InputError(f"Each of the {self.field} must cover the {mdp.n_states} states.")
        return jnp.stack(each)[codes]


Labels = tuple[AxisLabels | Coded | NamedPolicies, ...]
"""What must be known of some evidence to match it with a model's states and actions."""


def in_model_order(fields: dict[str, Any], labels: Labels, mdp: MDP) -> dict[str, Any]:
    fields = dict(fields)
    for x in labels:
        fields[x.field] = x.for_model(fields[x.field], mdp)
    return fields


def coded(field: str, x: Any, shape: str, kinds: dict[int | None, str]) -> tuple[Array, Labels]:
    """As `indices`. `kinds` says which columns hold a "state" or an "action", perhaps by name."""
    named = with_names(x.to_numpy() if hasattr(x, "to_numpy") else x)
    has_text = named is not None and any(isinstance(entry, str) for entry in named.flat)
    if named is None or not has_text:
        x = indices(field, x if named is None else named.tolist(), shape)
        is_traced = isinstance(x, jax.core.Tracer)  # As in the solvers, it then holds positions.
        by_number = tuple(Coded(field, c, k == "action", None) for c, k in kinds.items())
        return x, () if is_traced else by_number
    _require_shape(field, named, shape)
    labels = []
    for column, kind in kinds.items():
        entries = named[..., column] if column is not None else named
        names = tuple(sorted(set(entries.flat) - {-1}, key=repr))
        codes = {name: code for code, name in enumerate(names)} | {-1: -1}
        entries[...] = np.vectorize(codes.get)(entries)
        labels.append(Coded(field, column, kind == "action", names))
    return indices(field, named.tolist(), shape), tuple(labels)


def _by_trajectory(path: Trajectory) -> Trajectory:
    """As `[N,L]`. A step that could not be taken gets a state that is out of range."""
    if not path.state.size:
        raise InputError(f"The trajectories have the shape {path.state.shape}, and so no steps.")
    path = Trajectory(*(xp.asarray(x).reshape(-1, x.shape[-1]) for x in path))
    return path._replace(state=xp.where(xp.isnan(path.discount), _UNDEFINED, path.state))


def segments_of(given: Any) -> tuple[Any, Array | None]:
    """The steps as `Segments` takes them and, from a `Trajectory`, their next states."""
    if not isinstance(given, Trajectory):
        return given, None
    with host(is_concrete(given)):
        path = _by_trajectory(given)
        stops = path.discount == 0
        counts = (path.running | (path.state == _UNDEFINED)) & (xp.cumsum(stops, 1) == stops)
        steps = xp.where(counts[..., None], xp.stack([path.state, path.action], -1), -1)
        return steps, jnp.asarray(xp.where(counts, path.next_state, -1))


def choices_of(given: Trajectory, weights: Any, environment: Any) -> tuple[Any, ...]:
    """The states, actions, times, weights and environments of the steps that are running."""
    with host(concrete := is_concrete((given, weights, environment))):
        path, shape = _by_trajectory(given), given.state.shape

        def by_step(name: str, x: Any) -> Any:
            if x is not None and (x := as_array(name, x)).shape != shape[:-1]:
                raise InputError(f"{name} has shape {x.shape}, but the trajectories {shape[:-1]}.")
            return None if x is None else xp.repeat(xp.asarray(x).ravel(), shape[-1])

        counts = (path.running | (path.state == _UNDEFINED)).ravel()
        # A plan goes by the step of the whole trajectory, even after a restart.
        states = path.state.ravel()
        actions = path.action.ravel()
        time = xp.arange(len(counts)) % shape[-1]
        weights, environment = by_step("weights", weights), by_step("environment", environment)
        if concrete:
            return jax.tree.map(lambda x: x[counts], (states, actions, time, weights, environment))
        # A traced program cannot drop rows. The others repeat one that counts, with no weight.
        rows = xp.where(counts, xp.arange(len(counts)), counts.argmax())
        weights = counts * (1.0 if weights is None else weights)
        return states[rows], actions[rows], time[rows], weights, environment


def any_fault(owner: str, faults: list[Fault]) -> Bool[Array, ""]:
    """Whether there is a fault among traced values. One among concrete values is raised."""
    if found := first_fault(faults):
        fault, index = found
        place = f"{owner}: row {index[0]}: {fault.field}{list(index)}"
        raise InputError(f"{place} is {fault.value_at(index)}, {fault.text}.")
    return at_fault(faults) if faults else xp.bool(False)


def indices(name: str, x: Any, shape: str) -> Array:
    """An integer array of a shape such as "N,L,2". Floats are taken if they are whole."""
    _require_shape(name, x := as_array(name, x), shape)
    if isinstance(x, jax.core.Tracer):
        if not is_deterministic(x):
            raise InputError(f"{name} must hold integers, not {x.dtype}.")
        return x.astype(jnp.int32)
    x = np.asarray(x)
    whole = (x == np.round(x.astype(float))) & (np.abs(x.astype(float)) < 2**31)
    if not whole.all():
        any_fault("Evidence", [Fault(~whole, name, x, "which is not an index")])
    return jnp.asarray(x.astype(np.int32))


def _require_shape(name: str, x: Any, shape: str) -> None:
    axes = shape.split(",")
    if x.ndim != len(axes) or (axes[-1] == "2" and x.shape[-1] != 2) or x.size == 0:
        raise InputError(f"{name} has shape {x.shape}, but it must be [{shape}], and not empty.")


def same_length(**arrays: Array | None) -> None:
    lengths = {name: len(x) for name, x in arrays.items() if x is not None}
    if len(set(lengths.values())) > 1:
        short, long = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise InputError(
            f"{long} has {lengths[long]} rows but {short} has {lengths[short]}: "
            f"row {lengths[short]} has no match."
        )


def row_weights(weights: Any) -> Array | None:
    if weights is None:
        return None
    weights = jnp.asarray(as_array("weights", weights))
    if weights.ndim != 1:
        raise InputError(f"weights has shape {weights.shape}, but it must be [N].")
    return weights


def out_of_range(field: str, x: Array, count: Any, what: str) -> Fault:
    return Fault((x < 0) | (x >= count), field, x, f"but the {what} are 0 to {count - 1}")


def _names_actions(x: Any) -> bool:
    """Whether policies are given with names, in any of the forms that `evaluate` takes."""
    if is_solution(x):
        return True
    if isinstance(x, list | tuple):
        return any(map(_names_actions, x))
    if hasattr(x, "to_numpy"):
        x = x.to_numpy()
    is_text = isinstance(x, np.ndarray) and any(isinstance(y, str) for y in x.flat[:1000])
    return is_text or isinstance(x, str | Mapping)


def policy_array(name: str, x: Any, lead: str) -> tuple[Array, Labels]:
    """`lead` names the axes before those of a policy, such as "P,H"."""
    rank = len(lead.split(","))
    if _names_actions(x):
        policies, shape = [x], []
        for _ in range(rank):
            is_one = any(isinstance(y, str | Mapping) or is_solution(y) for y in policies)
            if is_one or any(len(y) != len(policies[0]) for y in policies):
                raise InputError(f"{name} must be lists [{lead}] of policies.")
            shape.append(len(policies[0]))
            rows = (y.iloc if is_pandas(y) else y for y in policies)
            policies = [row[i] for row in rows for i in range(shape[-1])]
        named = NamedPolicies(name, pickle.dumps(policies))
        return jnp.arange(len(policies)).reshape(shape), (named,)
    x, labels = detach_labels(name, x, rank)
    x = jnp.asarray(as_array(name, x))
    if x.ndim != rank + (1 if is_deterministic(x) else 2) or len(x) == 0:
        raise InputError(
            f"{name} is {x.dtype} of shape {x.shape}, "
            f"but it must be integers [{lead},S] or floats [{lead},S,A]."
        )
    return x, labels


def policy_faults(name: str, policies: Array | None, mdp: MDP) -> list[Fault]:
    if policies is None:
        return []
    core = mdp.reward.shape[: 1 if is_deterministic(policies) else 2]
    if policies.shape[-len(core) :] != core:
        raise InputError(
            f"{name} has shape {policies.shape}, but for this model it must end in {core}."
        )
    available = xp.broadcast_to(mdp.available, policies.shape[: -len(core)] + mdp.available.shape)
    acts = xp.broadcast_to(~mdp.terminal, available.shape[:-1])  # Elsewhere, no step is taken.
    if is_deterministic(policies):
        taken = policies.clip(0, mdp.n_actions - 1)[..., None]
        allowed = xp.take_along_axis(available, taken, -1)[..., 0]
        filled = xp.where(~acts & (policies == -1), 0, policies)
        return [
            out_of_range(name, filled, mdp.n_actions, "actions"),
            Fault(acts & ~allowed, name, policies, "an action that is unavailable there"),
        ]
    proper = non_negative(policies).all(-1) & sums_to_one(policies.sum(-1))
    unavailable = acts[..., None] & (policies > 0) & ~available
    return [
        Fault(~proper & (acts | policies.any(-1)), name, policies, "which is not a distribution"),
        Fault(unavailable, name, policies, "on an action that is unavailable there"),
    ]
