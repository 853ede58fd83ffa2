"""What `MDP.replace` needs, so that nothing derived from the old arguments survives the new."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import view_as_array
from jaxgamma.model.labels import Names, labels
from jaxgamma.model.transitions import form_of
from jaxgamma.model.transitions.form import Form, Listed, Listing
from jaxgamma.model.validation import Arguments
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.placement import is_cheap_to_read, to_host

UNKNOWN = np.inf
"""The reward of a step that the model was never told of. The constructor accepts no such reward."""


@dataclasses.dataclass(frozen=True, match_args=False)
class Model(Protocol):
    """What the files that `mdp.py` imports may read of an `MDP`."""

    transition: Any
    reward: Array
    discount: Array
    available: Array
    terminal: Array
    ends: Array | None
    states: Names
    actions: Names
    _declared: Array | None
    _originals: dict[str, Array]


def originals_of(given: Arguments, **arguments: Any) -> dict[str, Array]:
    """The arguments by next state that the stored fields cannot give back.

    A reward is stored as its mean. With `Successors`, a vector over tomorrow's states is stored as
    its entries at the listed ones.
    """
    *batch, n_states, _ = given.rows.checked_shape()[:-1]
    originals = {}
    if given.reward.shape[-1] > 1:
        originals["reward"] = xp.where(given.rows.spread(given.available), given.reward, -xp.inf)
    for name, x in arguments.items():
        shape = () if x is None else view_as_array(name, x).shape[len(batch) :]
        if not given.rows.complete and n_states > 1 and shape == (1, 1, n_states):
            zeros = xp.zeros((*batch, *shape), given.reward.dtype)
            originals[name] = xp.array(x, zeros.dtype) + zeros
    return originals


def closed_where(unavailable: Array, reward: Array, mdp: Model) -> Array:
    """A reward by next state, with a −inf that keeps those actions closed later on."""
    rows = form_of(mdp.transition).rows
    assert rows is not None
    if reward.shape[-3:] != rows.probability.shape[-3:]:  # It goes by tomorrow's state alone.
        return reward
    return jnp.where(rows.spread(unavailable), -jnp.inf, reward)


def discount_if_going_on(mdp: Model, as_given: bool = True) -> Array:
    """The constructor's `discount`, before `ends` took its share. It is 0 for a certain end.

    Unless `as_given`, it has the shape of the stored one.
    """
    if mdp.ends is None:
        return mdp.discount
    if as_given and "discount" in mdp._originals:
        return mdp._originals["discount"]
    ends, rows = mdp.ends, form_of(mdp.transition).rows
    ends = rows.spread(ends) if rows and ends.ndim < mdp.discount.ndim else ends
    arrays = mdp.discount, ends
    with host(concrete := is_cheap_to_read(arrays)):
        discount, ends = to_host(arrays) if concrete else arrays
        return discount / xp.where(ends < 1, 1 - ends, 1)


def reward_beside(mdp: Model, terminal: Any) -> Array:
    """The model's reward, which skips new terminal states if it is one number for all steps."""
    if terminal is None or terminal.ndim not in (1, mdp.terminal.ndim):
        return mdp.reward  # The constructor names the shapes.
    arrays = mdp.reward, mdp.available, mdp.terminal, terminal
    with host(concrete := is_cheap_to_read(arrays)):
        reward, available, old, new = to_host(arrays) if concrete else arrays
        paid = available & ~old[..., None]
        low, high = (xp.where(paid, s * reward, xp.inf).min((-2, -1))[..., None] for s in (1, -1))
        new = new.reshape((1,) * (old.ndim - new.ndim) + new.shape)
        return xp.where((new & (low == -high))[..., None], 0, reward)


