"""Natural units for parameters, so that neither a fit nor its verdict depends on the user's.

A parameter's unit is the change that moves the model by about 1, where discounts and probabilities
count as they are and rewards count in a unit of their own: that of the evidence.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.fitting.evidence import Evidence
from jaxgamma.fitting.objective import Objective
from jaxgamma.fitting.saddle import Probe
from jaxgamma.model.mdp import unchecked
from jaxgamma.runtime.backend import in_jax, xp
from jaxgamma.runtime.compiling import UNOPTIMISED, bounded_jit
from jaxgamma.runtime.control import either, norm, repeat

_SATURATED = 100  # A unit that has grown by this factor belongs to a saturated parameter.
_LOWER = 10  # A loss is clearly lower if by this many times the slope that counts as flat.
_PROBES = 8  # Random projections that estimate how far each parameter moves the model.
_SHARES = 4.0 ** np.arange(-24, 9)  # Of the change in rewards that would take the loss to 0.


class Gauge(NamedTuple):
    """A point, measured in natural units."""

    unit: Float[Array, " N"]
    measured: Float[Array, " N"]
    """The same, but inf for a parameter that has shown no unit yet."""
    loss: Float[Array, ""]
    slope: Float[Array, ""]
    """The most that the loss changes, to first order, over one unit of one parameter."""
    curvature: Float[Array, ""]
    """How fast the slope changes, going downhill."""
    saturation: Float[Array, " N"]
    """For a parameter that has all but lost its effect, the slope in a unit measured afresh."""
    escape: Float[Array, " N"]
    """At a saddle, a step in those units to a clearly lower loss. Otherwise zeros."""

    def tolerance(self, loss: Array) -> Array:
        """The slope that counts as flat. The second term serves an exact fit, whose loss is 0."""
        eps = xp.finfo(self.unit.dtype).eps
        return min(eps ** (1 / 3), 1e-4) * xp.abs(loss) + eps**0.75 * self.curvature

    def is_flat(self) -> Bool[Array, ""]:
        return (self.slope <= self.tolerance(self.loss)) & xp.isfinite(self.loss)

    def is_minimum(self) -> Bool[Array, ""]:
        return self.is_flat() & ~self.escape.any()


class _Survey(NamedTuple):
    gauge: Gauge
    slopes: Float[Array, " N"]
    """At the point itself."""
    search: Probe
    evaluations: Int[Array, ""]


def gauge(objective: Objective, x: Float[Array, " N"], largest_unit: Array) -> Gauge:
    """`largest_unit` keeps a unit from growing without end as a sigmoid saturates."""
    fresh = in_jax(_units_at, objective, x)
    measured = xp.minimum(fresh, largest_unit)
    unit = xp.where(measured < xp.inf, measured, 1)
    nudge = xp.finfo(x.dtype).eps ** (1 / 3)
    saturated = (fresh > _SATURATED * unit) & (fresh < xp.inf)

    # The loss is evaluated at the point, then just downhill and, if it is flat, wherever the search
    # for a saddle asks. All of that is one loop, so that the loss is compiled once.
    def look(survey: _Survey) -> _Survey:
        old, here, search, count = survey
        downhill = xp.where(norm(here) > 0, -nudge * (here / norm(here)), 0)
        offset = xp.where(count < 2, downhill, search.offset(nudge))
        loss, gradient = in_jax(objective.with_gradient, x + unit * offset)
        slopes = unit * gradient
        saturation = xp.where(saturated, slopes / unit * fresh, 0)
        first = old._replace(loss=loss, slope=norm(slopes), saturation=saturation)
        curvature = norm(slopes - here) / nudge
        second = old._replace(curvature=xp.where(curvature < xp.inf, curvature, 0))
        onward = search.after(nudge, loss, slopes - here)
        latest = either(count == 0, first, either(count == 1, second, old))
        here = xp.where(count == 0, slopes, here)
        return _Survey(latest, here, either(count < 2, search, onward), count + 1)

    def running(survey: _Survey) -> Array:
        return (survey.evaluations < 2) | survey.gauge.is_flat() & ~survey.search.is_done()

    zeros = xp.zeros_like(x)
    unknown = Gauge(unit, measured, zeros[0], zeros[0], zeros[0], zeros, zeros)
    start = _Survey(unknown, zeros, Probe.begin(_noise(x, np.uint32(1))), xp.int32(0))
    found, _, search, _ = repeat(running, look, start)
    lower = search.lowest < found.loss - _LOWER * found.tolerance(found.loss)
    return found._replace(escape=xp.where(lower, search.escape, 0))


def _noise(like: Array, number: Any) -> Array:
    """Fixed signs and sizes with no pattern, which is all that a projection needs."""
    place = xp.arange(1, like.size + 1, dtype=xp.uint32)
    scrambled = place * place * np.uint32(2654435761) * (2 * number + 1) + place * number
    return ((scrambled * np.uint32(2246822519) >> 8) / 2**23 - 1).astype(like.dtype)


@functools.partial(bounded_jit, options=UNOPTIMISED)
def _units_at(objective: Objective, x: Float[Array, " N"]) -> Float[Array, " N"]:
    return units(objective, objective.unravel(x))


def units(objective: Objective, params: Any) -> Float[Array, " N"]:
    x = ravel_pytree(params)[0]
    of_reward, of_rest = _sensitivities(objective, params)
    reward_unit = jnp.maximum(_reward_unit(objective, params), norm(x * of_reward))
    sensitivity = jnp.maximum(of_reward / jnp.where(reward_unit > 0, reward_unit, 1), of_rest)
    # A parameter that does not move the model here has only its own size to go by.
    own_size = jnp.where(x != 0, jnp.abs(x), jnp.inf)
    return jnp.where(sensitivity > 0, 1 / sensitivity, own_size).astype(x.dtype)


def _sensitivities(objective: Objective, params: Any) -> tuple[Array, Array]:
    """The length of each parameter's column in the Jacobian of the rewards, and of the rest."""
    x, unravel = ravel_pytree(params)

    def numbers(x: Array) -> tuple[Array, Array]:
        mdp = objective.build(unravel(x))
        leaves = jax.tree.leaves((mdp.transition, mdp.discount))
        rest = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
        by_step = mdp._originals.get("reward", mdp.reward[..., :0])
        rewards = mdp.reward, jnp.where(jnp.isfinite(by_step), by_step, 0)
        return ravel_pytree(rewards)[0], ravel_pytree(rest)[0]

    (reward, rest), pull_back = jax.vjp(numbers, x)

    def probe(number: Array) -> Array:
        of_reward = jnp.where(number % 2 == 0, _noise(reward, number), 0)
        return pull_back((of_reward, jnp.where(number % 2 == 1, _noise(rest, number), 0)))[0]

    projections = lax.map(probe, jnp.arange(2 * _PROBES, dtype=jnp.uint32))
    of_reward, of_rest = 2 * jnp.abs(projections).reshape(_PROBES, 2, -1).mean(0)
    return of_reward, of_rest


def _reward_unit(objective: Objective, params: Any) -> Array:
    """The size of the rewards that the evidence speaks of."""
    known = [term._reward_unit() for term in objective.terms if isinstance(term, Evidence)]
    if len(known) == len(objective.terms):
        return norm(jnp.stack(known))
    # A user's own loss is asked: how far downhill from here would it have the rewards go?
    mdp = objective.build(params)

    def loss(reward: Array) -> Array:
        return objective.of_model(unchecked(mdp, reward=reward))

    value, slope = jax.value_and_grad(loss)(mdp.reward)
    downhill = jnp.where(norm(slope) > 0, -slope / norm(slope), 0)
    reach = jnp.where(value != 0, jnp.abs(value), 1) / -(slope * downhill).sum()
    lengths = jnp.where(jnp.isfinite(reach), reach, 0) * _SHARES.astype(slope.dtype)
    losses = lax.map(lambda length: loss(mdp.reward + length * downhill), lengths)
    return lengths[jnp.argmin(jnp.where(jnp.isnan(losses), jnp.inf, losses))]
