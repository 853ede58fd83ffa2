"""What the paper's claims share: one model and one policy, with their hypotheses measured.

Tolerances come from sizes and conditioning, never from a residual, with which a bug could excuse
itself.
"""

import types
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxgamma.linalg.matrix import SINGULAR
from jaxgamma.model.dynamics import in_full, require_rows
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.sampling import simplex
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.control import either, highest, norm, when
from jaxgamma.runtime.plan import planned_platform
from jaxgamma.runtime.random_numbers import uniform
from jaxgamma.solvers.discounted.admissibility import Certificate, certify
from jaxgamma.verification.claims.by_iteration import (
    ceiling,
    expect,
    mix,
    rounding,
    step_weights,
    unroll,
)
from jaxgamma.verification.claims.check import Check, Claim, Findings, Statement, Suite, SuiteClaim

T = TypeVar("T")

GAMMAS = (0.0, 0.5, 0.9, 0.99)
RESOLUTION = 1e-2
"""A check that could miss an error of this share of its signal is undecided."""


class Prospect(NamedTuple):
    """What a key stands for."""

    policy: Float[Array, "S A"]
    gamma: Float[Array, ""]
    is_witness: Bool[Array, ""]
    """Whether the policy is the one that `certify` says diverges."""


class Variant(NamedTuple):
    """Which of a suite's wrong variants is being tried: 0 for none."""

    number: Array
    ways: tuple[str, ...]

    def wrongly(self, way: str, wrong: Callable[[], T], right: T) -> T:
        """`right`, unless this run is trying the variant that is wrong in that way."""
        is_tried = self.number == 1 + self.ways.index(way)
        if planned_platform() == "gpu":  # There, a branch makes the host wait.
            return either(is_tried, wrong(), right)
        return when(is_tried, wrong, right)


class Case(NamedTuple):
    model: MDP
    variant: Variant
    certificate: Certificate
    prospect: Prospect
    eta: float
    weights: Float[Array, "S A S"]
    matrix: Float[Array, "S S"]
    power: Float[Array, "S S"]
    series: Float[Array, "S S"]
    radius: Float[Array, ""]
    horizon: Float[Array, " S"]
    spread: Float[Array, " S"]
    """S h. Its largest ratio to h is the conditioning, about 1/(1 − ρ)."""

    def wrongly(self, way: str, wrong: Callable[[], T], right: T) -> T:
        return self.variant.wrongly(way, wrong, right)

    def proved_admissible(self) -> Bool[Array, ""]:
        """The certificate only suggests weights; the proof is made here.

        It must leave room, because by their contract the solvers count a radius near 1 as
        divergent.
        """
        room = self.eta + 4 * SINGULAR * jnp.finfo(self.matrix.dtype).eps
        w = self.certificate.weights
        return jnp.all((w[:, None] > 0) & ((1 + room) * expect(self.weights, w) < w[:, None]))

    def solvable(self) -> MDP:
        """An inadmissible model is skipped. As it is, it would keep its whole tile iterating."""
        discount = jnp.where(self.certificate.admissible, self.model.discount, 0)
        return unchecked(self.model, discount=discount)

    def size(self) -> Float[Array, ""]:
        """Of any utility before cancellation, as no policy's sum of |R| is above max|R|·w."""
        return 2 * norm(self.model.reward) * highest(self.certificate.weights)

    def mixed_apart(self) -> Float[Array, "S S"]:
        policy = self.prospect.policy
        return mix(policy, self.weights.sum(-1))[:, None] * mix(policy, self.model.transition)

    def well_posed(self) -> Bool[Array, ""]:
        """Whether bounds of first order are valid."""
        unsaturated = self.spread < ceiling(self.series)
        return jnp.all(unsaturated & (self.eta * self.spread < RESOLUTION * self.horizon))

    def fades(self) -> tuple[Array, Array]:
        """Whether Mᴺ has vanished, and whether it has exploded."""
        left = highest(self.power.sum(1))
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


@bounded_jit
def prospect_of(model: MDP, key: PRNGKeyArray) -> Prospect:
    """The policy and the γ with which Theorems 4, 6 and 7 examine that instance."""
    return draw_prospect(model, key, certify(in_full(model)))


def compare(error: Array, tolerance: Array, signal: Array, trusted: Array, applies: Array) -> Check:
    """The worst entry. It is undecided unless it fails, or the tolerance is fine enough to tell."""
    tolerance = jnp.broadcast_to(tolerance + jnp.finfo(error.dtype).tiny, error.shape)
    worst = jnp.argmax(error / tolerance)  # The first NaN, if there is one.
    sharp = highest(tolerance) < RESOLUTION * signal
    decided = trusted & (sharp | ~(error[worst] <= tolerance[worst]))
    return Check(error[worst], jnp.where(decided, tolerance[worst], jnp.inf), applies)


def case_of(model: MDP, key: PRNGKeyArray, variant: Variant) -> Case:
    certificate, eta, weights = certify(model), rounding(model), step_weights(model)
    prospect = draw_prospect(model, key, certificate)
    matrix = mix(prospect.policy, weights)
    power, series, radius = unroll(matrix, eta)
    horizon = series.sum(1)
    unrolled = matrix, power, series, radius, horizon, expect(series, horizon)
    return Case(model, variant, certificate, prospect, eta, weights, *unrolled)


class Examined(NamedTuple):
    case: Case
    checks: dict[str, Check]
    features: Mapping[str, Array] = types.MappingProxyType({})


def suite_claims(
    examine: Callable[[MDP, PRNGKeyArray, Variant], Examined], statements: Mapping[str, Statement]
) -> dict[str, Claim]:
    """The claims that `examine` checks, by name."""
    variants = tuple((name, way) for name, x in statements.items() for way in x.wrong_variants)

    @bounded_jit
    def findings(model: MDP, key: PRNGKeyArray, number: Array) -> Findings:
        if not isinstance(model, MDP) or model.batch_shape:
            raise TypeError("The paper's claims are about one MDP at a time, with no batch axes.")
        require_rows(model, "Checking the paper's claims")
        model = in_full(model)  # The successor matrix and the sums are dense anyway.
        variant = Variant(number, tuple(way for _, way in variants))
        case, checks, own_features = examine(model, key, variant)
        # An invalid model would otherwise pass for an inadmissible one, and be skipped in silence.
        invalid = case.certificate.policy[0] < 0
        for name, (error, tolerance, applies) in checks.items():
            error, tolerance = jnp.where(invalid, jnp.nan, error), jnp.where(invalid, 0, tolerance)
            checks[name] = Check(error, tolerance, invalid | applies)
        features = {
            "inadmissible": ~case.certificate.admissible,
            "stochastic_policy": case.prospect.policy.max(1).min() < 1,
            **own_features,
        }
        conditioning = highest(case.spread / case.horizon)
        return Findings(checks, features, conditioning, case.radius, case.model)

    suite = Suite(findings, variants)
    return {name: SuiteClaim(suite, name, statement) for name, statement in statements.items()}
