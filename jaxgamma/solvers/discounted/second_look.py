"""The questions that lie below the rounding of the utility. In NumPy, on the host.

A compiled kernel only notices them. Each is settled here by solving one more problem on the same
matrix.
"""

from typing import Any

import numpy as np

from jaxgamma.linalg.lanes import choose, first_true, one_hot
from jaxgamma.runtime.backend import xp
from jaxgamma.solvers.discounted import ties
from jaxgamma.solvers.discounted.bounds import loosest, needs, proved
from jaxgamma.solvers.discounted.iteration import Outcome, iterate
from jaxgamma.solvers.discounted.problem import STOP, Problem, Start, step_limit
from jaxgamma.solvers.results import Status


def optimise_closely(problem: Problem, start: Start, max_steps: Any, may_loop: Any) -> ties.Best:
    """`optimise`, and a search for a gaining loop. `may_loop` is whether any Γ reaches 1."""
    optimum = ties.optimise(problem, start, max_steps)
    if may_loop and (loop := _gaining_loop(problem, optimum)):
        return optimum._replace(found=loop, has_rival=xp.bool(False))
    return optimum


def _gaining_loop(problem: Problem, optimum: ties.Best) -> Outcome | None:
    """Finds a loop that gains less than the rounding of a large reward elsewhere.

    The actions with large rewards are made to end the process, unpaid, and the rest is solved
    again. That is repeated with ever smaller rewards. A loop that gains then gains in the model
    too, provided that its spectral radius is 1. This holds among the actions whose Γ is at most 1,
    and among tied actions whose reward is negligible, so those two sets are searched in turn.
    """
    found, tied = optimum.found, ties.closely_tied(problem, optimum)
    if not ties.has_rival(found, tied):
        return None
    reward, size, amount = problem.reward, found.series.size, np.abs(problem.reward)
    is_small = amount < ties.SMALLER * size.max()
    not_growing = (problem.rows_sum_to() <= 1 + problem.rounding) & is_small
    negligible = tied & (amount <= np.finfo(size.dtype).eps ** 0.5 * size[:, None])
    for kept in not_growing, negligible:
        while (kept & (reward > 0)).any():
            posed = problem.paying(xp.where(kept, reward, 0))
            posed = posed._replace(matrix=problem.matrix.scale(kept.astype(reward.dtype)))
            new = iterate(posed, Start(found.policy), step_limit(len(size)))
            if new.status == Status.UNBOUNDED:
                return new._replace(policy=xp.where(choose(kept, new.policy), new.policy, STOP))
            kept = kept & (amount < ties.SMALLER * amount[kept].max())
    return None


def attaining(policy: Any, problem: Problem, optimum: ties.Best) -> Any:
    """A tied `policy`, if it attains the optimum.

    It may form a loop that never ends, so it is evaluated. The states in which it fails then head
    for the others. If that fails too, the optimum's own policy is returned.
    """
    utility, _, spread, *_ = optimum.found.series
    for _ in range(2):
        if (policy == optimum.found.policy).all():
            break
        tried = problem.matrix.under(policy).series(choose(problem.reward, policy))
        least = utility - 2 * ties.TIE * np.finfo(utility.dtype).eps * spread
        if (attains := ~tried.failed & (tried.total >= least)).all():
            return policy
        ends = ties.ending(problem, optimum)
        step = problem.matrix.first_step_toward(optimum.tied, attains | ends.any(1), utility.dtype)
        step = xp.where(step < 0, optimum.found.policy, step)
        policy = np.where(attains, policy, np.where(ends.any(1), first_true(ends), step))
    return optimum.found.policy


def closest_bound(problem: Problem, optimum: ties.Best, policy: Any) -> Any:
    """As `error_bound`. If the first direction fails, the best one is itself an optimal utility."""
    need, spread = needs(problem, optimum, policy), optimum.found.series.spread
    bound = proved(problem, need, spread, problem.matrix.apply(spread))
    if bound <= loosest(problem, optimum):
        return bound
    room = problem.rounding * (optimum.terms + optimum.found.series.size[:, None])
    start = Start(optimum.found.policy)
    worst = iterate(problem.paying(need + room), start, step_limit(len(need)))
    if worst.status != Status.OK:
        return bound
    # The second term is room for the rounding of the width itself, where û is exactly 0.
    width = worst.series.total + 4 * problem.rounding * worst.series.spread
    return min(bound, proved(problem, need, width, problem.matrix.apply(width)))


def find_divergence(problem: Problem, start: Start, may_loop: Any) -> Any:
    """The actions of a loop that gains without bound, or else of the states that none rescues."""
    found = optimise_closely(problem, start, step_limit(len(problem.reward)), may_loop).found
    matrix = problem.matrix.take(found.policy)
    dtype, loop = problem.reward.dtype, found.series.failed
    backward = matrix.transpose()
    # States that merely lead to the loop fall away, since nothing in it leads to them.
    while ((fed := loop & backward.leads_to(loop, dtype)) != loop).any():
        loop = fed
    if loop.any():
        return loop[:, None] & one_hot(found.policy, problem.reward.shape[1])
    return matrix.reaching(found.policy == STOP, dtype)[:, None] & (problem.reward > -np.inf)
