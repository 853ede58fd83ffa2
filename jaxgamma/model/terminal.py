"""Gives the states that were declared terminal the form that the solvers know.

In that form, every action returns to the state, with a reward of 0 and a discount of 1. A step that
ends the episode and has an empty row returns to its state too.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool

from jaxgamma.model.arrays import is_scipy_sparse, view_as_array
from jaxgamma.model.labels import Numbering, state_mask
from jaxgamma.model.transitions.form import Listed
from jaxgamma.model.transitions.ragged import Ragged
from jaxgamma.model.validation import Arguments
from jaxgamma.runtime.backend import certainly, xp


def declared_states(states: Numbering, terminal: Any) -> Any:
    """The argument `terminal` as booleans `[...,S]`, or None if it lists no state."""
    if terminal is None or (isinstance(terminal, list | tuple | set) and not terminal):
        return None
    return state_mask(states, terminal, "terminal")


def with_room_to_stay(transition: Any) -> Any:
    """An empty row of a SciPy matrix has no entry that could hold a return, so it gets one."""
    if not is_scipy_sparse(transition):
        return transition
    return Ragged.from_scipy(transition).with_an_entry_in_each_row()


def staying_pairs(given: Arguments) -> Bool[Array, "... S A"] | None:
    """The rows that must return to their states, or None if there are surely none."""
    rows, masks = given.rows, []
    if given.terminal is not None:
        pairs = given.terminal.shape + given.available.shape[-1:]
        masks.append(xp.broadcast_to(given.terminal[..., None], pairs))
    if given.ends is not None:
        goes_on = given.ends != 1
        goes_on = goes_on[..., 0] if goes_on.shape[-1] == 1 else rows.any(goes_on)
        is_empty = ~goes_on & ~rows.any(rows.probability != 0)
        masks += [] if certainly(lambda: not is_empty.any()) else [is_empty]
    return masks[0] | masks[-1] if masks else None


def goes_by_state(reward: Any, rows: Listed) -> bool:
    """Whether a user's reward has an entry of its own for each state, and none by next state.

    Such an entry in a terminal state might be meant as a final payment, so it is not skipped.
    """
    *batch, n_states, _, width = rows.checked_shape()
    shape = view_as_array("reward", reward).shape[len(batch) :]
    return shape[:1] == (n_states,) and shape[2:] != (width,)


def at_rest(given: Arguments, by_state: bool, discount: float = 1.0) -> Arguments:
    """With the reward, the discount and the ends of a terminal state, which keeps some action.

    If the reward goes `by_state`, what it pays in a terminal state is left for the checks to find.
    """
    if given.terminal is None:
        return given
    rows, stops = given.rows, given.terminal[..., None]

    def overwritten(x: Any, value: Any) -> Array:
        return xp.where(stops[..., None] if x.shape[-1] == 1 else rows.spread(stops), value, x)

    is_closed = given.reward == -xp.inf
    is_paid = ~is_closed[..., 0] if is_closed.shape[-1] == 1 else rows.any(~is_closed)
    is_open = given.available & is_paid
    actions = xp.broadcast_to(np.arange(is_open.shape[-1]), given.available.shape)
    is_first = actions == given.available.argmax(-1, keepdims=True)
    kept = xp.where(is_open.any(-1, keepdims=True), is_open, is_first)
    payment = xp.where(given.reward > -xp.inf, given.reward, 0) if by_state else 0
    return given._replace(
        reward=overwritten(given.reward, payment),
        discount=overwritten(given.discount, discount),
        available=xp.where(stops, kept, given.available),
        ends=None if given.ends is None else overwritten(given.ends, 0),
    )
