"""Each state's best total reward: finite, infinite or undefined.

The graph decides which states have a finite optimum. On those, policy iteration on sparse LU loses
about as many digits as the expected number of steps has. Solving for the error brings them back.
Where that cannot be proved to be enough, the work is done again in long decimals.
"""

import contextlib

import numpy as np

from jaxgamma.linalg import graph
from jaxgamma.linalg.compressed import Compressed
from jaxgamma.linalg.decimals import Unsolved
from jaxgamma.linalg.graph import States
from jaxgamma.linalg.lanes import choose
from jaxgamma.solvers.discounted.iteration import Outcome
from jaxgamma.solvers.discounted.problem import magnification
from jaxgamma.solvers.discounted.warm_start import warm_start
from jaxgamma.solvers.results import Status
from jaxgamma.solvers.total.decimals import optimise_in_decimals
from jaxgamma.solvers.total.loops import find_paying_loops, merge_free_loops, unmerge
from jaxgamma.solvers.total.process import Answer, Policy, Process, Vector, improve

_SAME = 1e-12


def best_total(process: Process, max_steps: int, may_stay: bool = True) -> tuple[Answer, States]:
    """The optimum, and where its policy stays in a free loop for ever, if it may."""
    merged = merge_free_loops(process, may_stay)
    loops = find_paying_loops(merged.process)
    found = _settle(merged.process, loops.gaining, max_steps)
    if may_stay and loops.cancelling.any():
        # The sums along such a loop have no limit, but never exceed what stopping in it would give.
        hopeful = _settle(merged.process.with_action(loops.cancelling), loops.gaining, max_steps)
        found = _where_alike(merged.process, found, hopeful)
    policy, stays = unmerge(process, merged, found.policy)
    utility, error = found.utility[merged.root], found.error[merged.root]
    policy = np.where(utility == -np.inf, process.reward.argmax(1), policy)
    return Answer(utility, policy, error, found.steps), stays


def _settle(process: Process, gaining: Policy, max_steps: int) -> Answer:
    """Where every loop that does not gain is taken to lose. Where no policy helps, it is −1."""
    rows, allowed, source = process.rows, process.allowed, gaining >= 0
    safe = graph.surely_reaching(rows, allowed, source, process.ending > 0)
    harmless = allowed & safe[:, None] & ~graph.leads_to(rows, ~safe)
    finite, unbounded = safe, np.full(len(safe), -np.inf)
    if source.any():
        gaining = np.maximum(gaining, graph.toward(rows, np.where(harmless, 0, -np.inf), source))
        # The others that can come to a gaining loop must risk a losing one, which is inf − inf.
        tempted = graph.reaching(graph.between_states(rows, allowed), source)
        finite, unbounded = safe & ~tempted, np.where(tempted, np.nan, -np.inf)
    found = _finite_optimum(process.restricted(harmless & finite[:, None]), max_steps)
    if not np.isfinite(found.utility).all():
        raise OverflowError
    utility = np.where(finite, found.utility, np.where(gaining >= 0, np.inf, unbounded))
    policy = np.where(finite, found.policy, gaining)
    return Answer(utility, policy, np.where(finite, found.error, 0), found.steps)


def _where_alike(process: Process, least: Answer, most: Answer) -> Answer:
    """NaN where two bounds on the optimum differ, and wherever the policy leads there."""
    finite, rich = np.isfinite(least.utility), most.utility == np.inf
    scale = abs(least.utility[finite]).max(initial=0)
    gap = np.where(most.utility == least.utility, 0, abs(most.utility - least.utility))
    followed = graph.only(process.under(least.policy.clip(0)), finite)
    undefined = graph.reaching(followed, ~(gap <= _SAME * scale))
    utility = np.where(rich, np.inf, np.where(undefined, np.nan, least.utility))
    policy = np.where(rich, most.policy, np.where(undefined, -1, least.policy))
    error = np.where(undefined, 0, np.maximum(least.error, most.error) + gap)
    return Answer(utility, policy, error, least.steps + most.steps)


_ACCURATE, _POOR = 1e-10, 1e-6  # Of each state's own sum of absolute rewards.
_SETTLED = 1e-14
_CORRECTIONS, _PROOFS, _ROUNDS_OF_A_PROOF = 8, 2, 50
# Decimal operations, of about a microsecond each.
_FOR_AN_ANSWER, _FOR_A_POOR_BOUND, _FOR_A_BOUND = 3 * 10**7, 10**7, 10**6


