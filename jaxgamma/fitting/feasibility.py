"""Solves a system of inequalities or equations in the reward, or proves that it has no solution.

A strict order is a linear program: maximise the margin m subject to x·R ≥ m for each row x, and
|R| ≤ 1. If the best margin is 0, the dual solution is weights y ≥ 0 with Σ y·x = 0. A row of
indifference is an equation, and its weight may have either sign. Given utilities u are a linear
system, whose residual is a y with Σ y·x = 0 and y·u ≠ 0.

The solver only proposes a reward or a proof. Each is checked here against its own rounding.
"""

import decimal
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.solvers.results import Status

_ROOM = 16  # A check allows this many times the estimated rounding.
_IN_DECIMALS_UP_TO, _DIGITS = 10_000, 100  # Coefficients, and the digits of each.
_HIGHS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class System(NamedTuple):
    """A row for each piece of evidence, and a column for each reward that is free."""

    rows: np.ndarray
    rounding: np.ndarray
    """How far each entry may be off."""
    eps: float

    def is_proof(self, weights: np.ndarray) -> bool:
        """Whether the weighted rows cancel, and by more digits than rounding could supply."""
        allowed = _ROOM * np.abs(weights) @ self.rounding
        size = np.abs(weights) @ np.abs(self.rows).max(1, initial=0)
        least = np.abs(weights) @ np.minimum(self.rounding.max(1, initial=0) / self.eps, 1)
        is_sharp = allowed.max(initial=0) <= self.eps**0.25 * max(size, least)
        return bool(weights.any() and is_sharp and (np.abs(weights @ self.rows) <= allowed).all())

    def balanced(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, with a largest entry of 1 in each row and column; and the two scales."""
        rows = np.where(np.abs(self.rows) > self.rounding, self.rows, 0)
        by_row = _largest(rows, 1)
        by_column = _largest(rows / by_row[:, None], 0)
        return rows / by_row[:, None] / by_column, by_row, by_column

    def polished(self, weights: np.ndarray) -> np.ndarray:
        """From the solver's weights on the balanced rows, cleaner ones on the rows themselves."""
        balanced, by_row, _ = self.balanced()
        used = np.abs(weights) > 1000 * self.eps * np.abs(weights).max()
        columns, weights = balanced[used].T, np.where(used, weights, 0)
        weights[used] -= np.linalg.lstsq(columns, columns @ weights[used], self.eps**0.75)[0]
        return weights / by_row / (np.abs(weights / by_row).sum() or 1)


def _largest(x: np.ndarray, axis: int) -> np.ndarray:
    largest = np.abs(x).max(axis, initial=0)
    return np.where(largest > 0, largest, 1)


def strict_order(system: System, is_strict: np.ndarray, dtype: Any) -> tuple[Any, ...]:
    """The reward, the margin, the weights of the rows and the status.

    HiGHS sees the rows as they are, which gives the best margin, and then balanced.
    """
    from scipy.optimize import linprog  # Importing the package does not wait for SciPy.

    (balanced, by_row, by_column), (count, size) = system.balanced(), system.rows.shape
    if not is_strict.any():
        return 0, np.inf, 0, Status.OK
    unscaled = balanced * by_row[:, None] * by_column / by_row.max()
    for rows, scale in (unscaled, np.ones(size)), (balanced, by_column):
        objective, bounds = np.r_[np.zeros(size), -1], [(-1, 1)] * size + [(None, None)]
        table, zeros = np.c_[-rows, is_strict], np.zeros(count)
        sides = (x[marked] for marked in (is_strict, ~is_strict) for x in (table, zeros))
        if not (found := linprog(objective, *sides, bounds=bounds, options=_HIGHS)).success:
            continue
        duals = np.zeros(count)
        duals[is_strict] = np.maximum(-found.ineqlin.marginals, 0)
        duals[~is_strict] = -found.eqlin.marginals
        reward = _on_the_plane(balanced[~is_strict] * by_column, found.x[:-1] / scale, system.eps)
        reward = (reward / (np.abs(reward).max(initial=0) or 1)).astype(dtype) + 0.0
        gaps, noise = system.rows @ reward, _ROOM * system.rounding @ np.abs(reward)
        stored = _ROOM * np.finfo(dtype).eps * np.abs(system.rows).sum(1)  # The reward is rounded.
        is_met = np.where(is_strict, gaps > noise, np.abs(gaps) <= noise + stored).all()
        if is_met and gaps[is_strict].min() > _ROOM * np.abs(gaps[~is_strict]).max(initial=0):
            duals = duals if rows is unscaled else duals / by_row
            return reward, gaps[is_strict].min(), duals / duals[is_strict].sum(), Status.OK
        weights = system.polished(duals * by_row if rows is unscaled else duals)
        strict = weights[is_strict]
        if (strict >= 0).all() and strict.any() and system.is_proof(weights):
            return 0, 0.0, weights, Status.INFEASIBLE
    if is_strict.all() and 0 < system.rows.size <= _IN_DECIMALS_UP_TO:
        return _in_decimals(system, dtype)
    return 0, np.nan, 0, Status.NOT_CONVERGED


def _in_decimals(system: System, dtype: Any) -> tuple[Any, ...]:
    """For a margin below the tolerance of HiGHS.

    One player picks a row, and the other a reward of ±1, which earns the row's entry less its
    rounding. Either a mixed reward wins against every row, or a mixed row is the proof.
    """
    rows, doubt = system.rows, _ROOM / 2 * system.rounding
    weights, signed = _solve_game(np.c_[rows - doubt, -rows - doubt])
    reward = np.subtract(*np.split(signed, 2))
    reward = (reward / (np.abs(reward).max() or 1)).astype(dtype) + 0.0
    if (rows @ reward > doubt / 2 @ np.abs(reward)).all():
        return reward, (rows @ reward).min(), weights, Status.OK
    if system.is_proof(weights):
        return 0, 0.0, weights, Status.INFEASIBLE
    return 0, np.nan, 0, Status.NOT_CONVERGED


def _solve_game(payoff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mixed row that pays least and the mixed column that earns most, by the simplex method."""
    (count, size), exact = payoff.shape, np.vectorize(decimal.Decimal, otypes=[object])
    with decimal.localcontext(prec=_DIGITS):
        positive = exact(payoff.T) + decimal.Decimal(1 + 2 * np.abs(payoff).max())
        constraints = [np.zeros((size, count)), np.eye(size), np.ones((size, 1))]
        table = exact(np.block([constraints, [-np.ones(count), np.zeros(size + 1)]]))
        table[:-1, :count], basis = positive, np.arange(count, count + size)
        noise = decimal.Decimal(10) ** (20 - _DIGITS)
        for _ in range(20 * size + 100):
            if table[-1, column := table[-1, :-1].argmin()] > -noise:
                break
            rising = np.flatnonzero(table[:-1, column] > noise)
            row = rising[(table[rising, -1] / table[rising, column]).argmin()]
            pivot_row = table[row] / table[row, column]
            table -= table[:, column, None] * pivot_row
            table[row], basis[row] = pivot_row, column
    primal = np.zeros(count + size)
    primal[basis] = table[:-1, -1]
    both = primal[:count], table[-1, count:-1].astype(float)
    mixed = (np.where(x > float(noise), x, 0) for x in both)
    weights, signed = (x / (x.sum() or 1) for x in mixed)
    return weights, signed


def _on_the_plane(rows: np.ndarray, reward: np.ndarray, eps: float) -> np.ndarray:
    """The nearest reward at which those rows are 0."""
    return reward - np.linalg.lstsq(rows, rows @ reward, eps**0.75)[0] if len(rows) else reward


def exact_values(system: System, values: np.ndarray, dtype: Any) -> tuple[Any, ...]:
    """Least squares gives a reward that fits, or a residual that is the proof."""
    balanced, by_row, by_column = system.balanced()
    noise = _ROOM * (system.rounding / by_row[:, None] / by_column).max(initial=system.eps)
    inverse, reward = np.linalg.pinv(balanced, rtol=noise), np.zeros(len(by_column))
    for _ in range(3):  # Each further pass recovers digits that the first lost.
        reward += inverse @ ((values - system.rows @ reward) / by_row) / by_column
    # A value of 0 is met only if the rewards that should be 0 are exactly so.
    is_noise = np.abs(reward * by_column) <= noise * np.abs(reward * by_column).max(initial=0)
    for candidate in np.where(is_noise, 0, reward), reward:
        residual = values - system.rows @ candidate.astype(dtype)
        allowed = _ROOM * (system.rounding @ np.abs(candidate) + system.eps * np.abs(values))
        floor = np.minimum(allowed.max(initial=0), noise**0.5 * np.abs(values))
        allowed = np.maximum(allowed, floor)
        is_sharp = allowed.max(initial=0) <= system.eps**0.25 * np.abs(values).max(initial=0)
        if is_sharp and (np.abs(residual) <= allowed).all():
            return candidate + 0.0, np.nan, 0, Status.OK
    weights = system.polished(residual / by_row / np.abs(residual / by_row).max())
    if system.is_proof(weights) and weights @ values > _ROOM * np.abs(weights) @ allowed:
        return 0, np.nan, weights, Status.INFEASIBLE
    return 0, np.nan, 0, Status.NOT_CONVERGED


def by_least_squares(
    rows: np.ndarray, values: np.ndarray, sizes: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray, Status]:
    """Many small systems `[S,P,A]`, whose values `[S,P]` are differences of terms of those sizes.

    It gives their solutions, and the residual of the system that is furthest from having one.
    """
    solution = np.einsum("sap,sp->sa", np.linalg.pinv(rows, rtol=_ROOM * eps), values)
    residual = values - np.einsum("spa,sa->sp", rows, solution)
    scale = sizes.max(1) + np.abs(solution).max(1)
    miss = np.abs(residual).max(1) / np.where(scale > 0, scale, 1)
    proof = np.where(np.arange(len(rows))[:, None] == miss.argmax(), residual, 0)
    if miss.max() <= _ROOM**2 * eps:
        return solution, proof, Status.OK
    return solution, proof, Status.INFEASIBLE if miss.max() > eps**0.5 else Status.NOT_CONVERGED
