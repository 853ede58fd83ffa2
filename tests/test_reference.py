"""On ordinary models, the tuned code equals the plain formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from jaxgamma import reference


@jax.jit
def formulas(transition, reward, discount, policies):
    def one(arrays):
        *model, policy = arrays
        return (
            reference.evaluate(*model, policy),
            reference.successor(model[0], model[2], policy),
            *reference.solve(*model),
            reference.optimizing_mdp(*model, 0.8),
            reference.predicted_utility(*model, policy, 0.8),
        )

    return jax.lax.map(one, (transition, reward, discount, policies))


# `make test-optimised` runs both.
@pytest.mark.parametrize("count", [3, pytest.param(70, marks=pytest.mark.exhaustive)])
def test_the_solvers_equal_the_formulas(count):
    models = jg.random_mdp(jax.random.key(0), 4, 3, batch=70)[:count]
    policies = jg.random_policy(jax.random.key(1), models, stochastic=True)
    assert np.max(models.discount) > 1
    best = jg.solve(models)
    found = (
        jg.evaluate(models, policies),
        jg.successor(models, policies),
        best.utility,
        best.policy,
        jg.optimizing_mdp(models, 0.8).reward,
        jg.evaluate(models, policies),
    )
    expected = formulas(models.transition, models.reward, models.discount, policies)
    for ours, plain in zip(found, expected, strict=True):
        assert_allclose(ours, plain, rtol=1e-10, atol=1e-10)
