"""Σ Mᵗ b for a large dense matrix that mixes quickly. It has no lanes.

A *sweep* sums a few terms of the series, and extrapolates the rest. Each call of `by_a_sweep`
improves its guess by one, so that policy iteration wastes no digits on a passing policy. The sum is
finished when its residual is rounding. A matrix that mixes slowly is solved directly.
"""

import dataclasses
import math
from typing import Any

import jax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.direct import directly, is_short
from jaxgamma.linalg.factors import factorise, substitute
from jaxgamma.linalg.matrix import Series, is_modest
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import across_tile, in_groups, repeat, times, when
from jaxgamma.runtime.plan import Solver

_TERMS, _MORE_TERMS = 5, 160  # Of the series, before the rest is extrapolated.
_HORIZON_TERMS = 4
_ROUNDING = 4  # In eps, of the sizes of the terms of a residual.
_MIXED = 0.001  # The most that the last term may stray from geometric, as a share of the first.
_MOST_SWEEPS = 32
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


def by_a_sweep(
    matrix: Any, b: Vector, magnitude: Vector | None, guess: Series, wanted: Any, stuck: Any
) -> Series:
    """Like `directly`, but the result may be rough."""
    plan, sweeps, x = matrix.plan, guess.sweeps, guess.total
    assert sweeps is not None
    residual, paid = b + matrix.apply(x) - x, xp.abs(b) if magnitude is None else magnitude
    # The rounding of a row's sum grows about as the square root of its length.
    allowed = max(_ROUNDING, math.isqrt(len(b))) * xp.finfo(b.dtype).eps
    sweeping = wanted & (sweeps >= 0)
    is_far = sweeping & ~(xp.abs(residual).max() <= 2 * allowed * (paid + xp.abs(x)).max())
    # A tile finishes together, so that it needs the horizons only once.
    is_close = sweeping & ~across_tile(lambda x: x.any(0), is_far)

    def finished() -> tuple[Vector, Vector, Array]:
        size = paid + matrix.apply(xp.abs(x))
        horizon = _sweep(matrix, xp.ones_like(b), _HORIZON_TERMS)[0]
        least = (horizon - matrix.apply(horizon)).min()  # Scaled by it, M h ≤ h − 1.
        is_sound = is_short(horizon / least, matrix.leak) & (horizon > 0) & is_modest(size)
        is_sound &= xp.abs(residual) <= allowed * size
        return (
            size,
            horizon / least,
            is_sound.all() & (least > 0.01) & ~xp.any(stuck is not None and stuck),
        )

    size, horizon, is_exact = plan.when(is_close, finished, (paid + xp.abs(x), b, is_close))
    terms = _TERMS + _MORE_TERMS // len(b)  # The larger a random model is, the faster it mixes.
    goes_on = sweeping & ~is_exact
    change, is_mixed = plan.mostly(
        goes_on, lambda: _sweep(matrix, residual, terms), (0 * b, goes_on)
    )
    count = xp.where(is_exact, 0, sweeps + xp.where(is_close, _MOST_SWEEPS // 4, 1))
    found = Series.guessed(x + change, plan)._replace(
        size=size, spread=size.max() * horizon, sweeps=count
    )
    gave_up = wanted & ~is_exact & ~(is_mixed & (count < _MOST_SWEEPS))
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


def by_sweeps(matrix: Any, b: Vector, stuck: Bool[Array, " S"]) -> Series:
    """The final sum. If most instances of a shared tile have one M, it is factorised once."""
    found, is_open = Series.guessed(xp.zeros_like(b), matrix.plan), xp.ones_like(stuck[0])
    if matrix.plan.solver is Solver.SHARED:
        first = jax.tree.map(lambda x: across_tile(lambda x: x[0], x), matrix)
        is_same = (matrix.rows.factor == first.rows.factor).all() & (
            matrix.choice == first.choice
        ).all()
        are_most = across_tile(lambda x: 2 * x.sum(0) > len(x), is_same)
        total, is_sound = when(are_most, lambda: _by_one_factorisation(first, b), (b, ~is_open))
        is_open = ~(is_same & is_sound & ~stuck.any())
        found = found._replace(total=xp.where(is_open, 0, total))

    def improve(state: tuple[Series, Array]) -> tuple[Series, Array]:
        new = by_a_sweep(matrix, b, None, *state, stuck)
        return new, new.is_rough

    def swept() -> Series:
        return repeat(lambda state: state[1], improve, (found, is_open))[0]

    return matrix.plan.when(is_open, swept, found) if matrix.plan.on_gpu else swept()


def _by_one_factorisation(matrix: Any, b: Vector) -> tuple[Vector, Bool[Array, ""]]:
    """Under `vmap`, only b differs, so each triangular solve takes the whole tile."""
    packed, is_clean = factorise(matrix.formed().rows.entries)
    total, horizon = (
        substitute(packed, x[:, None], matrix.transposed)[:, 0]
        for x in (b, xp.ones(len(b), b.dtype))
    )
    return total, is_clean & (is_short(horizon, matrix.leak) & is_modest(total)).all()
