"""The best mixture of deterministic policies under limits on its costs. In float64, on the host.

The linear program in the occupancies is solved by generating columns (Dantzig and Wolfe). HiGHS
mixes the policies found so far and prices the limits, and the best policy at those prices is the
next column. So HiGHS sees a few numbers, and its tolerances never meet a small probability.

Without discounts, a column may also be one turn of a loop. A mixture can hold any amount of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxgamma.solvers.results import Status

_MOST_COLUMNS = 2000
_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
_UNBOUNDED = 3  # A status of `linprog`.
_RANGE = 1e-8  # No row is scaled by less than this share of its largest entry.


class PolicyColumn(NamedTuple):
    policy: Int[np.ndarray, " S"]
    totals: Float[np.ndarray, " C+1"]
    """The utility, and then each cost."""
    doubts: Float[np.ndarray, " C+1"]
    """What rounding may have added to each."""
    root: int
    """For a loop, the state at which one turn begins and ends. Otherwise −1."""

    @property
    def is_loop(self) -> bool:
        return self.root >= 0


class Mixture(NamedTuple):
    columns: list[PolicyColumn]
    weights: Float[np.ndarray, " N"]
    prices: Float[np.ndarray, " C"]

    def excess(self, limits: np.ndarray) -> np.ndarray:
        """By how much each limit is passed."""
        return np.maximum((self.weights @ [x.totals for x in self.columns])[1:] - limits, 0)

    def breaks(self, limits: np.ndarray) -> bool:
        """Whether a limit is passed by more than rounding."""
        doubts = self.weights @ [x.doubts for x in self.columns]
        return bool((self.excess(limits) > doubts[1:]).any())


class Failure(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


Best = Callable[[Float[np.ndarray, " C+1"]], PolicyColumn]
"""The best policy for a weighted sum of the reward and the costs."""


def best_mixture(best: Best, limits: Float[np.ndarray, " C"]) -> Mixture:
    """Raises `Failure`."""
    columns = [best(np.eye(len(limits) + 1)[0])]
    if columns[0].is_loop:
        if (limits == np.inf).all():
            raise Failure(Status.UNBOUNDED)
        columns.append(best(np.zeros(len(limits) + 1)))
    elif (columns[0].totals[1:] <= limits).all():
        return Mixture(columns, np.ones(1), np.zeros(len(limits)))
    if (limits == -np.inf).any():
        raise Failure(Status.INFEASIBLE)
    nearest = _generate(best, columns, limits, feasible=False)
    if nearest.breaks(limits):
        raise Failure(Status.INFEASIBLE)
    limits = limits + nearest.excess(limits)
    found = _generate(best, columns, limits, feasible=True)
    if found.breaks(limits):
        raise Failure(Status.NOT_CONVERGED)
    return found


def _generate(
    best: Best, columns: list[PolicyColumn], limits: np.ndarray, feasible: bool
) -> Mixture:
    """Add `columns` until none helps: toward the limits or, once `feasible`, the utility."""
    while len(columns) < _MOST_COLUMNS:
        found = _mix(columns, limits, feasible)
        if not feasible and not found.excess(limits).any():
            return found
        objective = np.r_[float(feasible), -found.prices]
        new = best(objective)
        so_far = max(x.totals @ objective for x in columns if not x.is_loop)
        if new.is_loop:
            if any(x.is_loop and np.array_equal(x.totals, new.totals) for x in columns):
                break
        elif new.totals @ objective <= so_far + new.doubts @ np.abs(objective) / 100:
            return found
        columns.append(new)
    raise Failure(Status.NOT_CONVERGED)


def _mix(columns: list[PolicyColumn], limits: np.ndarray, feasible: bool) -> Mixture:
    """The mixture with the most utility or, until one is `feasible`, the least largest excess."""
    from scipy.optimize import linprog  # Importing the package does not wait for SciPy.

    totals, bounded = np.array([column.totals for column in columns]).T, limits < np.inf
    whole = np.array([not column.is_loop for column in columns])
    # Measured from the newest policy, which is near the answer, small differences stay visible.
    origin = np.r_[totals[0, whole][-1], limits[bounded]]
    rows = totals[np.r_[True, bounded]] - np.outer(origin, whole)
    scale = np.maximum(np.abs(rows[:, -len(rows) - 1 :]).max(1), _RANGE * np.abs(rows).max(1))
    scale[scale == 0] = 1
    utility, *costs = rows / scale[:, None]
    found = linprog(
        np.r_[-utility, 0] if feasible else np.r_[0 * utility, 1],
        np.column_stack([costs, -np.ones(len(costs))]),
        np.zeros(len(costs)),
        [np.r_[whole, 0]],
        [1],
        [(0, None)] * len(columns) + [(0, 0) if feasible else (-1, None)],
        method="highs-ds",
        options=_OPTIONS,
    )
    if not found.success:
        raise Failure(Status.UNBOUNDED if found.status == _UNBOUNDED else Status.NOT_CONVERGED)
    weights, prices = np.maximum(found.x[:-1], 0), np.zeros(len(limits))
    prices[bounded] = np.maximum(-found.ineqlin.marginals, 0) * scale[0] ** feasible / scale[1:]
    return Mixture(list(columns), weights / weights[whole].sum(), prices)
