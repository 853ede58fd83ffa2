"""Theorems 4, 6 and 7 in fractions, where a residual is zero or else a true counterexample.

An instance's floats are taken as the fractions that they are, with each distribution's largest
entry moved by a rounding error, so that it sums to exactly 1.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgamma.model.dynamics import in_full
from jaxgamma.model.mdp import MDP
from jaxgamma.verification.claims.case import prospect_of
from jaxgamma.verification.claims.statements import AS_PRINTED
from jaxgamma.verification.run.counts import spread
from jaxgamma.verification.run.report import Report

MAX_STATES = 32
"""The digits of a fraction grow with the states, and the time about as their fifth power."""

_fractions = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])


class ExactVerdict(enum.StrEnum):
    ZERO = "zero_residual"
    HYPOTHESIS_FALSE = "hypothesis_false"
    COUNTEREXAMPLE = "counterexample"


def _distributions(x: np.ndarray) -> np.ndarray:
    exact = _fractions(x)
    largest = np.arange(x.shape[-1]) == x.argmax(-1)[..., None]
    return np.where(largest & (x > 0), exact + 1 - exact.sum(-1, keepdims=True), exact)


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray | None:
    """(I − M)⁻¹ `right`, or None if a pivot is not positive."""
    return _eliminate(matrix, right)[0]


def _eliminate(matrix: np.ndarray, right: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """As `_solve`. If it fails, the second result is an x ≥ 0, not 0, that should have M x ≥ x."""
    size = len(matrix)
    rows = np.column_stack([np.eye(size, dtype=int) - matrix, right])
    for k in range(size):
        if rows[k, k] <= 0:
            return None, np.concatenate([-rows[:k, k], [1], [0] * (size - k - 1)])
        rows[k, k:] /= rows[k, k]
        others = np.arange(size) != k
        rows[others, k:] -= np.outer(rows[others, k], rows[k, k:])
    return rows[:, size:].reshape(right.shape), np.zeros(size, int)


def _reduced(rows: np.ndarray) -> np.ndarray:
    """Reduced row echelon form, without its rows of zeros."""
    rows, rank = rows * Fraction(1), 0
    for column in range(rows.shape[1]):
        if len(pivots := np.flatnonzero(rows[rank:, column])):
            rows[[rank, rank + pivots[0]]] = rows[[rank + pivots[0], rank]]
            pivot_row = rows[rank] / rows[rank, column]
            rows -= np.outer(rows[:, column], pivot_row)
            rows[rank], rank = pivot_row, rank + 1
    return rows[:rank]


class Instance:
    """A model, a policy and a γ. Each claim returns its residual, or None if it does not apply."""

    def __init__(self, model: MDP, policy: np.ndarray, gamma: float) -> None:
        model = jax.device_get(in_full(model))
        self.available, self.gamma = np.asarray(model.available), Fraction(float(gamma))
        self.transition, self.policy = map(_distributions, (model.transition, np.asarray(policy)))
        self.reward = _fractions(model.reward)
        by_step = model.discount.reshape(*policy.shape, -1)
        discount = np.where(model.terminal[:, None, None], 0, by_step)
        self.weights = _fractions(discount) * self.transition
        self.matrix = self.mix(self.weights)

    def mix(self, x: np.ndarray) -> np.ndarray:
        return (self.policy.reshape(self.policy.shape + (1,) * (x.ndim - 2)) * x).sum(1)

    def optimum(self, weights: np.ndarray, reward: np.ndarray) -> np.ndarray | None:
        """Policy iteration from a cold start; None if it meets a policy that diverges."""
        states, actions = np.arange(len(reward)), self.available.argmax(1)
        while (utility := _solve(weights[states, actions], reward[states, actions])) is not None:
            gain = np.where(self.available, reward + weights @ utility - utility[:, None], 0)
            if not (gain > 0).any():
                return utility
            actions = np.where(gain.max(1) > 0, gain.argmax(1), actions)
        return None

    @functools.cached_property
    def _inverse(self) -> tuple[np.ndarray | None, np.ndarray]:
        return _eliminate(self.matrix, np.eye(len(self.matrix), dtype=int))

    def theorem_4(self) -> Fraction | None:
        """S ≥ 0 with S = I + M S bounds the partial sums, so it is the series, and Mⁿ → 0.

        With the hypothetical actions, every vector is a sum of differences in utility.
        """
        visits, lasting = self._inverse
        if visits is None:  # M x ≥ x never fades, which shows that horizon continuity fails.
            shortfall = max(*(lasting - self.matrix @ lasting), *-lasting)
            return shortfall if shortfall > 0 else None
        residual = np.eye(len(visits), dtype=int) + self.matrix @ visits - visits
        return max(abs(residual).max(), -visits.min())

    def as_printed(self) -> Fraction | None:
        """As `theorem_4`, with the printed hypotheses. 1 if they hold and the series diverges."""
        size, reward = len(self.matrix), self.mix(self.reward)
        system = _reduced(np.column_stack([np.eye(size, dtype=int) - self.matrix, reward]))
        if len(system) < size or not system[-1, size - 1]:
            return None  # The recursion does not determine a utility.
        utility = system[:, size]
        differs = self.reward + self.weights @ utility != utility[:, None]
        choice = (self.available & differs).any(1)
        changeable = choice
        for _ in range(size):
            changeable = changeable | (self.weights != 0).any(1) @ changeable
        part = self.matrix[np.ix_(changeable, changeable)]
        if _solve(part, reward[changeable]) is None or not self._spans(utility, choice):
            return None
        return Fraction(1) if self._inverse[0] is None else self.theorem_4()

    def _spans(self, utility: np.ndarray, choice: np.ndarray) -> bool:
        """With the differences of the policies that deviate once, at any step."""
        differences = np.eye(len(utility), dtype=int)[choice]
        while len(wider := _reduced(np.vstack([differences, differences @ self.matrix.T]))) > len(
            differences
        ):
            differences = wider
        return len(_reduced(np.vstack([differences, utility]))) == len(utility)

    def converse(self) -> Fraction:
        """Either proof will do: that the series converges, or that something never fades."""
        return self.theorem_4() or Fraction(0)

    @functools.cached_property
    def _optimizing(self) -> tuple[Any, ...] | None:
        """u*, Q*, the optimizing MDP's reward, and its v* found afresh; None if inadmissible."""
        longest, best = (self.optimum(self.weights, r) for r in (self.reward * 0 + 1, self.reward))
        if longest is None or best is None:
            return None
        q = self.reward + self.weights @ best
        reward = self.ordinary_reward(q, best)
        return best, q, reward, self.optimum(self.gamma * self.transition, reward)

    def ordinary_reward(self, q: np.ndarray, best: np.ndarray) -> np.ndarray:
        return q - self.gamma * (self.transition @ best)

    def theorem_6(self) -> Fraction | None:
        if self._optimizing is None:
            return None
        best, q, reward, best_value = self._optimizing
        q_value = reward + self.gamma * (self.transition @ best_value)
        return max(abs(best_value - best).max(), abs(q_value - q)[self.available].max())

    def theorem_7(self) -> Fraction | None:
        if self._optimizing is None:
            return None
        (best, _, reward, best_value), visits = self._optimizing, self._inverse[0]
        moves = self.gamma * self.mix(self.transition)
        utility, value = visits @ self.mix(self.reward), _solve(moves, self.mix(reward))
        regret = best_value - value
        first = best - visits @ (regret - moves @ regret)
        second = value - visits @ ((self.matrix - moves) @ regret)
        return max(abs(first - utility).max(), abs(second - utility).max())


