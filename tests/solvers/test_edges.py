"""Derivatives where a probability, a rate or a discount is 0, against a one-sided difference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg


def rows(p):
    """State 0 can reach state 1 only if p is above 0. States 1 and 2 are absorbing."""
    return np.array([[0.5, 0, 0.5], [0, 1, 0], [0, 0, 1]]) + p * np.array(
        [[-1, 1, 0], [0] * 3, [0] * 3]
    )


def rare_step(p):
    return jg.markov_chain(rows(p), [1, 2, 3], [0.9, 0.5, 0.7])


def rare_end(p):
    return jg.MDP(rows(0.25)[:, None], [1, 2, 3], [0.9, 0.5, 0.7], ends=p * np.array([1, 0, 0]))


def rare_jump(p):
    return jg.from_rates(rows(p), [1, 2, 3], 0.5)


def small_discount(p):
    return jg.markov_chain(rows(0.25), [1, 2, 3], np.array([0, 0.5, 0.7]) + p * np.array([1, 0, 0]))


def rare_action(p):
    mdp = jg.MDP(np.stack([rows(0), rows(0.5)], 1), [[1, 4], [2, 2], [3, 3]], 0.9)
    return mdp, np.array([1, 0]) + p * np.tile([-1, 1], (3, 1))


OF_A_POLICY = {
    "evaluate": jg.evaluate,
    "successor": jg.successor,
    "occupancy": lambda mdp, policy: jg.occupancy(mdp, policy, 0),
    "hitting": lambda mdp, policy: jg.hitting(mdp, policy, 1).probability,
    "hitting, sure": lambda mdp, policy: jg.hitting(mdp, policy, 2, avoid=1).probability,
    "stationary": lambda mdp, policy: jg.stationary(mdp, policy, 0),
    "distribution": lambda mdp, policy: jg.distribution(mdp, policy, 0, 3),
    "evaluate_finite": lambda mdp, policy: jg.evaluate_finite(mdp, policy, 3),
    "spectral_radius": jg.spectral_radius,
    "induced_chain": lambda mdp, policy: jg.evaluate(jg.induced_chain(mdp, policy)),
    "value_gap": lambda mdp, policy: jg.value_gap(mdp, policy, 0.5).value,
}
OF_A_MODEL = {
    "solve": lambda mdp: jg.solve(mdp).q,
    "solve_soft": lambda mdp: jg.solve_soft(mdp).utility,
    "solve_total": lambda mdp: jg.solve_total(mdp).utility,
    "solve_average": lambda mdp: jg.solve_average(mdp).gain,
    "solve_finite": lambda mdp: jg.solve_finite(mdp, 3).utility,
    "solve_constrained": lambda mdp: jg.solve_constrained(mdp, 0, np.ones((1, 3, 1)), [9]).utility,
    "certify": lambda mdp: jg.certify(mdp).weights,
    "optimizing_mdp": lambda mdp: jg.optimizing_mdp(mdp, 0.5).reward,
}


def assert_one_sided(f):
    slope = jax.jit(lambda p: jax.jvp(f, (p,), (jnp.ones_like(p),))[1])(0.0)
    assert_allclose(slope, (f(1e-7) - f(0.0)) / 1e-7, atol=1e-4)
    return slope


def test_hitting_at_a_probability_of_zero():
    assert_allclose(assert_one_sided(lambda p: jg.hitting(rare_step(p), None, 1).probability[0]), 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OF_A_POLICY | OF_A_MODEL)
@pytest.mark.parametrize("model", [rare_step, rare_end, rare_jump, small_discount])
def test_a_model_at_its_edge(model, name):
    assert_one_sided(lambda p: OF_A_MODEL.get(name, lambda x: OF_A_POLICY[name](x, None))(model(p)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OF_A_POLICY)
def test_a_policy_at_its_edge(name):
    assert_one_sided(lambda p: OF_A_POLICY[name](*rare_action(p)))
