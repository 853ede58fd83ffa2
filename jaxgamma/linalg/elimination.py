"""(I − M)⁻¹ by elimination without row exchanges.

The series Σ Mᵗ converges iff every pivot is positive, so no exchange is ever needed. In Kleene's
form, X ← X + X[:,k]·X[k,:] / (1 − X[k,k]), which turns M into M + M² + …, the pivot is the only
subtraction: zeros stay exact, and small entries keep their relative accuracy.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.batching import SMALL
from jaxgamma.linalg.lanes import matmul

_BLOCK = 32

Square = Float[Array, "S S B"]


def eliminate(matrix: Square) -> tuple[Square, Bool[Array, "S B"]]:
    """M + M² + …, and the states whose pivot was not positive.

    Such a state lies in a divergent class. It is passed over, so the rows of states that cannot
    reach it are right. An entry that overflows stays infinite, and spoils no other such row.
    """
    return _by_pivots(matrix) if len(matrix) <= SMALL else _by_blocks(matrix)


def _finite(x: Array) -> Array:
    """Keeps 0·inf from making NaN in rows that have no path to the overflow."""
    return jnp.minimum(x, jnp.finfo(x.dtype).max)


def _by_pivots(matrix: Square) -> tuple[Square, Bool[Array, "S B"]]:
    def at(x: Array, k: Array | int, axis: int) -> Array:
        return lax.dynamic_index_in_dim(x, k, axis, keepdims=False, allow_negative_indices=False)

    def cross(paths: Square, k: Array | int) -> tuple[Array, Array]:
        row = at(paths, k, 0)
        pivot = 1 - at(row, k, 0)
        return _finite(at(paths, k, 1)), jnp.where(pivot > 0, _finite(row / pivot), 0)

    # Carrying the next row and column makes XLA compute them once, and update in place.
    def step(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        paths, column, row, failed = state
        # The row's own entry is the column's over the pivot, unless the row was zeroed.
        failed = failed | (states == k) & (at(row, k, 0) < at(column, k, 0))
        paths = paths + column[:, None] * row
        return paths, *cross(paths, k + 1), failed

    states = jnp.arange(len(matrix))[:, None]
    start = (matrix, *cross(matrix, 0), jnp.zeros_like(matrix[0], bool))
    paths, _, _, failed = lax.fori_loop(0, len(matrix), step, start)
    return paths, failed


def _by_blocks(matrix: Square) -> tuple[Square, Bool[Array, "S B"]]:
    size = len(matrix)
    padding = -size % _BLOCK
    padded = jnp.pad(matrix, ((0, padding), (0, padding), (0, 0)))

    def step(paths: Square, start: Array) -> tuple[Square, Array]:
        rows = _finite(lax.dynamic_slice_in_dim(paths, start, _BLOCK, 0))
        columns = _finite(lax.dynamic_slice_in_dim(paths, start, _BLOCK, 1))
        corner, failed = _by_pivots(lax.dynamic_slice_in_dim(rows, start, _BLOCK, 1))
        return paths + matmul(columns, _finite(rows + matmul(_finite(corner), rows))), failed

    paths, failed = lax.scan(step, padded, jnp.arange(0, len(padded), _BLOCK))
    return paths[:size, :size], failed.reshape(len(padded), -1)[:size]
