"""The columns of a constrained problem whose utility and costs are total reward.

A *plan* is a policy that is sure to end or to come to rest in a loop that pays nothing. Its action
is −1 where it rests, and in the states that it does not need.
"""

import numpy as np
from jaxtyping import Float

from jaxgamma.linalg import graph
from jaxgamma.linalg.graph import Pairs, States
from jaxgamma.linalg.lanes import choose
from jaxgamma.solvers.constrained.mixture import Failure
from jaxgamma.solvers.discounted.problem import step_limit
from jaxgamma.solvers.results import Status
from jaxgamma.solvers.total.optimum import best_total
from jaxgamma.solvers.total.process import Policy, Process

# At the best prices, a loop that is in use gains nothing. This share of each step's size is taken
# off, so that rounding cannot make it gain.
_FRICTION = 1e-11


class Plans:
    """The plans from a start. `paid` is the reward, and then each cost."""

    def __init__(
        self, process: Process, paid: Float[np.ndarray, "K S A"], limited: np.ndarray, start: States
    ) -> None:
        self._paid, self._start, self._rows = paid, start, process.rows
        self._limit, endless = step_limit(len(start)), process.allowed & (process.ending == 0)
        self._free = graph.end_components(process.rows, endless & (paid == 0).all(0))[0]
        harmless = endless & (paid[1:][limited] <= 0).all(0)
        process = process._replace(reward=np.where(process.allowed, paid[0], -np.inf))
        process = process.with_action(self._worth_staying(process, harmless))
        rows, allowed = process.rows, process.allowed
        safe = graph.surely_reaching(rows, allowed, np.zeros_like(start), process.ending > 0)
        if (start & ~safe).any():
            raise Failure(Status.INFEASIBLE)
        allowed = allowed & ~graph.leads_to(rows, ~safe)
        self._needed = _reached(graph.between_states(rows, allowed), start)
        self._process = process.restricted(allowed & self._needed[:, None])

    def _worth_staying(self, process: Process, harmless: Pairs) -> States:
        """Where the process can stay for ever, with no limit broken and no endless loss."""
        unpaid = graph.end_components(process.rows, harmless & (process.reward == 0))[0].any(1)
        loops = process.restricted(graph.end_components(process.rows, harmless)[0])
        if not (loops.reward > 0).any():
            return unpaid
        return unpaid | ~(best_total(loops, self._limit)[0].utility < np.inf)

    def best(self, objective: Float[np.ndarray, " K"]) -> tuple[Policy, int]:
        """The best plan for that weighted sum, and −1; or a loop that gains, and a state in it."""
        process, n_actions = self._process, self._paid.shape[2]
        terms = objective[:, None, None] * np.pad(self._paid, ((0, 0), (0, 0), (0, 1)))
        friction = _FRICTION * abs(terms).sum(0) * (process.ending == 0)
        reward = np.where(process.allowed, terms.sum(0) - friction, -np.inf)
        found = best_total(process._replace(reward=reward), self._limit, may_stay=False)[0]
        policy, gaining = found.policy, found.utility == np.inf
        if not gaining.any():
            return np.where(self._needed & (policy < n_actions), policy, -1), -1
        steps = process.under(policy)
        root = graph.closed_classes(steps, ~gaining | (choose(process.ending, policy) > 0)).argmax()
        return np.where(_reached(steps, np.arange(len(policy)) == root), policy, -1), int(root)

    def as_one_policy(
        self, taken: Pairs, rests: States, otherwise: Policy
    ) -> tuple[Policy, States]:
        """For a mixture of plans that takes those actions and rests in those states.

        The result is an action for the states where it takes none, and where its resting cannot be
        told by an action, because another of its plans moves on from the same loop.
        """
        moving, is_free = np.asarray(taken.any(1)), np.asarray(self._free.any(1))
        if (rests & ~is_free).any():  # Some total is infinite, or has no limit.
            raise Failure(Status.DIVERGENT)
        if (moving & ~_reached(graph.between_states(self._rows, taken), self._start)).any():
            raise Failure(Status.NOT_CONVERGED)  # It turns in a loop that it never enters.
        action = np.where(is_free, self._free.argmax(1), otherwise)
        staying = (np.arange(taken.shape[1]) == action[:, None]) & is_free[:, None]
        return action, rests & graph.reaching(graph.between_states(self._rows, staying), moving)


def _reached(steps: graph.Graph, sources: States) -> States:
    return graph.reaching(steps.T.tocsr(), sources)
