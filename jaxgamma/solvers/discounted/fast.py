"""Fast kernels for ordinary dense models.

They have no rare paths. Where a policy diverges, two actions almost tie or the error bound cannot
be proved, they give up, and the general kernel takes that instance over.

Small models come in lanes, and are solved by elimination. Larger ones come without lanes. On a CPU
those are first solved by *sweeps*: a few terms of the series, with the rest extrapolated, repeated
until the residual is rounding. Only a model that mixes slowly is factorised.
"""

import functools
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.elimination import factorise, solve_small
from jaxgamma.linalg.lanes import best, choose, every, first_near_best, largest, one_hot, some
from jaxgamma.linalg.matrix import SINGULAR, Matrix, ordinary_horizon, size_floor
from jaxgamma.model.policy import LeakyChain
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import repeat, times, when
from jaxgamma.solvers.discounted.problem import MARGIN, Task
from jaxgamma.solvers.discounted.ties import TIE
from jaxgamma.solvers.discounted.warm_start import extrapolated, greedy, warm_start
from jaxgamma.solvers.results import Optimum, Status

_TERMS, _MORE_TERMS = 5, 160  # Of the series, before the rest is extrapolated.
_HORIZON_TERMS = 4
_MIXED = 0.001  # The most that the last term may stray from geometric, as a share of the first.
_SURELY_TIED = 8  # In eps. The general kernel's window for ties is at least twice as wide.

MOST_ROUNDS = 32

Vector = Float[Array, "S *B"]


def solve_directly(matrix: Any, *sides: Vector) -> tuple[list[Vector], Vector]:
    """Σ Mᵗ b for each right side b, and the horizon, which `is_short` only if they are right."""
    sides, entries = (*sides, xp.ones_like(sides[0])), matrix.in_full()
    if entries.ndim > 2:
        *sums, horizon = solve_small(entries, matrix.method, *sides)
        return sums, horizon
    solve, clean = factorise(entries[..., None])
    *sums, horizon = solve(xp.stack(sides)[..., None])[..., 0]
    return sums, xp.where(clean[0], horizon, 0)


def is_short(horizon: Vector) -> Bool[Array, "S *B"]:
    """Whether the series converges, by so much that the general kernel would agree."""
    longest = 1 / (4 * SINGULAR * len(horizon) * xp.finfo(horizon.dtype).eps)
    return (horizon > 0) & (horizon < longest)


def is_modest(x: Array) -> Array:
    """Far from overflow, near which the general kernel decides."""
    return xp.abs(x) < xp.finfo(x.dtype).max ** 0.5


def has_no_negative_entry(matrix: Any, like: Vector) -> Bool[Array, "*B"]:
    """The constructor leaves none, but a model's arrays can be edited by hand."""
    rows = matrix.entries.reshape(-1, *like.shape)
    if like.ndim == 1:
        return rows.min() >= 0
    least = matrix.method.materialize(
        lambda x: functools.reduce(xp.minimum, x.swapaxes(0, 1)), rows
    )
    return every((least >= 0).reshape(len(like), -1, like.shape[1]).all(1))


def _is_on_a_cpu(matrix: Any) -> bool:
    return not matrix.method.on_gpu


def _is_swept(matrix: Any, reward: Vector) -> bool:
    return reward.ndim == 1 and _is_on_a_cpu(matrix)


def _swept(matrix: Any, b: Vector, terms: int | None = None) -> tuple[Vector, Bool[Array, ""]]:
    """Roughly Σ Mᵗ b, and whether the terms had become geometric."""
    terms = terms or _TERMS + _MORE_TERMS // len(
        b
    )  # The larger a random model, the faster it mixes.
    so_far = times(terms, lambda _, x: b + matrix.apply(x), b)
    term = b + matrix.apply(so_far) - so_far
    last = matrix.apply(term)
    dot = matrix.method.dot
    overlap, length = dot(last, term), dot(term, term)
    ratio = xp.where(xp.abs(overlap) < length, overlap / length, 0)
    mixed = dot(last, last) - ratio * overlap <= _MIXED**2 * dot(b, b)
    return so_far + term + last / (1 - ratio), mixed


