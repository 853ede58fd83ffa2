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
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxgamma.linalg.lanes import add_up
from jaxgamma.linalg.matrix import SINGULAR
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import times
from jaxgamma.runtime.plan import SMALL, Plan

_PIVOTS, _BLOCK = 4, 32
Entries = Float[Array, "S S *B"]


def solve_small(matrix: Entries, plan: Plan, *sides: Float[Array, "S *B"]) -> list[Array]:
    """(I − M)⁻¹ b for each right side b, of which the last is all ones.

    A state whose pivot fails ends there, with a huge negative number on the last side. So the last
    solution, which is the horizon, is negative in the states that reach it.
    """
    marks = [0.0] * (len(sides) - 1) + [-(float(xp.finfo(matrix.dtype).max) ** 0.5)]
    if plan.on_gpu:
        return _solve_entry_by_entry(matrix, sides, tuple(marks))
    system = xp.concatenate([matrix, *(b[:, None] for b in sides)], 1)
    return list(_written_out(system, plan, marks).swapaxes(0, 1))


def invert_small(matrix: Entries, plan: Plan) -> Entries:
    """M + M² + …, or NaN if a pivot fails."""
    return _written_out(matrix, plan, None)


def _written_out(system: Float[Array, "S N *B"], plan: Plan, marks: list[float] | None) -> Array:
    """(I − M)⁻¹ times the system, whose first columns are M. With `marks`, those are left out.

    Each step takes several pivots, so that the system is read less often.
    """
    drops, apart = marks is not None, _fenced if plan.on_gpu else plan.materialize

    def pivot_rows(first: int, count: int, system: Array) -> Array:
        rows, column = system[first : first + count], 0 if drops else first
        failed = np.full(rows.shape[1], 0 if drops else np.nan, rows.dtype)
        failed[len(failed) - len(marks or ()) :] = marks or ()
        for k in range(count):
            row = _pivot_row(
                rows[k], rows[k, column + k], failed.reshape(-1, *[1] * (rows.ndim - 2))
            )
            rows = rows + rows[:, column + k, None] * row[None]
        return rows[:, count:] if drops else rows

    def updated(first: int, system: Array, rows: Array) -> Array:
        rest, column = (system[:, len(rows) :], 0) if drops else (system, first)
        return add_up([rest, *(system[:, column + k, None] * x[None] for k, x in enumerate(rows))])

    size = len(system)
    for first in range(0, size, _PIVOTS):
        rows = pivot_rows(first, min(_PIVOTS, size - first), system)
        system = apart(functools.partial(updated, first), system, rows)
    return system


def _fenced(f: Callable[..., Array], *args: Array) -> Array:
    return lax.optimization_barrier(f(*lax.optimization_barrier(args)))


def _pivot_row(row: Array, stays: Array, failed: Any) -> Array:
    return jnp.where(
        1 - stays > SINGULAR * jnp.finfo(row.dtype).eps, row * (1 / (1 - stays)), failed
    )


@functools.partial(jax.jit, static_argnums=2)
def _solve_entry_by_entry(matrix: Entries, sides: Sequence[Array], marks: Any) -> list[Array]:
    """XLA fuses this into one GPU kernel, which has a thread for each lane."""
    matrix, size = lax.optimization_barrier(matrix), len(matrix)
    rows = [[*matrix[i], *(b[i] for b in sides)] for i in range(size)]
    for k in range(size):
        pairs = zip(rows[k][k + 1 :], (0.0,) * (size - k - 1) + marks, strict=True)
        rows[k][k + 1 :] = pivot_row = [_pivot_row(x, rows[k][k], mark) for x, mark in pairs]
        for row in rows[k + 1 :]:
            row[k + 1 :] = [x + row[k] * y for x, y in zip(row[k + 1 :], pivot_row, strict=True)]
    solutions = [[row[size + i] for row in rows] for i in range(len(sides))]
    for x, k in itertools.product(solutions, reversed(range(size))):
        x[k] = add_up([x[k], *(rows[k][j] * x[j] for j in range(k + 1, size))])
    stacked = jnp.stack(lax.optimization_barrier([x for column in solutions for x in column]))
    return list(stacked.reshape(len(sides), *sides[0].shape))


def eliminate(matrix: Entries, plan: Plan, leak: Float[Array, "S *B"] | None = None) -> Entries:
    """M + M² + …, in the rows of the states that reach no divergent class. It is a short loop.

    A pivot that is not positive is raised to eps, so its state's diagonal entry ends above 1/eps.
    If no `leak` is negative, the pivots come from the leaks, and are raised to the smallest normal
    number instead. An entry that overflows stays infinite. Neither spoils a row with no path to it.
    """
    size = len(matrix)
    is_exact = None if leak is None else (leak >= 0).all(0)
    system = matrix if leak is None else xp.concatenate([matrix, xp.maximum(leak, 0)[:, None]], 1)
    if size <= SMALL or matrix.ndim > 2:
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