def _finite_optimum(process: Process, max_steps: int) -> Answer:
    if (factor := magnification(process.reward)) != 1:
        larger = _finite_optimum(process._replace(reward=factor * process.reward), max_steps)
        error = larger.error / factor + np.finfo(float).tiny
        return larger._replace(utility=larger.utility / factor, error=error)
    process = process.without_waiting()
    matrix = process.matrix()
    start = _first_policy(process, matrix)
    found = improve(matrix, process.reward, start, max_steps)
    if found.status == Status.NOT_CONVERGED and found.steps >= max_steps:
        raise Unsolved
    if found.status != Status.OK:
        return optimise_in_decimals(process, start, max_steps, _FOR_AN_ANSWER)
    utility, policy = _refine(process, matrix, found)
    answer = Answer(utility, policy, _error(process, matrix, utility, policy), int(found.steps))
    doubt = (answer.error / (found.series.size + abs(utility) + 1e-250)).max()
    if not doubt <= _ACCURATE:
        work = _FOR_A_BOUND if doubt < _POOR else _FOR_A_POOR_BOUND
        with contextlib.suppress(Unsolved):
            finer = optimise_in_decimals(process, policy, max_steps, work)
            if finer.error.max() <= answer.error.max():
                return finer._replace(steps=answer.steps + finer.steps)
    return answer


def _first_policy(process: Process, matrix: Compressed) -> Policy:
    """One that is sure to end."""
    paid = np.where(process.ending > 0, process.reward, -np.inf)
    if (paid == process.reward).all():
        return warm_start(matrix, process.reward).policy
    ends = paid.max(1) > -np.inf
    return np.where(ends, paid.argmax(1), graph.toward(process.rows, process.reward, ends))


def _refine(process: Process, matrix: Compressed, found: Outcome) -> tuple[Vector, Policy]:
    """u* − û is the optimum under the rewards Q − û. Only a certain gain makes a state switch."""
    utility, policy = found.series.total, found.policy
    for _ in range(_CORRECTIONS):
        gain, doubt = process.gains(utility)
        doubt[np.arange(len(policy)), policy] = 0
        change = improve(matrix, gain - 4 * doubt, policy, _ROUNDS_OF_A_PROOF)
        if change.status != Status.OK:
            break
        utility, policy = utility + change.series.total, change.policy
        if (abs(change.series.total) <= _SETTLED * found.series.size).all():
            break
    return utility, policy


def _ceiling(process: Process) -> Vector:
    """No policy earns more than the best reward for each unit of ending that it can come to.

    That settles states that are sure to win, however long some of their tied policies may take.
    """
    endless = np.where(process.reward > 0, np.inf, -np.inf)
    ratio = np.where(process.ending > 0, process.reward / process.ending, endless).max(1)
    ratio *= 1 + 2 * process.rounding * np.sign(ratio)
    return graph.highest_ahead(graph.between_states(process.rows), ratio)


def _error(process: Process, matrix: Compressed, utility: Vector, policy: Policy) -> Vector:
    """The two tests of `discounted.bounds`, with û and the two widths kept apart."""
    (gain, doubt), eta = process.gains(utility), process.rounding
    taken, paid = matrix.take(policy), choose(gain, policy)
    reach = taken.series(abs(paid) + choose(doubt, policy))
    if reach.failed.any():
        return np.full_like(utility, np.inf)

    def room(size: Vector) -> np.ndarray:
        return 2 * doubt + 8 * eta * (size[:, None] + matrix.apply(size))

    def slack(width: Vector) -> np.ndarray:
        """What û + width may gain at most, or lose, beyond `gain`."""
        return doubt + 2 * eta * (abs(width)[:, None] + matrix.apply(abs(width)))

    size = reach.size
    below = taken.series(paid - choose(room(size), policy)).total
    if not (paid + taken.apply(below) - below >= choose(slack(below), policy)).all():
        return np.full_like(utility, np.inf)

    above = (_ceiling(process) - utility) * (1 + eta)
    tied = ((process.reward == 0) & (process.ending == 0)).any(1)
    capped = (tied & (above <= _SETTLED * abs(utility) + 4 * eta * abs(utility)))[:, None]
    free = matrix.scale(~capped * np.ones_like(gain)) if capped.any() else matrix
    for _ in range(_PROOFS):
        rewards = np.where(capped & process.allowed, above[:, None], gain + room(size))
        worst = improve(free, rewards, policy, _ROUNDS_OF_A_PROOF)
        if worst.status != Status.OK:
            break
        width = np.where(capped[:, 0], above, worst.series.total)
        if (capped | (gain + matrix.apply(width) - width[:, None] + slack(width) <= 0)).all():
            above = np.minimum(above, width)
            break
        size, policy = worst.series.size, worst.policy
    return above.clip(0) + (-below).clip(0) + eta * abs(utility)
