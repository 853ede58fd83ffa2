import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxgamma as jg
from tests.forms import FORMS


def problem(seed, count):
    mdp = jg.random_mdp(jax.random.key(seed), 6, 3, family=("dense", "sparse")[seed % 2])
    rng = np.random.default_rng(seed)
    costs, start = rng.uniform(size=(count, 6, 3)), rng.dirichlet(np.ones(6))
    spent = (np.asarray(jg.occupancy(mdp, np.full((6, 3), 1 / 3), start)) * costs).sum((1, 2))
    return mdp, start, costs, spent * rng.uniform(0.3, 1.3, count)


def test_against_the_whole_linear_program():
    seen = []
    for seed in range(36):
        mdp, start, costs, limits = problem(seed, 1 + seed % 3)
        flow = (
            np.eye(6).repeat(3, 1) - np.reshape(mdp.discount[..., None] * mdp.transition, (18, 6)).T
        )
        right = linprog(-np.ravel(mdp.reward), costs.reshape(-1, 18), limits, flow, start)
        found = jg.solve_constrained(mdp, start, costs, limits)
        seen.append(int(found.status))
        assert found.status == (jg.Status.OK if right.success else jg.Status.INFEASIBLE)
        if right.success:
            assert_allclose([found.utility, start @ jg.evaluate(mdp, found.policy)], -right.fun)
            assert_allclose(found.prices, -right.ineqlin.marginals, atol=1e-9)
            assert_allclose(found.costs, limits - right.slack)
        else:
            assert np.isnan(found.policy).all()
    assert 3 < seen.count(jg.Status.INFEASIBLE) < 25


@pytest.mark.parametrize(("pay", "cost"), [(1e-12, 1e9), (1e12, 1e-12)])
def test_units_change_nothing(pay, cost):
    mdp, start, costs, limits = problem(1, 2)
    plain = jg.solve_constrained(mdp, start, costs, limits)
    found = jg.solve_constrained(
        mdp.replace(reward=pay * mdp.reward), start, cost * costs, cost * limits
    )
    assert plain.prices.max() > 0
    assert_allclose(found.policy, plain.policy, atol=1e-9)
    assert_allclose(found.prices, plain.prices * pay / cost)


@pytest.mark.parametrize("form", FORMS)
def test_a_budget_for_walking_down_a_long_line(form):
    index = np.minimum(np.arange(400)[:, None, None] + [[0], [1]], 399)
    moving = np.tile([0.0, 1], (400, 1))
    line = jg.MDP(FORMS[form](index, np.ones(index.shape)), 3 * moving, 0.99)
    found = jg.solve_constrained(line, 0, [moving, moving], [40, np.inf])
    assert_allclose([found.utility, *found.prices], [120, 3, 0])


@pytest.mark.slow
def test_prices_are_derivatives_under_jit_and_vmap():
    mdp, start, costs, limits = problem(1, 2)

    def solved(limits):
        return jg.solve_constrained(mdp, start, costs, limits)

    slopes, step = jax.jit(jax.jacfwd(lambda x: solved(x)[:2]))(limits), 1e-6 * np.eye(2)[0]
    assert_allclose(slopes[0], solved(limits).prices, atol=1e-12)
    assert_allclose(
        slopes[1][..., 0],
        (solved(limits + step).policy - solved(limits - step).policy) / 2e-6,
        atol=1e-6,
    )
    statuses = jax.vmap(solved)(jnp.array([limits, -limits, limits * np.nan])).status
    assert statuses.tolist() == [jg.Status.OK, jg.Status.INFEASIBLE, jg.Status.INVALID]


@pytest.mark.parametrize(
    ("costs", "limits", "cause"),
    [
        (np.ones((3, 2)), [1], r"must be \[\.\.\., C, 3, 2\]"),
        (np.ones((1, 3, 2)), [1, 2], "like the costs"),
        (np.full((1, 3, 2), np.nan), [1], r"costs\[state=low, action=stay\]"),
    ],
)
def test_bad_input(costs, limits, cause):
    with pytest.raises(ValueError, match=cause):
        jg.solve_constrained(jg.examples.cliff(), "high", costs, limits)


