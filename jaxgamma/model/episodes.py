"""Follows a process past the end of an episode, after which it stays where it is, unpaid.

The state that an ending step enters may be an ordinary one at other times. So the solvers that
follow a process work on a model in which each state s has an absorbing copy, S + s, and in which an
ending step leads to the copy. A model with no `ends` needs no copies.
"""

from typing import Any

import jax
from jaxtyping import Array, Float

from jaxgamma.model.dynamics import is_valid, require_rows, with_rows
from jaxgamma.model.mdp import MDP, assembled
from jaxgamma.model.timing import Timing
from jaxgamma.runtime.backend import xp


def count_with_copies(mdp: MDP) -> int:
    """The number of states of `with_copies(mdp)`."""
    return mdp.n_states * (1 if mdp.ends is None else 2)


def with_copies(mdp: MDP) -> MDP:
    """One instance with the copies, and with Γ = 1. An invalid instance stays invalid."""
    if mdp.ends is None:
        return mdp
    mdp = with_rows(mdp)
    rows, ends = require_rows(mdp, "ends"), xp.asarray(mdp.ends)
    reward = extended(mdp, xp.where(is_valid(mdp), mdp.reward, xp.nan), 0)
    of_a_copy: Any = Timing._make([1, 1, 0, 0, 0])
    return assembled(
        transition=rows.with_copies(rows.spread(ends) if ends.ndim == 2 else ends),
        reward=reward,
        discount=xp.ones_like(reward),
        available=extended(mdp, mdp.available, True),
        terminal=xp.zeros_like(reward[:, 0], bool),
        _timing=mdp._timing and jax.tree.map(lambda *x: extended(mdp, *x), mdp._timing, of_a_copy),
    )


def extended(mdp: MDP, by_state: Array, fill: Any) -> Array:
    """An array by state, followed by `fill` for each of the model's copies."""
    if mdp.ends is None:
        return by_state
    return xp.concatenate([by_state, xp.full_like(by_state, fill)])


def extended_policy(mdp: MDP, policy: Array) -> Array:
    """In a copy, it takes the first action."""
    if mdp.ends is None:
        return policy
    first = (xp.arange(mdp.n_actions) == 0).astype(policy.dtype) if policy.ndim == 2 else 0
    return extended(mdp, policy, first)


def merged(mdp: MDP, shares: Float[Array, "*T copies"]) -> Float[Array, "*T S"]:
    """Probabilities, with that of each copy added to that of its state."""
    if mdp.ends is None:
        return shares
    return shares[..., : mdp.n_states] + shares[..., mdp.n_states :]
