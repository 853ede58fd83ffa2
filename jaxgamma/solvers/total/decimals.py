"""Policy iteration in hundreds of digits, for processes that take astronomically long to end."""

import decimal
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from jaxgamma.linalg.decimals import (
    DIGITS,
    Budget,
    DecimalRow,
    Unsolved,
    digits,
    eliminate_in_decimals,
    solve_in_decimals,
)
from jaxgamma.solvers.total.process import Answer, Policy, Process

_DIGITS = DIGITS, 2000, 10_000
_LEAST_AN_ENTRY = 20  # Operations.
_GUARD = 20  # Digits that are left to rounding.
_EXACT = Decimal("1e-17"), Decimal("1e-300")  # As a share, and in all.


class _Action(NamedTuple):
    row: DecimalRow
    ending: Decimal
    reward: Decimal


def optimise_in_decimals(process: Process, policy: Policy, max_steps: int, work: int) -> Answer:
    """From a policy that is sure to end, in at most `work` operations."""
    if _LEAST_AN_ENTRY * process.rows.nnz > work:
        raise Unsolved
    budget, answer = Budget(work), None
    for count in _DIGITS:
        with digits(count):
            try:
                answer, exact = _attempt(process, policy, max_steps, budget)
            except Unsolved:
                break
        if exact:
            return answer
        policy = answer.policy
    if answer is None:
        raise Unsolved
    return answer


def _attempt(process: Process, start: Policy, limit: int, budget: Budget) -> tuple[Answer, bool]:
    """The answer, and whether more digits would add nothing."""
    budget.spend(4 * (process.rows.nnz + len(start)))
    actions, zero = _in_decimals(process), Decimal(0)
    least = Decimal(10) ** (_GUARD - decimal.getcontext().prec)
    policy, utility, size, steps = _iterate(actions, start.tolist(), zero, least, limit, budget)
    # A gain too small to switch on is less than this bonus, so no policy earns more than `most`.
    bonus = 4 * least * max(size)
    try:
        _, most, wider, _ = _iterate(actions, policy, bonus, least, limit, budget)
    except Unsolved:
        most, wider = [Decimal("inf")] * len(size), size
    is_sound = max(wider) <= 2 * max(size)
    gap = [x - u if is_sound else Decimal("inf") for x, u in zip(most, utility, strict=True)]
    exact = all(x <= _EXACT[0] * y + _EXACT[1] for x, y in zip(gap, size, strict=True))
    utilities, sizes, gaps = (np.array(x, float) for x in (utility, size, gap))
    # Entries that are each off by a share η move a sum of visits by less than 2·S·η. That holds for
    # the policy and for the optimum, so the policy may lose twice as much.
    error = gaps * 2 + 4 * len(policy) * process.rounding * sizes
    return Answer(utilities, np.array(policy), error, steps), exact


def _in_decimals(process: Process) -> list[dict[int, _Action]]:
    rows, n_actions = process.rows, process.reward.shape[1]
    found: list[dict[int, _Action]] = [{} for _ in process.reward]
    for state, action in np.argwhere(process.allowed).tolist():
        span = slice(*rows.indptr[state * n_actions + action :][:2])
        row = dict(zip(rows.indices[span].tolist(), map(Decimal, rows.data[span]), strict=True))
        row.pop(state, None)  # What a row lacks of 1 stays where it is.
        ending, reward = (Decimal(x[state, action]) for x in (process.ending, process.reward))
        found[state][action] = _Action(row, ending, reward)
    return found


def _iterate(
    actions: list[dict[int, _Action]],
    policy: list[int],
    bonus: Decimal,
    least: Decimal,
    limit: int,
    budget: Budget,
) -> tuple[list[int], list[Decimal], list[Decimal], int]:
    """The best policy if each step earns `bonus` too; its utility and size; and the rounds."""
    for steps in range(1, limit + 1):
        taken = [options[a] for options, a in zip(actions, policy, strict=True)]
        factors = eliminate_in_decimals([x.row for x in taken], [x.ending for x in taken], budget)
        utility = solve_in_decimals(factors, [x.reward + bonus for x in taken])
        size = solve_in_decimals(factors, [abs(x.reward) + bonus for x in taken])
        margin, better = least * max(size), list(policy)
        for state, (options, own) in enumerate(zip(actions, utility, strict=True)):
            most = margin
            for action, (row, ending, reward) in options.items():
                budget.spend(len(row) + 1)
                moved = sum(p * (utility[t] - own) for t, p in row.items())
                if (gain := reward + bonus + moved - ending * own) > most:
                    most, better[state] = gain, action
        if better == policy:
            return policy, utility, size, steps
        policy = better
    raise Unsolved
