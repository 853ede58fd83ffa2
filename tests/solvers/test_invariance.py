"""What must not matter: units, the order of states, states out of reach, form, and size."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests.forms import FORMS

# Each gives a number a state, from a model, a policy and the unit of reward.
SOLVERS = {
    "evaluate": lambda m, p, unit: jg.evaluate(m, p) / unit,
    "solve": lambda m, p, unit: jg.solve(m).utility / unit,
    "solve_soft": lambda m, p, unit: jg.solve_soft(m, unit).utility / unit,
    "solve_finite": lambda m, p, unit: jg.solve_finite(m, 3).utility[0] / unit,
    "q_values": lambda m, p, unit: jg.q_values(m, m.reward[:, 0])[:, 1] / unit,
    "certify": lambda m, p, unit: jg.certify(m).weights,
    "optimizing_mdp": lambda m, p, unit: jg.optimizing_mdp(m, 0.9).reward[:, 0] / unit,
    "value_gap": lambda m, p, unit: jg.value_gap(m, p, 0.9).value / unit,
    "spectral_radius": lambda m, p, unit: jg.spectral_radius(m, p) + 0 * p,
}
each_solver = pytest.mark.parametrize("name", SOLVERS)
HALF = 4


def draw(seed):
    """Two halves that never meet. The first has the larger discounts, and so sets the radius."""
    rng, shape = np.random.default_rng(seed), (2 * HALF, 2, 3)
    second = (np.arange(2 * HALF) >= HALF)[:, None]
    index = rng.integers(HALF, size=shape) + HALF * second[..., None]
    index[..., 0] = ((np.arange(2 * HALF) + 1) % HALF)[:, None] + HALF * second
    discount = rng.uniform(0.8, 0.95, shape[:2]) - 0.3 * second
    reward, policy = rng.uniform(1, 2, shape[:2]), rng.integers(2, size=2 * HALF)
    return index, rng.dirichlet(np.ones(3), shape[:2]), reward, discount, policy


def answer(name, form, index, probability, reward, discount, policy, unit=1.0):
    mdp = jg.MDP(FORMS[form](index, probability), unit * reward, discount)
    found = np.asarray(SOLVERS[name](mdp, policy, unit))
    assert np.isfinite(found).all()
    return found


@pytest.mark.exhaustive
@each_solver
@pytest.mark.parametrize("form", FORMS)
def test_units_order_and_form_change_nothing(name, form):
    for seed in range(4):
        index, *rest = arrays = draw(seed)
        expected = answer(name, "dense", *arrays)
        same = functools.partial(assert_allclose, rtol=1e-9, atol=1e-11)
        for unit in 1e-100, 1.0, 1e100:
            same(answer(name, form, *arrays, unit), expected)
        order = np.random.default_rng(seed).permutation(2 * HALF)
        shuffled = np.argsort(order)[index[order]], *(x[order] for x in rest)
        same(answer(name, form, *shuffled), expected[order])


@each_solver
@pytest.mark.parametrize("form", FORMS)
def test_huge_rewards_out_of_reach_change_nothing(name, form):
    for seed in range(4):
        index, probability, reward, *rest = arrays = draw(seed)
        huge = np.r_[reward[:HALF], (-1) ** seed * 1e30 * reward[HALF:]]
        found = answer(name, form, index, probability, huge, *rest)
        assert_allclose(found[:HALF], answer(name, "dense", *arrays)[:HALF], rtol=1e-9, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_solver_where_a_maximum_drops_nan(form):
    """On a line of 4,096 states, or for dense rows on 64, which is 4,096 entries an action."""
    size = 64 if form == "dense" else 4096
    distance = np.arange(size)
    index = np.maximum(distance[:, None, None] - [[1], [0]], 0)  # Go toward state 0, or stay.
    reward = np.where(distance[:, None] > 0, [-1.0, -2], 0)
    mdp = jg.MDP(FORMS[form](index, np.ones(index.shape)), reward, 0.9)
    policy, best = np.zeros(size, int), -10 * (1 - 0.9**distance)
    expected = {
        "evaluate": best,
        "solve": best,
        "solve_finite": np.maximum(best, best[3]),
        "q_values": np.where(distance > 0, -2.9, 0),
        "certify": 10,
        "optimizing_mdp": reward[:, 0],
        "value_gap": best,
        "spectral_radius": 0.9,
    }
    for name, values in expected.items():
        assert_allclose(SOLVERS[name](mdp, policy, 1.0), values, atol=1e-9, err_msg=name)
    assert_allclose(jg.solve_soft(mdp, 1e-3).utility, best, atol=1e-2)
    spoiled = jax.jit(lambda x: jg.solve(mdp.replace(reward=mdp.reward.at[-1, 0].set(x))))
    assert spoiled(np.nan).status == jg.Status.INVALID
    assert_allclose(spoiled(-1.0).utility, best, atol=1e-9)
