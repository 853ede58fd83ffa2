"""Soft control: the optimum when entropy is rewarded too, which is logit choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import fixed_point, with_derivatives_of
from jaxgamma.linalg.followed import Followed
from jaxgamma.linalg.lanes import every, largest, some
from jaxgamma.linalg.matrix import SINGULAR, Series
from jaxgamma.linalg.sweeps import (
    MOST_ROUNDS,
    has_no_negative_entry,
    is_modest,
    is_short,
    rough_horizon,
    solve_directly,
    sweep,
)
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import discounted
from jaxgamma.model.mdp import MDP
from jaxgamma.model.solutions import with_names_of
from jaxgamma.runtime.backend import stop_gradient, xp
from jaxgamma.runtime.control import either, repeat, when
from jaxgamma.runtime.kernels import FastKernel, Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.arguments import check_initial, check_limits, check_number
from jaxgamma.solvers.discounted.problem import Problem, Task, nudge, step_limit, task_of
from jaxgamma.solvers.discounted.solve import masked_backup
from jaxgamma.solvers.discounted.ties import best_policy
from jaxgamma.solvers.discounted.warm_start import warm_start
from jaxgamma.solvers.results import (
    OPTIMUM,
    RETRY_SOLUTION,
    Optimum,
    Solution,
    Status,
    finish,
    is_unsettled,
    status_for,
)


def solve_soft(
    mdp: MDP,
    temperature: Any = 1.0,
    *,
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

    Args:
        mdp: The model.
        temperature: τ > 0, as one number or as a batch of them. In continuous time, the
            entropy is earned once for each jump, so τ is in units of reward, and is not a rate.
        initial: As for `solve`.
        tolerance: As for `solve`.
        max_steps: The largest number of Newton steps.

    >>> coin = jg.MDP(np.ones((1, 2, 1)), reward=[[0, np.log(3)]], discount=0.5)
    >>> print(jg.solve_soft(coin).policy.round(3))
    [[0.25 0.75]]
    """
    if isinstance(temperature, int | float) and not 0 < temperature < xp.inf:
        raise InputError(f"temperature must be above 0, not {temperature}. For 0, use solve.")
    initial = check_initial(mdp, initial)
    temperature = check_number(mdp, temperature, "temperature")
    limits = check_limits(mdp, tolerance, max_steps)
    found = run(_solve_soft, mdp, temperature, initial, *limits, retry=RETRY_SOLUTION, shares=True)
    return with_names_of(mdp, found)


def _solve_soft(
    mdp: MDP, tau: Array, initial: Array | None, tolerance: Array, max_steps: Array
) -> Solution:
    found = tiled(_SOLVE, mdp.reward, mdp, tau, initial, tolerance, max_steps)
    ok = found.status == Status.OK
    inputs, tau = (mdp, tau), xp.where(ok, tau, 1)
    utility = fixed_point(_backup, (mdp, tau, found.status), found.utility)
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


# Utility can creep upward for ever with a tiny residual, but only as the horizon keeps growing.
_SETTLED = 1.05
_STEADY = 8  # In eps. A smaller residual is rounding.
_MOST_QUIET_STEPS = 4


def soften(
    q: Float[Array, "S A *B"], tau: Array, terminal: Bool[Array, "S *B"]
) -> tuple[Float[Array, "S *B"], Float[Array, "S A *B"], Float[Array, "S *B"]]:
    """The soft maximum, its policy, and what that policy earns by entropy."""
    top = stop_gradient(q.max(1))
    possible = q > -xp.inf
    logits = xp.where(possible, q - top[:, None], 0) / tau
    weights = xp.where(possible, xp.exp(logits), 0)
    total = weights.sum(1)
    policy, above = weights / total[:, None], xp.where(terminal, 0, tau * xp.log(total))
    return top + above, policy, above - tau * xp.where(policy > 0, policy * logits, 0).sum(1)


def _is_polished(residual: Float[Array, "S *B"], tau: Array, quiet: Array) -> Bool[Array, "*B"]:
    """Whether to stop, after `quiet` steps from residuals that rounding could explain.

    With a long horizon, such a residual may still be real, and large enough to change the policy.
    A step of Newton's method squares it, in units of τ.
    """
    is_tiny = every(xp.abs(residual) <= xp.finfo(tau.dtype).eps ** 0.5 * tau)
    return quiet >= xp.where(is_tiny, 1, _MOST_QUIET_STEPS)