def _is_rounding(matrix: Matrix, reward: Vector, utility: Vector, residual: Vector) -> Array:
    size = xp.abs(reward) + matrix.apply(xp.abs(utility))
    return (xp.abs(residual) <= MARGIN * xp.finfo(size.dtype).eps * size).all()


def _rough_horizon(matrix: Matrix, like: Vector) -> Vector:
    """An h with M h ≤ h − 1, or else zeros."""
    horizon = _swept(matrix, xp.ones_like(like), _HORIZON_TERMS)[0]
    least = (horizon - matrix.apply(horizon)).min()
    return xp.where(least > 0.01, horizon / least, 0)


class _Sum(NamedTuple):
    utility: Vector
    residual: Vector
    exact: Bool[Array, ""]
    running: Bool[Array, ""]
    rounds: Int[Array, ""]


def sum_rewards_quickly(chain: LeakyChain) -> tuple[Vector, Bool[Array, "S *B"]]:
    """Like `sum_rewards`. Where it gives up, it calls every state undefined."""
    matrix, reward, impossible = chain.matrix.matrix, chain.reward, chain.impossible

    def directly() -> tuple[Vector, Vector]:
        (utility,), horizon = solve_directly(matrix, reward)
        return utility, horizon

    def refine(old: _Sum) -> _Sum:
        change, mixed = _swept(matrix, old.residual)
        utility = old.utility + change
        residual = reward + matrix.apply(utility) - utility
        exact = _is_rounding(matrix, reward, utility, residual)
        running = mixed & ~exact & (old.rounds < MOST_ROUNDS)
        return _Sum(utility, residual, exact, running, old.rounds + 1)

    if _is_swept(matrix, reward):
        yes = xp.ones_like(impossible[0])
        first = _Sum(xp.zeros_like(reward), reward, ~yes, yes, xp.int32(0))
        found, horizon = repeat(lambda x: x.running, refine, first), _rough_horizon(matrix, reward)
        utility, horizon = when(
            ~(found.exact & (horizon[0] > 0)), directly, (found.utility, horizon)
        )
    else:
        utility, horizon = directly()
    keeps_its_digits = is_short(horizon) & (horizon <= ordinary_horizon(horizon.dtype))
    ok = every(keeps_its_digits & ~impossible & is_modest(utility))
    ok &= has_no_negative_entry(matrix, reward)
    return xp.where(ok, utility, 0), xp.broadcast_to(~ok, reward.shape)


class PolicySearch(NamedTuple):
    policy: Int[Array, "S *B"]
    utility: Vector
    horizon: Vector
    q: Float[Array, "S A *B"]
    is_optimal: Bool[Array, "*B"]
    running: Bool[Array, "*B"]
    steps: Int[Array, "*B"]
    """The policies that were evaluated."""
    rounds: Int[Array, ""]


def search(task: Task, initial: Array | None, tie: int) -> PolicySearch:
    """Policy iteration, which takes the first action that is within `tie` eps of the best."""
    zeros, yes = xp.zeros_like(task.reward[:, 0]), xp.ones_like(task.contracting)

    def improve(policy: Array, by_sweeps: bool) -> PolicySearch:
        first = PolicySearch(
            policy, zeros, zeros, task.reward, ~yes, yes, yes * xp.int32(1), xp.int32(0)
        )
        return repeat(lambda x: x.running, lambda x: _round(task, x, tie, by_sweeps), first)

    def directly() -> PolicySearch:
        if initial is not None:
            start = warm_start(task.matrix, task.reward, initial).policy
        elif _is_on_a_cpu(task.matrix):
            start = greedy(task.matrix, task.reward, extrapolated(task.matrix, task.reward, 1), tie)
        else:  # On a GPU, a sweep takes as many launches as an elimination does.
            start = best(task.reward)[1]
        return improve(start, by_sweeps=False)

    if _is_swept(task.matrix, zeros):
        found = improve(best(task.reward)[1], by_sweeps=True)
        found = found._replace(horizon=_rough_horizon(task.matrix.take(found.policy), zeros))
        found = when(~(found.is_optimal & (found.horizon[0] > 0)), directly, found)
    else:
        found = directly()
    sound = (task.reward < xp.inf).all(1) & is_short(found.horizon) & is_modest(found.utility)
    sound = every(sound) & has_no_negative_entry(task.matrix, zeros)
    return found._replace(is_optimal=found.is_optimal & sound)


