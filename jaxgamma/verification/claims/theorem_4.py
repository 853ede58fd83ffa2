"""Theorem 4, as printed and as amended. Its hypotheses are measured on utilities.

The policies Ω that are compared with π take another action once, at one state. Each changes the
utility of that state alone, so the matrix of differences u^Ω − u^π is diagonal.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.runtime.control import highest, norm, repeat, times
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.plan import SMALL, Plan
from jaxgamma.runtime.primitive import tiled
from jaxgamma.verification.claims.by_iteration import ceiling, expect, mix, reaching
from jaxgamma.verification.claims.case import RESOLUTION, Case, compare
from jaxgamma.verification.claims.check import Check

_TIE = 16  # Two utilities are equal if they are within this many η of the size of their terms.


class Hypothesis(NamedTuple):
    """Where it is neither surely met nor surely broken, the instance is undecided."""

    met: Bool[Array, ""]
    broken: Bool[Array, ""]


class _Deviations(NamedTuple):
    reward: Float[Array, " S"]
    own: Float[Array, " S"]
    """u^π."""
    deviation: Float[Array, " S"]
    """What the action that differs most from π adds to it. Exactly 0 where all are worth alike."""

    @property
    def choice(self) -> Bool[Array, " S"]:
        return self.deviation != 0


class Theorem4(NamedTuple):
    amended: Check
    printed: Check
    converse: Check
    features: dict[str, Array]


def examine_theorem_4(case: Case, visits: Float[Array, "S S"]) -> Theorem4:
    """`visits` is the library's successor matrix."""
    utilities, closed = _utilities(case), _undiscounted_for_ever(case)
    everywhere = jnp.ones_like(closed)
    changeable = reaching(case.weights.sum(1), utilities.choice)
    continuity = _continuity(case, utilities, changeable)
    printed = _both(_span(case, utilities, changeable), continuity)
    # With the hypothetical actions no difference is zero, and so the differences span.
    amended = _continuity(case, _with_hypothetical_actions(case, utilities), everywhere)

    amended = case.wrongly("span as printed", lambda: printed, amended)
    amended = case.wrongly("no span", lambda: continuity, amended)
    unconditional = Hypothesis(everywhere[0], ~everywhere[0])
    amended = case.wrongly("no horizon continuity", lambda: unconditional, amended)
    # In an undiscounted closed class I − M is singular, and Theorem 3 determines no utility.
    determined = Hypothesis(~closed.any(), closed.any())
    return Theorem4(
        _conclusion(case, _error(case, _spoiled(case, visits)), _both(determined, amended)),
        _conclusion(case, jnp.abs(visits - case.series).sum(1), _both(determined, printed)),
        _converse(case, visits, closed),
        {"hypothetical_action": ~utilities.choice.all(), "closed_class": closed.any()},
    )


def _both(first: Hypothesis, second: Hypothesis) -> Hypothesis:
    return Hypothesis(first.met & second.met, first.broken | second.broken)


def _undiscounted_for_ever(case: Case) -> Bool[Array, " S"]:
    """The states from which the policy meets only Γ = 1. If there is one, ρ is not below 1."""
    steps, moves = case.weights, case.model.transition
    discounted = ((case.prospect.policy > 0) & (steps != moves).any(-1)).any(1)
    return ~reaching(case.matrix, discounted)


def _utilities(case: Case) -> _Deviations:
    model = case.model
    reward = mix(case.prospect.policy, model.reward)
    own = solve_recursion(case.matrix, reward)
    q = model.reward + expect(case.weights, own)
    terms = highest(jnp.abs(model.reward) + expect(case.weights, jnp.abs(own)), 1)
    best = highest(q, 1, where=model.available, initial=-jnp.inf)
    worst = -highest(-q, 1, where=model.available, initial=-jnp.inf)
    furthest = jnp.where(best - own > own - worst, best, worst) - own
    return _Deviations(reward, own, jnp.where(best - worst > _TIE * case.eta * terms, furthest, 0))


def _with_hypothetical_actions(case: Case, utilities: _Deviations) -> _Deviations:
    """A state with no choice gets the paper's remedy: an action that is like π's, but pays more."""
    reward, own, deviation = utilities
    bonus = 1 + norm(own)
    q = reward + bonus + expect(case.matrix, own)
    return _Deviations(reward, own, jnp.where(utilities.choice, deviation, q - own))


def _continuity(case: Case, utilities: _Deviations, changeable: Bool[Array, " S"]) -> Hypothesis:
    """Axiom 7: whether π's backup, applied N times to each u^Ω, reaches u^π.

    The other states keep u^π under every policy, and are held to it, or rounding would explode
    there. They lead only to each other, so the rest of the squared map is as it would be alone.
    """
    reward, own, deviation = utilities

    def within(matrix: Array, x: Array) -> Array:
        return jnp.where(changeable, expect(matrix, jnp.where(changeable, x, 0)), 0)

    paid = reward + expect(case.matrix, jnp.where(changeable, 0, own))
    from_own = within(case.series, paid) + within(case.power, own)
    from_others = from_own[:, None] + case.power * deviation[None]
    left = jnp.where(changeable[:, None], jnp.abs(from_others - own[:, None]), 0)

    horizon = within(case.series, jnp.ones_like(own))
    spread = within(case.series, horizon)
    rounding = 4 * case.eta * (spread * norm(reward) + horizon * norm(own))
    arrived = left <= RESOLUTION * jnp.abs(deviation)[None] + rounding[:, None]
    well_posed = (spread < ceiling(spread)) & (case.eta * spread <= RESOLUTION * horizon)
    exploded = highest(within(case.power, jnp.abs(jnp.sign(deviation)))) >= ceiling(own)
    met = (arrived | ~utilities.choice[None]).all() & well_posed.all() & jnp.isfinite(own).all()
    return Hypothesis(met, exploded)


