"""Optimal control."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool

from jaxgamma.linalg.decimals import Unsolved
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.lanes import one_hot
from jaxgamma.linalg.sparse import SPARSE_FROM
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import grows
from jaxgamma.model.mdp import MDP
from jaxgamma.model.solutions import with_names_of
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.plan import Place
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_initial, check_limits
from jaxgamma.solvers.discounted.bounds import error_bound
from jaxgamma.solvers.discounted.evaluation import backup, with_derivative
from jaxgamma.solvers.discounted.problem import (
    STOP,
    Problem,
    Task,
    magnification,
    step_limit,
    task_of,
)
from jaxgamma.solvers.discounted.second_look import (
    attaining,
    closest_bound,
    find_divergence,
    optimise_closely,
)
from jaxgamma.solvers.discounted.ties import (
    Best,
    lowest_tied,
    may_hide_a_gain,
    optimise,
    sure_to_end,
)
from jaxgamma.solvers.discounted.warm_start import warm_start
from jaxgamma.solvers.results import (
    OPTIMUM,
    Optimum,
    Solution,
    Status,
    finish,
    held_to,
    is_unsettled,
)


def solve(
    mdp: MDP, *, initial: Any = None, tolerance: Any = None, max_steps: Any = None
) -> Solution:
    """The best policy, with its utility, a status and a proved error bound.

    The utility solves u(s) = max_a (R + Γ·T·u). The policy is the best of those whose utility
    exists, so the model need not be admissible, and undiscounted episodic tasks work. If actions
    tie, the policy has the lowest-numbered of them, unless that choice would never end. Derivatives
    are those of the policy's utility.

    Under `jit`, `vmap` or `grad`, the status is `NOT_CONVERGED` if a loop of tied actions might
    gain less than the rounding of the utility. A plain call decides that too.

    Args:
        mdp: The model.
        initial: A first guess, as integer actions `[...,S]` or as float utilities `[...,S]`.
        tolerance: If given, the status is `OK` only if `error_bound` is at most this number.
        max_steps: The largest number of policies to evaluate. The default is 4·S + 100.

    >>> solution = jg.solve(jg.examples.cliff())
    >>> print(solution.utility.round(2), solution.policy, solution.status == jg.Status.OK)
    [100.  80.  70.] [0 1 1] True
    """
    initial = check_initial(mdp, initial)
    limits = check_limits(mdp, tolerance, max_steps)
    # NumPy may find that a large dense model is sparse, and then needs another number of steps.
    counts_steps = max_steps is not None and mdp.n_states >= SPARSE_FROM
    needs = Place.NUMPY if counts_steps else None
    found = run(_solve, mdp, initial, *limits, is_unsettled=is_unsettled, needs=needs, shares=True)
    return with_names_of(mdp, found)


def _solve(mdp: MDP, initial: Array | None, tolerance: Array, max_steps: Array) -> Solution:
    if on_host():
        found = optimum(mdp, initial, xp.full_like(tolerance, xp.inf), max_steps)
        found = held_to(tolerance, _bounded_despite_ties(mdp, found, max_steps))
    else:
        found = optimum(mdp, initial, tolerance, max_steps)
    failed = found.status != Status.OK
    utility, q = (nan_where(failed, x, mdp) for x in (found.utility, found.q))
    return Solution(utility, q, *found[2:])


def _bounded_despite_ties(mdp: MDP, found: Optimum, max_steps: Array) -> Optimum:
    """If an undiscounted loop ties with the optimum, the usual error bound is infinite.

    On the host, the solver of total reward can prove a finite bound, because it merges such loops.
    """
    if found.error_bound != xp.inf or form_of(mdp.transition).rows is None or grows(mdp).any():
        return found
    from jaxgamma.solvers.total.optimum import best_total  # Other models do not wait for SciPy.
    from jaxgamma.solvers.total.process import process_of

    process, taken = process_of(mdp), np.asarray(one_hot(found.policy, mdp.n_actions))
    try:
        best = best_total(process, int(max_steps), may_stay=False)[0]
        own = best_total(process.restricted(taken), int(max_steps), may_stay=False)[0]
    except (Unsolved, OverflowError):
        return found
    error, loss = abs(best.utility - found.utility), best.utility - own.utility + own.error
    bound = (np.maximum(error, loss) + best.error).max()
    bound *= 1 + 4 * np.finfo(found.utility.dtype).eps
    return found._replace(error_bound=xp.asarray(bound if bound >= 0 else xp.inf, found.q.dtype))


def optimum(
    mdp: MDP,
    initial: Array | None = None,
    tolerance: Array | None = None,
    max_steps: Array | None = None,
) -> Optimum:
    """Solve one instance, with derivatives. Without a tolerance, no error bound is proved."""
    limit = np.array(step_limit(mdp.n_states), np.int32) if max_steps is None else max_steps
    found = tiled(_SOLVE, mdp.reward, task_of(mdp), initial, tolerance, limit)
    utility = with_derivative(mdp, found.policy, found.utility)
    q = with_derivatives_of(masked_backup, (mdp, utility, found.status), found.q)
    return found._replace(utility=utility, q=q)


def optimal_utility(mdp: MDP) -> tuple[Array, Bool[Array, ""]]:
    """Of one instance with every Γ below 1, and whether it failed. No tie is looked at."""
    policy, utility, failed = tiled(_SOLVE_PLAINLY, mdp.reward, task_of(mdp))
    return with_derivative(mdp, policy, utility), failed


def _plain_kernel(task: Task) -> tuple[Array, Array, Array]:
    factor = magnification(task.reward)
    task = task._replace(reward=factor * task.reward)
    start, limit = warm_start(task.matrix, task.reward), step_limit(len(task.reward))
    policy, series, status, _ = optimise(Problem.from_task(task), start, limit).found
    ok = status == Status.OK
    return xp.where(ok, policy, STOP), xp.where(ok, series.total / factor, 0), ~ok


_SOLVE_PLAINLY = Kernel(_plain_kernel, ("int S", "float S", "bool"), shares=True)


def masked_backup(params: tuple[MDP, Array, Array]) -> Array:
    """R + K u, with zeros where the action is unavailable or the status is not `OK`."""
    mdp, utility, status = params
    return xp.where(mdp.available & (status == Status.OK), backup(mdp, utility), 0)


def _kernel(
    task: Task, initial: Array | None, tolerance: Array | None, max_steps: Array
) -> Optimum:
    """Without a tolerance, no error bound need be proved."""
    factor = magnification(task.reward)
    task = task._replace(reward=factor * task.reward)
    problem, start = Problem.from_task(task), warm_start(task.matrix, task.reward, initial)
    if on_host():
        best = optimise_closely(problem, start, max_steps, may_loop=~task.contracting)
    else:
        best = optimise(problem, start, max_steps)
    plan, may_loop = task.matrix.plan, ~task.contracting & best.has_rival
    lowest = plan.when(best.has_rival, lambda: lowest_tied(problem, best.tied), best.found.policy)
    settle = _with_a_second_look if on_host() else _at_first_sight
    policy, status, bound = settle(problem, best, lowest, may_loop, tolerance is not None)
    bound = bound / factor + xp.finfo(bound.dtype).tiny  # The quotients may underflow.
    utility, steps = best.found.series.total / factor, best.found.steps
    optimum = Optimum(utility, best.q / factor, policy, status, bound, steps)
    return finish(optimum, task.contracting, tolerance)


def _at_first_sight(
    problem: Problem, best: Best, lowest: Array, may_loop: Array, needs_bound: bool
) -> tuple[Array, Array, Array]:
    """The policy, the status and the bound. A finite bound proves that no tied policy loops."""
    status = best.found.status
    bound = error_bound(problem, best, lowest, (status == Status.OK) if needs_bound else may_loop)

    def beside_a_loop() -> tuple[Array, Array]:
        in_doubt = may_hide_a_gain(problem, best)
        doubted = xp.where(in_doubt, xp.int32(Status.NOT_CONVERGED), status)
        return sure_to_end(lowest, problem, best), doubted

    is_needed = may_loop & (bound == xp.inf)
    return *problem.matrix.plan.when(is_needed, beside_a_loop, (lowest, status)), bound


def _with_a_second_look(
    problem: Problem, best: Best, lowest: Array, may_loop: Array, needs_bound: bool
) -> tuple[Array, Array, Array]:
    """The same on the host."""
    policy, status = attaining(lowest, problem, best) if may_loop else lowest, best.found.status
    bound = closest_bound(problem, best, policy) if needs_bound and status == Status.OK else xp.inf
    return policy, status, xp.asarray(bound, best.q.dtype)


_SOLVE = Kernel(_kernel, OPTIMUM, shares=True)


def diverging(mdp: MDP) -> Bool[Array, "... S A"]:
    """A loop that gains without bound, or else the states that no policy rescues."""
    return run(_diverging, mdp, needs=Place.NUMPY)


def _diverging(mdp: MDP) -> Bool[Array, "S A"]:
    task = task_of(mdp)
    task = task._replace(matrix=task.matrix.for_solving())
    start = warm_start(task.matrix, task.reward)
    return find_divergence(Problem.from_task(task), start, ~task.contracting)
