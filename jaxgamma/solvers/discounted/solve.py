"""Optimal control."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool

from jaxgamma.linalg.decimals import Unsolved
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.linalg.lanes import one_hot, some
from jaxgamma.linalg.sparse import SPARSE_FROM
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import grows
from jaxgamma.model.mdp import MDP
from jaxgamma.model.solutions import with_names_of
from jaxgamma.model.transitions import form_of
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import repeat
from jaxgamma.runtime.dispatch import Retry
from jaxgamma.runtime.kernels import FastKernel, Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.primitive import tiled
from jaxgamma.runtime.routes import Needs
from jaxgamma.solvers.arguments import check_initial, check_limits
from jaxgamma.solvers.discounted.bounds import error_bound_stage
from jaxgamma.solvers.discounted.evaluation import backup, with_derivative
from jaxgamma.solvers.discounted.fast import solve_quickly
from jaxgamma.solvers.discounted.problem import (
    STOP,
    Problem,
    Task,
    magnification,
    step_limit,
    task_of,
)
from jaxgamma.solvers.discounted.stages import run_stages
from jaxgamma.solvers.discounted.ties import best_policy, lowest_tied_stage, optimum_stages
from jaxgamma.solvers.discounted.warm_start import warm_start
from jaxgamma.solvers.results import (
    OPTIMUM,
    RETRY_SOLUTION,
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
    found = run(
        _solve,
        mdp,
        initial,
        *limits,
        retry=Retry() if counts_steps else RETRY_SOLUTION,
        needs=Needs.NUMPY if counts_steps else Needs.NOTHING,
        shares=True,
    )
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
        best, own = (
            best_total(x, int(max_steps), may_stay=False)[0]
            for x in (process, process.restricted(taken))
        )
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
    found = tiled(_SOLVE, mdp.reward, mdp, initial, tolerance, limit)
    utility = with_derivative(mdp, found.policy, found.utility)
    q = with_derivatives_of(masked_backup, (mdp, utility, found.status), found.q)
    return found._replace(utility=utility, q=q)


def masked_backup(params: tuple[MDP, Array, Array]) -> Array:
    """R + K u, with zeros where the action is unavailable or the status is not `OK`."""
    mdp, utility, status = params
    return xp.where(mdp.available & (status == Status.OK), backup(mdp, utility), 0)


def solve_generally(
    task: Task, initial: Array | None, tolerance: Array | None, max_steps: Array
) -> Optimum:
    """The general kernel, which has lanes. Without a tolerance, no error bound is proved."""
    factor = magnification(task.reward)
    task = task._replace(reward=factor * task.reward)
    problem, start = Problem.from_task(task), warm_start(task.matrix, task.reward, initial)
    stages = optimum_stages(problem, start, max_steps, may_loop=~task.contracting)
    stages.append(lowest_tied_stage(problem, task.contracting))
    if tolerance is not None:
        stages.append(error_bound_stage(problem))
    progress = run_stages(problem, start, stages)
    (_, series, status, steps), bound = progress.found, progress.error_bound
    utility, q = series.total / factor, problem.backup(series.total) / factor
    bound = bound / factor + xp.finfo(bound.dtype).tiny  # The quotients may underflow.
    found = Optimum(utility, q, progress.policy, status, bound, steps)
    return finish(found, task.contracting, tolerance)


class _Loop(NamedTuple):
    states: Bool[Array, "S B"]
    shrinking: Bool[Array, " B"]


def find_divergence(task: Task) -> Bool[Array, "S A B"]:
    """The kernel of `diverging`."""
    problem, dtype = Problem.from_task(task), task.reward.dtype
    start = warm_start(task.matrix, task.reward)
    found = best_policy(problem, start, step_limit(len(task.reward)), ~task.contracting)
    matrix = task.matrix.take(found.policy)
    backward = matrix.transpose()

    # States that merely lead to the loop fall away, since nothing in it leads to them.
    def trim(loop: _Loop) -> _Loop:
        fed = loop.states & backward.leads_to(loop.states, dtype)
        return _Loop(fed, some(fed != loop.states))

    loop = repeat(lambda x: x.shrinking, trim, _Loop(found.series.failed, problem.valid)).states
    taken = one_hot(found.policy, task.reward.shape[1])
    hopeless = matrix.reaching(found.policy == STOP, dtype)
    return xp.where(some(loop), loop[:, None] & taken, hopeless[:, None] & (task.reward > -xp.inf))


def diverging(mdp: MDP) -> Bool[Array, "... S A"]:
    """A loop that gains without bound, or else the states that no policy rescues."""
    return run(_diverging, mdp)


def _diverging(mdp: MDP) -> Bool[Array, "S A"]:
    return tiled(_FIND, mdp.reward, mdp)


_SOLVE = Kernel(
    solve_generally,
    OPTIMUM,
    lambda method, mdp, *rest: (task_of(method, mdp), *rest),
    fast=FastKernel(solve_quickly, is_unsettled, suits_one_model=True),
    shared=FastKernel(solve_quickly, is_unsettled),
)
_FIND = Kernel(find_divergence, "bool S A", lambda method, mdp: (task_of(method, mdp),))