class _State(NamedTuple):
    series: Series
    status: Int[Array, " B"]
    steps: Int[Array, " B"]
    quiet: Int[Array, " B"]


def solve_softly(
    task: Task,
    terminal: Bool[Array, "S B"],
    tau: Array,
    initial: Array | None,
    tolerance: Array,
    max_steps: Array,
) -> Optimum:
    """The general kernel, which has lanes."""
    problem = Problem.from_task(task)
    problem = problem._replace(valid=problem.valid & (tau > 0) & (tau < xp.inf))
    eta = problem.rounding + (task.reward.shape[1] + 2) * xp.finfo(tau.dtype).eps
    reward = xp.where(task.reward > -xp.inf, task.reward, 0)
    start = warm_start(task.matrix, task.reward, initial)
    hard = best_policy(problem, start, step_limit(len(reward)), ~task.contracting)

    # Newton's method here is policy iteration. From a policy that converges, utility only rises.
    def newton(series: Series, needed: Array, bonus: float) -> _State:
        """Iterate in the lanes where it is `needed`, with the rewards raised by `bonus`.

        The bonus is relative to the size of a step's reward and of the utility.
        """

        def running(state: _State) -> Array:
            unsettled = (state.status == Status.NOT_CONVERGED) & ~some(state.series.failed)
            return needed & unsettled & (state.steps < max_steps)

        def step(state: _State) -> _State:
            old = state.series
            value, policy, entropy = soften(problem.backup(old.total), tau, terminal)
            sizes = (policy * xp.abs(reward)).sum(1) + entropy + tau
            paid = (policy * reward).sum(1) + entropy + bonus * (sizes + xp.abs(old.total))
            new = task.matrix.mix(policy).series(paid, sizes, old)
            steady = value - old.total <= 8 * eta * new.size
            steady &= new.spread <= _SETTLED * old.spread
            quiet = xp.where(every(steady), state.quiet + 1, 0)
            is_last = (quiet > 0) & (state.steps + 1 >= max_steps)
            is_done = is_last | _is_polished(value - old.total, tau, quiet)
            status = xp.where(
                some(new.failed),
                status_for(new.cause, Status.UNBOUNDED),
                xp.where(is_done, Status.OK, Status.NOT_CONVERGED),
            )
            after = _State(new, status.astype(xp.int32), state.steps + 1, quiet)
            return either(running(state), after, state)

        status = xp.full_like(hard.status, Status.NOT_CONVERGED)
        return repeat(running, step, _State(series, status, 0 * hard.steps, 0 * hard.steps))

    begun = hard.status == Status.OK
    series, status, steps, _ = newton(hard.series, begun, bonus=0.0)
    status = xp.where(begun, status, hard.status)
    q = problem.backup(series.total)
    bound = _error_bound(problem, series[:3], q, tau, terminal, eta)

    # An unbounded utility can rise so slowly that rounding stops it. That looks like convergence,
    # but has no error bound. In that case we go on with rewards that are higher by a little more
    # than rounding, and see whether the iteration diverges. Setting the spread to 0 keeps the
    # first of these steps from counting as steady.
    doubtful = begun & ~task.contracting & ~some(series.failed) & (bound == xp.inf)
    restart = series._replace(spread=xp.zeros_like(series.spread))
    pushed = newton(restart, doubtful, bonus=SINGULAR * float(xp.finfo(tau.dtype).eps))
    status = xp.where(pushed.status == Status.UNBOUNDED, pushed.status, status)
    return finish(
        Optimum(series.total, q, hard.policy, status, bound, steps), task.contracting, tolerance
    )


def _error_bound(
    problem: Problem, series: Sequence[Array], q: Array, tau: Array, terminal: Array, eta: Array
) -> Array:
    """As in `bounds`: the backup must lower û + w, and the policy's own must raise û − w."""
    utility, size, spread = series
    value, policy, entropy = soften(q, tau, terminal)
    width = (4 * eta + 2 * largest(xp.abs(value - utility) / size)) * spread

    def proves(sign: int) -> Array:
        shifted = utility + sign * width
        q = problem.backup(nudge(shifted, sign * eta), sign * eta)
        own = xp.where(policy > 0, policy * q, 0).sum(1) + entropy
        value = soften(q, tau, terminal)[0] if sign > 0 else own
        return every(sign * (nudge(value, sign * eta) - shifted) + eta * tau <= 0)

    return xp.where(proves(1) & proves(-1), 2 * largest(width + eta * xp.abs(utility)), xp.inf)


