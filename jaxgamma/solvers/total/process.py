"""A model in which every step either goes on or ends."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxgamma.linalg import graph
from jaxgamma.linalg.compressed import Compressed
from jaxgamma.linalg.graph import Pairs, States
from jaxgamma.linalg.iterative import SPARE_TERMS
from jaxgamma.model.dynamics import leak, require_rows
from jaxgamma.model.mdp import MDP
from jaxgamma.solvers.discounted.iteration import Outcome, iterate
from jaxgamma.solvers.discounted.problem import Problem, Start
from jaxgamma.solvers.discounted.second_look import optimise_closely

Vector = Float[np.ndarray, " S"]
ByPair = Float[np.ndarray, "S A"]
Policy = Int[np.ndarray, " S"]


class Answer(NamedTuple):
    utility: Vector
    policy: Policy
    error: Vector
    """For each state, a bound on the error of the utility and on the policy's loss, or inf."""
    steps: int


class Process(NamedTuple):
    """The chance of ending is kept apart, as 1 minus a row's sum would lose a small one.

    What is solved is the model in which a row and its chance of ending sum to exactly 1.
    """

    rows: graph.Rows
    reward: ByPair
    """−inf where the action is unavailable."""
    ending: ByPair
    rounding: float
    """η: what the entries and a sum over a row may be off by, as a share."""

    @property
    def allowed(self) -> Pairs:
        return self.reward > -np.inf

    def restricted(self, allowed: Pairs) -> Self:
        """With only those actions. A state that is left with none ends at once, unpaid."""
        allowed = allowed & self.allowed
        reward, ending = np.where(allowed, self.reward, -np.inf), np.where(allowed, self.ending, 0)
        idle = ~allowed.any(1)
        reward[idle, 0], ending[idle, 0] = 0, 1
        return self._replace(rows=graph.only(self.rows, allowed), reward=reward, ending=ending)

    def with_action(self, where: States, to: np.ndarray | None = None) -> Self:
        """With one more action, which is unpaid. It goes surely to the state `to[s]`, or ends."""
        rows, (n_states, n_actions) = self.rows, self.reward.shape
        moves = where & (to is not None)
        places = rows.indptr[n_actions::n_actions][moves]
        index = np.insert(rows.indices, places, 0 if to is None else to[moves])
        lengths = np.c_[np.diff(rows.indptr).reshape(n_states, -1), moves]
        arrays = np.insert(rows.data, places, 1), index, np.r_[0, lengths.cumsum()]
        return self._replace(
            rows=csr_array(arrays, (lengths.size, n_states)),
            reward=np.c_[self.reward, np.where(where, 0, -np.inf)],
            ending=np.c_[self.ending, where & ~moves],
        )

    def without_waiting(self) -> Self:
        """The same utilities, with each action repeated until it leaves its state.

        A rare event then costs no digits.
        """
        rows = graph.keeping(self.rows, ~graph.stays_within(self.rows, np.arange(len(self.reward))))
        leaving = self.ending + rows.sum(1).reshape(self.reward.shape)
        moves = self.allowed & (leaving > 0)
        leaving[~moves] = 1
        reward = np.where(moves, self.reward / leaving, -np.inf)
        if not np.isfinite(reward[moves]).all():
            return self
        rows.data /= leaving.ravel()[graph.row_numbers(rows)]
        return self._replace(rows=rows, reward=reward, ending=self.ending / leaving)

    def under(self, policy: Policy) -> graph.Graph:
        return self.rows[np.arange(len(policy)) * self.reward.shape[1] + policy]

    def gains(self, utility: Vector) -> tuple[ByPair, ByPair]:
        """R + K u − u, and what rounding may have moved it by.

        It is summed from differences of utilities, so it is exact where they are equal.
        """
        rows, shape = self.rows, self.reward.shape
        numbers = graph.row_numbers(rows)
        terms = rows.data * (utility[rows.indices] - utility[numbers // shape[1]])
        total = np.bincount(numbers, terms, rows.shape[0]).reshape(shape)
        size = np.bincount(numbers, abs(terms), rows.shape[0]).reshape(shape)
        lost, paid = self.ending * utility[:, None], np.where(self.allowed, self.reward, 0)
        return self.reward + total - lost, self.rounding * (abs(paid) + size + abs(lost))

    def backup(self, utility: Vector) -> ByPair:
        """R + K u, for a u that may be infinite or NaN."""
        finite = np.where(np.isfinite(utility), utility, 0)
        q = self.reward + (self.rows @ finite).reshape(self.reward.shape)
        return q + self.matrix().infinities(utility)

    def matrix(self) -> Compressed:
        return Compressed(self.rows, np.ones_like(self.reward))


def improve(
    matrix: Compressed, reward: ByPair, policy: Policy, max_steps: int, may_loop: bool = False
) -> Outcome:
    """Policy iteration."""
    problem = Problem(matrix, reward, matrix.rounding(), np.True_)
    start = Start(policy.astype(np.int32))
    if may_loop:
        return optimise_closely(problem, start, max_steps, True).found
    return iterate(problem, start, max_steps)


def process_of(mdp: MDP, visit_terminal: bool = False) -> Process:
    """On the host, a valid instance with Γ ≤ 1 as total reward takes it.

    The process ends on its way into a terminal state or, with `visit_terminal`, one step later.
    """
    rows = require_rows(mdp, "total reward")
    steps, terminal = rows.listing(mdp.available), np.asarray(mdp.terminal)
    ends = terminal[steps.state if visit_terminal else steps.next_state]
    discount = steps.pick(mdp.discount).astype(float)
    lacking = 1 - discount
    if mdp._timing is not None and mdp.discount.ndim == 2:  # The rates give it more exactly.
        lacking = steps.pick(leak(mdp)).astype(float)
    # These are the two shares of a step's chance.
    going_on, stopping = np.where(ends, 0, discount), np.where(ends, 1, lacking)
    reward = np.where(mdp.available, mdp.reward.astype(float), -np.inf)
    pair = steps.state * mdp.n_actions + steps.action
    chance = steps.pick(rows.probability).astype(float)
    chance = chance / np.bincount(pair, chance)[pair]
    onward = csr_array((chance * going_on, (pair, steps.next_state)), (reward.size, len(reward)))
    onward.eliminate_zeros()
    ending = np.bincount(pair, chance * stopping, reward.size).reshape(reward.shape)
    terms = np.bincount(pair).max() + SPARE_TERMS + 2
    return Process(onward, reward, ending, terms * np.finfo(float).eps)
