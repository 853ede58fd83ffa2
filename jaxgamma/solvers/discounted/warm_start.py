"""Good policies by cheap means, which save rounds of policy iteration.

Nothing here is trusted: policy iteration evaluates and judges every policy that comes of it.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.iterative import Iterative
from jaxgamma.linalg.lanes import best, choose, first_near_best, largest
from jaxgamma.linalg.matrix import Product, Series, is_modest
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import either, norm, repeat, times
from jaxgamma.runtime.plan import Plan, Solver, Storage
from jaxgamma.solvers.discounted.problem import MARGIN, Problem, Start

_LOG = logging.getLogger("jaxgamma.rounds")
_CYCLE = 4  # Backups from one extrapolation to the next.
_TWO_CYCLES_FROM = 16  # States. A backup costs S², and an elimination S³.
_NEAR = 1e-3  # A cycle that changes the utility by less than this share is the last.
_ROUGH_ROUNDS = 30
_EXPLOSION = 1000  # A residual that grows by this factor belongs to a divergent policy.


def warm_start(matrix: Any, reward: Float[Array, "S A *B"], initial: Array | None = None) -> Start:
    """Available actions. `initial` is the user's guess of the policy, or of its utility."""
    if initial is not None and xp.issubdtype(initial.dtype, xp.integer):
        return Start(available_or_best(reward, initial))
    utility = None if initial is None else xp.where(is_modest(initial), initial, 0)
    if matrix.storage == Storage.DENSE:
        if utility is None:
            zeros = xp.zeros_like(reward[:, 0])
            utility = extrapolated(lambda u: best(reward + matrix.apply(u))[0], zeros, matrix.plan)
        return Start(greedy(matrix, reward, utility), utility)
    if not matrix.uses_scipy or (matrix.is_wide() and matrix.factor.max() < 1 - 1e-6):
        return _by_rough_solves(matrix, reward, utility)
    from jaxgamma.solvers.discounted.thin_models import heading_for_an_end  # It imports SciPy.

    plain = greedy(matrix, reward, xp.zeros_like(reward[:, 0]) if utility is None else utility)
    return Start(plain if utility is not None else heading_for_an_end(matrix, reward, plain))


def look_ahead(problem: Problem, policy: Array, series: Series, proposal: Array) -> Array:
    """On the host, the next policy to evaluate: `proposal`, or on a thin model a better one."""
    _LOG.debug("%d states switched", (proposal != policy).sum())
    if not problem.matrix.uses_scipy or (proposal == policy).all():
        return proposal
    from jaxgamma.solvers.discounted.thin_models import sweep_ahead

    return sweep_ahead(problem.matrix, problem.reward, policy, series, proposal)


def available_or_best(
    reward: Float[Array, "S A *B"], action: Int[Array, "S *B"]
) -> Int[Array, "S *B"]:
    """Each state's action if it is available, and otherwise the one that pays most."""
    return xp.where(choose(reward > -xp.inf, action), action.astype(xp.int32), best(reward)[1])


def greedy(matrix: Product, reward: Float[Array, "S A *B"], utility: Array) -> Int[Array, "S *B"]:
    """The first best action in each state if `utility` follows. It is always an available one."""
    return available_or_best(reward, first_near_best(reward + matrix.apply(utility), 2 * MARGIN))


def extrapolated(
    backup: Callable[[Array], Array], start: Array, plan: Plan
) -> Float[Array, "S *B"]:
    """A few Bellman backups, extrapolated as a geometric series. They save whole eliminations."""
    if plan.on_gpu:  # There, a backup takes as many launches as an elimination does.
        return xp.zeros_like(start)

    def cycle(_: Any, utility: Array) -> Array:
        first = utility, utility, utility
        latest, previous, earlier = times(_CYCLE, lambda _, x: (backup(x[0]), *x[:2]), first)
        change, before = latest - previous, previous - earlier
        ratio = (change * before).sum(0) / (before * before).sum(0)
        found = previous + change / (1 - xp.where(ratio > 0, xp.minimum(ratio, 0.99), 0))
        return xp.where(is_modest(found), found, 0)

    if plan.solver is not Solver.SHARED:
        return times(1 if len(start) < _TWO_CYCLES_FROM else 2, cycle, start)

    # A backup of a shared tile costs little beside factorising its models one by one.
    def until_near(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found = cycle(None, state[0])
        is_far = largest(xp.abs(found - state[0])) > _NEAR * largest(xp.abs(found))
        return found, xp.where(is_far, state[1] - 1, 0)

    first = start, xp.int32(1 + len(start) // 8)
    return repeat(lambda state: state[1] > 0, until_near, first)[0]


class _Rough(NamedTuple):
    start: Start
    gain: Float[Array, " S"]
    """What a backup adds to the utility."""
    moving: Bool[Array, ""]
    rounds: Int[Array, ""]


def _by_rough_solves(matrix: Iterative, reward: Array, utility: Array | None) -> Start:
    """Policy iteration on loose solves, as an exact one is wasted on a passing policy."""

    def step(old: _Rough) -> _Rough:
        assert old.start.utility is not None
        utility = old.start.utility + matrix.take(old.start.policy).rough_solve(old.gain)
        top, better = best(reward + matrix.apply(utility))
        sound = norm(top - utility) < _EXPLOSION * first_gain
        moving = sound & (better != old.start.policy).any() & (old.rounds < _ROUGH_ROUNDS)
        start = either(sound, Start(better, utility), old.start)
        return _Rough(start, top - utility, moving, old.rounds + 1)

    top, policy = best(reward if utility is None else reward + matrix.apply(utility))
    utility = xp.zeros_like(top) if utility is None else utility
    first_gain = norm(top - utility)
    first = _Rough(Start(policy, utility), top - utility, first_gain < xp.inf, xp.int32(0))
    found = repeat(lambda x: x.moving, step, first).start
    return found._replace(policy=available_or_best(reward, found.policy))
