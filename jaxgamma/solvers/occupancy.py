"""The discounted number of times that a policy takes each action."""

from typing import Any

from jaxtyping import Array, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import linear_solve
from jaxgamma.model.batches import run
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    follow_for_ever,
    probabilities,
)
from jaxgamma.runtime.backend import stop_gradient, xp
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.solvers.arguments import check_start, masked_start
from jaxgamma.solvers.discounted.evaluation import chain_utility


def occupancy(mdp: MDP, policy: Any = None, start: Any = None) -> Float[Array, "... S A"]:
    """The discounted number of times that each action is taken in each state, from `start`.

    `(occupancy * mdp.reward).sum()` is the utility of the start, and the same sum with a cost for
    each step gives the total of that cost. A terminal state is visited once. The whole result is
    NaN if the start has no utility.

    In continuous time, the result counts jumps, as `mdp.reward` is the reward of a jump. For the
    total of a cost that is a rate, pass that cost to `successor` as a feature.

    Args:
        mdp: The model.
        policy: As for `evaluate`.
        start: As for `distribution`.

    >>> print(jg.occupancy(jg.examples.cliff(), "down", "high").round(2))
    [[8.1 0. ]
     [0.  0.9]
     [0.  1. ]]
    """
    if start is None:
        raise InputError("occupancy needs a start. For a chain, write occupancy(chain, start=...).")
    return run(occupancy_of, mdp, check_policy(mdp, policy), check_start(mdp, start))


def occupancy_of(mdp: MDP, policy: Policy, start: Array) -> Array:
    """Of one instance."""
    chain, (begin, sound) = follow_for_ever(mdp, policy), masked_start(start)
    ones = xp.ones_like(chain.reward)
    undefined = chain_utility(stop_gradient(chain._replace(reward=ones)))[1]
    visits = linear_solve(chain.matrix.without(undefined), begin, transposed=True)
    failed = ~sound | (undefined & (begin > 0)).any() | ~xp.isfinite(visits).all()
    taken = xp.where(failed, 0, visits)[:, None] * probabilities(mdp, policy)
    return nan_where(failed, taken, (mdp, policy, start))
