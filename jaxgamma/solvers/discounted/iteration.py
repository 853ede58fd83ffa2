"""Policy iteration over the policies whose utility exists. Its matrix says how each is evaluated.

A state may also hold `STOP`, which leads nowhere. Where the first policy diverges, states stop.
While any does, stopping costs 1 and nothing else is paid, so the iteration looks for a way never
to stop; once none does, the real rewards take over. If some still stop at the end, no convergent
policy exists. If a later policy diverges, and rounding does not explain that, utility is unbounded.
"""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import best, choose, some
from jaxgamma.linalg.matrix import Series
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import repeat
from jaxgamma.solvers.discounted.problem import MARGIN, STOP, Problem, Start
from jaxgamma.solvers.discounted.warm_start import look_ahead
from jaxgamma.solvers.results import RUNNING, Status, at_the_start, so_far, status_for

# In exact arithmetic every round raises some utility above all before it. After this many rounds
# in which none rose, the gains are rounding.
_PATIENCE = 3


class Outcome(NamedTuple):
    policy: Int[Array, "S *B"]
    """The best, or else the one that shows what went wrong."""
    series: Series
    status: Int[Array, "*B"]
    steps: Int[Array, "*B"]


class _State(NamedTuple):
    outcome: Outcome
    fallback: Int[Array, "S *B"]
    """The policy without the switches that rounding could explain. It is `STOP` at first."""
    record: Float[Array, "S *B"]
    """The highest utility that each state has had."""
    stalls: Int[Array, "*B"]
    was_searching: Bool[Array, "*B"]


def iterate(
    problem: Problem, start: Start, max_steps: Array | int, *, recover: bool = True
) -> Outcome:
    """Improve a policy, if the problem is valid. Without `recover`, a divergence ends it."""

    def running(state: _State) -> Array:
        return state.outcome.status == RUNNING

    def step(old: _State) -> _State:
        policy = old.outcome.policy
        searching = some(policy == STOP) if recover else xp.zeros_like(problem.valid)
        posed = problem.paying(xp.where(searching, 0, problem.reward)) if recover else problem
        paid = xp.where(policy == STOP, -1, choose(posed.reward, policy))
        series = problem.matrix.under(policy).series(paid, None, old.outcome.series, running(old))
        better, is_doubtful = _improve(posed, policy, series)

        diverges, is_rough = some(series.failed), series.is_rough
        # A rough sum proves nothing about its policy, so there is nothing to fall back on.
        safe = xp.where(is_rough, STOP, xp.where(searching | is_doubtful, policy, better))
        # Elimination names only one state of each divergent loop, which is enough for stopping.
        suspect = series.failed | problem.matrix.plan.eliminates & (old.fallback != STOP)
        undone = xp.where(suspect & recover, old.fallback, policy)
        proposal = xp.where(diverges, undone, better)
        moves = some(proposal != policy)

        # The record starts again when the real rewards take over.
        record = xp.where(old.was_searching & ~searching, -xp.inf, old.record)
        rose = some(series.total > record + MARGIN * xp.finfo(paid.dtype).eps * series.size)
        stalls = xp.where(diverges | is_rough, old.stalls, xp.where(rose, 0, old.stalls + 1))
        done = ~is_rough & (~moves | ~diverges & (stalls >= _PATIENCE))

        # The cause of a failure outlasts it, as the search that follows cannot mend that cause.
        cause = xp.maximum(series.cause, xp.where(searching, old.outcome.series.cause, 0))
        verdict = xp.where(searching, Status.DIVERGENT, Status.OK)
        verdict = xp.where(diverges, Status.UNBOUNDED, verdict)
        steps = old.outcome.steps + (moves | ~is_rough)
        status = so_far(xp.where(done, status_for(cause, verdict), RUNNING), steps, max_steps)
        series = series._replace(cause=cause, factors=None)
        outcome = Outcome(xp.where(done, policy, proposal), series, status, steps)
        record = xp.where(diverges | is_rough, record, xp.maximum(record, series.total))
        return _State(outcome, xp.where(diverges, old.fallback, safe), record, stalls, searching)

    zeros = xp.zeros_like(problem.reward[:, 0])
    guess = Series.guessed(zeros if start.utility is None else start.utility, problem.matrix.plan)
    outcome = Outcome(start.policy, guess, at_the_start(problem.valid, max_steps), guess.cause)
    stops = xp.full_like(start.policy, STOP)
    first = _State(outcome, stops, zeros, guess.cause, problem.valid)
    return repeat(running, step, first, like=problem).outcome


def _improve(problem: Problem, policy: Array, series: Series) -> tuple[Array, Bool[Array, "S *B"]]:
    """The next policy, and where the error of the utility could explain what a switch gains."""
    share = MARGIN * xp.finfo(series.total.dtype).eps
    least = problem.backup(series.total - share * series.size, -share)
    (top, action), own = best(least), xp.where(policy == STOP, -1, choose(least, policy))
    gain = top - own - 2 * share * series.size
    proposal = xp.where(gain > 0, action, policy)
    if not on_host() or series.failed.any():
        return proposal, ~(gain > 2 * problem.rounding * series.spread)
    # The host's spreads are exact, so that of the next state may be far above a state's own.
    proposal = look_ahead(problem, policy, series, proposal)
    doubt = problem.rounding * series.spread
    doubt = doubt + choose(problem.matrix.apply(doubt), proposal)
    return proposal, ~(gain > doubt) & (gain != xp.inf)
