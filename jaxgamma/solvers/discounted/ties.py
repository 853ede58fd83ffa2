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

from jaxgamma.linalg.lanes import best, choose, first_true, largest, one_hot, some, some_action
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import either, repeat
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
    return (found.status == Status.OK) & some(others, 2)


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
    in_each_lane = xp.broadcast_to(probe.reshape(-1, *[1] * (like.ndim - 1)), like.shape)
    product = problem.matrix.apply(in_each_lane)
    same = tied & (xp.abs(product - choose(product, first)[:, None]) <= problem.rounding * product)
    pays = xp.where(same, problem.reward, -xp.inf)
    top = best(pays)[0][:, None]
    return first_true(pays >= top - TIE * xp.finfo(like.dtype).eps * xp.abs(top))


def ending(problem: Problem, optimum: Best) -> Pairs:
    """The tied actions that may end the process."""
    return optimum.tied & (problem.rows_sum_to() < 1 - 4 * problem.rounding)


class _Search(NamedTuple):
    number: Int[Array, "*B"]
    reached: Bool[Array, "S *B"]
    policy: Int[Array, "S *B"]


def sure_to_end(policy: Int[Array, "S *B"], problem: Problem, optimum: Best) -> Int[Array, "S *B"]:
    """A tied `policy`, mended where it would go round a loop for ever.

    If no Γ is above 1, three searches backward through the graph decide that. They share one loop.
    Search 0 finds the states from which the policy can end. Search 1 finds those from which it can
    reach the others, and they need mending. Search 2 steers them to an end or to a sound state.
    If some Γ is above 1, the optimum's own policy is returned.
    """
    n_actions, ends = optimum.tied.shape[1], ending(problem, optimum)

    def widen(old: _Search) -> _Search:
        allowed = xp.where(old.number < 2, one_hot(old.policy, n_actions), optimum.tied)
        steps = allowed & problem.matrix.leads_to(old.reached, problem.reward.dtype)
        joins = some_action(steps) & ~old.reached
        steered = xp.where(joins & (old.number == 2), first_true(steps), old.policy)
        widened = _Search(old.number, old.reached | joins, steered)

        is_mended, can_end = old.reached & (old.number == 1), some_action(ends)
        mended = xp.where(can_end, first_true(ends), optimum.found.policy)
        targets = ~old.reached | is_mended & can_end
        following = _Search(old.number + 1, targets, xp.where(is_mended, mended, old.policy))
        return either(some(joins), widened, following)

    grows = some(optimum.tied & (problem.rows_sum_to() > 1 + problem.rounding), 2)
    first = _Search(xp.zeros_like(policy[0]), choose(ends, policy), policy)
    found = repeat(lambda search: search.number < 3, widen, first).policy
    return xp.where(grows, optimum.found.policy, found)


def may_hide_a_gain(problem: Problem, optimum: Best) -> Bool[Array, "*B"]:
    """Whether a loop of tied actions could gain less than the rounding of the utility.

    Such a loop has a tiny reward, or small rewards of both signs, or a switch that was taken back.
    """
    (utility, size, *_), eps = optimum.found.series, xp.finfo(problem.reward.dtype).eps
    paid, scale = xp.where(optimum.tied, problem.reward, 0), largest(size)
    small = xp.where(some(paid < 0, 2), SMALLER, eps**0.5) * scale
    gains = optimum.q - utility[:, None] > TIE * eps * (optimum.terms + size[:, None])
    return some(gains | (paid > 0) & (paid < small), 2)
