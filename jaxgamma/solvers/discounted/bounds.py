"""A proved bound on the error of an optimal utility and on its policy's loss. It has lanes.

If R + K v ≤ v at every available action, no convergent policy has a utility above v. If
r + M v ≥ v for one convergent policy, its utility is at least v. So it suffices to find a width w
for which û + w passes the first test and û − w the second, with their own rounding counted
against them. The policy's residual alone would not do: a gain too small to switch on is amplified
by the horizon of the *other* policy.

The second test is made with the policy that is reported. So its utility, the optimum and û all lie
between û − w and û + w, and 2w bounds both the error of û and the loss of that policy.
"""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxgamma.linalg.lanes import best, choose, every, largest, one_hot
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import repeat, when
from jaxgamma.solvers.discounted.iteration import Outcome
from jaxgamma.solvers.discounted.problem import Problem, nudge
from jaxgamma.solvers.discounted.stages import Progress, Request, Stage
from jaxgamma.solvers.results import Status


def error_bound_stage(problem: Problem) -> Stage:
    """Sets `error_bound` to that bound, if one can be proved."""
    eta = problem.rounding
    # A large sparse model is slow to solve again, so it first tries widths that cover any tie.
    widest = 128 if problem.matrix.uses_scipy else 8

    def ask(progress: Progress) -> tuple[Progress, Request]:
        found = progress.found
        (utility, size, spread, *_), ok = found.series, found.status == Status.OK

        # A width of 2·η·spread leaves room for the rounding along the policy found, and nearly
        # always does. Near ties need more.
        def widen(attempt: _Attempt) -> _Attempt:
            bound = _proved(problem, progress, attempt.factor * eta * spread)
            return _Attempt(xp.minimum(attempt.bound, bound), 4 * attempt.factor)

        def is_open(attempt: _Attempt) -> Array:
            return ok & (attempt.bound == xp.inf) & (attempt.factor <= widest)

        bound = repeat(is_open, widen, _Attempt(progress.error_bound, eta.dtype.type(2))).bound

        # Otherwise, u* − û is itself an optimal utility: that of the rewards Q − û.
        def errors() -> Array:
            gain = problem.backup(utility) - utility[:, None]
            gain = xp.where(one_hot(progress.policy, gain.shape[1]), xp.abs(gain), gain)
            room = 2 * eta * (xp.abs(problem.reward) + problem.matrix.apply(size) + size[:, None])
            return problem.paying(gain + room).reward

        needed = ok & (bound == xp.inf)
        request = Request.of(needed, when(needed, errors, problem.reward), found.policy)
        return progress._replace(error_bound=bound), request

    def use(progress: Progress, _: Request, worst: Outcome) -> Progress:
        # The second term is room for the rounding of the width itself, where û is exactly 0.
        width = worst.series.total + 4 * eta * worst.series.spread
        return progress._replace(error_bound=_proved(problem, progress, width))

    return Stage(ask, use)


class _Attempt(NamedTuple):
    bound: Float[Array, " B"]
    factor: Float[Array, ""]


def _proved(problem: Problem, progress: Progress, width: Float[Array, "S B"]) -> Float[Array, " B"]:
    """The bound that this width gives, or inf if it fails either test."""
    utility, eta = progress.found.series.total, problem.rounding
    above, below = utility + width, utility - width
    most = best(problem.backup(nudge(above, eta), eta))[0]
    least = problem.backup(nudge(below, -eta), -eta)
    holds = every((most <= above) & (choose(least, progress.policy) >= below))
    return xp.where(holds, largest(above - below) * (1 + eta), xp.inf)
