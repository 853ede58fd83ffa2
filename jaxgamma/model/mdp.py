"""The model."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.model import replacement
from jaxgamma.model.display import model_rows, summary
from jaxgamma.model.labelled import without_labels
from jaxgamma.model.labels import Numbering, check_names, has_labels
from jaxgamma.model.terminal import (
    at_rest,
    declared_states,
    goes_by_state,
    staying_pairs,
    with_room_to_stay,
)
from jaxgamma.model.timing import Timing
from jaxgamma.model.transitions import form_of
from jaxgamma.model.validation import check_arguments, explain, normalise
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.batch_axes import indexer
from jaxgamma.runtime.compiling import unfolded
from jaxgamma.runtime.placement import (
    broadcast,
    cast,
    is_cheap_to_read,
    snapshot,
    to_device,
    to_host,
)
from jaxgamma.text import html_table

_ARGUMENTS = ("transition", "reward", "discount", "available", "ends")
_CHILDREN = (*_ARGUMENTS[:4], "terminal", "ends", "_originals", "_timing", "_declared")
_NAMED = ("states", "actions", "terminal")
_SHOWN_STATES = 12


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class MDP:
    """A finite MDP, or a batch of them, whose discount Γ ≥ 0 may vary and may exceed 1.

    The utility of a policy solves u(s) = R(s,a) + Σ Γ(s,a,s')·T(s,a,s')·u(s'), where a is the
    action that the policy takes in s, and the sum is over the next states s'.

    A pandas Series, or a data frame of pandas or Polars, is matched by its labels. If you give no
    names, the labels also name the states and actions. A frame of transitions has a row for each
    state and action, and a column for each next state. A state that has a column but no row is
    declared terminal.

    Args:
        transition: The probabilities T, as an array `[...,S,A,S]`. Its leading axes are the batch
            axes. An axis of length 1, as in `transition[None]`, is shared and never copied.
            For a large model, give `Successors`, an `Operator`, or a SciPy sparse matrix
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
            A step that is sure to end may have an empty row, and then stays where it is.
        terminal: A state or a list of states, by name or by number; or booleans `[...,S]`. No step
            is taken from such a state, so its rows of `transition` may be empty. A discount, a
            single reward for all steps and a reward by next state skip it. A reward `[S]` or
            `[S,A]` must be 0 there. It stays terminal under `replace`, `stack`, `save` and `load`.

    Raises:
        ValueError: For a wrong shape or a bad value. The message names the place. Under `jit`, a
            bad value instead makes the solvers call that instance `INVALID`.

    >>> mdp = jg.MDP([[[0, 1]], [[1, 0]]], reward=1, discount=[2, 0.4])
    >>> print(jg.evaluate(mdp).round(3))
    [15.  7.]
    """

    transition: Any
    """The probabilities. Each row sums to 1. That of an unavailable action may sum to 0."""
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
    _declared: Bool[Array, "... S"] | None = None
    """The states that were declared terminal, and do not merely happen to be."""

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
        terminal: Any = None,
    ) -> None:
        arguments = zip(_ARGUMENTS, (transition, reward, discount, available, ends), strict=True)
        arrays, named = without_labels(dict(arguments), states, actions, terminal)
        self._build(*arrays, **named)

    def _build(
        self,
        transition: Any,
        reward: Any,
        discount: Any,
        available: Any,
        ends: Any,
        states: Any,
        actions: Any,
        terminal: Any,
        has_new_rows: bool = True,
    ) -> None:
        """From arguments that have no labels. Rows that are not new are not checked again."""
        may_stay = terminal is not None or ends is not None
        form = form_of(with_room_to_stay(transition) if may_stay else transition)
        reward, discount = form.accepted("reward", reward), form.accepted("discount", discount)
        ends = None if ends is None else form.accepted("ends", ends)
        checked = form.stand_in(reward, discount, ends)
        n_states, n_actions = checked.rows.checked_shape()[-3:-1]
        names = check_names("states", states, n_states), check_names("actions", actions, n_actions)
        terminal = declared_states(Numbering("state", names[0], n_states), terminal)
        others = reward, checked.discount, available, checked.ends, terminal
        given = check_arguments(checked.rows, *others)
        has_new_rows |= getattr(checked.rows.probability, "dtype", None) != given.reward.dtype
        with host(concrete := is_cheap_to_read(given)):
            fetched = to_host if concrete else snapshot
            given = fetched(given)
            if (stays := staying_pairs(given) if has_new_rows else None) is not None:
                given = fetched(check_arguments(given.rows.staying(stays), *others))
            given = at_rest(given, goes_by_state(reward, checked.rows))
            given = given._replace(reward=unfolded(given.reward), discount=unfolded(given.discount))
            (rows, mean_reward, discount, *masks, ends), valid = normalise(given, has_new_rows)
            if not isinstance(valid, jax.core.Tracer) and not np.all(valid):
                raise InputError(explain(given, *names))
            rows, discount, ends = checked.stored(rows, discount, ends, stays)
            by_step = {"reward": reward, "discount": checked.discount, "ends": checked.ends}
            originals = replacement.originals_of(given, **by_step)
        rows = rows if has_new_rows else transition
        arrays = rows, mean_reward, discount, *masks, ends, originals, None, given.terminal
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
        """An array that the instances share along one of these axes has the length 1 there."""
        # The constructor gives `terminal` the axes of all its arguments.
        own, whole = self.reward.shape[:-2], self.terminal.shape[:-1]
        return own if own == whole else np.broadcast_shapes(own, whole)

    def replace(self, **fields: Any) -> "MDP":
        """A copy of the model, with some of the constructor's arguments changed.

        The copy is checked again, and an invalid instance stays invalid. A reward that was given by
        next state is averaged over the new transitions. If those need a reward that the model was
        never given, you must pass `reward` too. The steps that end an episode keep their discount
        of 0. To change which steps those are, pass both `ends` and `discount`. The states that were
        declared terminal stay so, until `terminal=()` releases them.

        The new arguments may be batches, if the model has an axis for them. For one environment
        under many discounts, write `mdp[None].replace(discount=gammas)`.

        In continuous time, `reward` and `discount` are those of one jump, as the model's fields
        are, and the jumps keep their durations. To change a rate, call `from_rates` again.
        """
        if self.ends is not None and "ends" in fields and "discount" not in fields:
            raise InputError(
                "The steps that ended the episode have no discount. Give discount too."
            )
        if unknown := fields.keys() - {*_ARGUMENTS, *_NAMED}:
            raise TypeError(f"replace() got an unexpected keyword argument {min(unknown)!r}")
        new = self._rebuilt(self._without_labels(fields))
        repaid = bool(fields.keys() & {"reward", "terminal"})
        repaid |= "transition" in fields and "reward" in self._originals
        if repaid and not fields.keys() >= {"transition", "reward", "discount"}:
            new = _invalid_like(self, new)
        if self._timing is None or new.reward.shape[-2:] != self.reward.shape[-2:]:
            return new
        return timed(new, self._timing, repaid)

    def _arguments(self) -> dict[str, Any]:
        """The stored fields, by the names of the constructor's arguments."""
        stored = {name: getattr(self, name) for name in (*_ARGUMENTS, "states", "actions")}
        return stored | {"terminal": self._declared}

    def _without_labels(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The new arguments as arrays, in this model's order of states and actions."""
        if not any(has_labels(fields.get(name)) for name in _ARGUMENTS):
            return fields
        old = self._arguments()
        given = old | fields
        arguments = {name: given[name] for name in _ARGUMENTS}
        arrays, named = without_labels(arguments, *(given[name] for name in _NAMED))
        found = dict(zip(_ARGUMENTS, arrays, strict=True)) | named
        return {name: x for name, x in found.items() if name in fields or x is not old[name]}

    def _rebuilt(self, fields: dict[str, Any]) -> "MDP":
        arguments, new = self._arguments(), object.__new__(type(self))
        if "terminal" in fields:  # It changes rows, as a new transition does.
            states = Numbering("state", fields.get("states", self.states), self.n_states)
            if not fields.keys() & {"transition", "reward"} and "reward" not in self._originals:
                declared = declared_states(states, fields["terminal"])
                arguments["reward"] = replacement.reward_beside(self, declared)
            fields = {"transition": self.transition} | fields
        may_stay = any((arguments | fields)[name] is not None for name in ("terminal", "ends"))
        if "transition" in fields and may_stay:
            fields = fields | {"transition": with_room_to_stay(fields["transition"])}
        if "discount" not in fields:
            arguments["discount"] = replacement.discount_if_going_on(self)
        if "transition" in fields or "available" in fields:
            arguments |= replacement.rederived(self, fields)
        has_new_rows = bool(fields.keys() & {"transition", "available", "ends"})
        new._build(**arguments | fields, has_new_rows=has_new_rows)
        if "transition" in fields:
            # What was unknown stays so, though the constructor was given zeros for it.
            old, now = (x._originals.get("reward") for x in (self, new))
            before, after = form_of(self.transition), form_of(new.transition)
            if old is not None and not before.carries_by_slot(after) and "reward" not in fields:
                old = replacement.carry_over("reward", old, before, after)
            if old is None or now is None or old.shape != now.shape or "reward" in fields:
                return new
            return remembering(new, jnp.where(old == replacement.UNKNOWN, replacement.UNKNOWN, now))
        originals = {name: x for name, x in self._originals.items() if name not in fields}
        if "reward" in originals and "available" in fields:
            originals["reward"] = replacement.closed_where(~new.available, originals["reward"], new)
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
        """Index the batch axes, as NumPy would. `mdp[None]` adds one."""
        parts = index if isinstance(index, tuple) else (index,)
        if not self.batch_shape and any(x is not None and x is not Ellipsis for x in parts):
            raise IndexError("This is a single model, with no batch axis.")
        if form_of(self.transition).rows is None and any(x is None for x in parts):
            raise InputError("A model with an Operator has no batch axes. Use jax.vmap.")
        pick = indexer(parts, self.batch_shape)
        if is_cheap_to_read((self, [x for x in parts if isinstance(x, jax.Array)])):
            return to_device(jax.tree.map(pick, to_host(self)), like=self)
        return jax.tree.map(pick, self)

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str | None:
        """Jupyter shows a small model in full."""
        whole = not self.batch_shape and self.available.dtype == bool
        whole = whole and form_of(self.transition).rows is not None
        if not whole or self.n_states > _SHOWN_STATES or self.reward.size > 4 * _SHOWN_STATES:
            return None
        return html_table(model_rows(self), repr(self))


def _invalid_like(old: MDP, new: MDP) -> MDP:
    """A NaN reward is all that marks an instance whose other arrays had bad values."""
    if is_cheap_to_read(old.reward) and not np.isnan(np.asarray(old.reward)).any():
        return new
    was_invalid = jnp.isnan(old.reward).any((-2, -1), keepdims=True)
    reward = new.reward + jnp.where(was_invalid, jnp.nan, 0).astype(new.reward.dtype)
    return unchecked(new, reward=reward, _originals=new._originals)


def unchecked(mdp: MDP, **arrays: Any) -> MDP:
    """`mdp` with arrays that are already in stored form swapped in."""
    originals = {name: x for name, x in mdp._originals.items() if name not in arrays}
    arrays = {"_originals": originals} | arrays
    swapped = (arrays.get(name, getattr(mdp, name)) for name in _CHILDREN)
    return MDP.tree_unflatten((mdp.states, mdp.actions), swapped)


def assembled(**arrays: Any) -> MDP:
    """A model with no names, from arrays that are in stored form and need no check."""
    return MDP.tree_unflatten((None, None), map(({"_originals": {}} | arrays).get, _CHILDREN))


def renamed(mdp: MDP, states: Any, actions: Any) -> MDP:
    return MDP.tree_unflatten((states, actions), (getattr(mdp, name) for name in _CHILDREN))


def require_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        is_list = isinstance(mdp, list | tuple) and any(isinstance(x, MDP) for x in mdp)
        advice = " To make one batch of several models, call stack(models)." * is_list
        raise InputError(f"The model must be an MDP, not {type(mdp).__name__}.{advice}")


def remembering(mdp: MDP, reward: Any) -> MDP:
    """`mdp`, whose reward is the mean of this one by next state, where that is not `UNKNOWN`."""
    reward = jax.device_put(snapshot(cast(reward, mdp.reward.dtype)))
    return unchecked(mdp, _originals=mdp._originals | {"reward": reward})


def timed(mdp: MDP, timing: Timing, repaid: bool = False) -> MDP:
    """`mdp` in continuous time. If `repaid`, its reward takes the place of the one in `timing`."""
    arrays = timing, mdp.reward
    with host(concrete := is_cheap_to_read(arrays)):
        timing, reward = to_host(arrays) if concrete else arrays
        pairs = form_of(mdp.transition).checked_shape()[:-1]
        timing = Timing(*(x.astype(reward.dtype) + xp.zeros(pairs, reward.dtype) for x in timing))
        timing = timing.paying(reward) if repaid else timing
    batch = np.broadcast_shapes(mdp.batch_shape, *(x.shape[:-2] for x in timing))
    mdp = unchecked(mdp, terminal=broadcast(mdp.terminal, (*batch, mdp.n_states)))
    return unchecked(mdp, _timing=to_device(timing, like=mdp) if concrete else timing)
