"""The stages that find the optimum, and look again at the actions that tie with it.

Policy iteration compares sums R + K u, so it cannot see a gain below the rounding of u. Such a gain
matters in float32, where it can be large, and in an undiscounted loop, which collects it for ever.
Where actions really tie, the lowest-numbered is reported, so that every route gives one policy.
The error bound covers whatever that choice loses.
"""

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgamma.linalg.lanes import best, choose, every, first_true, largest, one_hot, some
from jaxgamma.runtime.backend import certainly, xp
from jaxgamma.runtime.control import either, when
from jaxgamma.solvers.discounted.iteration import Outcome
from jaxgamma.solvers.discounted.problem import MARGIN, STOP, Problem, Start
from jaxgamma.solvers.discounted.stages import Pairs, Progress, Request, Stage, run_stages
from jaxgamma.solvers.results import Status

TIE = 128
"""Two actions tie if they differ by less than this many eps of the sum of absolute rewards."""

_SMALLER = 1e-3  # Each search for a gaining loop keeps the rewards below this share of the last's.
_MOST_SEARCHES = 420  # Each of two searches needs 210 factors of 1e-3 to span float64.


def optimum_stages(
    problem: Problem, start: Start, max_steps: Array | int, may_loop: Array
) -> list[Stage]:
    """The stages that find the optimum and its status. `may_loop` is whether any Γ reaches 1."""
    stages = [_first_solve(problem, start, max_steps)]
    if problem.reward.dtype == np.float32:
        stages.append(_refinement(problem))
    if not certainly(lambda: not may_loop.any()):
        stages.append(_search_for_a_gaining_loop(problem, may_loop))
    return stages


def best_policy(problem: Problem, start: Start, max_steps: Array | int, may_loop: Array) -> Outcome:
    """The optimum, with any of its tied policies."""
    return run_stages(problem, start, optimum_stages(problem, start, max_steps, may_loop)).found


def _first_solve(problem: Problem, start: Start, max_steps: Array | int) -> Stage:
    def ask(progress: Progress) -> tuple[Progress, Request]:
        request = Request.of(problem.valid, problem.reward, start.policy, max_steps)
        return progress, request if start.utility is None else request._replace(start=start)

    def use(progress: Progress, _: Request, found: Outcome) -> Progress:
        tied, closely_tied = _ties(problem, found)
        return progress._replace(found=found, tied=tied, closely_tied=closely_tied)

    return Stage(ask, use)


def _ties(problem: Problem, found: Outcome) -> tuple[Pairs, Pairs]:
    """The tied actions, and the closely tied ones. The rounding of u grows with the horizon."""
    (utility, size, spread, *_), eps = found.series, xp.finfo(problem.reward.dtype).eps
    available, own = problem.reward > -xp.inf, one_hot(found.policy, problem.reward.shape[1])
    shortfall = utility[:, None] - problem.backup(utility)
    terms = xp.where(available, xp.abs(problem.reward), 0) + problem.matrix.apply(size)
    window = eps * (xp.clip(8 * spread, 16 * size, TIE * size)[:, None] + MARGIN * terms)
    close = (2 * MARGIN * eps + problem.rounding) * (terms + size[:, None])
    return own | (shortfall <= window), own | (shortfall <= close)


def _has_rival(found: Outcome, tied: Pairs) -> Bool[Array, " B"]:
    others = tied & ~one_hot(found.policy, tied.shape[1])
    return (found.status == Status.OK) & some(some(others))


def _refinement(problem: Problem) -> Stage:
    """One step of iterative refinement: u* − û is the optimum under the rewards R + K û − û.

    Those rewards are small, so their rounding hides far less. Only they are computed in float64.
    """

    def ask(progress: Progress) -> tuple[Progress, Request]:
        found = progress.found

        def gains() -> Array:
            with jax.enable_x64(True):
                utility = found.series.total.astype(np.float64)
                return (problem.backup(utility) - utility[:, None]).astype(np.float32)

        needed = _has_rival(found, progress.tied | progress.closely_tied)
        return progress, Request.of(needed, when(needed, gains, problem.reward), found.policy)

    def use(progress: Progress, request: Request, change: Outcome) -> Progress:
        series = progress.found.series
        series = series._replace(total=series.total + change.series.total)
        tied = _ties(problem._replace(reward=request.reward), change)[0]
        # Gains that are equal in exact arithmetic differ by the rounding of float64.
        noise = TIE * np.finfo(float).eps.item() * series.size
        gain = problem._replace(reward=request.reward).backup(change.series.total)
        tied |= gain >= (choose(gain, change.policy) - noise)[:, None]
        found = progress.found._replace(policy=change.policy, series=series)
        refined = progress._replace(found=found, tied=tied)
        return either(change.status == Status.OK, refined, progress)

    return Stage(ask, use)


