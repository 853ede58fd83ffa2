"""Where the process goes, and what changes with time, against plain NumPy and fractions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxgamma as jg
from tests.forms import FORMS, dense

CLIFF = jg.examples.cliff()


def drawn(size, seed=0):
    rng = np.random.default_rng(seed)
    index, probability = rng.integers(size, size=(size, 2, 3)), rng.dirichlet([1] * 3, (size, 2))
    policy, start = rng.dirichlet([1, 1], size), rng.dirichlet(np.ones(size))
    return (
        (index, probability),
        rng.normal(size=(size, 2)),
        rng.uniform(0.3, 0.99, (size, 2)),
        policy,
        start,
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [7, 210])
def test_every_form_agrees_with_numpy(form, size):
    rows, reward, discount, policy, start = drawn(size)
    mdp, full = jg.MDP(FORMS[form](*rows), reward, discount), dense(*rows)
    moves = np.einsum("sa,sat->st", policy, full)
    visits = np.linalg.inv(np.eye(size) - np.einsum("sa,sat->st", policy * discount, full))
    utility, features = visits @ (policy * reward).sum(1), np.stack([reward, discount], -1)

    def everything(mdp):
        return (
            jg.distribution(mdp, policy, start, 3)[3],
            jg.occupancy(mdp, policy, start),
            jg.successor(mdp, policy, features=features)[:, 0],
            jg.evaluate(jg.induced_chain(mdp, policy)),
            jg.stationary(mdp, policy, start),
        )

    limit = start @ np.linalg.matrix_power((moves + np.eye(size)) / 2, 4096)
    expected = (
        start @ moves @ moves @ moves,
        (start @ visits)[:, None] * policy,
        utility,
        utility,
        limit,
    )
    for call in [everything, jax.jit(everything)][: 1 + (size < 10 or form == "ragged")]:
        for found, right in zip(call(mdp), expected, strict=True):
            assert_allclose(found, right, rtol=1e-9, atol=1e-13)
    actions = policy.argmax(1)
    assert_allclose(jg.evaluate(jg.induced_chain(mdp, actions)), jg.evaluate(mdp, actions))


def walk(size, up, down):
    steps = scipy.sparse.diags_array([down, up], offsets=[-1, 1], shape=(size, size))
    return jg.markov_chain((steps + scipy.sparse.diags_array(1 - steps.sum(1))).tocsr())


@pytest.mark.parametrize(
    ("size", "ratio"), [(31, 0.1), (31, 10), (90, 1e4), (900, 0.1), (20_000, 1.5)]
)
def test_tiny_stationary_shares_keep_their_digits(size, ratio):
    logs = np.arange(size) * math.log(ratio)
    found = jg.stationary(walk(size, ratio / (1 + ratio), 1 / (1 + ratio)))
    assert_allclose(found, np.exp(logs - logsumexp(logs)), rtol=1e-10, atol=1e-290)


@pytest.mark.parametrize("half", [2, 150, 3000])
def test_a_nearly_decomposable_periodic_chain(half):
    rows = scipy.sparse.block_diag(
        [scipy.sparse.eye_array(half).tocsr()[np.roll(range(half), 1)]] * 2
    ).tolil()
    rows[0, half], rows[half, 0] = 1e-30, 3e-30
    assert_allclose(
        jg.stationary(jg.markov_chain(rows)), np.repeat([0.75, 0.25], half) / half, rtol=1e-12
    )


def test_a_chain_that_would_fill_in():
    rng, size = np.random.default_rng(0), 20_000
    index = np.stack([rng.permutation(size) for _ in range(6)], -1)[:, None]
    chain = jg.MDP(jg.Successors(index, np.full(index.shape, 1 / 6)), 0, 1)
    assert_allclose(jg.stationary(chain), 1 / size, rtol=1e-9)


@pytest.mark.parametrize("size", [9, 301])
def test_a_gambler_ends_where_the_start_says(size):
    rows = (np.eye(size, k=1) + np.eye(size, k=-1)) / 2
    rows[[0, -1]] = np.eye(size)[[0, -1]]
    game = jg.markov_chain(rows)
    assert np.isnan(jg.stationary(game)).all()
    assert_allclose(jg.stationary(game, start=2)[-1], 2 / (size - 1), rtol=1e-12)
    slope = jax.grad(
        lambda p: jg.stationary(game, start=jnp.zeros(size).at[:2].set([1 - p, p]))[-1]
    )
    assert_allclose(slope(0.5), 1 / (size - 1))


@pytest.mark.exhaustive
def test_derivatives_of_a_stationary_share():
    def share(p):
        return jg.stationary(jg.markov_chain(jnp.array([[1 - p, p], [0.3, 0.7]])))[0]

    assert_allclose([jax.grad(share)(0.1), jax.hessian(share)(0.1)], [-0.3 / 0.4**2, 0.6 / 0.4**3])


@pytest.mark.exhaustive
def test_a_batch_and_gradients_of_occupancy():
    models = jg.random_mdp(jax.random.key(0), 4, 2, batch=40)
    policy = jg.random_policy(jax.random.key(1), models, stochastic=True)
    by_visits = (jg.occupancy(models, policy, 1) * models.reward).sum((1, 2))
    assert_allclose(by_visits, jg.evaluate(models, policy)[:, 1])
    assert_allclose(jg.distribution(models, policy, 0, 200)[:, -1], jg.stationary(models, policy))
    one, mine = models[0], policy[0]
    slopes = (
        jax.grad(lambda g, f=f: f(one.replace(discount=g)))(one.discount)
        for f in (
            lambda m: (jg.occupancy(m, mine, 1) * m.reward).sum(),
            lambda m: jg.evaluate(m, mine)[1],
        )
    )
    assert_allclose(*slopes)


def test_only_what_the_start_reaches_matters():
    steep, stuck = jg.examples.slippery_cliff(2.5), [1, 0, 0]
    assert np.isnan(jg.occupancy(steep, "stay", "high")).all()
    assert_allclose(jg.occupancy(steep, "stay", "low")[0, 0], 10)
    assert jg.stationary(CLIFF, stuck, "high").tolist() == [0, 0, 1]
    assert np.isnan(jg.stationary(CLIFF, stuck, "low")).all()
    for call in jg.distribution, jax.jit(jg.distribution, static_argnums=3):
        assert np.isnan(call(CLIFF, np.ones(3, int), 2, 4)).all(1).tolist() == [0, 0, 0, 1, 1]


def test_random_policies_are_uniform_over_what_is_available():
    keys = jax.random.split(jax.random.key(0), 2000)
    assert_allclose(
        jax.vmap(jg.random_policy, (0, None))(keys, CLIFF).mean(0), [0, 0.5, 0.5], atol=0.04
    )


def test_names():
    for policy in "down", ["stay", "down", "down"], {"middle": "down", "high": {"down": 1}}:
        assert_allclose(jg.evaluate(CLIFF, policy), [100, 80, 70])
    assert jg.distribution(CLIFF, "down", {"high": 0.25, "low": 0.75}, 1)[1].tolist() == [
        0.75,
        0.25,
        0,
    ]
    assert jg.distribution(CLIFF, "down", [0, 0, 1], 0).tolist() == [[0, 0, 1]]
    assert jg.simulate(jax.random.key(0), CLIFF, "down", "high", 3)[0].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("policy", "start", "cause"),
    [
        (["stay", "dwn", "down"], 0, r"policy\[state='middle'\] has 'dwn'.*Did you mean 'down'"),
        ({"middle": "down"}, 0, "no action for the state 'high'"),
        ("down", "top", "start has 'top', which is no state"),
        ("down", 3, "states are 0 to 2"),
        ("down", [0.5, 0.4, 0], "sums to 0.9"),
        ("down", [1.5, -0.5, 0], r"start\[state=middle\] is -0.5"),
        (np.zeros((2, 3), int), [0, 1, 2, 0], "do not broadcast"),
    ],
)
def test_bad_policies_and_starts(policy, start, cause):
    with pytest.raises(ValueError, match=cause):
        jg.distribution(CLIFF, policy, start, 2)


@pytest.mark.parametrize("library", [np, jnp])
def test_a_model_that_changes_with_time(library):
    rng = np.random.default_rng(0)
    moves, reward = rng.dirichlet([1] * 3, (4, 3, 2)), rng.normal(size=(4, 3, 2))
    discount, final = rng.uniform(0.5, 1.5, (4, 3, 2)), rng.normal(size=3)
    hard = soft = final
    for t in reversed(range(4)):
        hard = (reward[t] + discount[t] * (moves[t] @ hard)).max(1)
        soft = 0.5 * logsumexp((reward[t] + discount[t] * (moves[t] @ soft)) / 0.5, 1)

    def model(t):
        return jg.MDP(*(library.asarray(x)[t] for x in (moves, reward, discount)))

    best = jg.solve_finite(model, 4, final=final)
    assert_allclose(best.utility[0], hard)
    assert_allclose(
        jg.evaluate_finite(model, lambda t: best.policy[t], 4, final=final), best.utility
    )
    assert_allclose(jg.solve_finite(model, 4, final=final, temperature=0.5).utility[0], soft)


def test_a_batch_that_changes_with_time_has_gradients():
    def utility(growth):
        def model(t):
            return jg.MDP(jnp.ones((2, 1, 1, 1)), growth[:, None] ** t, 0.5)

        return jg.evaluate_finite(model, None, 3)[:, 0, 0].sum()

    assert_allclose(jax.grad(utility)(jnp.array([1.0, 2.0])), [1, 1.5])


def test_a_policy_that_changes_with_time_is_simulated():
    def late(t):
        return (t >= 2) * jnp.array([0, 1, 1])

    assert jg.simulate(jax.random.key(0), CLIFF, late, 2, 5)[0].tolist() == [2, 2, 2, 1, 0]


@pytest.mark.parametrize("pay", [lambda t: t / 3, lambda t: {0: 0.0, 1: 1 / 3, 2: 2 / 3}[t]])
def test_the_step_keeps_its_digits_and_may_be_a_key(pay):
    utility = jg.evaluate_finite(lambda t: jg.MDP(np.ones((1, 1, 1)), pay(t), 1), None, 3)
    assert_allclose(utility[:, 0], [1, 1, 2 / 3], rtol=1e-15)


def test_an_end_that_must_be_avoided():
    final = [-np.inf, 0, 0]
    assert jg.evaluate_finite(CLIFF, "down", 1, final=final)[0].tolist() == [-np.inf, -np.inf, -2]
    soft = jg.solve_finite(CLIFF, 1, final=final, temperature=1)
    assert (soft.status, soft.policy[0, 1].tolist()) == (jg.Status.OK, [1, 0])


@pytest.mark.parametrize("form", ["dense", "successors", "ragged"])
def test_rates_give_the_utility_of_the_generator(form):
    (index, rates), reward, alpha, policy, _ = drawn(6)
    rates[0], actions = 0, policy.argmax(1)
    chosen = np.arange(6), actions
    jumps = dense(index, 5 * rates)[chosen]
    right = np.linalg.solve(np.diag(alpha[chosen] + jumps.sum(1)) - jumps, reward[chosen])
    mdp = jg.from_rates(FORMS[form](index, 5 * rates), reward, alpha)
    assert_allclose(jg.evaluate(mdp, actions), right)


@pytest.mark.slow
def test_rates_under_a_gradient_and_bad_ones():
    def utility(rate):
        return jg.evaluate(jg.from_rates(jnp.array([[[-rate, rate]], [[0, 0]]]), [1, 0], 0))[0]

    assert_allclose(jax.grad(utility)(2.0), -0.25)
    assert np.isnan(jax.jit(utility)(-2.0))
    with pytest.raises(ValueError, match=r"rates\[state=0, action=0, next_state=1\] is -2"):
        utility(-2.0)
    with pytest.raises(ValueError, match=r"discount_rate\[state=1, action=0\] is -1"):
        jg.from_rates([[[0, 2]], [[1, 0]]], 1, -1)
    with pytest.raises(ValueError, match="which float32 loses beside the total rate q"):
        jg.from_rates(np.float32([[[0, 1e6]], [[1e6, 0]]]), 1, 0.01)


def test_rates_that_pay_for_ever_undiscounted_have_no_utility():
    mdp = jg.from_rates([[[0, 2]], [[0, 0]]], [0, 3], 0)
    assert np.isnan(jg.evaluate(mdp)).all()
    assert jg.solve_average(mdp).gain.tolist() == [3, 3]


def test_an_undefined_end_spoils_the_states_that_reach_it_in_time():
    found = jg.evaluate_finite(CLIFF, "down", 2, final=[np.nan, 0, 0])
    assert np.isnan(found).tolist() == [[True, True, True], [True, True, False]]
