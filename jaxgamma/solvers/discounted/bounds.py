"""A proved bound on the error of an optimal utility, and on its policy's loss.

If R + K v ≤ v at every available action, no convergent policy has a utility above v. If
r + M v ≥ v for one convergent policy, its utility is at least v. So it suffices to find a width w
for which û + w passes the first test and û − w the second, with their own rounding counted
against them. The policy's residual alone would not do: a gain too small to switch on is amplified
by the horizon of the *other* policy.

The second test is made with the policy that is reported. So its utility, the optimum and û all lie
between û − w and û + w, and 2w bounds both the error of û and the loss of that policy.

Both tests ask that w − K w be at least some *need* at each action. For a given direction, one
product finds the least multiple that meets them.
"""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import best, every, largest, one_hot
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import repeat
from jaxgamma.solvers.discounted.problem import Problem
from jaxgamma.solvers.discounted.ties import Best

_LOOSEST = 1024  # In η times the spread. A larger bound is worth another direction.
_TO_SPARE = 1.01  # XLA computes the room twice, and its roundings may differ.
_SPARE_TURNS, _MOST_TURNS = 32, 1024


def needs(problem: Problem, optimum: Best, policy: Int[Array, "S *B"]) -> Float[Array, "S A *B"]:
    """What each action gains over û, or the policy's own loses, and the rounding of that."""
    utility, size, *_ = optimum.found.series
    gain = optimum.q - utility[:, None]
    gain = xp.where(one_hot(policy, gain.shape[1]), xp.abs(gain), gain)
    return gain + problem.rounding * (optimum.terms + size[:, None])


def proved(problem: Problem, need: Array, direction: Array, ahead: Array) -> Float[Array, "*B"]:
    """The bound that a positive `direction` gives, or inf. `ahead` is K times that direction."""
    eta = problem.rounding
    room = (1 - eta) * direction[:, None] - (1 + eta) * ahead
    multiple = _TO_SPARE * largest(xp.where(room > 0, need / room, 0), 2)
    holds = every((need <= multiple * room) & (multiple > 0), 2)
    return xp.where(holds, 2 * (1 + eta) * multiple * largest(direction), xp.inf)


def loosest(problem: Problem, optimum: Best) -> Float[Array, "*B"]:
    return largest(_LOOSEST * problem.rounding * optimum.found.series.spread)


class _Search(NamedTuple):
    bound: Float[Array, "*B"]
    direction: Float[Array, "S *B"]
    turns: Int[Array, "*B"]


def error_bound(
    problem: Problem, optimum: Best, policy: Int[Array, "S *B"], wanted: Bool[Array, "*B"]
) -> Float[Array, "*B"]:
    """The bound where it is wanted and can be proved. Otherwise inf.

    The spread of the optimum's own policy is nearly always a direction that works. If a tied policy
    takes longer, the next direction is the longest horizon of any tied policy over 1, 2, … steps.
    That works as soon as each of them has had a fair chance to end.
    """
    need, enough = needs(problem, optimum, policy), loosest(problem, optimum)
    limit = min(len(need) + _SPARE_TURNS, _MOST_TURNS)

    def turn(old: _Search) -> _Search:
        ahead = problem.matrix.apply(old.direction)
        bound = xp.minimum(old.bound, proved(problem, need, old.direction, ahead))
        is_tied = need + xp.where(old.turns > 0, enough, -xp.inf) > 0  # None, to start from ones.
        longer = 1 + best(xp.where(is_tied, ahead, 0))[0]
        return _Search(bound, longer, old.turns + 1)

    def running(search: _Search) -> Array:
        return wanted & ~(search.bound <= enough) & (search.turns < limit)

    found = optimum.found
    first = _Search(xp.full_like(enough, xp.inf), found.series.spread, xp.zeros_like(found.steps))
    if not problem.matrix.plan.on_gpu:
        return repeat(running, turn, first).bound
    # There, each turn of a loop makes the host wait, and one turn is nearly always enough.
    first = turn(first)
    again = running(first)
    return problem.matrix.plan.when(again, lambda: repeat(running, turn, first).bound, first.bound)
