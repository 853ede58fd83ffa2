"""The loops in which a process can stay for ever: those that pay nothing, gain, or cancel."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array

from jaxgamma.linalg import graph
from jaxgamma.linalg.decimals import Unsolved
from jaxgamma.linalg.graph import Pairs, States
from jaxgamma.linalg.lanes import choose
from jaxgamma.solvers.discounted.problem import STOP, step_limit
from jaxgamma.solvers.results import Status
from jaxgamma.solvers.total.process import Policy, Process, improve


class Merged(NamedTuple):
    """A process in which each free loop acts as one state.

    Every step into a loop goes to its first state. From there, two more actions pass down a binary
    tree of its states, to the one whose way out is taken. So no state has many more actions.
    """

    process: Process
    root: Int[np.ndarray, " S"]
    """The first state of each state's loop, or the state itself."""
    children: Int[np.ndarray, "2 S"]
    inside: Pairs
    """The actions that stay in a free loop."""


def merge_free_loops(process: Process, may_stay: bool) -> Merged:
    """With `may_stay`, a loop has a last action that ends, which stands for staying for ever."""
    is_idle = (process.reward == 0) & (process.ending == 0)
    inside, labels = graph.end_components(process.rows, is_idle)
    member, root = inside.any(1), np.arange(len(labels))
    children = np.full((2, len(root)), -1)
    if not member.any():
        return Merged(process, root, children, inside)
    order = root[member][np.argsort(labels[member], kind="stable")]
    first, end = (np.searchsorted(labels[order], labels[order], side) for side in ("left", "right"))
    below = 2 * np.arange(len(order)) - first + [[1], [2]]
    root[order] = order[first]
    children[:, order] = np.where(below < end, order.take(below, mode="clip"), -1)
    rows = graph.only(process.rows, ~inside)
    rows = csr_array((rows.data, root[rows.indices], rows.indptr), rows.shape)
    rows.sum_duplicates()
    merged = process._replace(rows=rows, reward=np.where(inside, -np.inf, process.reward))
    for child in children:
        merged = merged.with_action(child >= 0, child)
    return Merged(merged.with_action(member & may_stay), root, children, inside)


def unmerge(process: Process, merged: Merged, policy: Policy) -> tuple[Policy, States]:
    """The policy in the process itself, and where it stays in a free loop for ever.

    Inside a loop, it walks to the state whose way out was chosen. −1 stays −1.
    """
    n_actions, member, leader = process.reward.shape[1], merged.inside.any(1), merged.root.copy()
    while (passes := (policy[leader] == n_actions) | (policy[leader] == n_actions + 1)).any():
        leader[passes] = merged.children[policy[leader[passes]] - n_actions, leader[passes]]
    action = policy[leader]
    stays, leaves = member & (action > n_actions), leader == np.arange(len(leader))
    walk = graph.toward(process.rows, np.where(merged.inside, 0, -np.inf), leaves & member)
    action = np.where(member & ~leaves & (action >= 0), walk, action)
    return np.where(stays, merged.inside.argmax(1), action), stays


class Loops(NamedTuple):
    gaining: Policy
    """In the states that can be sure to gain without bound, how; elsewhere −1."""
    cancelling: States
    """Where rewards can go on for ever with a mean of zero, up to rounding."""


def find_paying_loops(process: Process) -> Loops:
    """Of a process that has no free loop."""
    rows, reward = process.rows, process.reward
    policy, endless = np.full(len(reward), -1), process.allowed & (process.ending == 0)
    if not (endless & (reward > 0)).any():
        return Loops(policy, policy >= 0)
    inside, labels = graph.end_components(rows, endless)
    paid = np.where(inside, reward, -np.inf)
    earns = paid.max(1) > 0
    gains, loses = (graph.whole_classes(labels, x) for x in (earns, (inside & (reward < 0)).any(1)))
    policy[earns & ~loses] = paid.argmax(1)[earns & ~loses]
    mixed, cancelling = gains & loses, np.zeros_like(gains)
    while mixed.any():
        found = _weigh(process.restricted(inside & mixed[:, None]))
        policy, cancelling = np.maximum(policy, found.gaining), found.cancelling
        mixed &= (found.gaining >= 0).any() & ~graph.whole_classes(labels, policy >= 0)
    return Loops(np.maximum(policy, graph.toward(rows, paid, policy >= 0)), cancelling)


def _weigh(process: Process) -> Loops:
    """Some loops that gain or, if there is none, all that cancel.

    Let every state stop for nothing. If no loop gains, the optimum is finite, and a loop cancels
    iff all its actions are optimal.
    """
    n_states, stop = process.reward.shape
    process, none = process.with_action(np.ones(n_states, bool)), np.zeros(n_states, bool)
    start, limit = np.full(n_states, stop), step_limit(n_states)
    found = improve(process.matrix(), process.reward, start, limit, may_loop=True)
    found = found._replace(policy=np.where(found.policy == STOP, stop, found.policy))
    if found.status == Status.OK:
        spread = found.series.spread
        noise = process.rounding * (spread[:, None] + (process.rows @ spread).reshape(n_states, -1))
        optimal = (process.gains(found.series.total)[0] >= -2 * noise) & (process.ending == 0)
        return Loops(np.full(n_states, -1), graph.end_components(process.rows, optimal)[0].any(1))
    ends = choose(process.ending, found.policy) > 0
    closed = graph.closed_classes(process.under(found.policy), ends)
    if found.status != Status.UNBOUNDED or not closed.any():
        raise Unsolved
    return Loops(np.where(closed, found.policy, -1), none)
