"""The model."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import is_scipy_sparse, view_as_array
from jaxgamma.model.labelled import without_labels
from jaxgamma.model.labels import check_names, count_axes, has_labels, labels
from jaxgamma.model.replacement import (
    UNKNOWN,
    carry_over,
    discount_if_going_on,
    originals_of,
    rederived,
)
from jaxgamma.model.transitions import form_of
from jaxgamma.model.validation import check_arguments, explain, normalise
from jaxgamma.runtime.backend import cast, host, snapshot, xp
from jaxgamma.runtime.dispatch import is_cheap_to_read, to_device, to_host
from jaxgamma.text import counted, html_table

_ARGUMENTS = ("transition", "reward", "discount", "available", "ends")
_CHILDREN = (*_ARGUMENTS[:4], "terminal", "ends", "_originals", "_timing")
_SHOWN_STATES = 12


class Timing(NamedTuple):
    """With a total rate q, a reward rate r and a discount rate α, R is r/(α + q)."""

    duration: Float[Array, "... S A"]
    """The mean time that a step takes, 1/q. It is 0 where the action is unavailable."""
    discounted_duration: Float[Array, "... S A"]
    """1/(α + q)."""
    undiscounted_reward: Float[Array, "... S A"]
    """r/q."""
    leak: Float[Array, "... S A"]
    """1 − Γ as α/(α + q), which keeps the digits that Γ rounds away when q is far above α."""
    is_mixture: Float[Array, "... S A"]
    """1 where the step's rate is drawn from several, so that its time is not exponential."""

    def paying(self, reward: Float[Array, "... S A"]) -> "Timing":
        """For another R, which like the old one is earned at a steady rate during the step."""
        known = self.discounted_duration > 0
        growth = xp.where(known, self.duration / xp.where(known, self.discounted_duration, 1), 1)
        return self._replace(undiscounted_reward=xp.where(xp.isnan(reward), 0, reward) * growth)

    def mixed(self, weights: Float[Array, "S A"]) -> "Timing":
        """For the chain that those action probabilities make."""
        mean = jax.tree.map(lambda x: (weights * x).sum(1, keepdims=True), self)
        rounding = (weights.shape[1] + 8) * xp.finfo(weights.dtype).eps * mean.duration
        differs = (xp.abs(self.duration - mean.duration) > rounding) | (self.is_mixture > 0)
        is_mixture = (differs & (weights > 0)).any(1, keepdims=True)
        return mean._replace(is_mixture=is_mixture.astype(weights.dtype))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class MDP:
    """A finite MDP, or a batch of them, whose discount Γ ≥ 0 may vary and may exceed 1.

    The utility of a policy solves u(s) = R(s,a) + Σ Γ(s,a,s')·T(s,a,s')·u(s'), where a is the
    action that the policy takes in s, and the sum is over the next states s'.

    A pandas Series, or a data frame of pandas or Polars, is matched by its labels. If you give no
    names, the labels also name the states and actions. A frame of transitions has a row for each
    state and action, and a column for each next state. A state that has a column but no row is
    terminal.

    Args:
        transition: The probabilities T, as an array `[...,S,A,S]`. Its leading axes are the batch
            axes. For a large model, give `Successors`, an `Operator`, or a SciPy sparse matrix
            `[S·A,S]` whose row s·A + a belongs to action a in state s.
        reward: The reward R, which is paid at once. It is a number, or has the batch axes followed
            by `[S]`, `[S,A]` or `[S,A,S]`. A reward of −inf marks an action as unavailable.
            With `Successors`, a reward by next state is `[S,A,J]`. With a SciPy matrix, it is
            a matrix of the same shape.
        discount: The discount Γ. It has any shape that `reward` may have, or only the batch axes.
            Axes of length 1 are broadcast, so `[1,1,S]` is a discount by next state.
        available: Booleans `[...,S,A]`. The rows of unavailable actions may hold anything.
        states: Names for the states.
        actions: Names for the actions.
        ends: Booleans that mark the steps that end the episode, in any shape that `discount` may
            have. Such a step pays its reward, and its discount is 0. The process then stays in the
            state that it entered, and earns nothing. A number is the probability of ending.

    Raises:
        ValueError: For a wrong shape or a bad value. The message names the place. Under `jit`, a
            bad value instead makes the solvers call that instance `INVALID`.

    >>> mdp = jg.MDP([[[0, 1]], [[1, 0]]], reward=1, discount=[2, 0.4])
    >>> print(jg.evaluate(mdp).round(3))
    [15.  7.]
    """

    transition: Any
    """The probabilities. Each row sums to 1, or to 0 if its action is unavailable."""
    reward: Float[Array, "... S A"]
    """The expected reward; zero where the action is unavailable."""
    discount: Float[Array, "... S A"] | Float[Array, "... S A S"]
    """The discount has the last axis only if it depends on the next state."""
    available: Bool[Array, "... S A"]
    terminal: Bool[Array, "... S"]
    """The states that only return to themselves, with R = 0 and Γ = 1. Infinite sums stop there."""
    states: tuple[str, ...] | None
    actions: tuple[str, ...] | None
    _originals: dict[str, Array]
    """The arguments by next state from which the stored fields were derived, if any."""
    ends: Float[Array, "... S A"] | Float[Array, "... S A S"] | None = None
    """The probability that each step ends the episode, which `discount` allows for; or None."""
    _timing: Timing | None = None
    """Only a model in continuous time has it."""

    def __init__(
        self,
        transition: Any,
        reward: Any,
        discount: Any,
        available: Any = None,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        ends: Any = None,
    ) -> None:
        arguments = zip(_ARGUMENTS, (transition, reward, discount, available, ends), strict=True)
        transition, reward, discount, available, ends, states, actions = without_labels(
            dict(arguments), states, actions
        )
        form = form_of(transition)
        reward, discount = form.accepted("reward", reward), form.accepted("discount", discount)
        ends = None if ends is None else form.accepted("ends", ends)
        checked = form.stand_in(reward, discount, ends)
        given = check_arguments(checked.rows, reward, checked.discount, available, checked.ends)
        n_states, n_actions = given.available.shape[-2:]
        names = check_names("states", states, n_states), check_names("actions", actions, n_actions)
        with host(concrete := is_cheap_to_read(given)):
            given = to_host(given) if concrete else snapshot(given)
            (rows, mean_reward, discount, *masks, ends), valid = normalise(given)
            if not isinstance(valid, jax.core.Tracer) and not np.all(valid):
                raise InputError(explain(given, *names))
            rows, discount, ends = checked.stored(rows, discount, ends)
            originals = originals_of(
                given, reward=reward, discount=checked.discount, ends=checked.ends
            )
        arrays = rows, mean_reward, discount, *masks, ends, originals, None
        self._set(names, to_device(arrays, like=(checked.rows,)) if concrete else arrays)

    def _set(self, names: tuple[Any, Any], arrays: Iterable[Any]) -> None:
        vars(self).update(zip(_CHILDREN, arrays, strict=True), states=names[0], actions=names[1])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, Any]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _CHILDREN]
        return leaves, (self.states, self.actions)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, Any], arrays: Iterable[Any]) -> Self:
        mdp = object.__new__(cls)
        mdp._set(names, arrays)
        return mdp

    @property
    def n_states(self) -> int:
        return self.reward.shape[-2]

    @property
    def n_actions(self) -> int:
        return self.reward.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.reward.shape[:-2]

    def replace(self, **fields: Any) -> "MDP":
        """A copy of the model, with some of the constructor's arguments changed.

        The copy is checked again. A reward that was given by next state is averaged over the new
        transitions. If those need a reward that the model was never given, you must pass `reward`
        too. The steps that end an episode keep their discount of 0. To change which steps those
        are, pass both `ends` and `discount`.

        In continuous time, `reward` and `discount` are those of one jump, as the model's fields
        are, and the jumps keep their durations. To change a rate, call `from_rates` again.
        """
        if self.ends is not None and "ends" in fields and "discount" not in fields:
            raise InputError(
                "The steps that ended the episode have no discount. Give discount too."
            )
        new = self._rebuilt(self._without_labels(fields))
        if self._timing is None or new.reward.shape[-2:] != self.reward.shape[-2:]:
            return new
        repaid = "reward" in fields or ("transition" in fields and "reward" in self._originals)
        return timed(new, self._timing, repaid)

    def _without_labels(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The new arguments as arrays, in this model's order of states and actions."""
        if not any(has_labels(fields.get(name)) for name in _ARGUMENTS):
            return fields
        order = (*_ARGUMENTS, "states", "actions")
        *arrays, states, actions = (fields.get(name, getattr(self, name)) for name in order)
        arguments = dict(zip(order, arrays, strict=False))
        found = zip(order, without_labels(arguments, states, actions), strict=True)
        return {name: x for name, x in found if name in fields or x is not getattr(self, name)}

    def _rebuilt(self, fields: dict[str, Any]) -> "MDP":
        arguments = {name: getattr(self, name) for name in (*_ARGUMENTS, "states", "actions")}
        if "discount" not in fields:
            arguments["discount"] = discount_if_going_on(self)
        if "transition" in fields or "available" in fields:
            arguments |= rederived(self, fields)
        new = type(self)(**arguments | fields)
        if "transition" in fields:
            # What was unknown stays so, though the constructor was given zeros for it.
            old, now = (x._originals.get("reward") for x in (self, new))
            alike = form_of(self.transition).carries_by_slot(form_of(new.transition))
            if old is not None and not alike and "reward" not in fields:
                old = carry_over("reward", old, form_of(self.transition), form_of(new.transition))
            if old is None or now is None or old.shape != now.shape or "reward" in fields:
                return new
            return remembering(new, jnp.where(old == UNKNOWN, UNKNOWN, now))
        originals = {name: x for name, x in self._originals.items() if name not in fields}
        return unchecked(new, _originals=new._originals | originals)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This is a single model, with no batch axis.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """Index the batch axes, as NumPy would."""
        if not self.batch_shape:
            raise IndexError("This is a single model, with no batch axis.")
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(x) if isinstance(x, list) else x for x in parts)
        # JAX clamps an index that is out of range, so NumPy judges it first.
        concrete = (
            np.zeros(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x for x in parts
        )
        operator.getitem(np.broadcast_to(0, self.batch_shape), tuple(concrete))
        rank, dots = len(self.batch_shape), any(x is Ellipsis for x in parts)

        def pick(x: Array) -> Array:
            return x[parts + (slice(None),) * (x.ndim - rank) * dots]

        if is_cheap_to_read((self, [x for x in parts if isinstance(x, jax.Array)])):
            return to_device(jax.tree.map(pick, to_host(self)), like=self)
        return jax.tree.map(pick, self)

    def __repr__(self) -> str:
        if np.ndim(self.reward) < 2:  # JAX builds pytrees with placeholders for leaves.
            return f"MDP(reward={self.reward!r}, ...)"
        batch = f"batch {self.batch_shape}, " if self.batch_shape else ""
        size = f"{counted(self.n_states, 'state')}, {counted(self.n_actions, 'action')}"
        text = f"MDP({batch}{size}, {self.reward.dtype}"
        # The gradient of a model has no booleans for its available actions.
        is_known = not isinstance(self.discount, jax.core.Tracer) and self.available.dtype == bool
        if not is_known or self.discount.size == 0:
            return text + ")"
        used = np.asarray(self.discount)
        if used.shape[: self.available.ndim] == self.available.shape:
            used = used[np.asarray(self.available, bool)]
        low, high = used.min(), used.max()
        return text + (
            f", discount {low:g})" if low == high else f", discount {low:g} to {high:g})"
        )

    def _repr_html_(self) -> str | None:
        """Jupyter shows a small model in full."""
        whole = not self.batch_shape and self.available.dtype == bool
        whole = whole and form_of(self.transition).rows is not None
        if not whole or self.n_states > _SHOWN_STATES or self.reward.size > 4 * _SHOWN_STATES:
            return None
        return html_table(model_rows(self), repr(self))


def unchecked(mdp: MDP, **arrays: Any) -> MDP:
    """`mdp` with arrays that are already in stored form swapped in."""
    originals = {name: x for name, x in mdp._originals.items() if name not in arrays}
    arrays = {"_originals": originals} | arrays
    swapped = (arrays.get(name, getattr(mdp, name)) for name in _CHILDREN)
    return MDP.tree_unflatten((mdp.states, mdp.actions), swapped)


def require_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        is_list = isinstance(mdp, list | tuple) and any(isinstance(x, MDP) for x in mdp)
        advice = " To make one batch of several models, call stack(models)." * is_list
        raise InputError(f"The model must be an MDP, not {type(mdp).__name__}.{advice}")


def remembering(mdp: MDP, reward: Any) -> MDP:
    """`mdp`, whose reward is the mean of this one by next state, where that is not `UNKNOWN`."""
    return unchecked(
        mdp,
        _originals=mdp._originals
        | {"reward": jax.device_put(snapshot(cast(reward, mdp.reward.dtype)))},
    )


def timed(mdp: MDP, timing: Timing, repaid: bool = False) -> MDP:
    """`mdp` in continuous time. If `repaid`, its reward takes the place of the one in `timing`."""
    arrays = timing, mdp.reward
    with host(concrete := is_cheap_to_read(arrays)):
        timing, reward = to_host(arrays) if concrete else arrays
        timing = Timing(*(xp.broadcast_to(x, reward.shape).astype(reward.dtype) for x in timing))
        timing = timing.paying(reward) if repaid else timing
    return unchecked(mdp, _timing=to_device(timing, like=mdp) if concrete else timing)


def markov_chain(
    transition: Any, reward: Any = 0.0, discount: Any = 1.0, *, states: Iterable[Any] | None = None
) -> MDP:
    """A Markov chain, as a model with one action.

    The arguments are checked as for `MDP`, and data frames are matched by their labels. A data
    frame of transitions has a row for each state and a column for each next state.

    Args:
        transition: `[...,S,S]`, or a SciPy sparse matrix.
        reward: A number, or the batch axes followed by `[S]` or `[S,S]`.
        discount: A number, or the batch axes followed by `[]`, `[S]` or `[S,S]`. `[S]` goes by
            the current state, and `[1,S]` by the next state.
        states: Names for the states.

    >>> chain = jg.markov_chain([[0.5, 0.5], [0.5, 0.5]], reward=[1, 3], discount=0.95)
    >>> print(jg.evaluate(chain).round(2))
    [39. 41.]
    """
    if has_labels(transition):
        n_axes = count_axes(transition)
    else:
        shape = (
            transition if is_scipy_sparse(transition) else view_as_array("transition", transition)
        ).shape
        if (n_axes := len(shape)) < 2 or shape[-1] != shape[-2]:
            raise InputError(f"transition has shape {shape}, but a chain needs [..., S, S].")

    def with_action(name: str, x: Any) -> Any:
        if is_scipy_sparse(x) or has_labels(x) or (array := view_as_array(name, x)).ndim != n_axes:
            return x
        expanded = array[..., None, :]
        # A list must stay a list, which takes its dtype from the other arguments.
        is_list = isinstance(x, list | tuple) and type(array) is np.ndarray
        return expanded.tolist() if is_list else expanded

    given = {"transition": transition, "reward": reward, "discount": discount}
    arguments = {name: with_action(name, x) for name, x in given.items()} | {"available": None}
    *arrays, states, _ = without_labels(arguments, states, None, dict.fromkeys(given, "ST"))
    return MDP(*arrays, states=states)


def model_rows(mdp: MDP, digits: int = 6) -> list[tuple[str, ...]]:
    """A header, and a row for each available action. One model, which has rows of transitions."""
    states, actions = labels(mdp.states, mdp.n_states), labels(mdp.actions, mdp.n_actions)
    form = form_of(mdp.transition).rows
    assert form is not None
    steps = form.listing()
    probability, discount = steps.pick(form.probability), steps.pick(mdp.discount)
    reward = np.asarray(mdp.reward) + 0.0  # No minus sign on a zero.
    rows: list[tuple[str, ...]] = [("state", "action", "next state", "reward", "discount")]
    for s, a in np.argwhere(np.asarray(mdp.available)):
        used = np.flatnonzero((steps.state == s) & (steps.action == a))
        following = [
            states[steps.next_state[j]]
            + (f" ({probability[j]:.{digits}g})" if len(used) > 1 else "")
            for j in used
        ]
        discounts = [f"{discount[j]:.{digits}g}" for j in used]
        discounts = discounts[:1] if len(set(discounts)) == 1 else discounts
        rows.append(
            (
                states[s],
                actions[a],
                ", ".join(following),
                f"{reward[s, a]:.{digits}g}",
                ", ".join(discounts),
            )
        )
    return rows
