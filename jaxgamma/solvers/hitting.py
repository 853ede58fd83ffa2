"""Whether and when a process reaches a set of states."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.model.batches import Batched, joint_batch_shape, run
from jaxgamma.model.dynamics import is_valid
from jaxgamma.model.episodes import extended, extended_policy, with_copies
from jaxgamma.model.labels import state_mask
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.naming import states_of
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    follow,
    follow_for_ever,
    probabilities,
    without_discount,
)
from jaxgamma.runtime.backend import stop_gradient, xp
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import known_value
from jaxgamma.solvers.arguments import check_duration, masked_duration
from jaxgamma.solvers.communication import is_recurrent
from jaxgamma.solvers.discounted.evaluation import chain_utility, reaching


class Hitting(NamedTuple):
    """The result of `hitting`, from each state.

    >>> print(jg.hitting(jg.examples.slippery_cliff(), "stay", "middle").time)
    [inf  0.  2.]
    """

    probability: Float[Array, "... S"]
    """The probability of reaching `target` before `avoid`."""
    time: Float[Array, "... S"]
    """The expected time until either is reached. It is inf if that may never happen."""


def hitting(mdp: MDP, policy: Any, target: Any, *, avoid: Any = None) -> Hitting:
    """The probability of reaching some states, and the expected time that it takes.

    Rewards and discounts play no part. The time counts steps or, for a model from `from_rates`,
    real time. Both results keep their digits for rare events. They are NaN where the process can
    first reach a state in which the policy takes an unavailable action.

    Args:
        mdp: The model.
        policy: As for `evaluate`. Pass None if there is one action.
        target: A state or a list of states, by name or by number; or booleans `[...,S]`.
        avoid: States, in the same form, at which the process stops without success.

    >>> walk = 0.6 * np.eye(5, k=1) + 0.4 * np.eye(5, k=-1) + np.diag([0.4, 0, 0, 0, 0.6])
    >>> print(jg.hitting(jg.markov_chain(walk), None, 4, avoid=0).probability.round(4))
    [0.     0.4154 0.6923 0.8769 1.    ]
    """
    policy = check_policy(mdp, policy)
    avoid = [] if avoid is None else avoid
    sets = _check_set(mdp, target, "target"), _check_set(mdp, avoid, "avoid")
    joint_batch_shape(*sets)
    first, second = (known_value(x.value) for x in sets)
    if first is not None and second is not None:
        for *_, state in np.argwhere(np.logical_and(first, second))[:1]:
            raise InputError(
                f"The state {states_of(mdp).names[state]!r} is in both target and avoid."
            )
    return run(_hitting, mdp, policy, *sets, check_duration(mdp, None))


def _check_set(mdp: MDP, states: Any, name: str) -> Batched:
    return Batched.of(state_mask(states_of(mdp), states, name), 1, name)


def _hitting(mdp: MDP, policy: Policy, target: Array, avoid: Array, duration: Array) -> Hitting:
    """Both are utilities with Γ = 1, once the states from which the sum is endless are cut off."""
    inputs, size, (duration, timed) = (mdp, policy), mdp.n_states, masked_duration(mdp, duration)
    is_sound = is_valid(mdp) & timed & ~(target & avoid).any()
    policy, duration = extended_policy(mdp, policy), extended(mdp, duration, 1)
    target, stops = (xp.tile(x, 1 if mdp.ends is None else 2) for x in (target, target | avoid))
    mdp = without_discount(with_copies(mdp))
    stopping = unchecked(mdp, terminal=stops)
    chain = follow(stopping, policy)
    lost = reaching(chain, chain.impossible & ~stops) | ~is_sound
    never_stops = ~reaching(chain, stops)
    endless = reaching(chain, never_stops)
    paid = target.astype(duration.dtype)
    probability, no_probability = _total(stopping, policy, paid, ~reaching(chain, target))
    params = stopping, policy, paid, never_stops
    probability = with_derivatives_of(_probability, params, xp.minimum(probability, 1))
    stay = (probabilities(mdp, policy) * duration).sum(1)
    time, no_time = _total(stopping, policy, xp.where(stops | endless, 0, stay), endless)
    return Hitting(
        nan_where((lost | no_probability)[:size], probability[:size], inputs),
        nan_where((lost | no_time)[:size], xp.where(endless, xp.inf, time)[:size], inputs),
    )


def _total(mdp: MDP, policy: Policy, paid: Array, cut: Array) -> tuple[Array, Array]:
    """The sum of what is paid, up to a terminal state or one that is `cut`; and where it fails."""
    moves = follow_for_ever(unchecked(mdp, terminal=mdp.terminal | cut), policy)
    return chain_utility(moves._replace(reward=paid, impossible=xp.zeros_like(cut)))


def _probability(params: tuple[MDP, Policy, Array, Array]) -> Array:
    """The same probability, with the right derivative where it is 0.

    A state that cannot reach the target may do so after a small change, so only the closed classes
    are cut off here. They are among the states that never stop.
    """
    mdp, policy, paid, never_stops = params
    recurrent = is_recurrent(*stop_gradient((mdp, policy)))
    return _total(mdp, policy, paid, never_stops & recurrent)[0]
