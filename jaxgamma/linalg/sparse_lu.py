"""Σ Mᵗ b by sparse LU, in float64 on the host, and a forecast of how much the factors fill in.

No rows are exchanged. So the series converges if and only if every pivot is positive, and each
state's sum is accurate relative to its own size, whatever the scale of the others.

The forecast measures the *width* of a graph: about how many states must be cut to split it. The
width is 1 for a line or a tree, the side of a grid, and a large share of all states for a random
graph. The factors hold at most width × S entries.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse import block_array, csc_array, csgraph, eye_array
from scipy.sparse.linalg import spilu

from jaxgamma.linalg import graph
from jaxgamma.linalg.graph import Graph, Rows, States
from jaxgamma.linalg.matrix import SINGULAR, Cause, Series, is_singular

Vector = Float[np.ndarray, " S"]

_MANY_NEIGHBOURS = 200
_NUDGES = 0, 2, 5, 11  # In eps. SuperLU gives up at a pivot of exactly zero.


class Factors(NamedTuple):
    solve: Callable[[Vector], Vector]
    """b ↦ (I − M)⁻¹ b, or NaN."""
    entries: int


class _Reordered(NamedTuple):
    """SuperLU's factors of a matrix whose states were put in that order first."""

    lu: Any
    order: np.ndarray

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.lu, name)
        return found[np.argsort(self.order)] if name in ("perm_r", "perm_c") else found

    def solve(self, b: Vector) -> Vector:
        x = np.empty_like(b)
        x[self.order] = self.lu.solve(b[self.order])
        return x


def _lu(system: csc_array) -> Any:
    """In an order that keeps the fill low.

    Minimum degree takes quadratic time on any hub, and COLAMD fills everything in after a long row.
    """
    columns, rows = np.diff(system.indptr), np.bincount(system.indices, minlength=system.shape[0])
    many = max(_MANY_NEIGHBOURS, HUB * rows.mean())
    if rows.max() <= many:
        return _superlu(system, "COLAMD" if columns.max() > many else "MMD_AT_PLUS_A")
    hub = np.maximum(rows, columns) > many
    others = np.flatnonzero(~hub)
    place = _superlu(system[others][:, others].tocsc(), "MMD_AT_PLUS_A").perm_c
    order = np.r_[others[np.argsort(place)], np.flatnonzero(hub)]
    return _Reordered(_superlu(system[order][:, order].tocsc(), "NATURAL"), order)


class _Singular(Exception):
    """A pivot is exactly zero."""


def _superlu(system: csc_array, ordering: str) -> Any:
    if not system.diagonal().all():
        raise _Singular
    try:
        # With nothing dropped this is the whole LU. SciPy's `splu` can crash on a singular matrix.
        # Wider panels and padded supernodes take up to three times as long on these matrices.
        return spilu(
            system,
            drop_tol=0,
            drop_rule="basic",
            permc_spec=ordering,
            diag_pivot_thresh=0,
            relax=1,
            panel_size=1,
            options={"SymmetricMode": True},
        )
    except RuntimeError as error:  # SuperLU has one type of error, for both causes.
        if "singular" in str(error).lower():
            raise _Singular from error
        raise MemoryError(
            f"There is not enough memory to factorise {system.shape[0]:,} states ({error})."
        ) from error


def _system(matrix: Graph) -> csc_array:
    return (eye_array(matrix.shape[0], format="csr") - matrix).tocsc()


def factorise(matrix: Graph) -> Factors:
    try:
        if is_banded(matrix) or not (labels := graph.classes(matrix)).any():
            lu = _lu(_system(matrix))
            return Factors(lu.solve, lu.nnz)
        return _by_classes(matrix, labels)
    except _Singular:
        return Factors(lambda b: np.full_like(b, np.nan), 0)


def _by_classes(matrix: Graph, labels: np.ndarray) -> Factors:
    """Factorise each strongly connected component alone, so that the steps between cause no fill.

    With L U for the components and B for those steps, L y = b + B x and U x = y. That system is
    triangular if the unknowns go component by component, in the order of SciPy's labels.
    """
    size, inside = len(labels), graph.stays_within(matrix, labels)
    inner = _lu(_system(graph.keeping(matrix, inside)))
    row_at, state_at = np.argsort(inner.perm_r), np.argsort(inner.perm_c)
    between = graph.keeping(matrix, ~inside)[row_at][:, state_at]
    system = block_array([[inner.L, -between], [-eye_array(size), inner.U]], format="csr")
    turn = np.r_[np.arange(size), 2 * size - np.arange(size)]
    order = np.lexsort((turn, np.tile(labels[state_at], 2)))
    whole, place = _superlu(system[order][:, order].tocsc(), "NATURAL"), np.argsort(order)
    rows, states = place[inner.perm_r], place[size + inner.perm_c]

    def solve(b: Vector) -> Vector:
        right = np.zeros(2 * size)
        right[rows] = b
        return whole.solve(right)[states]

    return Factors(solve, inner.nnz + whole.nnz)


