import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg

KEY, STEPS = jax.random.key(0), (30, 300, 10_000)


def models(radius):
    mdp = jg.random_mdp(KEY, 4, 2, batch=(50,), radius=radius)
    return mdp.replace(
        discount=mdp.discount[..., None] * np.array([0.6, 0.8, 1, 1]).reshape(1, 1, 1, 4)
    )


@pytest.mark.slow
def test_errors_fall_toward_the_solvers_answers():
    mdp, policy = models(0.9), np.tile([0.3, 0.7], (4, 1))
    assert (mdp.discount > 1).mean() > 0.1
    for estimates, truth in [
        (jg.td_learning(KEY, mdp, policy, STEPS), jg.evaluate(mdp, policy)),
        (jg.q_learning(KEY, mdp, STEPS), jg.solve(mdp).q),
    ]:
        errors = np.abs(estimates - truth[:, None]).reshape(50, 3, -1).mean((0, 2))
        assert errors[0] > 1.5 * errors[1] > 5 * errors[2]
        assert errors[2] < 0.05 * np.abs(truth).mean()


def test_estimates_explode_where_no_utility_exists():
    assert np.median(np.abs(jg.q_learning(KEY, models(1.6), STEPS)[:, -1])) > 1e6


def test_td_converges_where_returns_have_infinite_variance():
    cliff, keys = jg.examples.slippery_cliff(1.5), jax.random.split(KEY, 200)
    estimates = jax.vmap(jg.td_learning, (0, None, None, None))(
        keys, cliff, np.array([0, 1, 0]), 10_000
    )
    assert_allclose(estimates.mean(0), [100, 80, 340], rtol=0.02)


def test_a_step_size_of_1_on_certain_steps_is_value_iteration():
    rows = jg.Successors([[[1], [2]], [[2], [0]], [[2], [2]]], np.ones((3, 2, 1)))
    mdp = jg.MDP(rows, [[1, 0], [2, -np.inf], [0, 0]], [[3, 1], [1, 1], [1, 1]])
    assert_allclose(jg.q_learning(KEY, mdp, 4, step_size=1), jg.solve_finite(mdp, 4).q[0])
    assert_allclose(jg.td_learning(KEY, mdp, [1, 1, 0], 4, step_size=1), [0, np.nan, 0])


@pytest.mark.parametrize(
    "options", [{"steps": [5, 2]}, {"steps": 1.5}, {"steps": 1, "step_size": 2}]
)
def test_bad_schedules(options):
    with pytest.raises(ValueError, match="step"):
        jg.q_learning(KEY, jg.examples.cliff(), **options)
