"""Whether any reward expresses some preferences or utilities, with a proof if none does.

With T and Γ fixed, a prospect's utility is x·R, where x is its discounted occupancy. So a strict
order is a linear program: maximise the margin m subject to (x_better − x_worse)·R ≥ m and |R| ≤ 1.
If the best margin is 0, the dual solution is weights y ≥ 0 with Σ y·(x_better − x_worse) = 0. Given
utilities u are a linear system, whose residual is a y with Σ y·x = 0 and y·u ≠ 0.

The solver only proposes a reward or a proof. Each is checked here against its own rounding.
"""

import contextlib
import functools
import math
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgamma.errors import InputError
from jaxgamma.fitting.evidence import Preferences, Utilities, prospect_utilities
from jaxgamma.linalg.derivative import with_derivatives_of
from jaxgamma.model.batches import run
from jaxgamma.model.dynamics import without_functions
from jaxgamma.model.labels import labels
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.naming import states_of
from jaxgamma.model.policy import follow, probabilities
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import known_value
from jaxgamma.runtime.primitive import tiled
from jaxgamma.runtime.routes import Needs
from jaxgamma.solvers.occupancy import occupancy_of
from jaxgamma.solvers.results import Status
from jaxgamma.text import printable

_ROOM = 16  # A check allows this many times the estimated rounding.
_SHOWN_ROWS = 12
_HIGHS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class Representation(NamedTuple):
    """A reward that expresses the evidence, or a proof that there is none. Printing explains it.

    >>> loop = jg.MDP(np.ones((1, 2, 1)), 0, 0.5)
    >>> print(jg.represent(loop, jg.Preferences([[0], [1]], [[1, 0]], [[0, 0]])).margin)
    4.0
    """

    mdp: MDP
    """The environment with that reward. Unless the status is `OK`, its rewards are NaN."""
    margin: Float[Array, "..."]
    """For an order, the least by which a better prospect wins, with every |R| at most 1."""
    witness: Float[Array, "... N"] | Float[Array, "... P S"]
    """If the status is `INFEASIBLE`, the weight of each row in the proof. Otherwise NaN."""
    status: Int[Array, "..."]

    def __repr__(self) -> str:
        if not isinstance(self.status, jax.Array | np.ndarray) or known_value(self.status) is None:
            return f"Representation(status={self.status!r}, ...)"
        if self.status.ndim:
            statuses, counts = np.unique(self.status, return_counts=True)
            each = (f"{n} {Status(s).name}" for s, n in zip(statuses, counts, strict=True))
            return f"Representation: {', '.join(each)}"
        return "\n".join(map(printable, _explanation(self)))


def _explanation(found: Representation) -> Iterator[str]:
    status, witness = Status(int(found.status)), np.asarray(found.witness)
    yield f"Representation: {status.name}"
    if status == Status.OK:
        margin = f", with a margin of {found.margin:.6g}" * (witness.ndim == 1)
        yield f"  The reward in .mdp expresses all of the evidence{margin}."
    elif status == Status.NOT_CONVERGED:
        yield "  Rounding cannot tell whether any reward expresses this evidence."
    elif status == Status.INVALID:
        yield "  The environment or the evidence holds a bad value, or a prospect has no utility."
    else:
        yield "  No reward expresses this evidence with these discounts. The proof uses:"
        states, used = labels(found.mdp.states, found.mdp.n_states), np.argwhere(witness)
        for place in used[:_SHOWN_ROWS]:
            row = (
                f"policy {place[0]} from state {states[place[1]]}"
                if len(place) > 1
                else f"row {place[0]}"
            )
            yield f"    {row}, with weight {witness[*place]:.4g}"
        if len(used) > _SHOWN_ROWS:
            yield f"    and {len(used) - _SHOWN_ROWS:,} more, which .witness lists."
        yield from textwrap.indent(textwrap.fill(_PROOFS[witness.ndim], 88), "  ").splitlines()


_PROOFS = {
    1: "Mixed with these weights, the better prospects take each action in each state exactly as "
    "often, after discounting, as the worse ones do. So every reward gives the two mixtures the "
    "same utility, whereas the rows say that the first mixture is better.",
    2: "With these weights, the prospects' discounted visits to each state and action sum to 0. So "
    "every reward makes the weighted sum of their utilities 0, and the given values do not.",
}