def sum_directly(matrix: Graph, factors: Factors, b: Vector, magnitude: Vector) -> Series:
    """The series, without lanes, in the dtype of `b`."""
    found = _attempt(matrix, factors, b, magnitude)
    if not found.failed.any():
        return found
    failed, cause = graph.reaching(matrix, _divergent(matrix, b.dtype)), Cause.DIVERGENCE
    diverged = failed.any()
    while True:
        rest = graph.only(matrix, ~failed)
        found = _attempt(rest, factorise(rest), *(np.where(failed, 1, x) for x in (b, magnitude)))
        if not found.failed.any():
            return found._replace(failed=failed, cause=np.int32(cause))
        # The NaN that an overflow makes may reach states that have no path to it.
        overflow = np.isinf(found.size) | np.isinf(found.spread)
        if not diverged and not np.isfinite(found.spread).all():
            cause = Cause.OVERFLOW
        failed = failed | graph.reaching(matrix, overflow if overflow.any() else found.failed)


def _attempt(matrix: Graph, factors: Factors, b: Vector, magnitude: Vector) -> Series:
    """A failure is marked in some of the states that it affects."""
    size = factors.solve(magnitude.astype(float))
    spread = factors.solve(size)
    rounding = (np.diff(matrix.indptr) + SINGULAR) * np.finfo(float).eps
    converges = (size > 0) & (matrix @ spread <= spread * (1 + rounding))
    total = factors.solve(b.astype(float))
    total, size, spread = (x.astype(b.dtype) for x in (total, size, spread))
    sound = converges & (spread > 0) & (spread < np.inf) & ~is_singular(size, spread)
    return Series(total, size, spread, ~sound, np.int32(Cause.DIVERGENCE))


def _divergent(matrix: Graph, dtype: np.dtype) -> States:
    """The strongly connected components whose radius is 1 or more, up to rounding."""
    labels, ones = graph.classes(matrix), np.ones(matrix.shape[0], dtype)
    inner = graph.keeping(matrix, graph.stays_within(matrix, labels))
    full = ~graph.whole_classes(labels, inner @ ones < 1 - SINGULAR * np.finfo(dtype).eps)
    inner = graph.only(inner, ~full)
    for nudge in _NUDGES:
        try:
            lu = _lu(_system(inner * (1 + nudge * np.finfo(float).eps)))
        except _Singular:
            continue
        found = _attempt(inner, Factors(lu.solve, lu.nnz), ones, ones)
        negative = (lu.perm_r != lu.perm_c) | (lu.U.diagonal()[lu.perm_c] <= 0)
        marked = negative | found.failed & np.isfinite(found.spread)
        return full | graph.whole_classes(labels, marked)
    return full


_ALWAYS_NARROW = 300
_MOST_ENTRIES = 2 * 10**8
_PROBES, _PROBE_STEPS = 3, 10

HUB = 16
"""A state with this many times the usual number of neighbours is eliminated last."""


class Fill(enum.IntEnum):
    LIGHT = 0
    """No more than a square grid's: factorise."""
    HEAVY = 1
    """Factorise if iterating makes no headway."""
    TOO_HEAVY = 2


def _narrow(n_states: int) -> int:
    return max(_ALWAYS_NARROW, 2 * math.isqrt(n_states))


def spreads_fast(rows: Rows) -> bool:
    """Whether a few steps lead to very many states. It reads only the rows that it passes."""
    n_states = rows.shape[1]
    n_actions, many = rows.shape[0] // n_states, 2 * _narrow(n_states)
    if n_states <= many:
        return False
    front = seen = (np.arange(_PROBES) * 2 + 1) * n_states // (2 * _PROBES)
    for _ in range(_PROBE_STEPS):
        ahead = rows[(front[:, None] * n_actions + np.arange(n_actions)).ravel()]
        front = np.setdiff1d(ahead.indices[ahead.data > 0], seen)
        if len(seen := np.append(seen, front)) > many:
            return True
    return False


def is_banded(steps: Graph) -> bool:
    """Whether the states are already in an order that shows the graph to be narrow."""
    narrow = _narrow(steps.shape[0])
    far = steps.indices[np.abs(steps.indices - graph.row_numbers(steps)) > narrow]
    return bool(np.count_nonzero(np.bincount(far)) <= narrow)


def foresee(steps: Graph) -> Fill:
    """Steps between strongly connected components do not count, as they need no elimination."""
    if is_banded(steps):
        return Fill.LIGHT
    inner = graph.keeping(steps, graph.stays_within(steps, graph.classes(steps)))
    width, size = _width(inner), np.count_nonzero(np.diff(inner.indptr))
    if width <= _narrow(steps.shape[0]):
        return Fill.LIGHT
    return Fill.HEAVY if width * size <= _MOST_ENTRIES else Fill.TOO_HEAVY


def _width(steps: Graph) -> int:
    """The widest front of a breadth-first search, or the number of cycles if that is less."""
    size = steps.shape[0]
    both = (steps + steps.T + eye_array(size)).tocsr()
    degree = np.diff(both.indptr)
    hub = degree > HUB * np.median(degree[degree > 1] if both.nnz > size else degree)
    own = graph.row_numbers(both)
    both = graph.keeping(both, (own == both.indices) | ~hub[own] & ~hub[both.indices])
    place = np.argsort(csgraph.reverse_cuthill_mckee(both, symmetric_mode=True))
    joins = np.minimum.reduceat(place[both.indices], both.indptr[:-1])
    front = (np.cumsum(np.bincount(joins, minlength=size)) - np.arange(size)).max()
    cycles = (both.nnz - size) // 2 - size + csgraph.connected_components(both, directed=False)[0]
    return int(min(front, cycles) + hub.sum())
