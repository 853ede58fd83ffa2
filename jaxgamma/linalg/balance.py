"""Stationary distributions of the closed classes of a large chain. In float64, on the host.

States are eliminated without subtraction (Grassmann, Taksar and Heyman), so every probability keeps
its digits: first many sparse ones at a time, then the dense rest in blocks. A chain that would fill
in is given to a linear solve, whose answer is kept if its conditioning vouches for it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import block_array, csr_array, diags_array

from jaxgamma.linalg import graph
from jaxgamma.linalg.compressed import Compressed
from jaxgamma.linalg.graph import Graph, States, row_numbers, without_returns
from jaxgamma.linalg.long_run import Cycles

Vector = Float[np.ndarray, " S"]
Labels = Int[np.ndarray, " S"]

_FEW, _FITS_IN_FULL, _DENSE = 200, 4000, 0.03
_LIGHT_FILL, _MOST_ENTRIES = 3, 3 * 10**7
_BLOCK, _SWEEPS = 64, 60
_TRUSTED = 1e-9  # The relative error of a linear solve.
_HUGE = 1e100


def heaviest(shares: Vector, labels: Labels) -> States:
    """One state with the largest share for each label."""
    order = np.lexsort((-shares, labels))
    chosen = np.zeros(len(labels), bool)
    chosen[order[np.unique(labels[order], return_index=True)[1]]] = True
    return chosen


class _Round(NamedTuple):
    gone: States
    inflow: csr_array
    """To the states that went from the others, over the chance of leaving each."""
    alone: States
    """Those of them that were the last of their class."""
    labels: Labels


def balance(moves: Graph, labels: Labels) -> Vector:
    """Shares that sum to 1 for each label, or NaN. No state may be transient or return at once."""
    rounds: list[_Round] = []
    rest, names, most_entries = moves, labels, _LIGHT_FILL * moves.nnz
    generator = np.random.default_rng(0)
    while (size := len(names)) > _FEW and (size > _FITS_IN_FULL or rest.nnz < _DENSE * size**2):
        slow = bool(rounds) and rounds[-1].gone.mean() < 0.1
        if most_entries and size > _FITS_IN_FULL and (rest.nnz > most_entries or slow):
            if np.isfinite(solved := _by_solving(moves, labels)).all():
                return _normalised(solved, labels)
            most_entries = 0
        last, rest = _eliminate_some(rest, names, generator)
        if rest.nnz > _MOST_ENTRIES or not last.gone.any():
            return np.full(len(labels), np.nan)
        rounds.append(last)
        names = names[~last.gone]
    shares, seeds = _eliminate_all(rest.toarray(), names)
    for gone, inflow, alone, names in reversed(rounds):
        kept, shares = _normalised(shares, names[~gone]), np.zeros(len(gone))
        shares[~gone], shares[gone] = kept, kept @ inflow + alone
        seeds = np.append(seeds, names[gone][alone])
    # An underflow has split a class if two of its states were each taken for its last.
    return _normalised(np.where(np.isin(labels, _repeated(seeds)), np.nan, shares), labels)


def _repeated(labels: Labels) -> Labels:
    return np.flatnonzero(np.bincount(labels) > 1)


def _normalised(shares: Vector, labels: Labels) -> Vector:
    return shares / np.bincount(labels, shares)[labels]


def _eliminate_some(
    moves: Graph, labels: Labels, generator: np.random.Generator
) -> tuple[_Round, Graph]:
    """States that cause little fill, of which no two are neighbours."""
    size, leaving = len(labels), moves.sum(1)
    out, into = np.diff(moves.indptr), np.bincount(moves.indices, minlength=size)
    alone = (out == 0) & (into == 0)
    fill = np.where((leaving > 0) | alone, out * into + generator.random(size), np.inf)
    gone = fill <= min(2 * np.median(fill) + 1, np.finfo(float).max)
    source, target = row_numbers(moves), moves.indices
    gone[np.where(fill[source] > fill[target], source, target)] = False
    inflow = moves[~gone][:, gone] @ diags_array(1 / np.where(alone, 1, leaving)[gone])
    rest = moves[~gone][:, ~gone] + inflow @ moves[gone][:, ~gone]
    return _Round(gone, inflow, alone[gone], labels), without_returns(rest.tocsr())


def _eliminate_all(moves: Float[np.ndarray, "S S"], labels: Labels) -> tuple[Vector, Labels]:
    """The shares, and the labels of the states that led nowhere when their turn came."""
    size = len(moves)
    work = np.column_stack([moves, np.zeros(size)])  # The last column leads to any such state.
    pivots = np.zeros(size)
    for start in range(0, size, _BLOCK):
        stop = min(start + _BLOCK, size)
        for k in range(start, stop):
            work[k, k + 1 :] += work[k, start:k] @ work[start:k, k + 1 :]
            work[k + 1 :, k] += work[k + 1 :, start:k] @ work[start:k, k]
            pivots[k] = work[k, k + 1 :].sum()
            work[k, k + 1 :] /= pivots[k] or 1
            work[k, -1] += pivots[k] == 0
        work[stop:, stop:] += work[stop:, start:stop] @ work[start:stop, stop:]
    shares = np.zeros(size)
    for k in reversed(range(size)):
        shares[k] = shares[k + 1 :] @ work[k + 1 :, k] / pivots[k] if pivots[k] else 1
        if shares[k] > _HUGE:
            shares[labels == labels[k]] /= shares[k]
    return shares, labels[pivots == 0]


def _by_solving(moves: Graph, labels: Labels) -> Vector:
    """The jumps from each state between two visits to a busy one, over its chance of jumping."""
    leaving = moves.sum(1)
    leaving[leaving == 0] = 1
    onward, busy = (diags_array(1 / leaving) @ moves).T.tocsr(), np.ones(len(labels))
    for _ in range(_SWEEPS):
        busy = (busy + onward @ busy) / 2
    roots = heaviest(busy, labels)
    found = Compressed(onward, 1.0 * ~roots).series(1.0 * roots)
    vouched = np.finfo(float).eps * found.spread <= _TRUSTED * found.size
    return np.where(vouched & ~found.failed, found.total, np.nan) / leaving


class Classes(NamedTuple):
    moves: graph.Graph
    """Without the steps from a state to itself."""
    labels: Labels
    recurrent: graph.States
    shares: Vector
    """Of each state within its closed class, or NaN. Those of transient states are 0."""

    @classmethod
    def of(cls, chain: graph.Graph, wanted: graph.States | None = None) -> "Classes":
        """Only the classes of the `wanted` states are balanced."""
        moves = without_returns(chain)
        labels, shares = graph.classes(moves), np.zeros(chain.shape[0])
        recurrent = graph.closed_classes(moves, shares > 0)
        inside = recurrent if wanted is None else recurrent & wanted
        shares[inside] = balance(moves[inside][:, inside], labels[inside])
        return cls(moves, labels, recurrent, shares)

    @property
    def roots(self) -> graph.States:
        return heaviest(self.shares, self.labels) & self.recurrent


def long_run(chain: graph.Graph, start: Vector, duration: Vector) -> tuple[Vector, graph.States]:
    """The share of time in each state, and the busiest state of each closed class."""
    reached = graph.reaching(chain.T.tocsr(), start > 0)
    classes = Classes.of(chain, reached)
    ends = np.unique(classes.labels[classes.recurrent & reached])
    chance = np.zeros(classes.labels.max() + 1)
    transient = reached & ~classes.recurrent
    chance[ends] = _chances(classes, ends, transient, start) if len(ends) > 1 else 1
    time = classes.shares * duration
    total = np.bincount(classes.labels, time)[classes.labels]
    return np.where(total == 0, 0, time / total) * chance[classes.labels], classes.roots


def _chances(classes: Classes, ends: Labels, transient: graph.States, start: Vector) -> Vector:
    """Of ending in each class: how often it is met, if the chain starts afresh after each."""
    members = np.flatnonzero(np.isin(classes.labels, ends))
    places = members, np.searchsorted(ends, classes.labels[members])
    to_class = csr_array((np.ones(len(members)), places), (len(start), len(ends)))
    moving, afresh = classes.moves[transient], csr_array(start[None])
    blocks = [
        [moving[:, transient], moving @ to_class, None],
        [None, None, csr_array(np.ones((len(ends), 1)))],
        [afresh[:, transient], afresh @ to_class, None],
    ]
    renewed = block_array(blocks, format="csr")
    met = balance(renewed, np.zeros(renewed.shape[0], int))[-1 - len(ends) : -1]
    return met / met.sum()


def sparse_cycles(classes: Classes) -> Cycles:
    """By sparse LU, which loses about as many digits as the time to mix has."""
    moves, labels, recurrent, shares = classes
    roots = classes.roots
    # Counted in jumps, a state that is slow to leave costs no digits.
    wait = np.where(roots, 0, 1 / moves.sum(1))
    jumps = Compressed((diags_array(wait) @ moves).tocsr(), np.ones(len(roots)))

    def summed(b: Vector) -> Vector:
        found = jumps.series(b)
        return np.where(found.failed, np.nan, found.total)

    def at_next_root(x: Vector) -> Vector:
        if (x[roots] == x[roots][0]).all() or not np.isfinite(x[roots]).all():
            return np.full(len(x), x[roots].max())
        low = -graph.highest_ahead(moves, np.where(roots, -x, -np.inf))
        high = graph.highest_ahead(moves, np.where(roots, x, -np.inf))
        return np.where(low == high, low, summed(np.where(roots, x, 0)).clip(low, high))

    def over_cycle(x: Vector) -> Vector:
        return np.bincount(labels, np.where(recurrent, shares * x, 0))[labels]

    return Cycles(roots, lambda x: summed(wait * x), over_cycle, at_next_root)