def test_float32_does_not_forgive_more_than_its_rounding():
    model = jg.MDP(np.ones((1, 2, 1), np.float32), reward=[[0, 2]], discount=0.5)
    statuses = [jg.solve_constrained(model, 0, [[[1, 2]]], [x]).status for x in (2, 1.99995)]
    assert statuses == [jg.Status.OK, jg.Status.INFEASIBLE]


def episodic(following, reward, cost):
    """Deterministic steps at Γ = 1. The last state is terminal."""
    size = len(following) + 1
    rows = [*following, [size - 1] * 2]
    return jg.MDP(np.eye(size)[rows], [*reward, [0, 0]], 1), np.array([[*cost, [0, 0]]], float)


@pytest.mark.parametrize(
    ("model", "limit", "expected"),
    [
        (([[0, 1]], [[0, -5]], [[0, 1]]), 2, 0),
        (([[0, 1]], [[0, -5]], [[0, 1]]), 0.5, 0),
        (([[1, 2], [1, 1]], [[0, 3], [-1, -1]], [[0, 1], [0, 0]]), 1, 3),
        (([[1, 2], [1, 1]], [[0, 3], [-1, -1]], [[0, 1], [0, 0]]), 0.5, "DIVERGENT"),
        (([[1, 2], [1, 1]], [[0, 3], [0, 0]], [[0, 1], [0, 0]]), 0.5, 1.5),
        (([[1, 2], [1, 1]], [[0, 3], [1, 1]], [[0, 1], [1, 1]]), 1, 3),
        (([[1, 2], [1, 1]], [[0, 3], [1, 1]], [[0, 1], [1, 1]]), 0.5, "INFEASIBLE"),
        (([[1, 2], [1, 1]], [[0, 3], [1, 1]], [[0, 1], [0, 0]]), 1, "UNBOUNDED"),
        (([[2, 2], [1, 1]], [[0, 3], [1, 1]], [[0, 1], [0, 0]]), 0.5, 1.5),
        (([[0, 1]], [[2, 1]], [[0.3, 0]]), 1.2, 9),
        (([[0, 1]], [[2, 1]], [[0.3, 0]]), np.inf, "UNBOUNDED"),
    ],
)
def test_total_reward_from_the_start(model, limit, expected):
    mdp, costs = episodic(*model)
    found = jg.solve_constrained(mdp, 0, costs, [limit])
    if isinstance(expected, str):
        assert found.status == jg.Status[expected]
        return
    assert found.utility == pytest.approx(expected)
    paid = mdp.replace(reward=costs[0])
    earned, spent = (jg.evaluate_finite(x, found.policy, 500)[0, 0] for x in (mdp, paid))
    assert earned == pytest.approx(expected)
    assert spent == pytest.approx(float(found.costs[0]))
    assert spent <= limit + 1e-9


def test_the_price_of_a_loop_is_the_derivative_in_its_limit():
    mdp, costs = episodic([[0, 1]], [[2, 1]], [[0.3, 0]])
    slope = jax.grad(lambda x: jg.solve_constrained(mdp, 0, costs, x[None]).utility)(
        np.float64(1.2)
    )
    assert_allclose([slope, jg.solve_constrained(mdp, 0, costs, [1.2]).prices[0]], 2 / 0.3)


def test_settling_some_of_the_time_shows_in_the_policy():
    mdp, costs = episodic([[0, 1]], [[0, 5]], [[0, 1]])
    found = jg.solve_constrained(mdp, 0, costs, [0.25])
    assert_allclose([found.utility, *found.policy[0]], [1.25, 0, 0.25])


@pytest.mark.parametrize("growth", [1, 1.5])
def test_a_cost_in_a_state_that_never_ends_is_paid_for_ever(growth):
    choice = jg.MDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [[10, 3], [0, 0], [0, 0]], [growth, 1, 1])
    found = jg.solve_constrained(choice, 0, [[[0, 0], [1, 1], [0, 0]]], [2])
    assert (found.status, found.utility, found.costs[0]) == (jg.Status.OK, 3, 0)
    drift = jg.markov_chain([[0.5, 0.5], [0, 1]], [2, 0], [growth, 1])
    assert jg.solve_constrained(drift, 0, [[[0], [3]]], [100]).status == jg.Status.INFEASIBLE
