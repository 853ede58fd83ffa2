"""Σ Mᵗ b for a large dense matrix that mixes quickly. It has no lanes.

A *sweep* sums a few terms of the series, and extrapolates the rest. Sweeps improve a guess until
its residual is rounding. A matrix that mixes slowly is solved directly instead.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.direct import directly, is_short
from jaxgamma.linalg.factors import factorise, substitute
from jaxgamma.linalg.lanes import every, largest, some
from jaxgamma.linalg.matrix import Series, is_modest
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import across_tile, in_groups, repeat, times, when
from jaxgamma.runtime.plan import Solver

_TERMS, _MORE_TERMS = 5, 160  # Of the series, before the rest is extrapolated.
_HORIZON_TERMS = 4
_ROUNDING = 4  # In eps, of the sizes of the terms of a residual.
_MIXED = 0.001  # The most that the last term may stray from geometric, as a share of the first.
_MOST_SWEEPS = 16
_GPU_GROUP_ENTRIES = 2**22

Vector = Float[Array, " S"]


def _sweep(matrix: Any, b: Vector, terms: int) -> tuple[Vector, Bool[Array, ""]]:
    """Roughly Σ Mᵗ b, and whether the terms had become geometric."""
    inner = matrix.plan.dot
    so_far = times(terms, lambda _, x: b + matrix.apply(x), b)
    term = b + matrix.apply(so_far) - so_far
    last = matrix.apply(term)
    overlap, length = inner(last, term), inner(term, term)
    ratio = xp.where(xp.abs(overlap) < length, overlap / length, 0)
    is_mixed = inner(last, last) - ratio * overlap <= _MIXED**2 * inner(b, b)
    return so_far + term + last / (1 - ratio), is_mixed


class _Sum(NamedTuple):
    total: Vector
    residual: Vector
    size: Vector
    sweeps_left: Int[Array, ""]


def by_sweeps(
    matrix: Any, b: Vector, magnitude: Vector, guess: Series, wanted: Any, stuck: Any
) -> Series:
    """Like `directly`. If sweeps gave up on the matrix of the guess, they are not tried.

    On a GPU, each turn of a loop makes the host wait. So there a round of policy iteration takes
    one sweep, and leaves a rough sum for the next round to improve.
    """
    plan, ones = matrix.plan, xp.ones_like(b)
    terms = _TERMS + _MORE_TERMS // len(b)  # The larger a random model is, the faster it mixes.
    # The rounding of a row's sum grows about as the square root of its length.
    allowed = max(_ROUNDING, math.isqrt(len(b))) * xp.finfo(b.dtype).eps

    def improve(old: _Sum) -> _Sum:
        change, is_mixed = _sweep(matrix, old.residual, terms)
        x = old.total + change
        residual, size = b + matrix.apply(x) - x, magnitude + matrix.apply(xp.abs(x))
        goes_on = is_mixed & some(xp.abs(residual) > allowed * size)
        return _Sum(x, residual, size, xp.where(goes_on, old.sweeps_left - 1, 0))

    def bounded_horizon() -> Vector:
        horizon = _sweep(matrix, ones, _HORIZON_TERMS)[0]
        least = -largest(matrix.apply(horizon) - horizon)  # Divided by it, M h ≤ h − 1.
        return xp.where(least > 0.01, horizon / least, xp.inf)

    tries, x = wanted & (guess.sweeps >= 0), guess.total
    first = _Sum(x, b + matrix.apply(x) - x, 0 * b, tries * (_MOST_SWEEPS - guess.sweeps))
    if plan.on_gpu and stuck is None:
        total, residual, size, left = improve(first)
        horizon = plan.when(tries & (left <= 0), bounded_horizon, ones)
    else:
        total, residual, size, left = repeat(lambda state: state.sweeps_left > 0, improve, first)
        horizon = bounded_horizon()
    is_sound = (xp.abs(residual) <= allowed * size) & is_modest(size)
    is_sound &= is_short(horizon, matrix.leak)
    found = Series.guessed(total, plan)._replace(size=size, spread=largest(size) * horizon)
    found = found._replace(sweeps=xp.where(left > 0, _MOST_SWEEPS - left, 0))
    is_exact = tries & every(is_sound if stuck is None else is_sound & ~stuck)
    gave_up = wanted & ~(is_exact | found.is_rough)
    arguments = matrix, b, magnitude, gave_up, stuck, found
    return plan.when(gave_up, lambda: _a_few_at_a_time(*arguments), found)


def _a_few_at_a_time(matrix: Any, b: Vector, *rest: Any) -> Series:
    """`directly`, on a CPU for one instance after another."""
    width = max(_GPU_GROUP_ENTRIES // len(b) ** 2, 1) if matrix.plan.on_gpu else 1
    plan = dataclasses.replace(matrix.plan, solver=Solver.LAPACK, width=width)

    def one(matrix: Any, b: Vector, magnitude: Any, wanted: Any, stuck: Any, old: Series) -> Series:
        def solved() -> Series:
            found = directly(matrix.for_solving(plan), b, magnitude, wanted, stuck)
            return found._replace(sweeps=xp.full_like(found.cause, -1), factors=None)

        return plan.when(wanted, solved, old)

    return in_groups(width, one, matrix, b, *rest)


def final_sum(matrix: Any, b: Vector, stuck: Bool[Array, " S"]) -> Series:
    """If most instances of a shared tile have one M, it is factorised once."""
    zeros = Series.guessed(xp.zeros_like(b), matrix.plan)

    def swept(wanted: Array) -> Series:
        return by_sweeps(matrix, b, xp.abs(b), zeros, wanted, stuck)

    if matrix.plan.solver is not Solver.SHARED:
        return swept(xp.bool(True))
    first = jax.tree.map(lambda x: across_tile(lambda x: x[0], x), matrix)
    is_same = (matrix.rows.factor == first.rows.factor).all()
    is_same &= (matrix.choice == first.choice).all()
    are_most = across_tile(lambda x: 2 * x.sum(0) > len(x), is_same)
    total, is_sound = when(are_most, lambda: _by_one_factorisation(first, b), (b, xp.bool(False)))
    is_open = ~(is_same & is_sound & ~stuck.any())
    return matrix.plan.when(is_open, lambda: swept(is_open), zeros._replace(total=total))


def _by_one_factorisation(matrix: Any, b: Vector) -> tuple[Vector, Bool[Array, ""]]:
    """Under `vmap`, only b differs, so each triangular solve takes the whole tile."""
    packed, is_clean = factorise(matrix.formed().rows.entries, matrix.plan)
    sides = b, xp.ones(len(b), b.dtype)
    total, horizon = (substitute(packed, x[:, None], matrix.transposed)[:, 0] for x in sides)
    return total, is_clean & (is_short(horizon, matrix.leak) & is_modest(total)).all()