class _Newton(NamedTuple):
    utility: Float[Array, "S *B"]
    size: Float[Array, "S *B"]
    horizon: Float[Array, "S *B"]
    is_steady: Bool[Array, "*B"]
    running: Bool[Array, "*B"]
    steps: Int[Array, "*B"]
    quiet: Int[Array, "*B"]


def solve_softly_quickly(
    task: Task, terminal: Array, tau: Array, _: Array | None, tolerance: Array, max_steps: Array
) -> Optimum:
    """The fast kernel: Newton's method from u = 0, which gives up if any policy diverges."""
    (n_states, n_actions), zeros = task.reward.shape[:2], xp.zeros_like(task.reward[:, 0])
    eta = (n_states + n_actions + 4) * xp.finfo(tau.dtype).eps + zeros[0]
    valid = every((task.reward < xp.inf).all(1)) & (tau > 0) & (tau < xp.inf)
    problem = Problem(task.matrix, task.reward, eta, valid)
    reward = xp.where(task.reward > -xp.inf, task.reward, 0)
    matrix: Any = task.matrix

    def rough_step(old: _Newton) -> _Newton:
        """It solves for the change in utility, by sweeps."""
        value, policy, entropy = soften(problem.backup(old.utility), tau, terminal)
        size = xp.abs(value) + (policy * xp.abs(reward)).sum(1) + entropy + tau
        is_steady = every(xp.abs(value - old.utility) <= _STEADY * xp.finfo(tau.dtype).eps * size)
        running = old.running & ~is_steady
        change, mixed = matrix.method.branch(
            running.any(), lambda: sweep(matrix.mix(policy), value - old.utility), (zeros, running)
        )
        utility = old.utility + xp.where(running, change, 0)
        running &= mixed & (old.steps < MOST_ROUNDS)
        return _Newton(utility, size, zeros, is_steady, running, old.steps + old.running, old.quiet)

    def step(old: _Newton) -> _Newton:
        value, policy, entropy = soften(problem.backup(old.utility), tau, terminal)
        paid, sizes = ((policy * x).sum(1) + entropy for x in (reward, xp.abs(reward)))
        (utility, size), horizon = solve_directly(
            matrix.mix(policy), old.running, paid, sizes + tau
        )
        sound = every(is_short(horizon) & is_modest(size))
        small = (xp.abs(value - old.utility) <= 8 * eta * size) & (
            horizon <= _SETTLED * old.horizon
        )
        quiet = xp.where(sound & every(small), old.quiet + 1, 0)
        is_steady = _is_polished(value - old.utility, tau, quiet)
        running = sound & ~is_steady & (old.steps < MOST_ROUNDS)
        new = _Newton(utility, size, horizon, is_steady, running, old.steps + 1, quiet)
        return either(old.running, new, old)

    none = xp.zeros_like(valid, xp.int32)
    first = _Newton(zeros, zeros, zeros, valid & False, valid, none, none)

    def directly(wanted: Array) -> _Newton:
        return repeat(lambda state: state.running, step, first._replace(running=wanted))

    if not matrix.method.sweeps(n_states):
        found = directly(valid)
    else:
        found = repeat(lambda state: state.running, rough_step, first)
        policy = soften(problem.backup(found.utility), tau, terminal)[1]
        horizon = rough_horizon(matrix.mix(policy), found.is_steady, zeros)
        is_steady = found.is_steady & every(is_short(horizon) & is_modest(found.size))
        found = found._replace(horizon=horizon, is_steady=is_steady)
        if matrix.method.solves_directly(n_states):
            found = when(valid & ~is_steady, lambda: directly(valid & ~is_steady), found)
    q, spread = problem.backup(found.utility), largest(found.size) * found.horizon
    bound = _error_bound(problem, (found.utility, found.size, spread), q, tau, terminal, eta)
    ok = found.is_steady & has_no_negative_entry(task.matrix, zeros) & (max_steps > MOST_ROUNDS)
    ok &= (bound < xp.inf) & (2 * bound <= tolerance)
    status = xp.where(ok, Status.OK, Status.NOT_CONVERGED).astype(xp.int32)
    return Optimum(found.utility, q, xp.zeros_like(zeros, xp.int32), status, bound, found.steps)


_SOLVE = Kernel(
    solve_softly,
    OPTIMUM,
    lambda method, mdp, *rest: (task_of(method, mdp), mdp.terminal, *rest),
    fast=FastKernel(solve_softly_quickly, is_unsettled, suits_one_model=True),
    shared=FastKernel(solve_softly_quickly, is_unsettled),
)
