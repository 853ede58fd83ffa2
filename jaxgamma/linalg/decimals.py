"""Elimination in hundreds of digits, for chains that take astronomically long to end or to mix.

It subtracts nothing (Grassmann, Taksar and Heyman): a pivot is a row's chance of ending plus its
other entries. So its accuracy does not depend on the number of steps. The digits are for comparing
actions, where a gain of 1e-90 may be collected 1e90 times.
"""

import contextlib
import decimal
import heapq
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.linalg.long_run import Cycles

DIGITS = 400
"""Enough for any sum that a float can hold."""


def digits(count: int) -> contextlib.AbstractContextManager[Any]:
    return decimal.localcontext(prec=count, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


class Unsolved(Exception):
    """A limit on rounds or on work came first."""


DecimalRow = dict[int, Decimal]


class Budget:
    """A limit on operations, which take about a microsecond each."""

    def __init__(self, operations: float) -> None:
        self._left = operations

    def spend(self, operations: int) -> None:
        self._left -= operations * max(decimal.getcontext().prec / DIGITS, 1) ** 1.6
        if self._left < 0:
            raise Unsolved


class _Pivot(NamedTuple):
    state: int
    leaving: Decimal
    row: DecimalRow
    """Where it leads, among the states that are eliminated later."""
    shares: DecimalRow
    """How often each of those visits it."""


def eliminate_in_decimals(
    rows: list[DecimalRow], ending: list[Decimal], budget: Budget
) -> list[_Pivot]:
    """The state that causes the least fill goes first. What a row lacks of 1 stays where it is."""
    rows, ending = [dict(row) for row in rows], list(ending)
    into: list[set[int]] = [set() for _ in rows]
    for state, row in enumerate(rows):
        for target in row:
            into[target].add(state)
    queue, pivots = sorted((len(row) * len(into[s]), s) for s, row in enumerate(rows)), []
    while queue:
        foreseen, state = heapq.heappop(queue)
        row = rows[state]
        if (cost := len(row) * len(into[state])) > foreseen:
            heapq.heappush(queue, (cost, state))
            continue
        budget.spend(2 * cost + 4 * (len(row) + len(into[state]) + 1))
        if not (leaving := sum(row.values(), ending[state])):
            raise Unsolved  # The policy never ends.
        shares = {source: rows[source].pop(state) / leaving for source in into[state]}
        for source, share in shares.items():
            ending[source] += share * ending[state]
        for target, chance in row.items():
            into[target].remove(state)
            for source in shares.keys() - {target}:
                rows[source][target] = rows[source].get(target, 0) + shares[source] * chance
                into[target].add(source)
        pivots.append(_Pivot(state, leaving, row, shares))
    return pivots


def solve_in_decimals(pivots: list[_Pivot], b: list[Any]) -> list[Decimal]:
    for state, _, _, shares in pivots:
        for source, share in shares.items():
            b[source] += share * b[state]
    for state, leaving, row, _ in reversed(pivots):
        b[state] = sum((p * b[t] for t, p in row.items()), b[state]) / leaving
    return b


def solve_transposed_in_decimals(pivots: list[_Pivot], b: list[Any]) -> list[Decimal]:
    for state, leaving, row, _ in pivots:
        b[state] /= leaving
        for target, chance in row.items():
            b[target] += chance * b[state]
    for state, _, _, shares in reversed(pivots):
        b[state] += sum(share * b[source] for source, share in shares.items())
    return b


def rows_in_decimals(moves: Any) -> list[DecimalRow]:
    """From SciPy's rows."""
    spans = map(slice, moves.indptr, moves.indptr[1:])
    rows = ((moves.indices[x].tolist(), map(Decimal, moves.data[x])) for x in spans)
    return [dict(zip(*row, strict=True)) for row in rows]


def decimal_cycles(moves: Any, roots: np.ndarray, budget: Budget) -> Cycles:
    """For arrays of decimals. `moves` is a graph with no step from a state to itself."""
    steps = rows_in_decimals(moves)
    onward = [{t: p for t, p in row.items() if not roots[t]} for row in steps]
    arriving = [{t: p for t, p in row.items() if roots[t]} for row in steps]
    ending = [
        Decimal(1) - sum(rest.values()) if is_root else sum(row.values(), Decimal(0))
        for is_root, rest, row in zip(roots, onward, arriving, strict=True)
    ]
    pivots = eliminate_in_decimals(onward, ending, budget)

    def summed(b: Any) -> Any:
        return np.array(solve_in_decimals(pivots, list(b)), object)

    def at_next_root(x: Any) -> Any:
        arrivals = [sum(p * x[t] for t, p in row.items()) for row in arriving]
        return np.where(roots, x, summed(arrivals))

    return Cycles(roots, summed, summed, at_next_root)  # type: ignore[arg-type]
