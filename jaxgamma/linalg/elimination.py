"""(I − M)⁻¹ by elimination without row exchanges.

The series Σ Mᵗ converges iff every pivot is positive, so no exchange is ever needed. In Kleene's
form, X ← X + X[:,k]·X[k,:] / (1 − X[k,k]), which turns M into M + M² + …, the pivot is the only
subtraction: zeros stay exact, and small entries keep their relative accuracy.

That subtraction can go too (Grassmann, Taksar and Heyman). Each row's *leak*, which is 1 minus its
sum, is then carried as one more column, and a pivot is the sum of the columns that remain.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgamma.linalg.lanes import add_up, every
from jaxgamma.linalg.matrix import SINGULAR
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import times
from jaxgamma.runtime.plan import Plan

_PIVOTS, _BLOCK = 4, 32
Entries = Float[Array, "S S *B"]


def solve_small(matrix: Entries, plan: Plan, *sides: Float[Array, "S *B"]) -> tuple[list, Array]:
    """(I − M)⁻¹ b for each right side b, and the states whose pivot failed, which are left out."""
    if plan.on_gpu:
        return solve_entry_by_entry(matrix, sides, twice=False)
    system = xp.concatenate([matrix, *(b[:, None] for b in sides)], 1)
    sums, failed = _written_out(system, plan, drops=True)
    return list(sums.swapaxes(0, 1)), failed


def invert_small(matrix: Entries, plan: Plan) -> tuple[Entries, Array]:
    """M + M² + …, and the states whose pivot failed."""
    return _written_out(matrix, plan, drops=False)


def _written_out(system: Float[Array, "S N *B"], plan: Plan, drops: bool) -> tuple[Array, Array]:
    """(I − M)⁻¹ times the system, whose first columns are M, and are left out if it `drops` them.

    Each step takes several pivots, so that the system is read less often.
    """

    def updated(first: int, system: Array, rows: Array) -> Array:
        rest, column = (system[:, len(rows) :], 0) if drops else (system, first)
        return add_up([rest, *(system[:, column + k, None] * x[None] for k, x in enumerate(rows))])

    shares, apart = [], _fenced if plan.on_gpu else plan.materialize
    for first in range(0, len(system), _PIVOTS):
        rows, column = system[first : first + _PIVOTS], 0 if drops else first
        for k in range(0, len(rows), 2):
            scaled, share = _pivot_rows(rows[k : k + 2], column + k)
            terms = (rows[:, column + k + i, None] * row for i, row in enumerate(scaled))
            rows = add_up([rows, *terms])
            shares += [share] * len(scaled)
        rows = rows[:, len(rows) :] if drops else rows
        system = apart(functools.partial(updated, first), system, rows)
    return system, jnp.stack(shares) == 0


def _pivot_rows(rows: Array, column: int) -> tuple[list[Array], Array]:
    """One or two rows times the inverse of their corner, and one over its determinant, or 0.

    XLA makes a kernel of each division, so two pivots share one.
    """
    corner = [[row[None, column + j, None] for j in range(len(rows))] for row in rows]
    if len(rows) == 1:
        share = _share(1 - corner[0][0], 1)
        return [rows[:1] * share], share[0, 0]
    (a, b), (c, d) = corner
    share = _share(jnp.where(_is_lost(1 - a, 1), 0, (1 - a) * (1 - d) - b * c), jnp.abs(1 - a))
    upper, lower = rows[:1], rows[1:]
    scaled = (1 - d) * upper + b * lower, c * upper + (1 - a) * lower
    return [row * share for row in scaled], share[0, 0]


def _fenced(f: Callable[..., Array], *args: Array) -> Array:
    return lax.optimization_barrier(f(*lax.optimization_barrier(args)))


def _is_lost(pivot: Array, scale: Any) -> Array:
    return pivot <= SINGULAR * jnp.finfo(pivot.dtype).eps * scale


def _share(pivot: Array, scale: Any) -> Array:
    return 1 / jnp.where(_is_lost(pivot, scale), jnp.inf, pivot)


@functools.partial(jax.jit, static_argnames="twice")
def solve_entry_by_entry(
    matrix: Entries, sides: Sequence[Array], twice: bool
) -> tuple[list, Array]:
    """As `solve_small`, and if `twice`, with the last solution as one more right side.

    XLA fuses this into one GPU kernel, which has a thread for each lane.
    """
    rows, shares, size = [list(row) for row in lax.optimization_barrier(matrix)], [], len(matrix)
    for k in range(size):
        shares.append(_share(1 - rows[k][k], 1))
        for row in rows[k + 1 :]:
            row[k] *= shares[k]
            row[k + 1 :] = [row[j] + row[k] * rows[k][j] for j in range(k + 1, size)]

    def substituted(b: Any) -> list[Array]:
        x = list(b)
        for i in range(size):
            x[i] = add_up([x[i], *(rows[i][j] * x[j] for j in range(i))])
        for i in reversed(range(size)):
            x[i] = shares[i] * add_up([x[i], *(rows[i][j] * x[j] for j in range(i + 1, size))])
        return x

    solutions = [substituted(b) for b in sides]
    solutions += [substituted(solutions[-1])] if twice else []
    stacked = jnp.stack(lax.optimization_barrier([*itertools.chain(*solutions), *shares]))
    *sums, shares = stacked.reshape(-1, *sides[0].shape)
    return sums, shares == 0


def eliminate(matrix: Entries, plan: Plan, leak: Float[Array, "S *B"] | None = None) -> Entries:
    """M + M² + …, in the rows of the states that reach no divergent class. It is a short loop.

    A pivot that is not positive is raised to eps, so its state's diagonal entry ends above 1/eps.
    If no `leak` is negative, the pivots come from the leaks, and are raised to the smallest normal
    number instead. An entry that overflows stays infinite. Neither spoils a row with no path to it.
    """
    size = len(matrix)
    is_exact = None if leak is None else every(leak >= 0)
    system = matrix if leak is None else xp.concatenate([matrix, xp.maximum(leak, 0)[:, None]], 1)
    if size <= 3 * _BLOCK:
        return _by_pivots(system, is_exact)
    blocks = -(-size // _BLOCK)
    width = -(-size // blocks)
    padding = (0, blocks * width - size)
    parts = xp.pad(matrix, (padding, padding)), xp.pad(system[:, size:], (padding, (0, 0)))

    def step(block: Array, paths: Array) -> Array:
        start = block * width
        rows, columns = (_finite(_window(paths, start, width, axis)) for axis in (0, 1))
        corner = _window(rows, start, width, 1)
        if leak is not None:
            corner = xp.concatenate([corner, _sum_from(start + width, rows.T)[:, None]], 1)
        corner = _finite(_by_pivots(corner, is_exact))
        return paths + plan.dot(columns, _finite(rows + plan.dot(corner, rows)))

    return times(blocks, step, xp.concatenate(parts, 1))[:size, :size]


def _by_pivots(system: Float[Array, "S N *B"], is_exact: Array | None) -> Entries:
    size, limits = len(system), xp.finfo(system.dtype)

    def step(k: Array, paths: Array) -> Array:
        row, column = _window(paths, k, 1, 0), _window(paths, k, 1, 1)
        pivot = xp.maximum(1 - _window(row, k, 1, 1), limits.eps)
        if is_exact is not None:
            from_leaks = xp.maximum(_sum_from(k + 1, row[0]), limits.tiny)
            pivot = xp.where(is_exact, from_leaks, pivot[0, 0])[None, None]
        return paths + _finite(column) * _finite(row * (1 / pivot))

    return times(size, step, system)[:, :size]


def _window(x: Array, start: Any, width: int, axis: int) -> Array:
    if on_host():
        return x[(slice(None),) * axis + (slice(start, start + width),)]
    return lax.dynamic_slice_in_dim(x, start, width, axis, allow_negative_indices=False)


def _sum_from(first: Array | int, x: Float[Array, "N ..."]) -> Array:
    is_later = xp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) >= first
    return xp.where(is_later, x, 0).sum(0)


def _finite(x: Array) -> Array:
    """Keeps 0·inf from making NaN in rows that have no path to the overflow."""
    return xp.minimum(x, xp.finfo(x.dtype).max)
