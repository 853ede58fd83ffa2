"""Theorems 2, 3 and 5 and sections 4.9 and 5.1 as claims. They are checked only when asked for."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.sampling import simplex
from jaxgamma.runtime.control import highest, norm
from jaxgamma.runtime.random_numbers import normal, uniform
from jaxgamma.solvers.discounted.evaluation import evaluate, successor
from jaxgamma.solvers.discounted.problem import MARGIN
from jaxgamma.solvers.discounted.solve import solve
from jaxgamma.solvers.optimizing import value_gap
from jaxgamma.verification.claims.by_iteration import expect, mix, unroll
from jaxgamma.verification.claims.case import (
    GAMMAS,
    RESOLUTION,
    Case,
    Examined,
    Variant,
    case_of,
    compare,
    suite_claims,
)
from jaxgamma.verification.claims.check import Check, Claim
from jaxgamma.verification.claims.statements import FURTHER

_STEPS = 4  # For which a policy of Theorem 2 may differ from its stationary tail.


def _own_keys(key: PRNGKeyArray) -> PRNGKeyArray:
    """Two keys that `case_of` does not use."""
    return jax.random.split(key, 4)[2:]


def _policies(key: PRNGKeyArray, model: MDP, *count: int) -> Array:
    return simplex(key, (*count, *model.reward.shape), model.reward.dtype, model.available)


def _by_time(case: Case) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """The utility of the case's policy as a series, and how far either route may be from it."""
    reward = mix(case.prospect.policy, case.model.reward)
    return expect(case.series, reward), 4 * case.eta * case.spread * norm(case.model.reward)


def _act_once(model: MDP, policy: Array) -> Float[Array, "S A"]:
    """U(s, aπ), from the public solver. Zero where the action is unavailable."""

    def starting_with(action: Array) -> Array:
        return evaluate(model, policy, prefix=jnp.full((1, model.n_states), action))

    return jnp.where(model.available, jax.vmap(starting_with, 0, 1)(jnp.arange(model.n_actions)), 0)


def _theorem_2(model: MDP, key: PRNGKeyArray, variant: Variant) -> Examined:
    """No non-stationary policy beats the stationary optimum.

    Three try: a random one, and the best of all that end in the case's policy or in the optimum.
    Backward induction finds those, whatever they remember of their history.
    """
    case = case_of(model, key, variant)
    model, (utility, error) = case.solvable(), _by_time(case)
    best = solve(model).utility

    def improve(_: Array, later: Array) -> Array:
        q = model.reward + expect(case.weights, later)
        return highest(q, 1, where=model.available, initial=-jnp.inf)

    planned = (lax.fori_loop(0, _STEPS, improve, tail) for tail in (utility, best))
    prefix = _policies(_own_keys(key)[0], model, _STEPS)
    rivals = jnp.stack([*planned, evaluate(model, case.prospect.policy, prefix=prefix)])
    best = case.wrongly("any stationary policy is unbeaten", lambda: utility, best)
    w = case.certificate.weights
    tolerance = w * (error.max() + 2 * MARGIN * case.eta * case.size())
    trusted = case.proved_admissible() & case.well_posed()
    excess = highest(rivals, 0) - best
    check = compare(excess, tolerance, norm(best), trusted, case.certificate.admissible)
    return Examined(case, {"theorem-2": check})


def _theorem_3(model: MDP, key: PRNGKeyArray, variant: Variant) -> Examined:
    """U(s, aΠ) is a line in E U(s', Π), whose intercept and slope are R and Γ.

    Two policies give two points on it. For αU + β, the slope is the same and the intercept is
    αR + β(1 − Γ). It applies where Γ does not depend on s', and the points are apart.
    """
    case = case_of(model, key, variant)
    model, (utility, error), keys = case.solvable(), _by_time(case), _own_keys(key)
    other = _policies(keys[0], model)
    first, second = jax.vmap(_act_once, (None, 0))(model, jnp.stack([case.prospect.policy, other]))
    ahead = expect(model.transition, utility), expect(model.transition, mix(other, second))
    log_alpha, beta = normal(keys[1], (2,), utility.dtype)
    discount, size = case.weights.sum(-1), case.size()
    apart = jnp.abs(ahead[0] - ahead[1])
    # Of one point on the line. The second comes from the solver alone, whatever its horizon.
    noise = (1 + discount) * (error.max() + case.eta * size * case.certificate.weights.max())

    def misfit(alpha: Array, beta: Array) -> tuple[Array, Array]:
        x, y = [alpha * u + beta for u in ahead], [alpha * u + beta for u in (first, second)]
        slope = (y[0] - y[1]) / (x[0] - x[1])
        shift = beta * (1 - discount)
        shift = case.wrongly("reward shifts by beta", lambda: beta + 0 * discount, shift)
        scaled = case.wrongly("discount scales with alpha", lambda: alpha * discount, discount)
        errors = slope - scaled, y[0] - slope * x[0] - (alpha * model.reward + shift)
        blur = 4 * (noise + case.eta * (1 + discount) * abs(beta) / alpha) / apart
        return jnp.abs(jnp.stack(errors)), jnp.stack([blur, 2 * blur * (alpha * size + abs(beta))])

    both = misfit(jnp.ones_like(beta), 0 * beta), misfit(jnp.exp(log_alpha), beta)
    errors, tolerances = map(jnp.concatenate, zip(*both, strict=True))
    by_step = jnp.broadcast_to(model.discount.reshape(*discount.shape, -1), model.transition.shape)
    reached = model.transition > 0
    least = by_step.min(-1, where=reached, initial=jnp.inf)
    one_discount = by_step.max(-1, where=reached, initial=0) == least
    identified = model.available & one_discount & (tolerances[2] < RESOLUTION * discount)
    trusted = case.proved_admissible() & case.well_posed()
    admissible = case.certificate.admissible
    applies = jnp.where(trusted, identified, one_discount) & admissible
    check = Check(errors, jnp.where(trusted, tolerances, jnp.inf), applies[None])
    return Examined(case, {"theorem-3": check})


