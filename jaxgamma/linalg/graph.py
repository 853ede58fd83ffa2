"""Questions that the pattern of a sparse matrix decides. In NumPy, on the host.

A *graph* is square. *Rows* are `[S·A,S]`, those of each state together. Neither may hold a zero or
list an entry twice.
"""

from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csgraph, csr_array, vstack

Rows: TypeAlias = csr_array
Graph: TypeAlias = csr_array
States = Bool[np.ndarray, " S"]
Pairs = Bool[np.ndarray, "S A"]


def row_numbers(rows: Rows) -> Int[np.ndarray, " N"]:
    """Of each entry."""
    return np.repeat(np.arange(rows.shape[0], dtype=rows.indptr.dtype), np.diff(rows.indptr))


def keeping(rows: Rows, entries: Bool[np.ndarray, " N"]) -> Rows:
    """Only the marked entries."""
    kept = csr_array((np.where(entries, rows.data, 0), rows.indices, rows.indptr), rows.shape)
    kept = kept.copy()
    kept.eliminate_zeros()
    return kept


def only(rows: Rows, allowed: Bool[np.ndarray, "*rows"]) -> Rows:
    """With the other rows empty."""
    return keeping(rows, np.repeat(allowed.ravel(), np.diff(rows.indptr)))


def without_returns(graph: Graph) -> Graph:
    return keeping(graph, row_numbers(graph) != graph.indices)


