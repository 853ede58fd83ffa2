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

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.lanes import add_up, matmul
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import times
from jaxgamma.runtime.method import MEDIUM, SMALL, Method

_BLOCK, _WRITTEN_OUT = 32, 8

Entries = Float[Array, "S S B"]
Leak = Float[Array, "S B"] | None


def eliminate(matrix: Entries, method: Method, halvings: int = 0, leak: Leak = None) -> Entries:
    """M + M² + …, in the rows of the states that reach no divergent class.

    A pivot that is not positive is raised to eps, so its state's diagonal entry ends above 1/eps.
    With a `leak`, it is raised to the smallest normal number instead.
    An entry that overflows stays infinite. Neither spoils a row that has no path to it.
    Each halving makes a large matrix faster to run, and slower to compile.
    """
    if len(matrix) <= (MEDIUM if matrix.shape[-1] > 1 else SMALL):
        return _by_pivots(matrix, method, leak)
    if halvings or on_host():
        return _by_halves(matrix, method, halvings - 1, leak)
    return _by_blocks(matrix, method, leak)


def solve_small(
    matrix: Entries, method: Method, *sides: Float[Array, "S B"]
) -> list[Float[Array, "S B"]]:
    """(I − M)⁻¹ b for each right side b. A pivot that is not positive is raised to eps."""
    if method.on_gpu:
        return _solve_entry_by_entry(matrix, sides)
    system = xp.concatenate([matrix, *(b[:, None] for b in sides)], 1)
    return list(eliminate_small(system, method, drop=True).swapaxes(0, 1))


def eliminate_small(system: Float[Array, "S N B"], method: Method, drop: bool = False) -> Array:
    """(I − M)⁻¹ times the system, whose first columns are M. With `drop`, those are left out.

    The steps are written out. Each takes several pivots, so that the system is read less often.
    The system may have lanes or not.
    """

    def pivot_rows(first: int, count: int, system: Array) -> Array:
        rows, column = system[first : first + count], 0 if drop else first
        for k in range(count):
            share = 1 / xp.maximum(1 - rows[k, column + k], xp.finfo(rows.dtype).eps)
            rows = rows + (rows[:, column + k] * share[None])[:, None] * rows[None, k]
        return rows[:, count:] if drop else rows

    def updated(first: int, system: Array, rows: Array) -> Array:
        rest, column = (system[:, len(rows) :], 0) if drop else (system, first)
        return add_up([rest, *(system[:, column + k, None] * x[None] for k, x in enumerate(rows))])

    size = len(system)
    pivots = 2 if system.ndim == 3 else 4  # With lanes, more pivots at once gain nothing.
    for first in range(0, size, pivots):
        count = min(pivots, size - first)
        rows = method.materialize(functools.partial(pivot_rows, first, count), system)
        system = method.materialize(functools.partial(updated, first), system, rows)
    return system


@jax.jit
def _solve_entry_by_entry(matrix: Entries, sides: Sequence[Array]) -> list[Array]:
    """XLA fuses this into one GPU kernel, which has a thread for each lane."""
    matrix, size = lax.optimization_barrier(matrix), len(matrix)
    rows = [[*matrix[i], *(b[i] for b in sides)] for i in range(size)]
    for k in range(size):
        share = 1 / jnp.maximum(1 - rows[k][k], jnp.finfo(matrix.dtype).eps)
        rows[k][k + 1 :] = pivot_row = [x * share for x in rows[k][k + 1 :]]
        for row in rows[k + 1 :]:
            row[k + 1 :] = [x + row[k] * y for x, y in zip(row[k + 1 :], pivot_row, strict=True)]
    solutions = [[row[size + i] for row in rows] for i in range(len(sides))]
    for x, k in itertools.product(solutions, reversed(range(size))):
        x[k] = add_up([x[k], *(rows[k][j] * x[j] for j in range(k + 1, size))])
    stacked = jnp.stack(lax.optimization_barrier([x for column in solutions for x in column]))
    return jnp.split(stacked, len(sides))


def _finite(x: Array) -> Array:
    """Keeps 0·inf from making NaN in rows that have no path to the overflow."""
    return xp.minimum(x, xp.finfo(x.dtype).max)


