"""The optimum, and the actions that tie with it.

Policy iteration compares sums R + K u, so it cannot see a gain below the rounding of u. In float32
such a gain can be large, so the optimum is refined.

Where actions really tie, the lowest-numbered is reported, so that every route gives one policy.
The error bound covers whatever that choice loses.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import best, choose, first_true, one_hot
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import either, times
from jaxgamma.solvers.discounted.iteration import Outcome, iterate
from jaxgamma.solvers.discounted.problem import MARGIN, Problem, Start, step_limit
from jaxgamma.solvers.results import Status

TIE = 128
"""Two actions tie if they differ by less than this many eps of the sum of absolute rewards."""
SMALLER = 1e-3
"""Each search for a gaining loop keeps the rewards below this share of the last one's."""

Pairs = Bool[Array, "S A *B"]


class Best(NamedTuple):
    found: Outcome
    """The optimum, with any of its tied policies."""
    q: Float[Array, "S A *B"]
    terms: Float[Array, "S A *B"]
    """|R| + K·size, of which the rounding of Q is a share."""
    tied: Pairs
    """The actions that rounding cannot tell from the best."""
    has_rival: Bool[Array, "*B"]
    """Whether the status is `OK`, and some state has more than one of them."""


def optimise(problem: Problem, start: Start, max_steps: Array | int) -> Best:
    first = _with_ties(problem, iterate(problem, start, max_steps))
    if problem.reward.dtype != np.float32:
        return first
    needed = first.has_rival | has_rival(first.found, closely_tied(problem, first))
    return problem.matrix.plan.when(needed, lambda: _refined(problem, first, needed), first)


def _with_ties(problem: Problem, found: Outcome) -> Best:
    """The rounding of u grows with the horizon, and so does the window for ties."""
    (utility, size, spread, *_), eps = found.series, xp.finfo(problem.reward.dtype).eps
    q, paid = problem.backup(utility), xp.where(problem.reward > -xp.inf, xp.abs(problem.reward), 0)
    terms = paid + problem.matrix.apply(size)
    window = eps * (xp.clip(8 * spread, 16 * size, TIE * size)[:, None] + MARGIN * terms)
    tied = one_hot(found.policy, q.shape[1]) | (utility[:, None] - q <= window)
    return Best(found, q, terms, tied, has_rival(found, tied))


def closely_tied(problem: Problem, optimum: Best) -> Pairs:
    """The actions that are as near to the best as the rounding of one backup."""
    (utility, size, *_), eps = optimum.found.series, xp.finfo(problem.reward.dtype).eps
    window = (2 * MARGIN * eps + problem.rounding) * (optimum.terms + size[:, None])
    return one_hot(optimum.found.policy, window.shape[1]) | (utility[:, None] - optimum.q <= window)


def has_rival(found: Outcome, tied: Pairs) -> Bool[Array, "*B"]:
    others = tied & ~one_hot(found.policy, tied.shape[1])
    return (found.status == Status.OK) & others.any((0, 1))


def _refined(problem: Problem, first: Best, needed: Array) -> Best:
    """One step of iterative refinement: u* − û is the optimum under the rewards R + K û − û.

    Those rewards are small, so their rounding hides far less. Only they are computed in float64.
    """
    series = first.found.series
    with jax.enable_x64(True):
        utility = series.total.astype(np.float64)
        gains = (problem.backup(utility) - utility[:, None]).astype(np.float32)
    posed = problem._replace(reward=gains, valid=needed)
    change = _with_ties(posed, iterate(posed, Start(first.found.policy), step_limit(len(gains))))
    # Gains that are equal in exact arithmetic differ by the rounding of float64.
    noise = TIE * np.finfo(float).eps.item() * series.size
    tied = change.tied | (change.q >= (choose(change.q, change.found.policy) - noise)[:, None])
    series = series._replace(total=series.total + change.found.series.total)
    found = first.found._replace(policy=change.found.policy, series=series)
    refined = Best(found, problem.backup(series.total), first.terms, tied, needed)
    return either(change.found.status == Status.OK, refined, first)


def lowest_tied(problem: Problem, tied: Pairs) -> Int[Array, "S *B"]:
    """The first tied action, unless another has the same row of K and pays more.

    Two such actions differ by their rewards alone, however large the utility and its rounding are.
    Rows count as the same if they give the same product with a vector that has no pattern.
    """
    first, like = first_true(tied), problem.reward[:, 0]
    probe = (2 + np.sin(np.arange(len(like)) ** 2.0)).astype(like.dtype)
    product = problem.matrix.apply(
        xp.broadcast_to(probe.reshape(-1, *[1] * (like.ndim - 1)), like.shape)
    )
    same = tied & (xp.abs(product - choose(product, first)[:, None]) <= problem.rounding * product)
    pays = xp.where(same, problem.reward, -xp.inf)
    top = best(pays)[0][:, None]
    return first_true(pays >= top - TIE * xp.finfo(like.dtype).eps * xp.abs(top))


def heading_for(good: Bool[Array, "S *B"], policy: Array, problem: Problem, optimum: Best) -> Array:
    """`policy`, in which the other states end if they can, or step nearer to a good state."""
    ends = optimum.tied & (problem.rows_sum_to() < 1 - 4 * problem.rounding)
    can_end = ends.any(1)
    step = problem.matrix.first_step_toward(optimum.tied, good | can_end, problem.reward.dtype)
    others = xp.where(can_end, first_true(ends), xp.where(step < 0, optimum.found.policy, step))
    return xp.where(good, policy, others)


def sure_to_end(policy: Int[Array, "S *B"], problem: Problem, optimum: Best) -> Int[Array, "S *B"]:
    """A tied `policy`, mended where it would go round a loop for ever.

    The graph decides that if no Γ is above 1. Otherwise the optimum's own policy is returned.
    """
    sums, matrix = problem.rows_sum_to(), problem.matrix.under(policy)
    ends = choose(sums, policy) < 1 - 4 * problem.rounding
    # First the states that cannot reach an end, and then those that cannot reach one of them.
    good = times(2, lambda _, marked: ~matrix.reaching(marked, sums.dtype), ends)
    grows = (optimum.tied & (sums > 1 + problem.rounding)).any((0, 1))
    return xp.where(grows, optimum.found.policy, heading_for(good, policy, problem, optimum))


def may_hide_a_gain(problem: Problem, optimum: Best) -> Bool[Array, "*B"]:
    """Whether a loop of tied actions could gain less than the rounding of the utility.

    Such a loop has a tiny reward, or small rewards of both signs, or a switch that was taken back.
    """
    (utility, size, *_), eps = optimum.found.series, xp.finfo(problem.reward.dtype).eps
    paid, scale = xp.where(optimum.tied, problem.reward, 0), size.max(0)
    small = xp.where((paid < 0).any((0, 1)), SMALLER, eps**0.5) * scale
    gains = optimum.q - utility[:, None] > TIE * eps * (optimum.terms + size[:, None])
    return (gains | (paid > 0) & (paid < small)).any((0, 1))
