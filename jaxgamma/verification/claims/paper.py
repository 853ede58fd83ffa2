"""Theorems 4, 6 and 7 as claims. Each compares the solvers with sums by iteration."""

import types
from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgamma.model.mdp import MDP
from jaxgamma.runtime.control import highest, norm
from jaxgamma.solvers.discounted.evaluation import successor
from jaxgamma.solvers.discounted.problem import MARGIN
from jaxgamma.solvers.discounted.solve import solve
from jaxgamma.solvers.optimizing import optimizing_mdp, value_gap
from jaxgamma.solvers.results import Status
from jaxgamma.verification.claims.by_iteration import expect, mix
from jaxgamma.verification.claims.case import (
    Case,
    Examined,
    Variant,
    case_of,
    compare,
    suite_claims,
)
from jaxgamma.verification.claims.check import Check, Claim
from jaxgamma.verification.claims.statements import AS_PRINTED, PAPER
from jaxgamma.verification.claims.theorem_4 import examine_theorem_4


def _theorems_6_and_7(case: Case, visits: Float[Array, "S S"]) -> tuple[Check, Check]:
    model, eta, (policy, gamma, _) = case.solvable(), case.eta, case.prospect
    admissible, proved, size = case.certificate.admissible, case.proved_admissible(), case.size()

    def where_available(x: Array) -> Array:
        return jnp.where(model.available, x, 0)

    # Theorem 6: the optimizing MDP, solved afresh, has V* = U*, and Q* one raw backup of U*.
    solution = solve(model)
    proved &= solution.status != Status.NOT_CONVERGED  # The kernel leaves these to the host.
    best = solution.utility
    q = model.reward + expect(case.weights, best)
    ordinary = optimizing_mdp(model, gamma, solution=solution)
    gap = value_gap(model, policy, gamma, solution=solution)
    best_value = gap.value + gap.regret
    reward = case.wrongly("original reward kept", lambda: model.reward, ordinary.reward)
    reward = case.wrongly("u* in place of Q*", lambda: reward - q + best[:, None], reward)
    reward = case.wrongly("no expectation", lambda: q - gamma * best[:, None], reward)
    q_value = reward + ordinary.discount * expect(ordinary.transition, best_value)
    error = highest(where_available(jnp.abs(q_value - q)), 1)
    error = jnp.maximum(error, jnp.abs(best_value - best))
    # Policy iteration forgoes a gain within rounding of the sum of |reward|, which here is up to
    # size/(1 − γ). That costs something only if an action is so nearly the best.
    shortfall = jnp.abs(where_available(q - best[:, None]))
    margin = 2 * MARGIN * jnp.finfo(q.dtype).eps * size / (1 - gamma)
    forgone = jnp.minimum(margin, jnp.where(shortfall * (1 - gamma) <= margin, shortfall, 0).max())
    tolerance = (2 * eta * size + forgone) / (1 - gamma)
    signal = jnp.where(jnp.any(where_available(q != q[:, :1])), shortfall.max(), norm(best))
    six = compare(error, tolerance, signal, proved, admissible)

    # Theorem 7: the left side is the series on the raw model; both right sides are algebra.
    r = mix(policy, model.reward)
    utility = expect(case.series, r)
    first, matrix = gap.predicted_utility, case.matrix
    first = case.wrongly(
        "no factor (I - gamma P)", lambda: best - expect(visits, gap.regret), first
    )
    matrix = case.wrongly("diagonal discount for a stochastic policy", case.mixed_apart, matrix)
    excess = matrix - gamma * mix(policy, model.transition)
    correction = expect(visits, expect(excess, gap.regret))
    correction = case.wrongly("sign flipped", lambda: -correction, correction)
    correction = case.wrongly(
        "factors swapped", lambda: expect(excess, expect(visits, gap.regret)), correction
    )
    sides = jnp.stack([first, gap.value - correction, gap.utility])
    error = highest(jnp.abs(sides - utility[None]), 0)
    tolerance = case.horizon * tolerance + 2 * eta * case.spread * (norm(r) + norm(gap.regret))
    signal = jnp.maximum(norm(best - utility), norm(utility))
    return six, compare(error, tolerance, signal, proved & case.well_posed(), admissible)


def _examine(model: MDP, key: PRNGKeyArray, variant: Variant) -> Examined:
    case = case_of(model, key, variant)
    visits = successor(model, case.prospect.policy)
    four, (six, seven) = examine_theorem_4(case, visits), _theorems_6_and_7(case, visits)
    checks = {
        "theorem-4": four.amended,
        "theorem-4-converse": four.converse,
        "theorem-6": six,
        "theorem-7": seven,
        AS_PRINTED: four.printed,
    }
    return Examined(case, checks, four.features)


default_claims = suite_claims(_examine, PAPER)
"""What `verify` checks by default: `paper_claims`, and Theorem 4 as printed, which is false."""

paper_claims: Mapping[str, Claim] = types.MappingProxyType(
    {name: claim for name, claim in default_claims.items() if name != AS_PRINTED}
)
"""Theorem 4 as amended, its converse, and Theorems 6 and 7, by name."""