def between_states(rows: Rows, allowed: Pairs | None = None) -> Graph:
    """The steps that some allowed action can take."""
    rows, n_states = rows.copy() if allowed is None else only(rows, allowed), rows.shape[1]
    starts = rows.indptr[:: rows.shape[0] // n_states].copy()
    graph = csr_array((rows.data, rows.indices, starts), (n_states, n_states))
    graph.sum_duplicates()
    return graph


def leads_to(rows: Rows, marked: States) -> Pairs:
    return (rows @ marked.astype(float) > 0).reshape(len(marked), -1)


def distances(graph: Graph, targets: States) -> Float[np.ndarray, " S"]:
    """The fewest steps from each state to a target, or inf."""
    if targets.all() or not targets.any():
        return np.where(targets, 0, np.inf)
    backward = graph.T.tocsr()
    backward.data[:] = 1
    return csgraph.dijkstra(backward, indices=np.flatnonzero(targets), min_only=True)


def reaching(graph: Graph, targets: States) -> States:
    return distances(graph, targets) < np.inf


def highest_ahead(graph: Graph, score: Float[np.ndarray, " S"]) -> Float[np.ndarray, " S"]:
    """The highest score among the states that each state can reach, itself included."""
    # A shortest path from a new state, whose edges cost a score's rank, and all others next to 0.
    size, (levels, rank) = len(score), np.unique(-score, return_inverse=True)
    backward = graph.T.tocsr()
    backward.data[:] = 0.5 / size
    paths = vstack([backward, csr_array(rank[None] + 1.0)], "csr")
    paths.resize((size + 1, size + 1))
    return -levels[csgraph.dijkstra(paths, indices=size)[:-1].astype(int) - 1]


def classes(graph: Graph) -> Int[np.ndarray, " S"]:
    """A number for each strongly connected component."""
    return csgraph.connected_components(graph, connection="strong")[1]


def stays_within(rows: Rows, labels: Int[np.ndarray, " S"]) -> Bool[np.ndarray, " N"]:
    """Which entries lead to a state with the label of their own."""
    return labels[row_numbers(rows) // (rows.shape[0] // len(labels))] == labels[rows.indices]


def whole_classes(labels: Int[np.ndarray, " S"], marked: States) -> States:
    """The states that share a label with a marked one."""
    return (np.bincount(labels, marked) > 0)[labels]


def closed_classes(graph: Graph, leaks: States) -> States:
    """The states of the components that nothing leaves."""
    labels, leaves = classes(graph), leaks.copy()
    leaves[row_numbers(graph)[~stays_within(graph, labels)]] = True
    return ~whole_classes(labels, leaves)


def periods(graph: Graph) -> Int[np.ndarray, " S"]:
    """That of each state's component. It divides every detour from a shortest path to one state."""
    labels = classes(graph)
    inner, is_first = keeping(graph, stays_within(graph, labels)), np.zeros(len(labels), bool)
    is_first[np.unique(labels, return_index=True)[1]] = True
    depth, source = distances(inner, is_first).astype(int), row_numbers(inner)
    found = np.zeros(labels.max() + 1, int)
    np.gcd.at(found, labels[source], depth[inner.indices] + 1 - depth[source])
    return found[labels]


def lasting(rows: Rows, allowed: Pairs, spare: np.ndarray | float = 0.0) -> Pairs:
    """What is left if states without an action fall away, and with them the actions that lose
    more than `spare` to such states.

    A loss may spread one state at a time, so this goes entry by entry, in linear time.
    """
    n_actions, count = allowed.shape[1], allowed.sum(1)
    left = (spare - (rows @ (count == 0).astype(float)).reshape(allowed.shape)).ravel()
    alive = allowed.ravel() & (left >= 0)
    remaining = alive.reshape(allowed.shape).sum(1)
    if lost := np.flatnonzero((remaining == 0) & (count > 0)).tolist():
        into = only(rows, alive).tocsc()
        starts, sources, weights = into.indptr.data, into.indices.data, into.data.data
        room, living, actions = left.data, alive.data, remaining.data
        for state in lost:
            for entry in range(starts[state], starts[state + 1]):
                row = sources[entry]
                room[row] -= weights[entry]
                if room[row] < 0 and living[row]:
                    living[row] = False
                    actions[owner := row // n_actions] -= 1
                    if not actions[owner]:
                        lost.append(owner)
    return alive.reshape(allowed.shape)


def _only_returns(rows: Rows) -> Pairs:
    moves = ~stays_within(rows, np.arange(rows.shape[1]))
    return (np.diff(keeping(rows, moves).indptr) == 0).reshape(rows.shape[1], -1)


def end_components(rows: Rows, allowed: Pairs) -> tuple[Pairs, Int[np.ndarray, " S"]]:
    """The maximal sets in which allowed actions can keep the process for ever, and visit it all.

    The result is the actions that stay in theirs, and a label that only a set's states share.
    """
    if not allowed.any():
        return allowed, np.arange(len(allowed))
    rows = only(rows, allowed)
    returns = allowed & _only_returns(rows)  # They join no two states, and would slow `lasting`.
    moving = allowed & ~returns
    while True:
        moving = lasting(rows, moving)
        labels = classes(between_states(rows, moving))
        leaves = np.diff(keeping(rows, ~stays_within(rows, labels)).indptr) > 0
        if not (moving.ravel() & leaves).any():
            return moving | returns, labels
        moving &= ~leaves.reshape(moving.shape)


def surely_reaching(rows: Rows, allowed: Pairs, targets: States, ending: Pairs) -> States:
    """From where some policy is sure to come to a target or to end. `ending` actions may end."""
    rows = only(rows, allowed & ~targets[:, None])
    allowed = allowed & (ending | ~_only_returns(rows)) | targets[:, None]
    while True:
        allowed = lasting(rows, allowed)
        hopeful = reaching(between_states(rows, allowed), targets | (allowed & ending).any(1))
        if (hopeful == allowed.any(1)).all():
            return hopeful
        allowed &= hopeful[:, None]


def steps_nearer(rows: Rows, allowed: Pairs, targets: States) -> tuple[Pairs, np.ndarray]:
    """The allowed actions that may step nearer to a target, and each state's distance."""
    distance = np.minimum(distances(between_states(rows, allowed), targets), len(targets))
    owner = (numbers := row_numbers(rows)) // allowed.shape[1]
    nearer = np.zeros(allowed.size, bool)
    nearer[numbers[distance[rows.indices] < distance[owner]]] = True
    return allowed & nearer.reshape(allowed.shape), distance


def toward(rows: Rows, reward: Float[np.ndarray, "S A"], targets: States) -> Int[np.ndarray, " S"]:
    """An action that may step nearer to a target, or −1. A reward of −inf forbids an action.

    Of those, it is the one that lands nearest on average, and then the one that pays most.
    """
    nearer, distance = steps_nearer(rows, reward > -np.inf, targets)
    mean = (rows @ distance) / (rows @ np.ones_like(distance))
    mean = np.where(nearer, mean.reshape(reward.shape), np.inf)
    nearest = mean.min(1)
    action = np.where(mean <= nearest[:, None] + 1e-6, reward, -np.inf).argmax(1)
    return np.where(nearest < np.inf, action, -1).astype(np.int32)