def _theorem_5(model: MDP, key: PRNGKeyArray, variant: Variant) -> Examined:
    """Values at 0 < γ < 1, or at γ = 1 if every policy ends, satisfy Axioms 6 and 7.

    A model with a terminal state is given γ = 1, and any other a γ below 1.
    """
    keys, dtype = _own_keys(key), model.reward.dtype
    gamma = jax.random.choice(keys[0], jnp.array(GAMMAS[1:], dtype))
    gamma = jnp.where(model.terminal.any(), 1, gamma)
    gamma = variant.wrongly("gamma may be 0", lambda: 0 * gamma, gamma)
    gamma = variant.wrongly("gamma may be 1 with no end", lambda: 1 + 0 * gamma, gamma)
    model = unchecked(model, discount=jnp.full_like(model.reward, gamma))
    case = case_of(model, key, variant)
    hypothesis = jnp.array([case.certificate.admissible, case.proved_admissible()])
    met, proved = case.wrongly("gamma may be 1 with no end", lambda: hypothesis | True, hypothesis)

    policies = jnp.stack([case.prospect.policy, _policies(keys[1], model)])
    acting = jax.vmap(_act_once, (None, 0))(model, policies)
    values, (series, error) = jax.vmap(mix)(policies, acting), _by_time(case)

    # Axiom 6: whichever policy is better after an action is better before it.
    before, after = acting[0] - acting[1], expect(model.transition, values[0] - values[1])
    blur = 4 * case.eta * case.size() * case.certificate.weights.max()
    agree = (before * after > 0) | (jnp.maximum(jnp.abs(after), jnp.abs(before)) <= 4 * blur)
    # Axiom 7: one policy for N steps, then the other, is worth what the first is.
    left = jnp.abs(series + expect(case.power, values[1]) - values[0])
    left = jnp.where(agree.all(1), left, jnp.inf)
    tolerance = error + case.eta * norm(model.reward) * case.horizon
    return Examined(case, {"theorem-5": compare(left, tolerance, norm(series), proved, met)})


def _section_4_9(model: MDP, key: PRNGKeyArray, variant: Variant) -> Examined:
    """Regret v* − v is not negative, and Γ ≤ γ everywhere gives v ≤ u.

    Few random models have Γ ≤ γ, so half of them are capped at it.
    """
    capped, level = uniform(_own_keys(key)[0], (2,), model.reward.dtype)
    gamma = jnp.array(GAMMAS, level.dtype)[(level * len(GAMMAS)).astype(int)]
    discount = jnp.where(capped < 0.5, jnp.minimum(model.discount, gamma), model.discount)
    case = case_of(unchecked(model, discount=discount), key, variant)
    gap, (utility, error) = value_gap(case.solvable(), case.prospect.policy, gamma), _by_time(case)

    below = (discount <= gamma).all()
    below = case.wrongly("pessimistic whatever the discount", lambda: jnp.array(True), below)
    regret = case.wrongly("regret's sign flipped", lambda: -gap.regret, gap.regret)
    excess = jnp.maximum(-regret, jnp.where(below, gap.value - utility, 0))
    tolerance = error + 4 * MARGIN * case.eta * case.size() * case.horizon / (1 - gamma) ** 2
    trusted = case.proved_admissible() & case.well_posed()
    check = compare(excess, tolerance, norm(utility), trusted, case.certificate.admissible)
    return Examined(case, {"section-4.9": check})


def _section_5_1(model: MDP, key: PRNGKeyArray, variant: Variant) -> Examined:
    """With the state weights d = v/h, linear TD is stable for any features.

    That is so if D(I − M) has a positive definite symmetric part. With A = D^½ M D^−½, that means
    that the symmetric part of A has a spectral radius below 1, which squaring shows.
    """
    case = case_of(model, key, variant)
    visits = successor(model, case.prospect.policy)

    def stationary() -> Array:
        moves = mix(case.prospect.policy, model.transition)
        shares = unroll((moves + jnp.eye(len(moves))) / 2, case.eta).power.sum(0)
        return jnp.where(shares > RESOLUTION**4 * shares.max(), shares, 0)

    weights = case.wrongly("stationary weights", stationary, visits.sum(0) / visits.sum(1))
    root = jnp.sqrt(case.wrongly("emphatic weights", lambda: visits.sum(0), weights))
    scaled = jnp.where(root[None] > 0, root[:, None] * case.matrix / root[None], 0)
    faded, explodes = case.fades()
    radius = unroll(jnp.where(faded, scaled + scaled.T, 0) / 2, case.eta).radius
    # The proof leaves a margin of 1/(2 max h), which rounding of the weights must not use up.
    sharp = case.eta * highest(case.spread) < RESOLUTION
    error = jnp.where(jnp.isfinite(visits).all(), radius, jnp.nan)
    check = Check(error, jnp.where(faded & case.well_posed() & sharp, 1, jnp.inf), ~explodes)
    return Examined(case, {"section-5.1": check})


_EXAMINERS = {
    "theorem-2": _theorem_2,
    "theorem-3": _theorem_3,
    "theorem-5": _theorem_5,
    "section-4.9": _section_4_9,
    "section-5.1": _section_5_1,
}

further_claims: dict[str, Claim] = {
    name: suite_claims(examine, {name: FURTHER[name]})[name] for name, examine in _EXAMINERS.items()
}
