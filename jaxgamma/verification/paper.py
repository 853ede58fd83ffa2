"""Theorems 4, 6 and 7 as claims.

Each compares the library's public solvers with the time route. Hypotheses are measured on each
instance. Tolerances come from sizes and conditioning, never from a residual, with which a bug
could excuse itself.
"""

import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxgamma.linalg.matrix import SINGULAR
from jaxgamma.model.dynamics import in_full, require_rows
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.sampling import simplex, uniform
from jaxgamma.solvers.admissibility import Certificate, certify
from jaxgamma.solvers.control import solve
from jaxgamma.solvers.evaluation import successor
from jaxgamma.solvers.iteration import MARGIN
from jaxgamma.solvers.optimizing import optimizing_mdp, value_gap
from jaxgamma.verification.check import Check, Claim, Findings, Suite, SuiteClaim
from jaxgamma.verification.time_route import ceiling, expect, mix, rounding, step_weights, unroll

GAMMAS = (0.0, 0.5, 0.9, 0.99)
RESOLUTION = 1e-2
"""A check that could miss an error of this share of its signal is undecided."""

_VARIANTS = (
    ("theorem-4", "span as printed"),
    ("theorem-4", "no horizon continuity"),
    ("theorem-4", "every discount below 1"),
    ("theorem-4", "discount and transition mixed apart"),
    ("theorem-4", "transposed"),
    ("theorem-4-converse", "a discount above 1 diverges"),
    ("theorem-6", "original reward kept"),
    ("theorem-6", "u* in place of Q*"),
    ("theorem-6", "no expectation"),
    ("theorem-7", "no factor (I - gamma P)"),
    ("theorem-7", "sign flipped"),
    ("theorem-7", "factors swapped"),
    ("theorem-7", "diagonal discount for a stochastic policy"),
)


class Prospect(NamedTuple):
    """What a key stands for."""

    policy: Float[Array, "S A"]
    gamma: Float[Array, ""]
    is_witness: Bool[Array, ""]
    """Whether the policy is the one that `certify` says diverges."""


class _Case(NamedTuple):
    model: MDP
    variant: Array
    prospect: Prospect
    eta: float
    weights: Float[Array, "S A S"]
    matrix: Float[Array, "S S"]
    power: Float[Array, "S S"]
    series: Float[Array, "S S"]
    horizon: Float[Array, " S"]
    spread: Float[Array, " S"]
    """S h. Its largest ratio to h is the conditioning, about 1/(1 − ρ)."""
    successor: Float[Array, "S S"]

    def wrongly(self, way: str, wrong: Callable[[], Array], right: Array) -> Array:
        """`right`, unless this run is trying the variant that is wrong in that way."""
        number = 1 + [name for _, name in _VARIANTS].index(way)
        return lax.cond(self.variant == number, wrong, lambda: right)

    def mixed_apart(self) -> Float[Array, "S S"]:
        policy = self.prospect.policy
        return mix(policy, self.weights.sum(-1))[:, None] * mix(policy, self.model.transition)

    def well_posed(self) -> Bool[Array, ""]:
        """Whether bounds of first order are valid."""
        unsaturated = self.spread < ceiling(self.series)
        return jnp.all(unsaturated & (self.eta * self.spread < RESOLUTION * self.horizon))

    def fades(self, states: Bool[Array, " S"]) -> tuple[Array, Array]:
        """Axiom 7 for differences in utility at those states: surely met, and surely not."""
        left = expect(self.power, states.astype(self.power.dtype)).max()
        return left < self.eta, left >= ceiling(self.power)


def draw_prospect(model: MDP, key: PRNGKeyArray, certificate: Certificate) -> Prospect:
    """Half of the policies are deterministic. An inadmissible model often gets its witness."""
    keys, dtype = jax.random.split(key), model.reward.dtype
    kind, level = uniform(keys[0], (2,), dtype)
    policy = simplex(keys[1], model.reward.shape, dtype, model.available)
    is_witness = ~certificate.admissible & (certificate.policy[0] >= 0) & (kind < 0.25)
    action = jnp.where(is_witness, certificate.policy, policy.argmax(1))
    policy = jnp.where(kind < 0.5, jax.nn.one_hot(action, model.n_actions, dtype=dtype), policy)
    return Prospect(policy, jnp.array(GAMMAS, dtype)[(level * len(GAMMAS)).astype(int)], is_witness)