def _round(task: Task, old: PolicySearch, tie: int, by_sweeps: bool) -> PolicySearch:
    """A finished lane keeps its policy, so a further round changes nothing."""
    matrix, reward = task.matrix.take(old.policy), choose(task.reward, old.policy)
    if by_sweeps:
        change, promising = _swept(matrix, choose(old.q, old.policy) - old.utility)
        utility, horizon = old.utility + change, old.horizon
    else:
        (utility,), horizon = solve_directly(matrix, reward)
        promising = exact = every(is_short(horizon))
    q = task.reward + task.matrix.apply(utility)
    if by_sweeps:
        exact = _is_rounding(matrix, reward, utility, choose(q, old.policy) - utility)
    action = first_near_best(q, tie)
    moves = some(action != old.policy)
    is_optimal = exact & ~moves
    running = old.running & promising & ~is_optimal & (old.rounds + 1 < _round_limit(len(reward)))
    policy = xp.where(running, action, old.policy)
    steps = old.steps + (moves & running)
    return PolicySearch(policy, utility, horizon, q, is_optimal, running, steps, old.rounds + 1)


def _round_limit(n_states: int) -> int:
    return MOST_ROUNDS + n_states


def solve_quickly(
    task: Task, initial: Array | None, tolerance: Array | None, max_steps: Array
) -> Optimum:
    """Like `solve_generally`. Where it gives up, the status is `NOT_CONVERGED`.

    It accepts an answer only if the general kernel would be sure to give the same status.
    """
    found = search(task, initial, _SURELY_TIED)
    utility, eps = found.utility, xp.finfo(found.q.dtype).eps
    eta, paid = (len(utility) + 4) * eps, xp.abs(choose(task.reward, found.policy))
    horizon, scale = largest(found.horizon), largest(paid)
    bound = _error_bound(task, found, eta, paid)

    # The general kernel decides whether two actions that almost tie do so.
    shortfall = choose(found.q, found.policy)[:, None] - found.q
    if utility.dtype == xp.float32:  # There it does so in float64.
        is_near = shortfall <= 4 * MARGIN * eps * largest(paid + xp.abs(utility))
        in_doubt = is_near & ~one_hot(found.policy, shortfall.shape[1])
    else:
        is_near = shortfall <= 2 * TIE * eps * (scale * horizon + xp.abs(task.reward))
        in_doubt = is_near & (shortfall > _SURELY_TIED * eps * xp.abs(utility)[:, None])
    own = choose(task.reward, found.policy)[:, None]
    in_doubt |= is_near & (task.reward > own + _SURELY_TIED * eps * xp.abs(own))
    ok = found.is_optimal & ~some((in_doubt & (task.reward > -xp.inf)).any(1)) & (bound < xp.inf)
    ok &= max_steps >= _round_limit(len(utility))
    if tolerance is not None:  # The last term is the most that the general kernel's bound can be.
        ok &= xp.maximum(bound, 32 * eta * scale * horizon**2) <= tolerance
    status = xp.where(ok, Status.OK, Status.NOT_CONVERGED).astype(xp.int32)
    return Optimum(utility, found.q, found.policy, status, bound, found.steps)


def _error_bound(task: Task, found: PolicySearch, eta: float, paid: Vector) -> Float[Array, "*B"]:
    """As in `bounds`, with a multiple of the horizon for the width. One product proves it."""
    utility, gain = found.utility, found.q - found.utility[:, None]
    residual = choose(gain, found.policy)
    needed = 2 * xp.abs(residual) + 2 * eta * (paid + xp.abs(utility))
    width = (largest(needed) + size_floor(utility.dtype)) * found.horizon
    slack = eta * xp.where(task.reward > -xp.inf, xp.abs(task.reward), 0)
    slack += (1 + 2 * eta) * task.matrix.apply(width + eta * xp.abs(utility))
    gain = xp.where(one_hot(found.policy, gain.shape[1]), xp.abs(gain), gain)
    holds = every((gain + slack <= (1 - eta) * width[:, None]).all(1))
    return xp.where(holds, 2 * largest(width), xp.inf)
