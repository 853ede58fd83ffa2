"""Infinities, results that do not exist, and verdicts that could not be reached."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests.forms import FORMS

STAY = [0, 0, 0]


@pytest.mark.parametrize("form", FORMS)
def test_minus_infinity_at_the_end_is_avoided(form):
    index = np.broadcast_to(np.arange(64)[None, :, None], (64, 64, 1))
    mdp = jg.MDP(FORMS[form](index, np.ones(index.shape)), np.eye(64)[:1], 1.0)
    found = jg.solve_finite(mdp, 2, final=np.r_[-np.inf, np.zeros(63)])
    assert found.status == jg.Status.OK
    assert_array_equal(found.utility, [[1] * 64, [0] * 64])
    assert (found.policy[1] > 0).all()
    assert np.isneginf(found.q[1, :, 0]).all()
    for bad in (np.nan, np.inf):
        assert jg.solve_finite(mdp, 2, final=np.r_[bad, np.zeros(63)]).status == jg.Status.INVALID


def test_a_state_that_cannot_avoid_minus_infinity_is_worth_it():
    def plan(discount):
        return jg.solve_finite(jg.examples.slippery_cliff(discount), 1, final=[-np.inf, 0, 4])

    assert_allclose(plan(1.5).utility, [[-np.inf, 0, 28]])
    assert plan(1.5).error_bound < 1e-12
    assert_allclose(jax.grad(lambda g: plan(g).utility[0, 2])(1.5), 2)


UNDEFINED_AT_HIGH = {
    "evaluate": lambda m: jg.evaluate(m, STAY)[2],
    "successor": lambda m: jg.successor(m, STAY)[2, 2],
    "solve": lambda m: jg.solve(m).utility[2],
    "q": lambda m: jg.solve(m).q[2, 0],
    "solve_soft": lambda m: jg.solve_soft(m).policy[2, 0],
    "certify": lambda m: jg.certify(m).weights[2],
    "optimizing_mdp": lambda m: jg.evaluate(jg.optimizing_mdp(m, 0.5), STAY)[2],
    "loss": jg.Utilities([STAY], [[100, 0, 50]]).loss,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("result", UNDEFINED_AT_HIGH.values(), ids=UNDEFINED_AT_HIGH)
def test_the_gradient_of_nan_is_nan(result):
    slope = jax.jit(jax.value_and_grad(lambda g: result(jg.examples.slippery_cliff(g))))
    assert np.isfinite(slope(1.2)).all()
    assert np.isnan(slope(2.5)).all()  # It diverges.
    assert np.isnan(slope(-1.0)).all()  # It is invalid.


@pytest.mark.slow
def test_every_derivative_of_nan_is_nan_unless_the_loss_leaves_it_out():
    def high(g):
        return jg.evaluate(jg.markov_chain([[1.0]], 1.0, g))[0]

    def left_out(g):
        return jnp.nanmean(jax.vmap(high)(g * jnp.array([1, 4]))) ** 2

    def derivatives(f):
        both = jax.jacfwd, jax.grad
        return [d(f) for d in both] + [outer(inner(f)) for outer in both for inner in both]

    assert np.isnan(jax.jit(lambda g: [d(g) for d in derivatives(high)])(2.0)).all()
    found = jax.jit(lambda g: [jax.grad(left_out)(g), jax.jacfwd(left_out)(g)])(0.5)
    assert_allclose(found, 2 / 0.5**3)


def test_learning_has_the_gradient_of_its_updates():
    def estimate(reward):
        loop = jg.markov_chain([[1.0]], reward, 0.5)
        return jg.td_learning(jax.random.key(0), loop, None, [1, 3], step_size=1.0)[:, 0]

    assert_allclose(jax.jacrev(estimate)(2.0), [1, 1.75])


def test_long_rows_in_float32_are_not_called_divergent():
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.ones(1000), (1000, 1)).astype(np.float32)
    index = np.broadcast_to(np.arange(1000), rows.shape)
    discount = np.r_[1.0001, np.full(999, 0.9999)].astype(np.float32)
    for solve in jg.solve, jax.jit(jg.solve):
        found = solve(jg.MDP(jg.Successors(index, rows), 1.0, discount))
        assert found.status in (jg.Status.OK, jg.Status.NOT_CONVERGED)


def test_scales_cannot_make_a_discounted_model_diverge():
    rows = [[1, 0, 0], [2.855e-6, 0, 1 - 2.855e-6], [0, 1.411e-305, 1]]
    mdp = jg.markov_chain(rows, [4e185, 0, 0], 0.5)
    for solve in jg.solve, jax.jit(jg.solve):
        assert_allclose(solve(mdp).utility[0], 8e185)


def test_a_discount_just_below_one_is_admissible_and_cannot_be_solved():
    mdp = jg.markov_chain(np.full((3, 3), 1 / 3), 1.0, 1 - 2**-52)
    assert jg.solve(mdp).status == jg.solve_soft(mdp).status == jg.Status.NOT_CONVERGED
    assert jg.certify(mdp).admissible