def _compare(
    error: Array, tolerance: Array, signal: Array, trusted: Array, applies: Array
) -> Check:
    """The worst entry. It is undecided unless it fails, or the tolerance is fine enough to tell."""
    tolerance = jnp.broadcast_to(tolerance + jnp.finfo(error.dtype).tiny, error.shape)
    worst = jnp.argmax(error / tolerance)  # The first NaN, if there is one.
    sharp = tolerance.max() < RESOLUTION * signal
    decided = trusted & (sharp | ~(error[worst] <= tolerance[worst]))
    return Check(error[worst], jnp.where(decided, tolerance[worst], jnp.inf), applies)


def _theorem_4(case: _Case) -> Check:
    """Horizon continuity, on differences that span, gives Mⁿ → 0 and (I − M)⁻¹ = Σ Mᵗ.

    Deviating once at s changes utility at s alone, so a state with a choice supplies the
    difference e_s. A state without one gets the paper's remedy, a hypothetical second action, and
    continuity must hold for that too. The paper asks only that the utilities themselves span,
    which one state without a choice does not prevent; that is the first wrong variant.
    """
    model, everywhere = case.model, jnp.ones(case.model.n_states, bool)

    def span_as_printed() -> Array:
        same = (model.reward == model.reward[:, :1]) & (case.weights == case.weights[:, :1]).all(-1)
        no_choice = (same | ~model.available).all(1)
        return ~no_choice | (no_choice.sum() > 1)

    met, broken = case.fades(case.wrongly("span as printed", span_as_printed, everywhere))
    met, broken = case.wrongly(
        "no horizon continuity", lambda: jnp.array([True, False]), jnp.array([met, broken])
    )

    inverse = case.wrongly("transposed", lambda: case.successor.T, case.successor)
    inverse = case.wrongly(
        "discount and transition mixed apart",
        lambda: (
            jnp.eye(model.n_states, dtype=inverse.dtype)
            + jnp.matmul(case.mixed_apart(), inverse, precision="highest")
        ),
        inverse,
    )
    error = jnp.abs(inverse - case.series).sum(1)
    error = case.wrongly(
        "every discount below 1", lambda: jnp.where(case.matrix.sum(1) < 1, error, jnp.inf), error
    )
    # Where the series is seen to explode, the conclusion is false, however ill-posed the rest.
    explodes = case.fades(everywhere)[1]
    tolerance = jnp.where(explodes, 1, 4 * case.eta * case.spread)
    trusted = met & (case.well_posed() | explodes)
    return _compare(
        jnp.where(explodes, jnp.inf, error), tolerance, case.horizon.max(), trusted, ~broken
    )


def _converse(case: _Case) -> Check:
    """ρ < 1 gives horizon continuity, and so no continuity means ρ ≥ 1.

    The solvers' word on divergence, a NaN or a certificate's witness, must agree with time's.
    """
    met, broken = case.fades(jnp.ones(case.model.n_states, bool))
    diverges = jnp.isnan(case.successor).any()
    diverges = case.wrongly(
        "a discount above 1 diverges", lambda: (case.matrix.sum(1) > 1).any(), diverges
    )
    disagree = met & (diverges | case.prospect.is_witness) | broken & ~diverges
    # A power can saturate on its way down, but not if a state's returns to itself do.
    decided = met | (jnp.diagonal(case.power).max() >= ceiling(case.power))
    return Check(disagree.astype(case.series.dtype), jnp.where(decided, 0.5, jnp.inf))


