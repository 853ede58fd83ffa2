"""Σ Mᵗ b for a dense matrix, by elimination or by LAPACK, as the plan says.

The quick solve takes a right side of ones too. Its solution is the horizon, which is positive in
every state if and only if the series converges. If it is positive and not too long, the answer
stands. Otherwise `carefully` solves again, and finds exactly which states fail.
"""

from typing import Any

from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.elimination import eliminate, invert_small, solve_entry_by_entry, solve_small
from jaxgamma.linalg.factors import Factors, factorise, substitute
from jaxgamma.linalg.lanes import every, largest, matvec, some
from jaxgamma.linalg.matrix import (
    SINGULAR,
    Cause,
    Series,
    floored,
    is_modest,
    is_singular,
    ordinary_horizon,
)
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.plan import SMALL

Vector = Float[Array, "S *B"]
States = Bool[Array, "S *B"]


def is_short(horizon: Vector, leak: Vector | None) -> States:
    """Where a quick solve is enough. With leaks, a careful one could keep more digits."""
    longest: Any = 1 / (SINGULAR * xp.finfo(horizon.dtype).eps)
    if leak is not None:
        longest = xp.where(every(leak >= 0), ordinary_horizon(horizon.dtype), longest)
    return (horizon > 0) & (horizon < longest)


def directly(matrix: Any, b: Vector, magnitude: Vector | None, wanted: Any, stuck: Any) -> Series:
    """The series of a `Followed` that has been formed.

    Policy iteration needs sizes, and needs to know only of some states that fail. A final sum
    passes the states that are `stuck`, and fails in exactly those that reach one or diverge.
    """
    entries, plan, ones = matrix.rows.entries, matrix.plan, xp.ones_like(b)
    if on_host() and len(b) <= SMALL:
        return carefully(matrix, b, magnitude, stuck)
    if plan.on_gpu and plan.eliminates and stuck is None:
        return _without_a_branch(entries, b, floored(b, magnitude))
    sides, factors = [b, floored(b, magnitude), ones] if stuck is None else [b, ones], None
    if plan.eliminates:
        oriented = entries.swapaxes(0, 1) if matrix.transposed else entries
        sums, failed = solve_small(oriented, plan, *sides)
        is_clean = ~some(failed)
    else:
        packed, is_clean = factorise(entries, plan)
        sums = list(substitute(packed, xp.stack(sides, 1), matrix.transposed).T)
        factors, failed = Factors(packed, xp.zeros_like(is_clean)), xp.zeros_like(b, bool)
    size, horizon = xp.abs(sums[-2]), sums[-1]
    is_sound = is_short(horizon, matrix.leak) & is_modest(size)
    spread = largest(size)[None] * horizon
    if on_host():
        spread = substitute(packed, size[:, None], matrix.transposed)[:, 0]
    is_settled = is_clean & every(is_sound if stuck is None else is_sound & ~stuck)
    if stuck is not None:
        failed = stuck  # If it is settled, none is.
    elif plan.eliminates:
        is_settled |= ~is_clean
    cause = xp.full_like(b[0], Cause.DIVERGENCE, xp.int32)
    found = Series(sums[0], size, spread, failed, cause, factors=factors)

    def again() -> Series:
        careful = carefully(matrix, b, magnitude, stuck)
        return careful if factors else careful._replace(factors=None)

    return plan.when(wanted & ~is_settled, again, found)


def _without_a_branch(entries: Array, b: Vector, magnitude: Vector) -> Series:
    """A branch would make the host wait for the GPU, whose kernel can find the spread itself."""
    (found, size, spread), diverges = solve_entry_by_entry(entries, (b, magnitude), twice=True)
    overflow, singular = ~(spread < xp.inf), is_singular(size, spread)
    cause = xp.where(some(overflow), Cause.OVERFLOW, xp.where(some(singular), Cause.UNSOLVED, 0))
    cause = xp.where(some(diverges), Cause.DIVERGENCE, cause).astype(xp.int32)
    return Series(found, size, spread, diverges | overflow | singular, cause)


def carefully(matrix: Any, b: Vector, magnitude: Vector | None, stuck: States | None) -> Series:
    """The series from the whole inverse, which is kept, with zeros in the rows that fail."""
    rows, plan, leak = matrix.rows, matrix.plan, matrix.leak
    magnitude = floored(b, magnitude)
    paths = eliminate(rows.entries, plan, leak)
    size = magnitude + matvec(paths, magnitude, plan)
    spread = size + matvec(paths, xp.where(size < xp.inf, size, 0), plan)
    overflow, returns = ~(spread < xp.inf), paths.reshape(-1, *b.shape[1:])[:: len(b) + 1]
    # Spread over size is at most the trace of S. If it seems more, a path has underflowed.
    singular = is_singular(size, spread) & is_singular(1, 2 * (1 + returns).sum(0))
    failed = overflow | singular
    if leak is not None:
        # A class that nothing leaves has a pivot of 0, which makes its visits as good as infinite.
        endless = ~(paths.sum(1) < 0.5 / xp.finfo(b.dtype).tiny) | ~(size < xp.inf)
        failed = xp.where(every(leak >= 0), endless, failed)
    # Returns to a state do not depend on scaling, so only divergence makes them huge.
    diverges = some(is_singular(1, returns) | singular & ~overflow)
    cause = xp.where(some(overflow) & ~diverges, Cause.OVERFLOW, Cause.DIVERGENCE).astype(xp.int32)
    if stuck is not None or on_host():
        failed = rows.reaching(failed if stuck is None else failed | stuck, b.dtype)
    found = b + matvec(paths.swapaxes(0, 1) if matrix.transposed else paths, b, plan)
    inverse = xp.where(failed[:, None], 0, _identity(paths) + paths)
    failed = failed | some(failed)[None] if matrix.transposed else failed
    factors = Factors(inverse, xp.ones_like(diverges))
    return Series(found, size, spread, failed, cause, None, factors)


def invert(matrix: Any, stuck: States) -> tuple[Float[Array, "S S *B"], States]:
    """(I − M)⁻¹ of a formed `Followed`, with zeros in the rows that fail, and which those are."""
    entries, plan = matrix.rows.entries, matrix.plan

    def again() -> tuple[Array, Array]:
        found = carefully(matrix, xp.ones_like(entries[0]), None, stuck)
        return found.factors.entries, found.failed

    if on_host() and len(entries) <= SMALL:
        return again()
    if plan.eliminates:
        paths, failed = invert_small(entries, plan)
        inverse = _identity(entries) + paths
    else:
        packed, is_clean = factorise(entries, plan)
        inverse, failed = substitute(packed, _identity(entries), transposed=False), ~is_clean
    horizon = matvec(inverse, xp.ones_like(entries[0]), plan)
    is_settled = every(is_short(horizon, matrix.leak) & ~stuck & ~failed)
    return plan.when(~is_settled, again, (inverse, stuck))


def _identity(like: Float[Array, "S S *B"]) -> Array:
    return xp.eye(len(like), dtype=like.dtype).reshape(like.shape[:2] + (1,) * (like.ndim - 2))