def represent(environment: MDP, evidence: Preferences | Utilities) -> Representation:
    """Find a reward R(s,a) that expresses the evidence, or prove that none exists.

    The transitions and the discounts are the environment's. Its rewards are ignored, but a
    terminal state stays terminal and pays nothing. The status is `OK`, `INFEASIBLE`, or
    `NOT_CONVERGED` where rounding cannot tell. The work is done on the host, under `jit` too.

    Args:
        environment: The model, or a batch of models that share the evidence.
        evidence: `Preferences`, whose rows are read as strict orders, or `Utilities`, which must be
            met exactly. Both may have a `prefix`. A row of weight 0 is left out.

    Raises:
        ValueError: For a bad row, or a prospect that has no utility. In a batch or under `jit`, the
            status is `INVALID` instead.

    >>> cliff = jg.examples.cliff().replace(discount=0.9)
    >>> stay, down, nan = [0, 0, 0], [0, 1, 1], np.nan
    >>> values = [[100, 0, 50], [nan, 80, 70], [nan, 70, 60]]
    >>> seen = jg.Utilities([stay, down, down], values, prefix=[[stay], [down], [stay]])
    >>> print(jg.represent(cliff, seen).status == jg.Status.INFEASIBLE)
    True
    """
    if not isinstance(environment, MDP):
        raise InputError(f"environment must be an MDP, not {type(environment).__name__}.")
    if not isinstance(evidence, Preferences | Utilities):
        raise InputError(
            f"evidence must be Preferences or Utilities, not {type(evidence).__name__}."
        )
    evidence, batch = evidence._for(environment), environment.batch_shape
    steps = 1 if evidence.prefix is None else 1 + evidence.prefix.shape[1]
    numbers = 8 * evidence._counts().size + steps * len(evidence.policies) * environment.n_states
    require_memory(
        "The occupancies of these prospects",
        8 * numbers * environment.n_actions * environment.n_states,
    )
    if not batch:
        evidence._check(environment)
    reward, *rest = run(_represent, environment, evidence, needs=Needs.NUMPY)
    found = Representation(unchecked(environment, reward=reward, _timing=None), *rest)
    if not batch and known_value(found.status) == Status.INVALID:
        _refuse_divergence(environment, evidence)
    return found


def _prospects(evidence: Any) -> Any:
    """The policy and the start state of each row, `[sides,N,2]`."""
    if isinstance(evidence, Preferences):
        return xp.stack([evidence.better, evidence.worse])
    return xp.indices(evidence.values.shape).reshape(2, -1).T[None]


def _refuse_divergence(mdp: MDP, evidence: Any) -> None:
    utility = np.asarray(prospect_utilities(mdp, evidence.policies, evidence.prefix))
    prospects = np.asarray(_prospects(evidence))[:, np.ravel(evidence._counts()) > 0]
    for policy, state in prospects[np.isnan(utility[*prospects.T].T)][:1]:
        raise InputError(
            f"Policy {policy} has no utility from the state {states_of(mdp).names[state]!r}, "
            "whatever the reward, because its discounted visits diverge. Lower the discounts."
        )


def _represent(mdp: MDP, evidence: Any) -> tuple[Array, ...]:
    shape = evidence.values.shape if isinstance(evidence, Utilities) else evidence.better.shape[:1]
    like = jax.ShapeDtypeStruct((*mdp.reward.shape, math.prod(shape)), mdp.reward.dtype)
    reward, margin, weights, status = tiled(_DECIDE, like, without_functions(mdp), evidence)
    if isinstance(evidence, Preferences):
        margin = with_derivatives_of(_weighted_margin, (mdp, evidence, reward, weights), margin)
    return (
        nan_where(status != Status.OK, reward, mdp),
        nan_where(xp.isnan(margin), margin, mdp),
        xp.where(status == Status.INFEASIBLE, weights, xp.nan).reshape(shape),
        status,
    )


def _weighted_margin(params: Any) -> Array:
    """With the primal and the dual solution held still, this has the margin's derivative."""
    mdp, evidence, reward, weights = params
    utility = prospect_utilities(unchecked(mdp, reward=reward), evidence.policies, evidence.prefix)
    better, worse = (utility[x[:, 0], x[:, 1]] for x in (evidence.better, evidence.worse))
    return (weights * jnp.where(weights > 0, better - worse, 0)).sum()


class _System(NamedTuple):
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


