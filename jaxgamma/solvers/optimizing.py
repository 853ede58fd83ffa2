"""The optimizing MDP (Theorem 6), and how its values differ from utilities (Theorem 7)."""

import operator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxgamma.errors import InputError
from jaxgamma.model.batches import Batched, run
from jaxgamma.model.dynamics import undiscounted, with_constant_discount
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import Chain, Policy, check_policy, follow_for_ever
from jaxgamma.model.solutions import in_order_of
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import scan
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.solvers.arguments import check_number
from jaxgamma.solvers.discounted.evaluation import chain_utility
from jaxgamma.solvers.discounted.solve import optimal_utility, optimum
from jaxgamma.solvers.results import Solution, Status


class Gap(NamedTuple):
    """The result of `value_gap`: a policy's utility, and its value in the optimizing MDP.

    >>> print(jg.value_gap(jg.examples.cliff(), [0, 0, 0], 0.9).regret.round(1)[1:])
    [100. 100.]
    """

    utility: Float[Array, "... S"]
    """u, the utility of the policy in the model."""
    value: Float[Array, "... S"]
    """v, the value of the policy in the optimizing MDP."""
    regret: Float[Array, "... S"]
    """d = v* − v, where v* is the optimal value of the optimizing MDP."""
    predicted_utility: Float[Array, "... S"]
    """u* − S (I − γP) d, which equals u by Theorem 7."""


def optimizing_mdp(mdp: MDP, gamma: Any, *, solution: Solution | None = None) -> MDP:
    """The ordinary MDP whose optimal values and Q-values are this model's optimal utilities.

    This is the optimizing MDP of Theorem 6. It has the same transitions, the constant discount γ,
    and the reward Q* − γ·T·u*. If `solve` finds no optimum, or if γ is outside [0, 1), its rewards
    are NaN, and the solvers call it `INVALID`.

    Every step of the result has the discount γ, so none ends an episode. For a model in continuous
    time, the result is an ordinary model whose steps are the jumps.

    Args:
        mdp: The model.
        gamma: The constant discount γ, as one number or as a batch of them.
        solution: The result of `solve(mdp)`, if you already have it.

    >>> ordinary = jg.optimizing_mdp(jg.examples.cliff(), 0.9)
    >>> print(jg.evaluate(ordinary, [0, 0, 0]).round(1))  # The utilities are 100, 0 and 50.
    [100. -20. -30.]
    """
    gamma, checked = _check_gamma(mdp, gamma), _check_solution(mdp, solution)
    (reward, discount, terminal), _ = run(_new_fields, mdp, gamma, checked, **_OPTIONS)
    if new_axes := reward.ndim - mdp.reward.ndim:
        mdp = mdp[(None,) * new_axes]
    fields = {"reward": reward, "discount": discount, "terminal": terminal}
    return unchecked(mdp, **fields, ends=None, _timing=None, _declared=None)


def _check_solution(mdp: MDP, solution: Solution | None) -> Batched | None:
    if solution is None:
        return None
    solution = Solution(*in_order_of(mdp, solution, "solution"))
    if solution.q.shape != (shape := (*mdp.batch_shape, mdp.n_states, mdp.n_actions)):
        raise InputError(f"solution is of a model of shape {solution.q.shape}, not {shape}.")
    return Batched(solution, mdp.batch_shape, "solution")


def _check_gamma(mdp: MDP, gamma: Any) -> Batched:
    if isinstance(gamma, int | float | np.number) and not 0 <= gamma < 1:
        raise InputError(f"gamma must be at least 0 and below 1, not {gamma}.")
    return check_number(mdp, gamma, "gamma")


# Each function of one instance returns its result, and whether the solver needs a second look.
_OPTIONS = {"is_unsettled": operator.itemgetter(1), "shares": True}


def _new_fields(mdp: MDP, gamma: Array, solution: Solution | None) -> tuple[Any, Array]:
    """The others are the model's own, and need no copy."""
    ordinary, _, is_unsettled = _ordinary(mdp, gamma, solution)
    return (ordinary.reward, ordinary.discount, ordinary.terminal), is_unsettled


def _ordinary(mdp: MDP, gamma: Array, solution: Solution | None) -> tuple[MDP, Array, Array]:
    best = optimum(mdp) if solution is None else solution
    is_unsettled = (best.status == Status.NOT_CONVERGED) & (solution is None)
    utility = xp.where(best.status == Status.OK, best.utility, 0)
    ok = (best.status == Status.OK) & (gamma >= 0) & (gamma < 1)
    inputs, gamma = (mdp, gamma), xp.where(xp.isfinite(gamma), gamma, 0)
    reward = xp.where(mdp.available, best.q - gamma * undiscounted(mdp).apply(utility), 0)
    ordinary = with_constant_discount(mdp, gamma)
    return unchecked(ordinary, reward=nan_where(~ok, reward, inputs)), utility, is_unsettled


def value_gap(mdp: MDP, policy: Any, gamma: Any, *, solution: Solution | None = None) -> Gap:
    """Both sides of Theorem 7, which relates a policy's utility to its value in the optimizing MDP.

    The theorem says that u = u* − S (I − γP) (v* − v), where S is the policy's successor matrix and
    P is its transition matrix. This form also holds for stochastic policies. To find v*, the
    optimizing MDP is solved afresh.

    The arguments are those of `evaluate` and `optimizing_mdp`. Each field of the result is
    `[...,S]`. It is NaN where the policy has no utility, or if the model has no optimum.

    >>> gap = jg.value_gap(jg.examples.slippery_cliff(), [0, 1, 1], 0.9)
    >>> print(gap.utility.round(1), gap.predicted_utility.round(1))
    [100.  80.  70.] [100.  80.  70.]
    """
    arguments = _check_gamma(mdp, gamma), _check_solution(mdp, solution), check_policy(mdp, policy)
    return run(_value_gap, mdp, *arguments, **_OPTIONS)[0]


def _value_gap(
    mdp: MDP, gamma: Array, solution: Solution | None, policy: Policy
) -> tuple[Gap, Array]:
    ordinary, best_utility, is_unsettled = _ordinary(mdp, gamma, solution)
    chain, plain = follow_for_ever(mdp, policy), follow_for_ever(ordinary, policy)
    value, no_value = chain_utility(plain)
    best, no_best = optimal_utility(ordinary)
    regret, no_regret = best - value, no_value | no_best

    def summed(_: None, terms: tuple[Array, Array]) -> tuple[None, tuple[Array, Array]]:
        return None, chain_utility(Chain(chain.matrix, *terms))

    # Both sums are of one matrix. In a loop, its kernel is compiled once.
    rewards = xp.stack([chain.reward, regret - plain.matrix.apply(regret)])
    impossible = xp.stack([chain.impossible, chain.impossible | no_regret])
    (utility, loss), (no_utility, no_loss) = scan(summed, None, (rewards, impossible))[1]
    found = utility, value, regret, best_utility - loss
    undefined = no_utility, no_value, no_regret, no_loss
    inputs = mdp, gamma, policy
    fields = (nan_where(no, x, inputs) for x, no in zip(found, undefined, strict=True))
    return Gap(*fields), is_unsettled
