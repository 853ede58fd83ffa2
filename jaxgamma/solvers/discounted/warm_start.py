"""Good policies by cheap means, which save rounds of policy iteration. All of it has lanes.

Nothing here is trusted: policy iteration evaluates and judges every policy that comes of it.
"""

import logging
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.iterative import Iterative, laneless
from jaxgamma.linalg.lanes import best, choose, first_near_best, total
from jaxgamma.linalg.matrix import Product, Series
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import either, norm, repeat, times
from jaxgamma.runtime.storage import Storage
from jaxgamma.solvers.discounted.problem import Problem, Start

_LOG = logging.getLogger("jaxgamma.rounds")
_CYCLE = 4  # Sweeps from one extrapolation to the next.


_ROUGH_ROUNDS = 30
_EXPLOSION = 1000  # A residual that grows by this factor belongs to a divergent policy.


def warm_start(matrix: Any, reward: Float[Array, "S A B"], initial: Array | None = None) -> Start:
    """Available actions. `initial` is the user's guess of the policy, or of its utility."""
    if initial is not None and xp.issubdtype(initial.dtype, xp.integer):
        return Start(available_or_best(reward, initial))
    utility = None if initial is None else xp.where(xp.isfinite(initial), initial, 0)
    if matrix.storage == Storage.DENSE:
        cycles = (
            1 if len(reward) <= 8 else 2
        )  # The larger the model, the more an elimination costs.
        utility = extrapolated(matrix, reward, cycles) if utility is None else utility
        return Start(greedy(matrix, reward, utility))
    if not matrix.uses_scipy or (matrix.is_wide() and matrix.factor.max() < 1 - 1e-6):
        return _by_rough_solves(matrix, reward, utility)
    from jaxgamma.solvers.discounted.thin_models import heading_for_an_end  # It imports SciPy.

    plain = greedy(matrix, reward, xp.zeros_like(reward[:, 0]) if utility is None else utility)
    return Start(plain if utility is not None else heading_for_an_end(matrix, reward, plain))


def look_ahead(problem: Problem, policy: Array, series: Series, proposal: Array) -> Array:
    """The policy to evaluate after this one: `proposal`, or on a thin model a better one."""
    if on_host():
        _LOG.debug("%d states switched", (proposal != policy).sum())
    if not problem.matrix.uses_scipy or (proposal == policy).all():
        return proposal
    from jaxgamma.solvers.discounted.thin_models import sweep_ahead

    return sweep_ahead(problem.matrix, *laneless((problem.reward, policy, series, proposal)))[
        :, None
    ]


def available_or_best(
    reward: Float[Array, "S A B"], action: Int[Array, "S B"]
) -> Int[Array, "S B"]:
    """Each state's action if it is available, and otherwise the one that pays most."""
    return xp.where(choose(reward > -xp.inf, action), action.astype(xp.int32), best(reward)[1])


def greedy(
    matrix: Product, reward: Float[Array, "S A B"], utility: Array, tie: int | None = None
) -> Int[Array, "S B"]:
    """The best action in each state if `utility` follows; an available one whatever it holds."""
    limit = xp.finfo(utility.dtype).max ** 0.5
    q = reward + matrix.apply(xp.where(xp.abs(utility) < limit, utility, 0))
    return available_or_best(reward, best(q)[1] if tie is None else first_near_best(q, tie))


class _Sweeps(NamedTuple):
    latest: Float[Array, "S B"]
    previous: Float[Array, "S B"]
    earlier: Float[Array, "S B"]


def extrapolated(
    matrix: Product, reward: Float[Array, "S A B"], cycles: int
) -> Float[Array, "S B"]:
    """A few Bellman sweeps, extrapolated as a geometric series. They save whole eliminations."""

    def sweep(_: Array, sweeps: _Sweeps) -> _Sweeps:
        latest = best(reward + matrix.apply(sweeps.latest))[0]
        return _Sweeps(latest, sweeps.latest, sweeps.previous)

    def cycle(_: Array, utility: Array) -> Array:
        latest, previous, earlier = times(_CYCLE, sweep, _Sweeps(utility, utility, utility))
        change, before = latest - previous, previous - earlier
        ratio = total(change * before) / total(before * before)
        return previous + change / (1 - xp.where(ratio > 0, xp.minimum(ratio, 0.99), 0))

    return times(cycles, cycle, best(reward)[0])


class _Rough(NamedTuple):
    start: Start
    gain: Float[Array, "S 1"]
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
