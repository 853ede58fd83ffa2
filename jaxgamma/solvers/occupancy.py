"""The discounted number of times that a policy takes each action."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import linear_solve
from jaxgamma.model.arrays import require_count
from jaxgamma.model.batches import run
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import Policy, check_policy, follow, follow_for_ever, probabilities
from jaxgamma.runtime.backend import on_host, stop_gradient, xp
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.solvers.arguments import check_start, masked_start
from jaxgamma.solvers.discounted.evaluation import chain_utility
from jaxgamma.solvers.timeline import Recursion, first_model, unfold


def occupancy(
    mdp: Any, policy: Any = None, start: Any = None, *, steps: int | None = None
) -> Float[Array, "... S A"]:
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
        steps: If given, only so many steps are summed. The model and the policy are then as for
            `evaluate_finite`, so the policy may be a solution of `solve_finite`.

    >>> print(jg.occupancy(jg.examples.cliff(), "down", "high").round(2))
    [[8.1 0. ]
     [0.  0.9]
     [0.  1. ]]
    """
    if start is None:
        raise InputError("occupancy needs a start. For a chain, write occupancy(chain, start=...).")
    if steps is not None:
        steps, first = require_count("steps", steps, 0), first_model(mdp)
        return unfold(_VISITS, mdp, first, policy, steps, check_start(first, start))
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


class _Visits(NamedTuple):
    here: Float[Array, " S"]
    """The discounted probability of each state at this step."""
    total: Float[Array, "S A"]
    lost: Bool[Array, ""]


def _at_the_start(mdp: MDP, given: tuple[Array], steps: int) -> _Visits:
    begin, sound = masked_start(given[0] + xp.zeros_like(mdp.terminal, mdp.reward.dtype))
    return _Visits(begin, xp.zeros_like(mdp.reward), ~sound)


def _visiting(mdp: MDP, policy: Policy, _: Any) -> Callable[[_Visits], tuple[_Visits, Any]]:
    (matrix, _, impossible), weights = follow(mdp, policy), probabilities(mdp, policy)
    onward = (matrix.for_solving() if on_host() else matrix).transpose()

    def step(now: _Visits) -> tuple[_Visits, Any]:
        lost = now.lost | (impossible & (now.here > 0)).any()
        total = now.total + now.here[:, None] * weights
        return _Visits(onward.apply(now.here).astype(total.dtype), total, lost), lost

    return step


def _total(last: _Visits, by_step: Any, _: Any, inputs: Any) -> Array:
    return nan_where(last.lost | ~xp.isfinite(last.total).all(), last.total, inputs)


_VISITS = Recursion(_at_the_start, _visiting, _total, lambda mdp: 1)