def _search_for_a_gaining_loop(problem: Problem, may_loop: Array) -> Stage:
    """Finds a loop that gains less than the rounding of a large reward elsewhere.

    The actions with large rewards are made to end the process, unpaid, and the rest is solved
    again. That is repeated with ever smaller rewards. A loop that gains then gains in the model
    too, provided that its spectral radius is 1. This holds among the actions whose Γ is at most 1,
    and among tied actions whose reward is negligible, so those two sets are searched in turn.
    """
    reward = problem.reward

    def ask(progress: Progress) -> tuple[Progress, Request]:
        found, amount, limits = progress.found, xp.abs(reward), progress.reward_limits
        size = found.series.size
        not_growing = problem.rows_sum_to() <= 1 + problem.rounding
        negligible = amount <= xp.finfo(size.dtype).eps ** 0.5 * size[:, None]
        first = not_growing & (amount < xp.minimum(limits[0], _SMALLER * largest(size)))
        second = progress.closely_tied & negligible & (amount < limits[1])
        is_first = some(some(first & (reward > 0)))
        kept = xp.where(is_first, first, second)
        smaller = _SMALLER * largest(largest(xp.where(kept, amount, 0)))
        limits = xp.where(xp.stack([is_first, ~is_first]), smaller[None], limits)
        needed = may_loop & _has_rival(found, progress.closely_tied)
        needed &= some(some(kept & (reward > 0)))
        request = Request.of(needed, problem.paying(xp.where(kept, reward, 0)).reward, found.policy)
        return progress._replace(reward_limits=limits), request._replace(going_on=kept)

    def use(progress: Progress, request: Request, new: Outcome) -> Progress:
        loop = new._replace(policy=xp.where(choose(request.going_on, new.policy), new.policy, STOP))
        return progress._replace(found=either(new.status == Status.UNBOUNDED, loop, progress.found))

    return Stage(ask, use, _MOST_SEARCHES)


def lowest_tied_stage(problem: Problem, contracting: Array) -> Stage:
    """Sets `policy` to the lowest-numbered tied actions, if they attain the optimum.

    Where some Γ reaches 1, they may form a loop that never ends, so their policy is evaluated. The
    states in which it fails then head for the others. If that fails too, the first policy stays.
    """

    def ask(progress: Progress) -> tuple[Progress, Request]:
        found, is_first_try = progress.found, progress.candidate[:1] == STOP
        lowest = _first_tied(problem, progress.tied)
        candidate = xp.where(is_first_try, lowest, progress.candidate)
        policy = xp.where(
            contracting, lowest, xp.where(is_first_try, found.policy, progress.policy)
        )
        needed = (found.status == Status.OK) & some(candidate != policy)
        only = xp.where(one_hot(candidate, problem.reward.shape[1]), problem.reward, -xp.inf)
        request = Request.of(needed, only, candidate, max_steps=1)
        return progress._replace(policy=policy, candidate=candidate), request

    def use(progress: Progress, _: Request, tried: Outcome) -> Progress:
        total, spread = progress.found.series.total, progress.found.series.spread
        least = total - 2 * TIE * xp.finfo(total.dtype).eps * spread
        attains = ~tried.series.failed & (tried.series.total >= least)
        return progress._replace(
            policy=xp.where(every(attains), progress.candidate, progress.policy),
            candidate=_heading_for(attains, problem, progress),
        )

    return Stage(ask, use, most_turns=2)


def _first_tied(problem: Problem, tied: Pairs) -> Int[Array, "S B"]:
    """The first tied action, unless another has the same row of K and pays more.

    Two such actions differ by their rewards alone, however large the utility and its rounding are.
    Rows count as the same if they give the same product with a vector that has no pattern.
    """
    first, dtype = first_true(tied), problem.reward.dtype
    if certainly(lambda: (tied.sum(1) == 1).all()):
        return first
    states = xp.arange(len(tied), dtype=dtype)[:, None] + xp.zeros_like(problem.reward[:, 0])
    product = problem.matrix.apply(2 + xp.sin(states**2))
    same = tied & (xp.abs(product - choose(product, first)[:, None]) <= problem.rounding * product)
    top = best(xp.where(same, problem.reward, -xp.inf))[0][:, None]
    pays_most = problem.reward >= top - TIE * xp.finfo(dtype).eps * xp.abs(top)
    return xp.where((same & pays_most).any(1), first_true(same & pays_most), first)


def _heading_for(
    good: Bool[Array, "S B"], problem: Problem, progress: Progress
) -> Int[Array, "S B"]:
    """The candidate, in which the other states end if they can, or step nearer to a good state."""
    ends = progress.tied & (problem.rows_sum_to() < 1 - 4 * problem.rounding)
    can_end = ends.any(1)
    step = problem.matrix.first_step_toward(progress.tied, good | can_end, problem.reward.dtype)
    others = xp.where(can_end, first_true(ends), xp.where(step < 0, progress.found.policy, step))
    return xp.where(good, progress.candidate, others)