def rederived(mdp: Model, fields: dict[str, Any]) -> dict[str, Any]:
    """The kept arguments that must be derived anew, given a new `transition` or `available`."""
    form, kept = form_of(fields.get("transition", mdp.transition)), {}
    if "transition" in fields:
        stored: dict[str, Any] = {"discount": discount_if_going_on(mdp), "ends": mdp.ends}
        by_outcome = {name: x for name, x in stored.items() if np.ndim(x) > mdp.reward.ndim}
        for name, x in (by_outcome | mdp._originals).items():
            if name not in fields:
                kept[name] = carry_over(name, x, form_of(mdp.transition), form)
    if "reward" in fields:
        return kept
    if "reward" not in kept:
        if "available" not in fields:
            return kept
        unknown, mask = ~mdp.available, fields["available"]
        mask = True if mask is None else _like(view_as_array("available", mask), unknown)
        opened = unknown & mask
        opened &= ~_declared_after(mdp, fields)[..., None]
        _refuse(mdp, opened, "was unavailable, so it has no reward")
        return kept | {"reward": jnp.where(opened, UNKNOWN, mdp.reward)}
    reward, rows = kept["reward"], form.rows
    if rows is not None and rows.checked_shape()[-3:-1] == mdp.reward.shape[-2:]:
        used = view_as_array("transition", rows.probability) > 0
        if reward.shape[-3:] == used.shape[-3:]:
            taken = mdp.available & ~_declared_after(mdp, fields)[..., None]
            unknown = (reward == UNKNOWN) & rows.spread(taken) & used
            _refuse(mdp, rows.any(unknown), "now has a next state whose reward was never given")
            kept["reward"] = jnp.where((reward == UNKNOWN) & ~unknown, 0, reward)
            # A reward of −inf forbids an action only while it can be met.
            kept["available"] = mdp.available | (rows.any(jnp.isfinite(reward)) & rows.any(used))
    return kept


def _declared_after(mdp: Model, fields: dict[str, Any]) -> Array:
    """The states that stay terminal, and so need no reward."""
    is_kept = mdp._declared is not None and "terminal" not in fields
    return mdp._declared if is_kept else np.zeros((1,) * mdp.terminal.ndim, bool)  # type: ignore[return-value]


def _like(mask: Any, other: Array) -> Array:
    try:
        return jnp.broadcast_arrays(mask, other)[0] != 0
    except ValueError:
        return jnp.zeros_like(other)  # The constructor names the shapes.


def carry_over(name: str, x: Array, old: Form, new: Form) -> Array:
    """An argument by next state, for the new transitions."""
    tomorrow = x.shape[-3:] == (1, 1, old.checked_shape()[-3]) and x.shape[-1] > 1
    if tomorrow or old.carries_by_slot(new):
        return x
    if old.rows is not None and new.rows is not None:
        if not _are_alike(old.checked_shape(), new.checked_shape()):
            return x  # The constructor names the shapes.
        rows = new.rows.broadcast_to(new.checked_shape()[:-3], x.dtype)
        if old.rows.complete:
            return rows.gather(x)
        if x.ndim == 3 and is_cheap_to_read((old.rows, rows, x)):
            with host():
                return _by_step(name, *to_host((x, old.rows, rows)))
    raise InputError(
        f"{name} was given by next state, and does not carry over to this form of transition. "
        f"Give {name} too."
    )


def _are_alike(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether two transitions have the same states and actions, and batch axes that broadcast."""
    fits = (n == m or 1 in (n, m) for n, m in zip(old[:-3], new[:-3], strict=True))
    return len(old) == len(new) and old[-3:-1] == new[-3:-1] and all(fits)


def _by_step(name: str, x: Any, old: Listed, new: Listed) -> Any:
    """Each step gets what the same step had. A reward that no step had is `UNKNOWN`."""

    def numbered(steps: Listing) -> np.ndarray:
        return np.ravel_multi_index(steps[:3], (*shape, shape[0]))

    shape, before, after = old.checked_shape()[:2], old.listing(), new.listing()
    known, step = np.unique(numbered(before), return_inverse=True)
    weights = before.pick(old.probability)
    mean = np.bincount(step, weights * before.pick(x)) / np.bincount(step, weights)
    place = np.searchsorted(known, numbered(after)).clip(max=len(known) - 1)
    missing = known[place] != numbered(after)
    if missing.any() and name != "reward":
        state, action, following = (column[missing.argmax()] for column in after[:3])
        raise InputError(
            f"Action {action} in state {state} now leads to state {following}, "
            f"for which {name} was never given. Give {name} too."
        )
    found = np.full(new.probability.shape, UNKNOWN if name == "reward" else 0, x.dtype)
    found[after.places] = np.where(missing, UNKNOWN, mean[place])
    return found


def _refuse(mdp: Model, pairs: Array, cause: str) -> None:
    """Under `jit` nothing can be raised, and the reward `UNKNOWN` makes the instance invalid."""
    if not isinstance(pairs, jax.core.Tracer) and pairs.any():
        *_, s, a = np.argwhere(pairs)[0]
        state = labels(mdp.states, pairs.shape[-2])[s]
        action = labels(mdp.actions, pairs.shape[-1])[a]
        raise InputError(f"Action {action} in state {state} {cause}. Give reward too.")
