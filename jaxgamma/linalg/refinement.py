"""Σ Mᵗ b from the leaks of a large sparse matrix, with all its digits. In float64, on the host.

With each row's leak l, the residual of x is b − l·x + Σ M[s,s']·(x[s'] − x[s]). The rounding of a
term is then as harmless as a rounding of M itself, and the terms are added exactly. So solving for
the residual again and again restores the digits, as long as each solve gets some of them right.
Beyond that, the states are eliminated one by one, without subtraction.
"""

from decimal import Decimal
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import diags_array

from jaxgamma.linalg import decimals, graph
from jaxgamma.linalg.matrix import Series, ordinary_horizon

Vector = Float[np.ndarray, " S"]

_SETTLED, _MOST_ROUNDS = 1e-13, 30
_DIGITS, _WORK = 30, 10**7  # Decimals do not overflow. An operation takes about a microsecond.


def sum_by_refinement(
    rows: graph.Graph, leak: Any, b: Any, transposed: bool, ordinary: Series, as_matrix: Any
) -> tuple[Any, Any]:
    """The sum, and where it fails. `as_matrix` makes something that has a `series` of a graph."""
    moves, leak = graph.without_returns(rows), leak.astype(float)
    endless = graph.reaching(moves, ~graph.reaching(moves, leak > 0))
    is_long = ordinary.spread > ordinary_horizon(b.dtype) * ordinary.size
    if (transposed and endless.any()) or not (ordinary.failed | is_long)[~endless].any():
        return ordinary.total, ordinary.failed | transposed
    system = graph.only(moves, ~endless), np.where(endless, 1, leak), b.astype(float)
    total = _by_refining(*system, transposed, as_matrix)
    total = (_by_eliminating(*system, transposed) if total is None else total).astype(b.dtype)
    return total, endless | ~np.isfinite(total)


def _by_refining(
    moves: graph.Graph, leak: Vector, b: Vector, transposed: bool, as_matrix: Any
) -> Vector | None:
    # Counted in jumps, a state that is slow to leave costs no digits.
    wait = 1 / (leak + moves.sum(1))
    jumps = diags_array(wait) @ moves
    jumps = as_matrix((jumps.T if transposed else jumps).tocsr())
    before, after = (1, wait) if transposed else (wait, 1)
    x, residual, size, last = np.zeros(len(b)), b, None, np.inf
    for _ in range(_MOST_ROUNDS):
        found = jumps.series(before * residual)
        size = after * found.size if size is None else size
        x += (change := after * found.total)
        share = (np.abs(change) / size).max()
        if found.failed.any() or not share < last:
            return None
        if share <= _SETTLED:
            return x
        residual, last = _residual(moves, leak, b, x, transposed), share
    return None


def _residual(moves: graph.Graph, leak: Vector, b: Vector, x: Vector, transposed: bool) -> Vector:
    source, target, states = graph.row_numbers(moves), moves.indices, np.arange(len(x))
    if transposed:  # What flows along a step leaves one state and enters another.
        flow = moves.data * x[source]
        places, terms = np.r_[target, source], np.r_[flow, -flow]
    else:
        places, terms = source, moves.data * (x[target] - x[source])
    return _exact_sums(np.r_[states, states, places], np.r_[b, -leak * x, terms])


def _exact_sums(places: Int[np.ndarray, " N"], terms: Float[np.ndarray, " N"]) -> Vector:
    """The sum at each place. Rounded to one grid, terms add exactly, and what is left is tiny."""
    grid = np.ldexp(2.0, np.frexp(np.bincount(places, np.abs(terms)))[1])[places]
    rounded = (terms + grid) - grid
    return np.bincount(places, rounded) + np.bincount(places, terms - rounded)


def _by_eliminating(moves: graph.Graph, leak: Vector, b: Vector, transposed: bool) -> Vector:
    """NaN if the elimination fills in too much."""
    solve = decimals.solve_transposed_in_decimals if transposed else decimals.solve_in_decimals
    budget = decimals.Budget(_WORK)
    try:
        with decimals.digits(_DIGITS):
            budget.spend(4 * moves.nnz)
            rows, leaks = decimals.rows_in_decimals(moves), list(map(Decimal, leak))
            pivots = decimals.eliminate_in_decimals(rows, leaks, budget)
            return np.array(solve(pivots, list(map(Decimal, b))), float)
    except decimals.Unsolved:
        return np.full(len(b), np.nan)
