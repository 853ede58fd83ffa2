import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests.forms import FORMS

KEY, STEPS = jax.random.key(0), (30, 300, 10_000)


def models(radius):
    mdp = jg.random_mdp(KEY, 4, 2, batch=(50,), radius=radius)
    return mdp.replace(
        discount=mdp.discount[..., None] * np.array([0.6, 0.8, 1, 1]).reshape(1, 1, 1, 4)
    )


@pytest.mark.exhaustive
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


CYCLE = jg.markov_chain([[0, 1], [1, 0]], [1, 1], [0.25, 3])


def test_linear_td_is_unstable_on_policy_and_stable_with_visits_over_horizon():
    key, constant, visits = jax.random.key(0), np.ones((2, 1)), np.asarray(jg.successor(CYCLE))
    options = {"features": constant, "step_size": 0.1}
    on_policy = jg.td_learning(key, CYCLE, None, 50, weights=[0.5, 0.5], initial=[2.0], **options)
    np.testing.assert_allclose(on_policy, (2 + 1.6) * 1.0625**50 - 1.6)
    weights = visits.sum(0) / visits.sum(1)
    stable = jg.td_learning(key, CYCLE, None, 2000, weights=weights, **options)
    np.testing.assert_allclose(stable, weights.sum() / (weights @ [0.75, -2]))


def test_the_learners_start_where_they_are_told():
    key, cliff = jax.random.key(0), jg.examples.cliff()
    best = jg.solve(cliff)
    np.testing.assert_allclose(jg.q_learning(key, cliff, 5, initial=best.q), best.q)
    for features in None, np.eye(3, 4):
        found = jg.td_learning(key, cliff, best.policy, 5, initial=best.utility, features=features)
        np.testing.assert_allclose(found, best.utility)


@pytest.mark.parametrize("form", ["dense", "successors", "ragged"])
def test_a_step_has_the_reward_and_the_discount_of_what_happened(form):
    index, probability = np.array([[[0, 1]], [[1, 1]]]), np.array([[[0.25, 0.75]], [[1, 0]]])
    paid = np.array([[[3.0, -1]], [[0, 0]]])
    mdp = jg.MDP(FORMS[form](index, probability), paid, np.array([[[1.5, 0.5]], [[1, 1]]]))
    found = jg.step(jax.random.key(0), mdp, np.zeros(4000, int), 0)
    assert abs(found.next_state.mean() - 0.75) < 0.03
    np.testing.assert_array_equal(found.reward, np.where(found.next_state, -1, 3))
    np.testing.assert_array_equal(found.discount, np.where(found.next_state, 0.5, 1.5))
    assert tuple(jg.step(jax.random.key(0), mdp, 1, 0)) == (1, 0, 0)


def test_a_step_that_cannot_be_taken():
    key, cliff = jax.random.key(0), jg.examples.cliff()
    with pytest.raises(ValueError, match="'down' is not available in the state 'low'"):
        jg.step(key, cliff, "low", "down")
    found = jax.jit(jg.step)(key, cliff, np.array([0, 3, -1, 2]), 1)
    assert found.next_state.tolist() == [-1, -1, -1, 1]
    assert np.isnan(found.reward).tolist() == [True, True, True, False]


def test_a_first_policy_gradient_is_told_to_mask_its_actions():
    cliff = jg.examples.cliff()
    with pytest.warns(UserWarning, match="'down' in the state 'low'.*where=mdp.available"):
        jax.grad(lambda x: jg.evaluate(cliff, jax.nn.softmax(x))[2])(np.zeros((3, 2)))


def test_a_batch_of_rewards_is_told_how_to_share_one_transition():
    with pytest.raises(ValueError, match=r"write transition\[None\]"):
        jg.MDP(jg.examples.cliff().transition, np.zeros((5, 3, 2)), 0.9)


@pytest.mark.parametrize(
    "features", [[[1, 0], [1, 1], [1, 2.0]], [[1, 0, 0], [1, 1, 1], [1, 2, 4.0]]]
)
@pytest.mark.parametrize("initial", [100.0, [90.0, 80, 70]])
def test_with_features_the_first_estimate_is_still_a_utility(features, initial):
    options = {"features": np.array(features), "initial": initial}
    found = jg.td_learning(jax.random.key(0), jg.examples.cliff(), [0, 1, 1], 0, **options)
    np.testing.assert_allclose(found, np.broadcast_to(initial, 3))


def test_a_function_that_gives_a_bad_step_size_is_refused():
    with pytest.raises(ValueError, match=r"step_size\(1\) is -1"):
        jg.q_learning(jax.random.key(0), jg.examples.cliff(), 2, step_size=[0.1, -1].__getitem__)


@pytest.mark.parametrize("scales", [[0.1, 0.1], [1e-9, 1e9]])
def test_the_scale_of_the_features_does_not_matter(scales):
    chain = jg.markov_chain(np.full((2, 2), 0.5), [1, 3], 0.5)
    found = jg.td_learning(jax.random.key(0), chain, None, 10_000, features=np.diag(scales))
    assert_allclose(found, [3, 5], atol=0.1)


@pytest.mark.parametrize(
    ("rows", "discount", "features"), [([1, 1], 0.9, [1, 2]), ([1, 0], [0.25, 3], [1, 1])]
)
def test_linear_td_is_stable_by_default(rows, discount, features):
    chain, features = jg.markov_chain(np.eye(2)[rows], 1, discount), np.array(features)
    system = np.eye(2) - np.reshape(discount, (-1, 1)) * np.eye(2)[rows]
    visits = np.linalg.inv(system)
    weighted = features * visits.sum(0) / visits.sum(1)
    expected = features * weighted.sum() / (weighted @ system @ features)
    found = jg.td_learning(jax.random.key(0), chain, None, 100_000, features=features[:, None])
    assert_allclose(found, expected, rtol=0.01)