def _by_pivots(matrix: Entries, method: Method, leak: Leak) -> Entries:
    size, limits = len(matrix), xp.finfo(matrix.dtype)
    matrix = matrix if leak is None else xp.concatenate([matrix, leak[:, None]], 1)

    def at(x: Array, k: Array | int, axis: int) -> Array:
        if on_host():
            return x.take(k, axis, mode="clip")
        return lax.dynamic_index_in_dim(x, k, axis, keepdims=False, allow_negative_indices=False)

    def cross(paths: Entries, k: Array | int) -> tuple[Array, Array]:
        row = at(paths, k, 0)
        if leak is None:
            pivot = xp.maximum(1 - at(row, k, 0), limits.eps)
        else:
            pivot = xp.maximum(_sum_from(k + 1, row[None])[0], limits.tiny)
        return _finite(at(paths, k, 1)), _finite(row / pivot)

    # Carrying the next row and column makes XLA compute them once, and update in place.
    def step(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        paths, column, row = state
        paths = paths + column[:, None] * row[None]
        return paths, *cross(paths, k + 1)

    if not (method.on_gpu and method.written_out) or size > _WRITTEN_OUT or leak is not None:
        return times(size, step, (matrix, *cross(matrix, 0)))[0][:, :size]
    for k in range(size):  # On a GPU, this takes one launch a step, and a loop takes four.
        column, row = cross(matrix, k)
        matrix = lax.optimization_barrier(matrix + column[:, None] * row[None])
    return matrix


def _sum_from(column: Array | int, rows: Float[Array, "R N B"]) -> Float[Array, "R B"]:
    return xp.where(xp.arange(rows.shape[1])[None, :, None] >= column, rows, 0).sum(1)


def _by_halves(matrix: Entries, method: Method, halvings: int, leak: Leak) -> Entries:
    """First the paths that stay in the upper half, then those that pass through the lower."""

    def product(a: Array, b: Array) -> Array:
        return matmul(_finite(a), _finite(b), method)

    half = len(matrix) // 2
    (upper, down), (up, lower) = (xp.split(x, [half], 1) for x in xp.split(matrix, [half]))
    upper = eliminate(upper, method, halvings, None if leak is None else leak[:half] + down.sum(1))
    if leak is not None:
        leaked = leak[:half, None] + product(upper, leak[:half, None])
        leak = leak[half:] + product(up, leaked)[:, 0]
    down = down + product(upper, down)
    lower = eliminate(lower + product(up, down), method, halvings, leak)
    up = up + product(up, upper)
    up = up + product(lower, up)
    upper = upper + product(down, up)
    down = down + product(down, lower)
    return xp.concatenate([xp.concatenate(row, 1) for row in ((upper, down), (up, lower))])


def _by_blocks(matrix: Entries, method: Method, leak: Leak) -> Entries:
    size = len(matrix)
    blocks = -(-size // _BLOCK)
    width = -(-size // blocks)
    padding = blocks * width - size
    padded = xp.pad(matrix, ((0, padding), (0, padding), (0, 0)))
    if leak is not None:
        padded = xp.concatenate([padded, xp.pad(leak, ((0, padding), (0, 0)))[:, None]], 1)

    def step(block: Array, paths: Entries) -> Entries:
        start = block * width
        rows = _finite(lax.dynamic_slice_in_dim(paths, start, width, 0))
        columns = _finite(lax.dynamic_slice_in_dim(paths, start, width, 1))
        leaving = None if leak is None else _sum_from(start + width, rows)
        corner = _finite(
            _by_pivots(lax.dynamic_slice_in_dim(rows, start, width, 1), method, leaving)
        )
        return paths + matmul(columns, _finite(rows + matmul(corner, rows, method)), method)

    return lax.fori_loop(0, blocks, step, padded)[:size, :size]


Solve = Callable[[Float[Array, "R S B"]], Float[Array, "R S B"]]


def factorise(matrix: Float[Array, "S S B"]) -> tuple[Solve, Bool[Array, " B"]]:
    """b ↦ (I − M)⁻¹ b by LAPACK, and the lanes in which no pivot was exchanged or negative.

    An exchange would lose the exact zeros and the test by pivots. Partial pivoting makes none on
    (I − M)ᵀ when the rows of M sum to at most 1. For other M, the rows of (I − M)ᵀ are scaled by
    falling powers of two, which changes no digit and favours the diagonal.

    On a CPU, give it only one lane. Two batched LAPACK calls in one program can deadlock JAX 0.10.
    """
    size, dtype = len(matrix), matrix.dtype
    spare_exponent = np.finfo(dtype).maxexp // 3
    scale = np.exp2(-(np.arange(size) * spare_exponent // size)).astype(dtype)
    system = (xp.eye(size, dtype=dtype) - xp.moveaxis(matrix, -1, 0)) * scale[None, None]
    factors, exchanges, solve = (_by_scipy if on_host() else _by_xla)(system)
    pivots = xp.diagonal(factors, axis1=1, axis2=2)
    clean = ((exchanges == np.arange(size)[None]) & (pivots > 0)).all(1)
    return lambda b: solve(b) * scale[None, :, None], clean


def _by_xla(system: Float[Array, "B S S"]) -> tuple[Array, Array, Solve]:
    factors, exchanges, _ = lax.linalg.lu(jnp.swapaxes(system, 1, 2))

    def solve(b: Array) -> Array:
        x = lax.linalg.triangular_solve(factors, b.T, left_side=True, transpose_a=True)
        return lax.linalg.triangular_solve(
            factors, x, left_side=True, transpose_a=True, lower=True, unit_diagonal=True
        ).T

    return factors, exchanges, solve


def _by_scipy(system: Float[Array, "1 S S"]) -> tuple[Array, Array, Solve]:
    from scipy.linalg import get_lapack_funcs  # Small models do not wait for this import.

    getrf, getrs = get_lapack_funcs(("getrf", "getrs"), (system,))
    factors, exchanges, _ = getrf(system[0].T, overwrite_a=True)

    def solve(b: Array) -> Array:
        return getrs(factors, exchanges, b[..., 0].T, trans=1)[0].T[..., None]

    return factors[None], exchanges[None], solve
