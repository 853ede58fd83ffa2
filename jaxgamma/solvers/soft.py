"""Soft control: the optimum when entropy is rewarded too, which is logit choice."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import fixed_point, with_derivatives_of
from jaxgamma.linalg.factors import FACTORS, Factors
from jaxgamma.linalg.followed import Followed
from jaxgamma.linalg.lanes import best, every, largest, one_hot, some
from jaxgamma.linalg.matrix import SINGULAR, Series, is_modest
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import discounted
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.policy import Policy, check_policy, probabilities
from jaxgamma.model.solutions import with_names_of
from jaxgamma.runtime.backend import on_host, stop_gradient, xp
from jaxgamma.runtime.control import repeat
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.plan import Solver, Storage
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_initial, check_limits, check_number
from jaxgamma.solvers.discounted.problem import Problem, Task, nudge, step_limit, task_of
from jaxgamma.solvers.discounted.second_look import optimise_closely
from jaxgamma.solvers.discounted.solve import masked_backup
from jaxgamma.solvers.discounted.warm_start import extrapolated, warm_start
from jaxgamma.solvers.results import (
    OPTIMUM,
    RUNNING,
    Optimum,
    Solution,
    Status,
    at_the_start,
    finish,
    is_unsettled,
    so_far,
    status_for,
)


def solve_soft(
    mdp: MDP,
    temperature: Any = 1.0,
    *,
    reference: Any = None,
    initial: Any = None,
    tolerance: Any = None,
    max_steps: Any = None,
) -> Solution:
    """The best policy when entropy is rewarded too. Economists know this as logit choice.

    The utility solves u(s) = τ·log Σ_a exp(Q(s,a)/τ), where Q = R + Γ·T·u. The policy is the
    probabilities softmax(Q/τ), `[...,S,A]`. A terminal state earns no entropy. If a loop earns
    entropy and is not discounted, the status is `UNBOUNDED`, unless the loop costs more than it
    earns. Its net cost for each step must exceed about 16 machine epsilons times the utility,
    because rounding hides a smaller one. Unless the status is `OK`, every number is NaN.

    Under `jit`, `vmap` or `grad`, the status is `NOT_CONVERGED` if the utility might creep upward
    by less than its rounding. A plain call decides that too.

    Args:
        mdp: The model.
        temperature: τ > 0, as one number or as a batch of them. In continuous time, the
            entropy is earned once for each jump, so τ is in units of reward, and is not a rate.
        reference: A policy, as for `evaluate`. The solver then maximises reward less τ times the
            Kullback-Leibler divergence from it, so u(s) = τ·log Σ_a reference·exp(Q/τ). The
            result never takes an action that the reference does not.
        initial: As for `solve`.
        tolerance: As for `solve`.
        max_steps: The largest number of Newton steps.

    >>> coin = jg.MDP(np.ones((1, 2, 1)), reward=[[0, np.log(3)]], discount=0.5)
    >>> print(jg.solve_soft(coin).policy.round(3))
    [[0.25 0.75]]
    """
    if isinstance(temperature, int | float | np.number) and not 0 < temperature < xp.inf:
        raise InputError(f"temperature must be above 0, not {temperature}. For 0, use solve.")
    initial = check_initial(mdp, initial)
    temperature = check_number(mdp, temperature, "temperature")
    limits = check_limits(mdp, tolerance, max_steps)
    one: Any
    one, given = _solve_soft, [temperature, initial, *limits]
    if reference is not None:
        one, given = _near_a_reference, [check_policy(mdp, reference, "reference"), *given]
    return with_names_of(mdp, run(one, mdp, *given, is_unsettled=is_unsettled, shares=True))


def _near_a_reference(
    mdp: MDP, reference: Policy, tau: Array, initial: Array | None, tolerance: Array, limit: Array
) -> Solution:
    """The same problem with τ·log(reference) added to the reward."""
    weights, inputs = probabilities(mdp, reference), (mdp, reference, tau)
    logs = xp.log(xp.where((weights > 0) & ~mdp.terminal[:, None], weights, 1))
    reward = xp.where((weights > 0).any(1, keepdims=True), mdp.reward + tau * logs, xp.nan)
    shifted = unchecked(mdp, reward=reward, available=weights > 0)
    # The new reward is rounded too. The bound already allows for at least 12 roundings of τ a step.
    wider = stop_gradient(1 + xp.abs(logs).max() / 12)
    found = _solve_soft(*stop_gradient((shifted, tau)), initial, tolerance / wider, limit)
    # The derivatives are attached anew, as an action of probability 0 counts in them.
    ok = found.status == Status.OK
    params = mdp, xp.where(ok, weights, 0), xp.where(ok, tau, 1), found.status
    utility = fixed_point(_tilted_backup, params, xp.where(ok, found.utility, 0))
    q = xp.where(mdp.available, masked_backup((mdp, utility, found.status)), -xp.inf)
    arrays = utility, q, _tilted_backup(params, utility)[1].choice
    failed_as_nan = (nan_where(~ok, x, inputs) for x in arrays)
    return Solution(*failed_as_nan, found.status, wider * found.error_bound, found.iterations)  # type: ignore[call-arg]


def _tilted_backup(params: Any, utility: Array) -> tuple[Array, Any]:
    """τ·log Σ reference·exp(Q/τ), and the matrix of its policy."""
    mdp, weights, tau, status = params
    q = masked_backup((mdp, utility, status))
    top = stop_gradient(xp.where(weights > 0, q, q.min(1, keepdims=True)).max(1))
    logits = xp.minimum((q - top[:, None]) / tau, xp.log(xp.finfo(q.dtype).max) / 2)
    tilted = weights * xp.exp(xp.where(mdp.available, logits, 0))
    total = xp.where(status == Status.OK, tilted.sum(1), 1)
    return top + tau * xp.log(total), Followed(discounted(mdp), tilted / total[:, None])


def _solve_soft(
    mdp: MDP, tau: Array, initial: Array | None, tolerance: Array, max_steps: Array
) -> Solution:
    given = task_of(mdp), mdp.terminal, tau, initial, tolerance, max_steps
    found, factors = tiled(_SOLVE, mdp.reward, *given)
    ok = found.status == Status.OK
    inputs, tau = (mdp, tau), xp.where(ok, tau, 1)
    utility = fixed_point(_backup, (mdp, tau, found.status), found.utility, factors)
    q = with_derivatives_of(masked_backup, (mdp, utility, found.status), found.q)
    policy = soften(xp.where(ok, q, 0), tau, mdp.terminal)[1]
    utility, q, policy = (nan_where(~ok, x, inputs) for x in (utility, q, policy))
    return Solution(utility, q, policy, *found[3:])


def _backup(params: tuple[MDP, Array, Array], utility: Array) -> tuple[Array, Followed]:
    mdp, tau, status = params
    ok = status == Status.OK
    q = xp.where(mdp.available | ~ok, masked_backup((mdp, utility, status)), -xp.inf)
    value, policy, _ = soften(q, tau, mdp.terminal | ~ok)
    return value, Followed(discounted(mdp), xp.where(ok, policy, 0))


def soften(
    q: Float[Array, "S A *B"], tau: Array, terminal: Bool[Array, "S *B"]
) -> tuple[Float[Array, "S *B"], Float[Array, "S A *B"], Float[Array, "S *B"]]:
    """The soft maximum, its policy, and what that policy earns by entropy."""
    top = stop_gradient(best(q)[0])
    possible = q > -xp.inf
    logits = xp.where(possible, q - top[:, None], 0) / tau
    weights = xp.where(possible, xp.exp(logits), 0)
    summed = weights.sum(1)
    policy, above = weights / summed[:, None], xp.where(terminal, 0, tau * xp.log(summed))
    return top + above, policy, above - tau * xp.where(policy > 0, policy * logits, 0).sum(1)


class _Soft(NamedTuple):
    """The problem of soft control."""

    problem: Problem
    terminal: Bool[Array, "S *B"]
    tau: Float[Array, "*B"]
    max_steps: Int[Array, "*B"]

    def softened(self, utility: Float[Array, "S *B"]) -> tuple[Array, Array, Array]:
        return soften(self.problem.backup(utility), self.tau, self.terminal)


class _State(NamedTuple):
    policy: Float[Array, "S A *B"]
    """The next to evaluate. A state with no action stops."""
    entropy: Float[Array, "S *B"]
    is_improved: Bool[Array, "*B"]
    """Whether it improves on a policy that is known to converge."""
    series: Series
    status: Int[Array, "*B"]
    steps: Int[Array, "*B"]
    quiet: Int[Array, "*B"]
    """The number of steps in a row whose residual was rounding."""


_SETTLED = 1.05  # Utility can creep upward with a tiny residual, but only as the horizon grows.
_MOST_QUIET_STEPS = 5


def _newton(soft: _Soft, guess: Series, is_improved: Array, bonus: float = 0.0) -> _State:
    """Newton's method, which here is policy iteration. From a convergent policy, utility rises.

    Where the first policy diverges, states stop and look for a way not to, as in `iteration.py`.
    Each reward is raised by `bonus` times the size of that reward and of the utility.
    """
    problem, terminal, tau, max_steps = soft
    reward, eta = xp.where(problem.reward > -xp.inf, problem.reward, 0), problem.rounding

    def running(state: _State) -> Array:
        return state.status == RUNNING

    def step(old: _State) -> _State:
        stops = old.policy.sum(1) == 0
        searching = some(stops)
        paid, sizes = ((old.policy * x).sum(1) + old.entropy for x in (reward, xp.abs(reward)))
        paid += bonus * (sizes + tau + xp.abs(old.series.total)) if bonus else 0
        paid = xp.where(searching, -stops.astype(paid.dtype), paid)
        sizes = xp.where(searching, stops, sizes + tau)
        new = problem.matrix.under(old.policy).series(paid, sizes, old.series, running(old))
        q = problem.paying(xp.where(searching, 0, problem.reward)).backup(new.total)
        value, policy, entropy = soften(q, tau, terminal)
        residual, diverges = value - new.total, some(new.failed)
        is_steady = every(residual <= 8 * eta * new.size) & ~new.is_rough & ~searching
        quiet = xp.where(is_steady, old.quiet + 1, 0)
        is_last = old.steps + 1 >= max_steps
        is_done = is_steady & (_is_polished(old, new, policy, residual / tau, quiet) | is_last)

        top, action = best(q)
        switches = top > new.total + 2 * eta * new.size
        is_hopeless = searching & ~some(switches) & ~new.is_rough
        searched = xp.where(switches[:, None], one_hot(action, q.shape[1]), old.policy)
        policy = xp.where(searching, searched, policy)
        policy = xp.where(diverges, old.policy * ~new.failed[:, None], policy)
        kept_entropy = old.entropy * ~(new.failed | switches & ~diverges)
        entropy = xp.where(diverges | searching, kept_entropy, entropy)

        failure = xp.where(old.is_improved, status_for(new.cause, Status.UNBOUNDED), RUNNING)
        verdict = xp.where(is_done, Status.OK, xp.where(is_hopeless, Status.DIVERGENT, RUNNING))
        status = so_far(xp.where(diverges, failure, verdict), old.steps + 1, max_steps)
        is_improved = ~(diverges | searching | new.is_rough)
        new = new if old.series.factors else new._replace(factors=None)
        return _State(policy, entropy, is_improved, new, status, old.steps + 1, quiet)

    none, status = xp.zeros_like(guess.cause), at_the_start(problem.valid, max_steps)
    first = _State(*soft.softened(guess.total)[1:], is_improved, guess, status, none, none)
    return repeat(running, step, first, like=soft)


def _is_polished(old: _State, new: Series, policy: Array, residual: Array, quiet: Array) -> Array:
    """Whether to stop at a residual, in units of τ, that rounding could explain.

    With a long horizon, such a residual may still be real, and large enough to change the policy. A
    step of Newton's method squares it. So steps go on, unless the policy has stopped changing.
    """
    eps = xp.finfo(residual.dtype).eps
    is_settled = every(new.spread <= _SETTLED * old.series.spread)
    is_still = every(xp.abs(policy - old.policy) <= eps ** (2 / 3), 2)
    is_still &= is_settled | every(eps**0.5 * new.spread < new.size)
    enough = xp.where(every(xp.abs(residual) <= eps**0.5), 2, _MOST_QUIET_STEPS)
    return is_still | is_settled & (quiet >= enough)


def _kernel(
    task: Task,
    terminal: Array,
    tau: Array,
    initial: Array | None,
    tolerance: Array,
    max_steps: Array,
) -> tuple[Optimum, Factors | None]:
    problem = Problem.from_task(task)
    eta = problem.rounding + (task.reward.shape[1] + 2) * xp.finfo(tau.dtype).eps
    valid = problem.valid & (tau > 0) & (tau < xp.inf)
    soft = _Soft(problem._replace(rounding=eta, valid=valid), terminal, tau, max_steps)
    if on_host():
        found, bound = _with_a_second_look(soft, task, initial)
    else:
        found = _newton(soft, _first_guess(soft, initial), xp.zeros_like(valid))
        bound = _error_bound(soft, found.series)
        # An unbounded utility can rise so slowly that rounding stops it. That looks like
        # convergence, but has no error bound.
        may_creep = (found.status == Status.OK) & ~task.contracting & (bound == xp.inf)
        found = found._replace(status=xp.where(may_creep, Status.NOT_CONVERGED, found.status))
    utility, factors = found.series.total, found.series.factors
    no_actions = xp.zeros_like(utility, xp.int32)
    q = problem.backup(utility)
    optimum = Optimum(utility, q, no_actions, found.status, bound, found.steps)
    optimum = finish(optimum, task.contracting, tolerance)
    if factors is None:
        return optimum, None
    failed = optimum.status != Status.OK
    return optimum, Factors(xp.where(failed, 0, factors.entries), failed | factors.is_inverse)


def _first_guess(soft: _Soft, initial: Array | None) -> Series:
    """Nothing in it is trusted."""
    matrix, zeros = soft.problem.matrix, xp.zeros_like(soft.problem.reward[:, 0])
    if initial is not None and xp.issubdtype(initial.dtype, xp.floating):
        utility = xp.where(is_modest(initial), initial, 0)
    elif matrix.storage == Storage.DENSE:
        utility = extrapolated(lambda u: soft.softened(u)[0], zeros, matrix.plan)
    else:
        utility = zeros
    guess = Series.guessed(utility, matrix.plan)
    if matrix.storage != Storage.DENSE or matrix.plan.solver is not Solver.LAPACK:
        return guess
    return guess._replace(factors=Factors(xp.zeros((len(zeros),) * 2, zeros.dtype), xp.bool(True)))


def _with_a_second_look(soft: _Soft, task: Task, initial: Array | None) -> tuple[_State, Array]:
    """On the host, the hard optimum is the start, and a utility that creeps upward is found."""
    problem, start = soft.problem, warm_start(task.matrix, task.reward, initial)
    hard = optimise_closely(problem, start, step_limit(len(task.reward)), ~task.contracting).found
    begun = soft._replace(problem=problem._replace(valid=hard.status == Status.OK))
    factors = _first_guess(soft, xp.zeros_like(hard.series.total)).factors
    found = _newton(begun, hard.series._replace(factors=factors), xp.bool(True))
    if hard.status != Status.OK:
        return found._replace(status=hard.status), xp.full_like(soft.tau, xp.inf)
    bound = _error_bound(soft, found.series)
    if bound == xp.inf and not (task.contracting or found.series.failed.any()):
        # Go on with rewards that are higher by a little more than rounding, and see whether that
        # diverges. Setting the spread to 0 keeps the first of these steps from counting as settled.
        restart = found.series._replace(spread=xp.zeros_like(found.series.spread))
        pushed = _newton(soft, restart, xp.bool(True), SINGULAR * float(xp.finfo(bound.dtype).eps))
        found = pushed if pushed.status == Status.UNBOUNDED else found
    return found, bound


def _error_bound(soft: _Soft, series: Series) -> Float[Array, "*B"]:
    """As in `bounds`: the backup must lower û + w, and the policy's own must raise û − w."""
    (utility, size, spread, *_), (problem, terminal, tau, _) = series, soft
    (value, policy, entropy), eta = soft.softened(utility), problem.rounding
    width = (4 * eta + 2 * largest(xp.abs(value - utility) / size)) * spread

    def holds(sign: int) -> Array:
        shifted = utility + sign * width
        q = problem.backup(nudge(shifted, sign * eta), sign * eta)
        own = xp.where(policy > 0, policy * q, 0).sum(1) + entropy
        value = soften(q, tau, terminal)[0] if sign > 0 else own
        return sign * (nudge(value, sign * eta) - shifted) + eta * tau <= 0

    return xp.where(every(holds(1) & holds(-1)), 2 * largest(width + eta * xp.abs(utility)), xp.inf)


_SOLVE = Kernel(_kernel, OPTIMUM, shares=True, factors=FACTORS)