class _Rank(NamedTuple):
    rows: Float[Array, "S K"]
    pending: Bool[Array, " S"]
    independent: Bool[Array, ""]


def _span(case: Case, utilities: _Deviations, changeable: Bool[Array, " S"]) -> Hypothesis:
    """Whether the utility vectors themselves span Rⁿ.

    Deviations supply the coordinates with a choice. On the others, the vectors are u^π and its
    differences from the policies that deviate at their second step.
    """
    choice, clear = utilities.choice, jnp.sqrt(jnp.finfo(utilities.own.dtype).eps)
    # The utilities that no policy changes are one vector, and a lone state's is 0 if its reward is.
    broken = ((~changeable).sum() > 1) | (~changeable & (utilities.reward == 0)).any()
    own = utilities.own / norm(utilities.own)
    own = jnp.where(jnp.abs(own) > clear, own, 0)
    rows = jnp.column_stack([own, jnp.where(choice[None], case.matrix, 0)])
    rows = rows / (highest(jnp.abs(rows), 1)[:, None] + jnp.finfo(rows.dtype).tiny)

    def project_out(state: _Rank) -> _Rank:
        taken = jnp.arange(len(choice)) == state.pending.argmax()
        row = jnp.where(taken[:, None], state.rows, 0).sum(0)
        length = jnp.sqrt((row * row).sum())
        rest = state.rows - expect(state.rows, row / length)[:, None] * (row / length)[None]
        return _Rank(rest, state.pending & ~taken, length > clear)

    start = _Rank(rows, ~choice, ~broken)
    found = repeat(lambda state: state.pending.any() & state.independent, project_out, start)
    return Hypothesis(found.independent, broken)


def _spoiled(case: Case, visits: Float[Array, "S S"]) -> Float[Array, "S S"]:
    inverse = case.wrongly("transposed", lambda: visits.T, visits)

    def mixed_apart() -> Array:
        identity = jnp.eye(len(inverse), dtype=inverse.dtype)
        return identity + jnp.matmul(case.mixed_apart(), inverse, precision="highest")

    return case.wrongly("discount and transition mixed apart", mixed_apart, inverse)


def _error(case: Case, inverse: Float[Array, "S S"]) -> Float[Array, " S"]:
    error = jnp.abs(inverse - case.series).sum(1)
    below = case.matrix.sum(1) < 1
    return case.wrongly("every discount below 1", lambda: jnp.where(below, error, jnp.inf), error)


def _conclusion(case: Case, error: Float[Array, " S"], hypotheses: Hypothesis) -> Check:
    """Mᴺ → 0, and the series is (I − M)⁻¹, from which it differs by `error`."""
    # Where the series is seen to explode, the conclusion is false, however ill-posed the rest.
    faded, explodes = case.fades()
    tolerance = jnp.where(explodes, 1, 4 * case.eta * case.spread)
    trusted = hypotheses.met & (faded & case.well_posed() | explodes)
    error = jnp.where(explodes, jnp.inf, error)
    return compare(error, tolerance, case.horizon.max(), trusted, ~hypotheses.broken)


def _converse(case: Case, visits: Float[Array, "S S"], closed: Bool[Array, " S"]) -> Check:
    """ρ < 1 makes every difference fade, and so no continuity means ρ ≥ 1.

    The solvers' word on divergence, a NaN or a certificate's witness, must agree with time's.
    """
    faded = case.fades()[0]
    lasting = closed | (jnp.diagonal(case.series) >= ceiling(case.series))
    diverges = jnp.isnan(visits).any(1)
    diverges = case.wrongly("a discount above 1 diverges", lambda: case.matrix.sum(1) > 1, diverges)
    disagree = faded & (diverges.any() | case.prospect.is_witness) | (lasting & ~diverges).any()
    tolerance = jnp.where(faded | lasting.any(), 0.5, jnp.inf)
    return Check(disagree.astype(case.series.dtype), tolerance)


def solve_recursion(matrix: Float[Array, "S S"], reward: Float[Array, " S"]) -> Float[Array, " S"]:
    """It means nothing where I − M is singular."""
    return tiled(_SOLVE, reward, matrix, reward)


def _solve(plan: Plan, matrix: Float[Array, "S S *B"], reward: Float[Array, "S *B"]) -> Array:
    size = len(reward)
    if reward.ndim == 1 and plan.width == 1 and size > SMALL:
        return jnp.linalg.solve(jnp.eye(size, dtype=matrix.dtype) - matrix, reward)
    if reward.ndim == 1:
        return _solve(plan, matrix[..., None], reward[:, None])[:, 0]
    system = jnp.eye(size, dtype=matrix.dtype)[..., None] - matrix
    rows = jnp.arange(size, dtype=jnp.int32)[:, None]

    # Each lane has its own pivot, so rows stay where they are, and note the column they solved.
    def clear_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        system, solved = state
        column = lax.dynamic_index_in_dim(system, k, 1, keepdims=False)
        chosen = rows == jnp.where(solved < 0, jnp.abs(column), -1).argmax(0)[None]
        pivot = jnp.where(chosen, column, 0).sum(0)
        row = jnp.where(chosen[:, None], system, 0).sum(0) / pivot[None]
        system = jnp.where(chosen[:, None], row[None], system - column[:, None] * row[None])
        return system, jnp.where(chosen, k.astype(jnp.int32), solved)

    unsolved = jnp.full(reward.shape, -1, jnp.int32)
    system, solved = times(size, clear_column, (jnp.hstack([system, reward[:, None]]), unsolved))
    return jnp.where(solved[None] == rows[..., None], system[None, :, size], 0).sum(1)


_SOLVE = Kernel(_solve, "float S", takes_plan=True)
