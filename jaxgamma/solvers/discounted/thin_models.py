"""Saves rounds of policy iteration on long, thin models, where a round may improve one state.

Nothing here is trusted: policy iteration evaluates and judges every policy that comes of it.
"""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxgamma.linalg import graph
from jaxgamma.linalg.compressed import Compressed
from jaxgamma.linalg.matrix import Series
from jaxgamma.solvers.discounted.problem import MARGIN, STOP

Reward = Float[np.ndarray, "S A"]
Vector = Float[np.ndarray, " S"]
Policy = Int[np.ndarray, " S"]

_MOST_NOISE = 1e-12
_LEAK = 1e-7  # A row that sums to this much less than 1 may end.
# Costs, in the time that a sweep takes over one entry.
_ROUND, _ROUND_A_STATE, _ROUND_A_FACTOR, _BLOCK = 500_000, 150, 100, 8000


def heading_for_an_end(matrix: Compressed, reward: Any, otherwise: Any) -> Any:
    """Head for an end or, if every action may end, for the best reward."""
    if reward.shape[1] == 1 or np.isnan(reward).any():
        return otherwise
    paid = np.where(matrix.apply(np.ones(len(reward), reward.dtype)) < 1 - _LEAK, reward, -np.inf)
    top = paid.max(1)
    targets = top == top.max() if (paid == reward).all() else top > -np.inf
    heading = graph.toward(matrix.tidy, reward, targets)
    policy = np.where(targets, paid.argmax(1), np.where(heading < 0, otherwise, heading))
    return policy.astype(np.int32)


def sweep_ahead(matrix: Any, reward: Any, policy: Any, now: Series, proposal: Any) -> Any:
    """A convergent policy, or else `proposal`, which is the round's own."""
    lookahead = matrix.memo.setdefault("ahead", _Lookahead())
    return lookahead.improve(matrix, reward, policy, now, proposal)


class _Lookahead:
    """Improves a policy further than one round would, for about the cost of a round.

    A state switches only for more than the highest utility that it has had. So, as in policy
    iteration, utilities only rise, and no tie leads into a loop.
    """

    def __init__(self) -> None:
        self._rounds = 0
        self._sweeper: _Sweeper | None = None

    def improve(
        self, matrix: Compressed, reward: Reward, policy: Policy, now: Series, proposal: Policy
    ) -> Policy:
        self._rounds += 1
        taken = matrix.take(policy)
        if self._rounds == 1 or not taken.is_factorised:
            return proposal
        budget = _ROUND + _ROUND_A_STATE * len(policy) + _ROUND_A_FACTOR * taken.factors.entries
        del taken  # Its factors need not outlive the next policy's.
        start, utility = policy, now.total
        margin = 1.5 * MARGIN * np.finfo(reward.dtype).eps * now.size
        if self._sweeper is None or self._rounds.bit_count() == 1:
            best = utility >= utility.max() - margin
            self._sweeper = _Sweeper(matrix.tidy, best)
            if self._rounds > 2:
                start, utility = _or_heading(matrix, reward, policy, utility, margin, best)
        found = self._sweeper.run(reward, start, utility, margin, budget)
        if np.array_equal(found, policy):
            return proposal
        later = _evaluate(matrix, reward, found)
        if later.failed.any():
            return proposal
        # Among many near ties, rounding alone would bring a few switches in every round.
        noise = np.minimum(np.finfo(float).eps * now.spread, _MOST_NOISE * now.size)
        return policy if (later.total <= now.total + noise).all() else found


def _evaluate(matrix: Compressed, reward: Reward, policy: Policy) -> Series:
    paid = np.where(policy == STOP, -1, reward[np.arange(len(policy)), policy])
    return matrix.take(policy).series(paid)


def _or_heading(
    matrix: Compressed,
    reward: Reward,
    policy: Policy,
    utility: Vector,
    margin: Vector,
    targets: graph.States,
) -> tuple[Policy, Vector]:
    """In each state the better of two policies: this one, and heading straight for the targets."""
    heading = graph.toward(matrix.tidy, reward, targets)
    heading = np.where(heading < 0, policy, heading)
    found = _evaluate(matrix, reward, heading)
    better = ~found.failed & (found.total > utility + margin)
    return np.where(better, heading, policy), np.where(better, found.total, utility)


class _Sweeper:
    """Gauss–Seidel sweeps, outward from the best states.

    A block holds the states whose distance is the same modulo the number of blocks. So one sweep
    carries an improvement across that many steps, and each block is large enough for NumPy.
    """

    def __init__(self, rows: graph.Rows, best: graph.States) -> None:
        distance = graph.distances(graph.between_states(rows), best)
        distance = np.where(distance < np.inf, distance, 0).astype(int)
        count = min(max(rows.nnz // _BLOCK, 2), distance.max() + 1)
        self._order = np.argsort(distance % count, kind="stable")
        ends = np.r_[0, np.cumsum(np.bincount(distance % count))]
        self._spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        actions = np.arange(rows.shape[0] // len(best))[:, None]
        rows = rows[:, self._order]
        numbers = (self._order[x] * len(actions) + actions for x in self._spans)
        self._blocks = [rows[x.ravel()] for x in numbers]
        self._cost = rows.nnz + 3 * rows.shape[0] + _BLOCK * count

    def run(
        self, reward: Reward, policy: Policy, utility: Vector, margin: Vector, budget: int
    ) -> Policy:
        """Sweep until the budget is spent or the actions stop changing."""
        order, spans = self._order, self._spans
        policy, utility, margin = policy[order], utility[order].astype(float), margin[order]
        rewards = [np.ascontiguousarray(reward[order[span]].T, float) for span in spans]
        # What each action was worth when its state last rose.
        worth = [np.full_like(x, -np.inf) for x in rewards]
        done, limit = 0, max(budget // self._cost, 1)
        while done < limit:
            sweeps = min(max(done // 2, 2), limit - done)
            for _ in range(sweeps):
                blocks = zip(spans, self._blocks, rewards, worth, strict=True)
                for span, block, paid, kept in blocks:
                    q = (block @ utility).reshape(paid.shape)
                    q += paid
                    top, own = q.max(0), utility[span]
                    rose = top > own + margin[span]
                    np.copyto(own, top, where=rose)
                    np.copyto(kept, q, where=rose)
            latest = np.concatenate(worth, 1)
            before, policy = policy, np.where(latest.max(0) > -np.inf, latest.argmax(0), policy)
            done = limit if np.array_equal(before, policy) else done + sweeps
        return policy[np.argsort(order)].astype(np.int32)