def _decide(mdp: MDP, evidence: Any) -> tuple[Any, ...]:
    """The reward, the margin, the weights of the rows, and the status. In NumPy."""
    counts, dtype = np.ravel(evidence._counts()), mdp.reward.dtype
    reward, weights, used = np.zeros(mdp.reward.shape), np.zeros(len(counts)), counts > 0
    free = np.asarray(mdp.available & ~mdp.terminal[:, None])
    with contextlib.suppress(InputError):
        evidence._check(mdp)
        rows, rounding = _occupancy_rows(mdp, evidence, _prospects(evidence)[:, used], free)
        if isinstance(evidence, Preferences):
            found = _strict_order(_System(rows, rounding, np.finfo(float).eps), dtype)
        else:
            values = np.ravel(evidence.values)[used]
            eps = max(np.finfo(x).eps for x in (dtype, np.result_type(values, np.float32)))
            system = _System(rows, rounding * (eps / np.finfo(float).eps), float(eps))
            found = _exact_values(system, values.astype(float), dtype)
        reward[free], margin, weights[used], status = found
        return reward, margin, weights, status
    return reward, np.nan, weights, Status.INVALID


def _occupancy_rows(mdp: MDP, evidence: Any, prospects: Any, free: Any) -> tuple[Any, Any]:
    """x, or x_better − x_worse, for each row; and its rounding. It is found in float64."""
    mdp = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, mdp)

    @functools.cache
    def by_step(number: int, state: int) -> np.ndarray:
        """The occupancy during each step of the prefix, and then for ever after."""
        here, steps = 1.0 * (np.arange(mdp.n_states) == state), []
        for policy in () if evidence.prefix is None else evidence.prefix[number]:
            steps.append(here[:, None] * probabilities(mdp, policy))
            here = follow(mdp, policy).matrix.for_solving().transpose().apply(here)
        if going_on := here.sum():
            steps.append(going_on * occupancy_of(mdp, evidence.policies[number], here / going_on))
        else:
            steps.append(np.zeros(free.shape))
        if not np.isfinite(steps).all():
            raise InputError
        return np.array(steps)[:, free]

    rows, rounding = np.zeros((2, prospects.shape[1], free.sum()))
    for i, sides in enumerate(prospects.swapaxes(0, 1).tolist()):
        better, worse = by_step(*sides[0]), by_step(*sides[1]) if sides[1:] else 0.0
        # Steps that two prospects share cancel exactly, however small the rest is.
        sizes = (better + worse)[(better != worse).any(1)].sum(0)
        horizon = better.sum() + np.sum(worse)
        rows[i] = (better - worse).sum(0)
        rounding[i] = np.finfo(float).eps * (len(better) + 4 + horizon) * sizes
    return rows, rounding


def _strict_order(system: _System, dtype: Any) -> tuple[Any, ...]:
    """HiGHS sees the rows as they are, which gives the best margin, and then balanced."""
    from scipy.optimize import linprog  # Importing the package does not wait for SciPy.

    (balanced, by_row, by_column), (count, size) = system.balanced(), system.rows.shape
    if not count:
        return 0, np.inf, 0, Status.OK
    unscaled = balanced * by_row[:, None] * by_column / by_row.max()
    for rows, scale in (unscaled, np.ones(size)), (balanced, by_column):
        objective, bounds = np.r_[np.zeros(size), -1], [(-1, 1)] * size + [(None, None)]
        found = linprog(
            objective, np.c_[-rows, np.ones(count)], np.zeros(count), bounds=bounds, options=_HIGHS
        )
        if not found.success:
            continue
        reward, duals = found.x[:-1] / scale, np.maximum(-found.ineqlin.marginals, 0)
        reward = (reward / (np.abs(reward).max(initial=0) or 1)).astype(dtype) + 0.0
        if (system.rows @ reward > _ROOM * system.rounding @ np.abs(reward)).all():
            duals = duals if rows is unscaled else duals / by_row
            return reward, (system.rows @ reward).min(), duals / duals.sum(), Status.OK
        weights = system.polished(duals * by_row if rows is unscaled else duals)
        if (weights >= 0).all() and system.is_proof(weights):
            return 0, 0.0, weights, Status.INFEASIBLE
    return 0, np.nan, 0, Status.NOT_CONVERGED


def _exact_values(system: _System, values: np.ndarray, dtype: Any) -> tuple[Any, ...]:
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
        allowed = np.maximum(
            allowed, np.minimum(allowed.max(initial=0), noise**0.5 * np.abs(values))
        )
        is_sharp = allowed.max(initial=0) <= system.eps**0.25 * np.abs(values).max(initial=0)
        if is_sharp and (np.abs(residual) <= allowed).all():
            return candidate + 0.0, np.nan, 0, Status.OK
    weights = system.polished(residual / by_row / np.abs(residual / by_row).max())
    if system.is_proof(weights) and weights @ values > _ROOM * np.abs(weights) @ allowed:
        return 0, np.nan, weights, Status.INFEASIBLE
    return 0, np.nan, 0, Status.NOT_CONVERGED


_DECIDE = Kernel(_decide, ("float S A", "float", "float K", "int"), in_numpy=True)
