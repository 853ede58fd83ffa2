"""Utility as the paper defines it: one step after another.

No sum here divides, and nothing is shared with the solvers, so agreement between the two means
something.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.control import repeat
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.plan import SMALL, Plan
from jaxgamma.runtime.primitive import tiled


def rounding(model: MDP) -> float:
    """η: the relative error of one mixture over actions and one sum over states."""
    return (model.n_states + model.n_actions) * float(jnp.finfo(model.reward.dtype).eps)


def step_weights(model: MDP) -> Float[Array, "S A S"]:
    """Γ·T, which is zero from a terminal state."""
    discount = model.discount.reshape(*model.reward.shape, -1)
    goes_on = model.available & ~model.terminal[:, None]
    return jnp.where(goes_on[..., None], discount, 0) * model.transition


def expect(weights: Float[Array, "*rows S"], x: Float[Array, " S"]) -> Float[Array, "*rows"]:
    """Σ weights[..., t]·x[t]."""
    return (weights * jnp.expand_dims(x, range(weights.ndim - 1))).sum(-1)


def mix(policy: Float[Array, "S A"], x: Float[Array, "S A *rest"]) -> Float[Array, "S *rest"]:
    """The average over actions."""
    policy = policy.reshape(policy.shape + (1,) * (x.ndim - 2))
    if policy.shape[1] > SMALL:
        return (policy * x).sum(1)
    return sum((policy[:, a] * x[:, a] for a in range(1, policy.shape[1])), policy[:, 0] * x[:, 0])


class Unrolled(NamedTuple):
    power: Float[Array, "S S"]
    """Mᴺ, for N so large that it has vanished, or that rounding costs it a factor of e."""
    series: Float[Array, "S S"]
    """I + M + … + Mᴺ⁻¹."""
    radius: Float[Array, ""]
    """The rate at which the last two powers fade or grow. Only a periodic M moves it off ρ."""


def ceiling(x: Array) -> float:
    """Entries saturate here, because inf·0 would destroy exact zeros."""
    return float(jnp.finfo(x.dtype).max) ** 0.4


def unroll(matrix: Float[Array, "S S"], eta: float) -> Unrolled:
    """Sum the series by repeated squaring."""
    doublings = jnp.int32(-math.log2(eta))
    return tiled(_UNROLL, matrix[0], matrix, doublings)


class _Doubling(NamedTuple):
    power: Float[Array, "S S *B"]
    series: Float[Array, "S S *B"]
    running: Bool[Array, "*B"]
    steps: Int[Array, ""]
    top: Float[Array, "*B"]
    """The largest entry of the power."""
    growth: Float[Array, "*B"]
    """By how much the last doubling before saturation multiplied `top`."""
    length: Float[Array, "*B"]
    """The steps that that doubling added."""


def _unroll(plan: Plan, matrix: Float[Array, "S S *B"], doublings: Array) -> Unrolled:
    size, cap, lanes = len(matrix), ceiling(matrix), matrix.shape[2:]

    def product(a: Array, b: Array) -> Array:
        if not lanes:
            return plan.dot(a, b)
        return functools.reduce(jnp.add, (a[:, j, None] * b[j][None] for j in range(size)))

    def capped(a: Array, b: Array, plus: Array | None = None) -> Array:
        return jnp.minimum(product(a, b) if plus is None else product(a, b) + plus, cap)

    def largest(entries: Array) -> Array:
        """Along the first axis. With lanes, XLA vectorises this only if it is written out."""
        if not lanes:
            return entries.max()
        rows = functools.reduce(jnp.maximum, entries.reshape(size, -1, *lanes))
        return functools.reduce(jnp.maximum, rows)

    # A lane that has finished is squared on with the others, which changes nothing that counts.
    def double(old: _Doubling) -> _Doubling:
        kernel = plan.materialize if lanes else operator.call
        series = kernel(lambda p, s: capped(p, s, s), old.power, old.series)
        power = kernel(lambda p: capped(p, p), old.power)
        # What is left of the series is Mᴺ times the whole. Once a state's returns to itself have
        # saturated they never come down, and only the entries that are still on their way matter.
        entries, faded = power.reshape(size * size, *lanes), jnp.finfo(power.dtype).tiny ** 0.25
        top = kernel(largest, entries)
        exploded = kernel(largest, series.reshape(size * size, *lanes)[:: size + 1]) >= cap
        moving = kernel(lambda x: largest(jnp.where(x < cap, x, 0)), entries)
        running = old.running & (jnp.where(exploded, moving, top) > faded)
        measured = old.running & (old.top > 0) & (top < cap)
        growth = jnp.where(measured, top / old.top, old.growth)
        length = jnp.where(measured, jnp.exp2(old.steps.astype(top.dtype)), old.length)
        running &= old.steps + 1 < doublings
        return _Doubling(power, series, running, old.steps + 1, top, growth, length)

    identity = jnp.eye(size, dtype=matrix.dtype)[(..., *[None] * len(lanes))]
    identity = jnp.broadcast_to(identity, matrix.shape)
    top = matrix.max((0, 1))
    start = _Doubling(matrix, identity, doublings > 0, jnp.int32(0), top, top, jnp.ones_like(top))
    end = repeat(lambda state: state.running.any(), double, start, like=matrix)
    return Unrolled(end.power, end.series, end.growth ** (1 / end.length))


_UNROLL = Kernel(_unroll, Unrolled._make(["float S S", "float S S", "float"]), takes_plan=True)


def reaching(steps: Float[Array, "S S"], targets: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """The targets, and the states with a path of positive steps to one."""

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found = state[0] | ((steps > 0) & state[0][None]).any(1)
        return found, (found != state[0]).any() & ~found.all()

    return repeat(lambda state: state[1], widen, (targets, ~targets.all()), like=steps)[0]
