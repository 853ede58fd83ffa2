"""Gymnasium's tabular environments. Gymnasium itself is never imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgamma.model.mdp import MDP


def from_gymnasium(env: Any, discount: Any) -> MDP:
    """The model in an environment's table `P`, with the same state and action numbers.

    No state is added: a terminating transition gets discount 0. A time limit is not part of the
    table, and is ignored.

    Args:
        env: An environment such as FrozenLake, CliffWalking or Taxi, or its table, in which
            `P[s][a]` lists `(probability, next_state, reward, terminated)`.
        discount: For the transitions that go on, in any shape that `MDP` takes.

    >>> table = {0: {0: [(1.0, 1, 5, True)]}, 1: {0: [(1.0, 0, -1, False)]}}
    >>> print(jg.evaluate(jg.from_gymnasium(table, 0.9)).round(2))
    [5.  3.5]
    """
    table = (
        env
        if isinstance(env, Mapping | list)
        else getattr(getattr(env, "unwrapped", env), "P", None)
    )
    if not table:
        raise ValueError(f"{env} has no transition table P. Only tabular environments have one.")
    rows = [(s, a, outcomes) for s, row in _items(table) for a, outcomes in _items(row)]
    n_states, n_actions = len(table), 1 + max((a for _, a, _ in rows), default=0)
    transition, continuing = np.zeros((2, n_states, n_actions, n_states))
    reward = np.full((n_states, n_actions), -np.inf)
    for s, a, outcomes in rows:
        for state in (s, *(outcome[1] for outcome in outcomes)):
            if not 0 <= state < n_states:
                raise ValueError(
                    f"P[{s}][{a}] names state {state}, but there are {n_states} states."
                )
        if outcomes:
            total = sum(p for p, *_ in outcomes)
            reward[s, a] = sum(p / total * r for p, _, r, _ in outcomes if p > 0)
        for probability, next_state, _, terminated in outcomes:
            transition[s, a, next_state] += probability
            continuing[s, a, next_state] += 0 if terminated else probability
    # One next state may be listed both as terminating and as not.
    share = np.divide(continuing, transition, out=np.ones_like(transition), where=transition > 0)
    plain = MDP(transition, reward, discount)
    if (share == 1).all():
        return plain
    return plain.replace(discount=plain.discount.reshape(n_states, n_actions, -1) * share)


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
