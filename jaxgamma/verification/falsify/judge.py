"""By how much a claim fails, and which way that grows, on many trials at once.

Compiling takes most of a search's time, so at each size one program serves to sample, to climb and
to round.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.runtime.control import highest
from jaxgamma.runtime.plan import planned_platform
from jaxgamma.runtime.user_functions import for_each
from jaxgamma.verification.claims.check import Claim, entries
from jaxgamma.verification.falsify.trials import Trial, is_real, pick

WIDTH = 32
"""Trials in one call."""
FAINT = 1e-9
"""A failure by less than this may be rounding, in a claim that leaves no room for it."""
# A rounding error of one unit in the last place often comes out the same twice, so there are many.
_NUDGES = np.linspace(-3e-13, 2e-13, 24)


class Margin(NamedTuple):
    """Of a claim's worst entry. Where nothing was compared, the numbers are −inf."""

    violated: Any
    excess: Any
    """Error minus tolerance, or NaN."""
    ratio: Any
    """Error over tolerance, or the excess where the tolerance is not positive."""
    scale: Any
    """The size of the tolerance."""


class Judged(NamedTuple):
    margin: Margin
    model: Any
    slope: list[Any]
    """In each of the trial's `coordinates`."""


def coordinates(trial: Trial) -> list[Any]:
    """The arrays that a climb moves."""
    return [x for x in jax.tree.leaves((trial.point, trial.inputs)) if is_real(x)]


def moved_to(trial: Trial, new: list[Any]) -> Trial:
    rest = iter(new)
    old = trial.point, trial.inputs
    point, inputs = jax.tree.map(lambda x: next(rest) if is_real(x) else x, old)
    return trial._replace(point=point, inputs=inputs)


def _margin(claim: Claim, trial: Trial) -> tuple[Margin, Any]:
    model = trial.settled()
    check = claim(model, trial.argument())
    error, tolerance, applies = map(jnp.ravel, entries("The claim", check))
    compared = applies & (tolerance != jnp.inf)
    error, tolerance = jnp.where(compared, error, 0), jnp.where(compared, tolerance, 0)
    excess = error - tolerance
    ratio = jnp.where(tolerance > 0, error / jnp.where(tolerance > 0, tolerance, 1), excess)
    excess, ratio = (highest(x, where=compared, initial=-jnp.inf) for x in (excess, ratio))
    scale = jnp.abs(tolerance).max(initial=0)
    return Margin(~(error <= tolerance).all(), excess, ratio, scale), model


def judging(claim: Claim, with_slope: bool) -> Callable[[Trial, Array, Array], Judged]:
    """The program. The slope is of the ratio in the marked trials, and of the excess elsewhere."""

    def judge(trials: Trial, by_ratio: Array, slope_wanted: Array) -> Judged:
        def one(row: tuple[Trial, Array]) -> Judged:
            trial, by_ratio = row

            def height(at: list[Array]) -> tuple[Array, tuple[Margin, Any]]:
                margin, model = _margin(claim, moved_to(trial, at))
                return jnp.where(by_ratio, margin.ratio, margin.excess), (margin, model)

            if not with_slope:
                return Judged(*_margin(claim, trial), [])
            at = coordinates(trial)
            value, pull, found = jax.vjp(height, at, has_aux=True)
            flat = [jnp.zeros_like(x) for x in at]
            slope = lax.cond(slope_wanted, lambda: pull(jnp.ones_like(value))[0], lambda: flat)
            return Judged(*found, slope)

        # One model at a time needs the fewest kernels, and compiling is most of a search.
        each = lax.map if planned_platform() == "cpu" else for_each
        return each(one, (trials, by_ratio))

    return judge


class Judge:
    """A compiled `judging`, on NumPy arrays."""

    def __init__(self, program: Callable[..., Judged]) -> None:
        self._program = program

    def __call__(self, trials: Trial) -> Margin:
        count, unmarked = len(trials.key_data), np.zeros(WIDTH, bool)
        groups = (pick(trials, np.arange(i, i + WIDTH) % count) for i in range(0, count, WIDTH))
        parts = [self._program(group, unmarked, np.False_).margin for group in groups]
        return jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)

    def with_slope(self, trials: Trial, by_ratio: np.ndarray) -> Judged:
        """On exactly `WIDTH` trials."""
        return jax.tree.map(np.asarray, self._program(trials, by_ratio, np.True_))

    def firm_excess(self, trials: Trial) -> np.ndarray:
        """The excess where it is no accident of rounding, and 0 elsewhere.

        A true excess barely moves when the trial is nudged in its last digits, but one made of
        rounding errors changes altogether.
        """
        excess = self(trials).excess
        firm = np.flatnonzero(np.isfinite(excess) & (excess > 0))
        for nudges in np.split(_NUDGES, [1, 4]):
            if len(firm):
                copies = pick(trials, np.repeat(firm, len(nudges)))
                moved = self(_nudged(copies, np.tile(nudges, len(firm)))).excess
                own = excess[firm, None]
                firm = firm[(np.abs(moved.reshape(len(firm), -1) - own) < own / 1000).all(1)]
        return np.where(np.isin(np.arange(len(excess)), firm), excess, 0)


def _nudged(trials: Trial, nudges: np.ndarray) -> Trial:
    def times(x: np.ndarray, sign: int = 1) -> np.ndarray:
        factor = (1 + sign * nudges).reshape(-1, *[1] * (x.ndim - 1))
        return (x * factor).astype(x.dtype) if is_real(x) else x

    def nudge(x: Any) -> Any:
        if not isinstance(x, MDP):
            return times(x)
        reward, discount = times(np.asarray(x.reward)), times(np.asarray(x.discount), -1)
        return unchecked(x, reward=reward, discount=discount)

    model, inputs = jax.tree.map(nudge, trials[:2], is_leaf=lambda x: isinstance(x, MDP))
    return trials._replace(model=model, inputs=inputs, at_point=np.zeros_like(trials.at_point))