def _theorems_6_and_7(case: _Case, certificate: Certificate) -> tuple[Check, Check]:
    model, eta, (policy, gamma, _) = case.model, case.eta, case.prospect

    def norm(x: Array) -> Array:
        return jnp.abs(x).max()

    def where_available(x: Array) -> Array:
        return jnp.where(model.available, x, 0)

    # The certificate only suggests weights; the proof of admissibility is made here. It
    # must leave room, because by their contract the solvers count a radius near 1 as divergent.
    room = eta + 4 * SINGULAR * jnp.finfo(model.reward.dtype).eps
    w = certificate.weights
    proved = jnp.all((w[:, None] > 0) & ((1 + room) * expect(case.weights, w) < w[:, None]))

    # An inadmissible model is skipped. As it is, it would keep its whole tile iterating.
    model = unchecked(model, discount=jnp.where(certificate.admissible, model.discount, 0))

    # Theorem 6: the optimizing MDP, solved afresh, has V* = U*, and Q* one raw backup of U*.
    solution = solve(model)
    best = solution.utility
    q = model.reward + expect(case.weights, best)
    ordinary = optimizing_mdp(model, gamma, solution=solution)
    gap = value_gap(model, policy, gamma, solution=solution)
    best_value = gap.value + gap.regret
    reward = case.wrongly("original reward kept", lambda: model.reward, ordinary.reward)
    reward = case.wrongly("u* in place of Q*", lambda: reward - q + best[:, None], reward)
    reward = case.wrongly("no expectation", lambda: q - gamma * best[:, None], reward)
    q_value = reward + ordinary.discount * expect(ordinary.transition, best_value)
    error = where_available(jnp.abs(q_value - q)).max(1)
    error = jnp.maximum(error, jnp.abs(best_value - best))
    # No policy's sum of |R| is above max|R|·w, so this is the size of U* before any cancellation.
    size = 2 * norm(model.reward) * w.max()
    # Policy iteration forgoes a gain within rounding of the sum of |reward|, which here is up to
    # size/(1 − γ). That costs something only if an action is so nearly the best.
    shortfall = jnp.abs(where_available(q - best[:, None]))
    margin = 2 * MARGIN * jnp.finfo(q.dtype).eps * size / (1 - gamma)
    forgone = jnp.minimum(margin, jnp.where(shortfall * (1 - gamma) <= margin, shortfall, 0).max())
    tolerance = (2 * eta * size + forgone) / (1 - gamma)
    signal = jnp.where(jnp.any(where_available(q != q[:, :1])), shortfall.max(), norm(best))
    six = _compare(error, tolerance, signal, proved, certificate.admissible)

    # Theorem 7: the left side is the series on the raw model; both right sides are algebra.
    r = mix(policy, model.reward)
    utility = expect(case.series, r)
    first = case.wrongly(
        "no factor (I - gamma P)",
        lambda: best - expect(case.successor, gap.regret),
        gap.predicted_utility,
    )
    matrix = case.wrongly(
        "diagonal discount for a stochastic policy", case.mixed_apart, case.matrix
    )
    excess = matrix - gamma * mix(policy, model.transition)
    correction = expect(case.successor, expect(excess, gap.regret))
    correction = case.wrongly("sign flipped", lambda: -correction, correction)
    correction = case.wrongly(
        "factors swapped", lambda: expect(excess, expect(case.successor, gap.regret)), correction
    )
    sides = jnp.stack([first, gap.value - correction, gap.utility])
    error = jnp.abs(sides - utility[None]).max(0)
    tolerance = case.horizon * tolerance + 2 * eta * case.spread * (norm(r) + norm(gap.regret))
    signal = jnp.maximum(norm(best - utility), norm(utility))
    return six, _compare(
        error, tolerance, signal, proved & case.well_posed(), certificate.admissible
    )


@jax.jit
def _examine(model: MDP, key: PRNGKeyArray, variant: Array) -> Findings:
    if not isinstance(model, MDP) or model.batch_shape:
        raise TypeError("The paper's claims are about one MDP at a time, with no batch axes.")
    require_rows(model, "Checking the paper's claims")
    model = in_full(model)  # The successor matrix and the time route are dense anyway.
    certificate = certify(model)
    prospect, eta, weights = (
        draw_prospect(model, key, certificate),
        rounding(model),
        step_weights(model),
    )
    matrix = mix(prospect.policy, weights)
    power, series = unroll(matrix, eta)
    horizon = series.sum(1)
    case = _Case(
        model,
        variant,
        prospect,
        eta,
        weights,
        matrix,
        power,
        series,
        horizon,
        spread=expect(series, horizon),
        successor=successor(model, prospect.policy),
    )
    six, seven = _theorems_6_and_7(case, certificate)
    checks = {
        "theorem-4": _theorem_4(case),
        "theorem-4-converse": _converse(case),
        "theorem-6": six,
        "theorem-7": seven,
    }
    # An invalid model would otherwise pass for an inadmissible one, and be skipped in silence.
    invalid = certificate.policy[0] < 0
    checks = {
        name: Check(
            jnp.where(invalid, jnp.nan, error), jnp.where(invalid, 0, tolerance), invalid | applies
        )
        for name, (error, tolerance, applies) in checks.items()
    }
    features = {
        "inadmissible": ~certificate.admissible,
        "stochastic_policy": prospect.policy.max(1).min() < 1,
    }
    return Findings(checks, features)


_SUITE = Suite(_examine, _VARIANTS)

paper_claims: Mapping[str, Claim] = types.MappingProxyType(
    {name: SuiteClaim(_SUITE, name) for name, _ in _VARIANTS}
)
"""Theorem 4, its converse, and Theorems 6 and 7, by name."""
