"""Fast kernels for ordinary dense models.

They have no rare paths. Where a policy diverges, two actions almost tie or the error bound cannot
be proved, they give up, and the general kernel takes that instance over.
`linalg/sweeps.py` sums their series.
"""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import best, choose, every, first_near_best, largest, one_hot, some
from jaxgamma.linalg.matrix import size_floor
from jaxgamma.linalg.sweeps import (
    MOST_ROUNDS,
    Vector,
    has_no_negative_entry,
    is_modest,
    is_rounding,
    is_short,
    rough_horizon,
    solve_directly,
    sum_quickly,
    sweep,
)
from jaxgamma.model.policy import LeakyChain
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import either, repeat, when
from jaxgamma.solvers.discounted.problem import MARGIN, Task
from jaxgamma.solvers.discounted.ties import TIE
from jaxgamma.solvers.discounted.warm_start import extrapolated, greedy, warm_start
from jaxgamma.solvers.results import Optimum, Status

_SURELY_TIED = 8  # In eps. The general kernel's window for ties is at least twice as wide.


def sum_rewards_quickly(chain: LeakyChain) -> tuple[Vector, Bool[Array, "S *B"]]:
    """Like `sum_rewards`. Where it gives up, it calls every state undefined."""
    utility, ok = sum_quickly(chain.matrix.matrix, chain.reward)
    ok &= ~some(chain.impossible)
    return xp.where(ok, utility, 0), xp.broadcast_to(~ok, utility.shape)


class PolicySearch(NamedTuple):
    policy: Int[Array, "S *B"]
    utility: Vector
    horizon: Vector
    q: Float[Array, "S A *B"]
    is_optimal: Bool[Array, "*B"]
    running: Bool[Array, "*B"]
    steps: Int[Array, "*B"]
    """The policies that were evaluated."""
    rounds: Int[Array, "*B"]


def search(task: Task, initial: Array | None, tie: int) -> PolicySearch:
    """Policy iteration, which takes the first action that is within `tie` eps of the best."""
    zeros, yes = xp.zeros_like(task.reward[:, 0]), xp.ones_like(task.contracting)
    matrix: Any = task.matrix
    method, size = matrix.method, len(zeros)

    def improve(
        policy: Array, utility: Vector, q: Array, wanted: Array, by_sweeps: bool
    ) -> PolicySearch:
        steps = yes * xp.int32(1)
        first = PolicySearch(policy, utility, zeros, q, ~yes, wanted, steps, 0 * steps)
        return repeat(lambda x: x.running, lambda x: _round(task, x, tie, by_sweeps), first)

    def directly(wanted: Array) -> PolicySearch:
        if initial is not None:
            start = warm_start(matrix, task.reward, initial).policy
        elif method.on_gpu:  # There, a sweep takes as many launches as an elimination does.
            start = best(task.reward)[1]
        else:  # These sweeps cost about as much as one elimination.
            cycles = 1 if method.has_lanes(size) else 2
            if method.shared:
                cycles = 1 + size // 8
            start = greedy(matrix, task.reward, extrapolated(matrix, task.reward, cycles), tie)
        return improve(start, zeros, task.reward, wanted, by_sweeps=False)

    if not method.sweeps(size):
        found = directly(yes)
    else:
        guess, q = zeros, task.reward
        if method.shared and not method.on_gpu:  # A backup costs no more than a policy's sweep.
            guess = extrapolated(matrix, task.reward, cycles=2)
            guess = xp.where(is_modest(guess), guess, 0)
            q = task.reward + matrix.apply(guess)
        found = improve(best(q)[1], guess, q, yes, by_sweeps=True)
        found = found._replace(
            horizon=rough_horizon(matrix.take(found.policy), found.is_optimal, zeros)
        )
        if method.solves_directly(size):
            unsolved = ~(found.is_optimal & (found.horizon[0] > 0))
            found = when(unsolved, lambda: directly(unsolved), found)
    sound = (task.reward < xp.inf).all(1) & is_short(found.horizon) & is_modest(found.utility)
    sound = every(sound) & has_no_negative_entry(task.matrix, zeros)
    return found._replace(is_optimal=found.is_optimal & sound)


def _round(task: Task, old: PolicySearch, tie: int, by_sweeps: bool) -> PolicySearch:
    """A finished lane keeps its policy, so a further round changes nothing."""
    matrix, reward = task.matrix.take(old.policy), choose(task.reward, old.policy)
    if by_sweeps:
        change, promising = sweep(matrix, choose(old.q, old.policy) - old.utility)
        utility, horizon = old.utility + xp.where(old.running, change, 0), old.horizon
    else:
        (utility,), horizon = solve_directly(matrix, old.running, reward)
        utility, horizon = either(old.running, (utility, horizon), (old.utility, old.horizon))
        promising = exact = every(is_short(horizon))
    q = task.reward + task.matrix.apply(utility)
    if by_sweeps:
        exact = is_rounding(matrix, reward, utility, choose(q, old.policy) - utility)
    action = first_near_best(q, tie)
    moves = some(action != old.policy)
    is_optimal = exact & ~moves
    limit = MOST_ROUNDS if by_sweeps else _round_limit(len(reward))
    running = old.running & promising & ~is_optimal & (old.rounds + 1 < limit)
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
    matrix: Any = task.matrix
    own, top = (matrix.method.materialize(choose, x, found.policy) for x in (task.reward, found.q))
    eta, paid = (len(utility) + 4) * eps, xp.abs(own)
    horizon, scale = largest(found.horizon), largest(paid)
    bound = _error_bound(task, found, eta, paid)

    # The general kernel decides whether two actions that almost tie do so.
    shortfall = top[:, None] - found.q
    if utility.dtype == xp.float32:  # There it does so in float64.
        is_near = shortfall <= 4 * MARGIN * eps * largest(paid + xp.abs(utility))
        in_doubt = is_near & ~one_hot(found.policy, shortfall.shape[1])
    else:
        is_near = shortfall <= 2 * TIE * eps * (scale * horizon + xp.abs(task.reward))
        in_doubt = is_near & (shortfall > _SURELY_TIED * eps * xp.abs(utility)[:, None])
    in_doubt |= is_near & (task.reward > (own + _SURELY_TIED * eps * paid)[:, None])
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
