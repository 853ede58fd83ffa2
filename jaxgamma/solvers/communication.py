"""The communicating classes of a chain."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgamma.linalg.long_run import FEW_STATES, count_visits
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import chain_rows, is_valid, without_functions
from jaxgamma.model.episodes import extended_policy, with_copies
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.policy import Policy, check_policy, moves, probabilities
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.plan import Place
from jaxgamma.runtime.primitive import tiled


class Classes(NamedTuple):
    """The result of `classes`: for each state, facts about its class.

    >>> print(jg.classes(jg.markov_chain([[0, 1], [1, 0]])).period)
    [2 2]
    """

    label: Int[Array, "... S"]
    """The classes are numbered from 0, in the order of their first states."""
    closed: Bool[Array, "... S"]
    """Whether the process can never leave the class. The other states are transient."""
    period: Int[Array, "... S"]
    """The greatest common divisor of the lengths of its cycles, or 0 if it has none."""


def classes(mdp: MDP, policy: Any = None) -> Classes:
    """The communicating classes: the largest sets of states that can all reach each other.

    Rewards and discounts play no part. A step that ends the episode leaves its class, unless it
    stays in an absorbing state. In continuous time, every period is 1. The label is −1 where the
    process can reach a state in which the policy takes an unavailable action.

    Args:
        mdp: The model.
        policy: As for `evaluate`. Without one, the process may take any available action.

    >>> found = jg.classes(jg.examples.slippery_cliff(), "stay")
    >>> print(found.label, found.closed)
    [0 1 2] [ True  True False]
    """
    require_model(mdp)
    checked = None if policy is None else check_policy(mdp, policy)
    return run(classes_of, mdp, checked, needs=Place.NUMPY)


def classes_of(mdp: MDP, policy: Policy | None) -> Classes:
    """Of one instance."""
    return tiled(_FIND, mdp.reward, without_functions(mdp), policy)


def is_recurrent(mdp: MDP, policy: Policy) -> Bool[Array, " S"]:
    """Where one instance, which has no `ends`, is in a closed class."""
    if mdp.n_states > FEW_STATES:
        return classes_of(mdp, policy).closed
    visits = count_visits(moves(mdp, policy).matrix.in_full())
    return (visits.roots[:, None] & (visits.before_root > 0)).any(0)


def _find(mdp: MDP, policy: Any) -> Any:
    from jaxgamma.linalg import graph  # Other solvers do not wait for SciPy.

    size, whole = mdp.n_states, with_copies(mdp)
    if policy is None:
        taken = np.asarray(whole.available & is_valid(mdp))
    else:
        taken = np.asarray(probabilities(whole, extended_policy(mdp, policy))) > 0
    steps = chain_rows(whole, 1.0 * taken)
    # An ending step enters the absorbing copy of a state. An absorbing state needs no copy.
    source, copy = graph.row_numbers(steps), steps.indices >= size
    moves_on = np.bincount(source, source % size != steps.indices % size, size) > 0
    steps.indices[copy & ~moves_on[steps.indices % size]] -= size
    steps.has_sorted_indices = steps.has_canonical_format = False
    steps.sum_duplicates()

    _, first, label = np.unique(graph.classes(steps)[:size], return_index=True, return_inverse=True)
    closed = graph.closed_classes(steps, np.zeros(steps.shape[0], bool))[:size]
    period = graph.periods(steps)[:size] if mdp._timing is None else np.ones(size, int)
    known = ~graph.reaching(steps, np.asarray(~taken.any(1)))[:size]
    return np.where(known, first.argsort().argsort()[label], -1), closed & known, period * known


_FIND = Kernel(_find, Classes("int S", "bool S", "int S"), in_numpy=True)  # type: ignore[arg-type]
