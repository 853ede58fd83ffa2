"""The spectral radius of one policy, or the largest over all policies.

The kernel is Noda's iteration, with a choice of rows. The largest row sum λ of K bounds the
radius from above. Rescaling K by the longest horizon y of K/λ, to K(s,a,t)·y(t)/y(s), keeps the
radius and lowers the largest row sum, quadratically in the end. The iteration stops when the bound
is proved tight: some set of states, on its own, has row sums within rounding of λ.

A batch of dense models first tries power iteration, which is much faster if they mix well.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.derivative import linear_solve, series_of, with_derivatives_of
from jaxgamma.linalg.lanes import best, every, first_near_best, largest, some
from jaxgamma.linalg.matrix import SINGULAR, Matrix, OneRow, RowChoices, is_modest
from jaxgamma.model.batches import run
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.policy import Policy, check_policy, follow
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import either, repeat
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.primitive import tiled
from jaxgamma.solvers.discounted.iteration import iterate
from jaxgamma.solvers.discounted.problem import Problem, Start, Task, step_limit, task_of
from jaxgamma.solvers.discounted.ties import TIE
from jaxgamma.solvers.results import Status


def spectral_radius(mdp: MDP, policy: Any = None) -> Float[Array, "..."]:
    """The spectral radius ρ of a policy, which is its long-run discount.

    Without a policy, the result is the largest spectral radius of any policy. A policy has a
    utility in every state if and only if ρ < 1. A terminal state counts as leading nowhere.

    The result has one number for each instance. It is NaN if the model holds a bad value, or if the
    policy takes an unavailable action.

    >>> print(f"{jg.spectral_radius(jg.examples.slippery_cliff(discount=1.9)):.4f}")
    0.9500
    """
    require_model(mdp)
    policy = None if policy is None else check_policy(mdp, policy)
    return run(_radius, mdp, policy)


def _radius(mdp: MDP, policy: Policy | None) -> Array:
    if policy is None:
        radius, slowest = tiled(_LARGEST, mdp.reward, task_of(mdp))
        matrix = follow(mdp, slowest).matrix
    else:
        matrix, _, impossible = follow(mdp, policy)
        radius = tiled(_OF_POLICY, mdp.reward, matrix, impossible)
    positive = radius > 0
    params = matrix, xp.where(positive, radius, 1), positive * xp.ones(mdp.n_states, radius.dtype)
    root = xp.where(positive, with_derivatives_of(_perron_root, params, params[1]), 0)
    return nan_where(xp.isnan(radius), root, (mdp, policy))


def _perron_root(params: tuple[Matrix, Array, Array]) -> Array:
    """The radius as a differentiable function of M, near its known value.

    Pick a state k in the dominant class. The radius is the λ at which the paths that leave k and
    first return to it weigh 1 in M/λ. Two Newton steps on that equation get derivatives right up
    to the third; holding the Perron vectors constant would give a Hessian of zero.
    """
    matrix, radius, live = params
    radius, eps = jax.lax.stop_gradient(radius), jnp.finfo(radius.dtype).eps
    matrix = matrix.scale(live / radius)  # With a radius of 1, no derivative overflows.
    shifted = jax.lax.stop_gradient(matrix).scale(live / (1 + 4 * shift(matrix, eps)))
    right, left = series_of(shifted, live), series_of(shifted, live, transposed=True)
    pivot = jnp.arange(len(live)) == jnp.argmax(right / right.max() * left)
    member = live * tiled(_CLASS, live, shifted, pivot, live)

    def excess(root: Array) -> Array:
        scaled = matrix.scale(member / root, member)
        arrivals = scaled.apply(pivot.astype(live.dtype))
        returns = linear_solve(scaled.scale(member, member * ~pivot), arrivals)
        return jnp.where(pivot, returns, 0).sum() - 1

    def newton(root: Array, _: None) -> tuple[Array, None]:
        value, slope = jax.jvp(excess, (root,), (jnp.ones_like(root),))
        return root - value / jnp.where(live[0] > 0, slope, 1), None

    return radius * jax.lax.scan(newton, jnp.ones_like(radius), length=2)[0]


def shift(matrix: RowChoices, eps: Any) -> Any:
    """K is divided by this share more than λ, so that its series can still be summed."""
    return eps**matrix.radius_shift if matrix.radius_shift else 4 * SINGULAR * eps


def largest_radius(task: Task) -> tuple[Float[Array, "*B"], Int[Array, "S *B"]]:
    """The radius, and a policy that has it."""
    return _largest(Problem.from_task(task))


def policy_radius(matrix: Matrix, impossible: Bool[Array, "S *B"]) -> Float[Array, "*B"]:
    rounding = matrix.rounding()
    ones = xp.ones_like(impossible, rounding.dtype)[:, None]
    valid = ~some(impossible) & matrix.is_sound()
    return _largest(Problem(OneRow(matrix), ones, rounding, valid))[0]


def _largest(problem: Problem) -> tuple[Float[Array, "*B"], Int[Array, "S *B"]]:
    plan = problem.matrix.plan
    if plan.width == 1 and not plan.sweeps:
        return _noda(problem)
    found = _by_power_iteration(problem)
    left = xp.isnan(found[0]) & problem.valid
    return plan.when(left, lambda: _noda(problem._replace(valid=left)), found)


class _Bound(NamedTuple):
    radius: Float[Array, "*B"]
    policy: Int[Array, "S *B"]
    tight: Bool[Array, "*B"]


class _State(NamedTuple):
    matrix: RowChoices
    bound: _Bound
    running: Bool[Array, "*B"]
    steps: Int[Array, "*B"]


class _Core(NamedTuple):
    """States whose rows, counting only these states, still reach the largest sum."""

    states: Bool[Array, "S *B"]
    policy: Int[Array, "S *B"]
    shrinking: Bool[Array, "*B"]


def _measure(problem: Problem) -> _Bound:
    """The largest row sum, and whether it is the radius."""
    unpaid, eps = problem.paying(0.0), xp.finfo(problem.reward.dtype).eps
    tolerance = 4 * (eps + xp.sqrt(problem.rounding * eps))  # Roundings add like a random walk.
    if problem.matrix.radius_shift:  # An iterative solve leaves a residual of up to that rounding.
        tolerance = xp.maximum(tolerance, 2 * problem.rounding)
    sums = unpaid.backup(xp.ones_like(problem.reward[:, 0]))
    top, first_choice = best(sums)
    radius = largest(top)
    floor = radius * (1 - tolerance)

    def prune(core: _Core) -> _Core:
        sums = unpaid.backup(core.states.astype(radius.dtype))
        kept = core.states & (best(sums)[0] >= floor)
        return _Core(kept, first_near_best(sums, TIE), some(kept != core.states) & some(kept))

    first = _Core(problem.matrix.lasting(sums, floor), first_choice, problem.valid)
    core = repeat(lambda x: x.shrinking, prune, first)
    tight = some(core.states)
    return _Bound(radius, xp.where(tight, core.policy, first_choice), tight)


def _noda(problem: Problem) -> tuple[Float[Array, "*B"], Int[Array, "S *B"]]:
    ones = xp.ones_like(problem.reward[:, 0])
    problem, limit = problem.paying(1.0), step_limit(len(ones))
    above = 1 + shift(problem.matrix, xp.finfo(ones.dtype).eps)

    def rescale(state: _State) -> _State:
        shrink = xp.broadcast_to(1 / (state.bound.radius * above), problem.reward.shape)
        posed = problem._replace(matrix=state.matrix.scale(shrink, ones), valid=state.running)
        found = iterate(posed, Start(state.bound.policy), limit, recover=False)
        moved = found.status == Status.OK
        horizon = xp.where(moved, found.series.total, 1)
        matrix = state.matrix.scale(xp.broadcast_to(1 / horizon[:, None], shrink.shape), horizon)
        bound = either(moved, _measure(problem._replace(matrix=matrix, valid=moved)), state.bound)
        running = moved & ~bound.tight & (state.steps < 5 * limit)
        return _State(matrix, bound, running, state.steps + 1)

    matrix = problem.matrix.without_bridges(ones)
    first = _measure(problem._replace(matrix=matrix))
    start = _State(matrix, first, problem.valid & ~first.tight, 0 * first.policy[0])
    bound = repeat(lambda state: state.running, rescale, start).bound
    return xp.where(bound.tight & problem.valid, bound.radius, xp.nan), bound.policy


def class_of(matrix: Matrix, state: Bool[Array, "S *B"], like: Array) -> Bool[Array, "S *B"]:
    """The states that both reach the marked one and are reached from it."""
    return matrix.reaching(state, like.dtype) & matrix.transpose().reaching(state, like.dtype)


_SLOWEST_MIXING = 0.85  # Power iteration gives up unless its error shrinks by this factor a step.


class _Power(NamedTuple):
    vector: Float[Array, "S *B"]
    low: Float[Array, "*B"]
    high: Float[Array, "*B"]
    allowed: Float[Array, "*B"]
    """The relative gap that power iteration should have got below by now."""


def _by_power_iteration(problem: Problem) -> tuple[Float[Array, "*B"], Int[Array, "S *B"]]:
    """The radius, or NaN, and a policy that has it.

    For any positive x, the radius lies between the least and the largest ratio of K x to x (Collatz
    and Wielandt). In a model that mixes well, the two soon meet.
    """
    unpaid, ones = problem.paying(0.0), xp.ones_like(problem.reward[:, 0])
    tolerance = 8 * xp.finfo(ones.dtype).eps

    def running(state: _Power) -> Array:
        gap = (state.high - state.low) / state.high
        return (gap > tolerance) & (gap <= state.allowed)

    def step(old: _Power) -> _Power:
        new = best(unpaid.backup(old.vector))[0]
        low, high = -largest(-new / old.vector), largest(new / old.vector)
        return _Power(new / high, low, high, old.allowed * _SLOWEST_MIXING)

    found = repeat(running, step, _Power(ones, 0 * ones[0], ones[0], 30 * ones[0]), like=problem)
    is_tight = (found.high - found.low <= tolerance * found.high) & (found.low > 0) & problem.valid
    is_tight &= every(is_modest(1 / found.vector)) & is_modest(found.high + 1 / found.low)
    policy = first_near_best(unpaid.backup(found.vector), TIE)
    return xp.where(is_tight, found.high, xp.nan), policy


_LARGEST = Kernel(largest_radius, ("float", "int S"))
_OF_POLICY = Kernel(policy_radius, "float")
_CLASS = Kernel(class_of, "bool S")