RESIDUALS: dict[str, Callable[[Instance], Fraction | None]] = {
    "theorem-4": Instance.theorem_4,
    "theorem-4-converse": Instance.converse,
    "theorem-6": Instance.theorem_6,
    "theorem-7": Instance.theorem_7,
    AS_PRINTED: Instance.as_printed,
}


class Recheck(NamedTuple):
    claim: str
    instance: int
    outcome: ExactVerdict


def recheck_exactly(report: Report) -> Iterator[Recheck]:
    """The instances that the run shortlisted. Several claims often share one."""
    chosen = {n: set(spread(x)) for n, x in report._counts.shortlists.items() if n in RESIDUALS}
    for index in sorted({index for indices in chosen.values() for index in indices}):
        model, key = report.instance(index, next(iter(chosen)))
        policy, gamma, _ = jax.device_get(prospect_of(model, key))
        instance = Instance(model, policy, gamma)
        for name in (name for name, indices in chosen.items() if index in indices):
            residual = RESIDUALS[name](instance)
            if residual is None:
                yield Recheck(name, index, ExactVerdict.HYPOTHESIS_FALSE)
            else:
                verdict = ExactVerdict.COUNTEREXAMPLE if residual else ExactVerdict.ZERO
                yield Recheck(name, index, verdict)
