"""Models from `from_rates`, against the generator's own equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import jaxgamma as jg

RNG = np.random.default_rng(0)
RATES, PAY = RNG.exponential(size=(3, 2, 3)) * [1, 5, 0.2], RNG.normal(size=(3, 2))


def limit(rates):
    """Row s is the long-run share of time in each state, from s."""
    return scipy.linalg.expm(500 * (rates - np.diag(rates.sum(1))))


def best_gain(pay=PAY):
    policies = np.indices((2, 2, 2)).reshape(3, -1).T
    return max(limit(RATES[[0, 1, 2], p])[0] @ pay[[0, 1, 2], p] for p in policies)


@pytest.mark.parametrize("alpha", [0, 0.3])
@pytest.mark.parametrize("size", [4, 120])
def test_shares_of_time_with_several_closed_classes(alpha, size):
    rates = np.zeros((size, size))
    rates[[0, 0, 1, 2], [1, 3, 2, 1]] = 1, 1, 10, 30
    mdp = jg.from_rates(scipy.sparse.csr_array(rates), np.arange(size), alpha)
    assert_allclose(jg.stationary(mdp, None, 0)[:4], [0, 0.375, 0.125, 0.5])
    assert_allclose(jg.stationary(mdp, None, 0, duration=1)[:4], [0, 0.25, 0.25, 0.5])
    assert_allclose(jg.solve_average(mdp).gain[:4], [2.125, 1.25, 1.25, 3])


@pytest.mark.parametrize("suffix", ["npz", "csv", "xlsx"])
def test_time_survives_a_file(suffix):
    jg.save(f"model.{suffix}", jg.from_rates(RATES, PAY, 0.4))
    mdp = jg.load(f"model.{suffix}")
    assert_allclose(jg.solve_average(mdp).gain, best_gain())
    assert_allclose(jg.stationary(mdp, [0, 1, 0]), limit(RATES[[0, 1, 2], [0, 1, 0]])[0])


def test_time_survives_replace_a_batch_and_memory():
    mdp = jg.from_rates(RATES, PAY, 0.4)
    assert_allclose(jg.solve_average(mdp.replace(discount=0.1)).gain, best_gain())
    assert_allclose(jg.solve_average(mdp.replace(reward=-mdp.reward)).gain, best_gain(-PAY))
    assert_allclose(jg.solve_average(jg.with_memory(mdp, [1, 0])).gain, best_gain())
    batch = jg.from_rates(np.stack([RATES, 3 * RATES]), np.stack([PAY, 2 * PAY]), 0.4)
    assert_allclose(jax.jit(jg.solve_average)(batch).gain[:, 0], best_gain() * np.array([1, 2]))


def test_the_chain_of_a_stochastic_policy_chooses_at_each_jump():
    rates, policy = RATES * (1 - np.eye(3))[:, None], np.full((3, 2), 0.5)
    stay = policy / rates.sum(2)
    share = stay / stay.sum(1, keepdims=True)  # Of the time in a state, under each action.
    time = limit(np.einsum("sa,sat->st", share, rates))[0]
    mdp = jg.from_rates(rates, PAY, 0.4)
    chain = jg.induced_chain(mdp, policy)
    assert_allclose([jg.stationary(chain), jg.stationary(mdp, policy)], [time, time])
    assert_allclose(jg.solve_average(chain).gain, time @ (share * PAY).sum(1))


@pytest.mark.parametrize("q", [0.0, 0.3])
@pytest.mark.parametrize("later", [0, 3])
def test_derivatives_at_and_near_a_zero_rate(q, later):
    def utility(q):
        return jg.evaluate(jg.from_rates(jnp.array([[[0, q]], [[0, 0]]]), [1, later], 0.1))[0]

    expected = (1 + 10 * later * q) / (0.1 + q), (later - 1) / (0.1 + q) ** 2
    assert_allclose(jax.value_and_grad(utility)(q), expected)


def test_the_derivative_of_a_share_of_time():
    def share(q):
        return jg.stationary(jg.from_rates(jnp.array([[[0, q]], [[3, 0]]]), 0, 0.5))[0]

    assert jax.grad(share)(2.0) == pytest.approx(-3 / 25)


def test_the_distribution_at_real_times_and_its_derivative():
    def second(rate, times):
        return jg.distribution(jg.from_rates([[0, rate], [3, 0]]), None, 0, times=times)[:, 1]

    assert_allclose(second(1, [2, 0.5, 0]), [0.24991613, 0.21616618, 0], atol=1e-8)
    by_rate, by_time = jax.grad(lambda *x: second(*x)[0], (0, 1))(1.0, np.array([0.5]))
    assert_allclose([by_rate, by_time[0]], [(3 - np.exp(-2)) / 16, np.exp(-2)])


@pytest.mark.parametrize(("size", "fast"), [(3, 1e12), (200, 2.0), (200, 1e9), (700, 1e5)])
def test_stiff_and_sparse_generators(size, fast):
    """A slow chain of deaths from the last state, beside a pair that swaps quickly."""
    rates = scipy.sparse.diags_array(
        [np.r_[fast, np.ones(size - 2)], [fast, *[0] * (size - 2)]], offsets=[-1, 1]
    )
    found = jg.distribution(jg.from_rates(rates.tocsr()), None, size - 1, times=[30.0, 0.5])
    deaths = scipy.stats.poisson.pmf(np.arange(size - 2), [[30], [0.5]])
    assert_allclose(found[:, :1:-1], deaths, atol=1e-9)
    assert_allclose(found.sum(1), 1)


def test_a_stochastic_policy_draws_its_action_after_each_jump():
    mdp = jg.from_rates([[[0, 1], [0, 5]], [[0, 0], [0, 0]]])
    found = jg.distribution(mdp, [[0.25, 0.75], [1, 0]], 0, times=[0.3])
    assert_allclose(found[0, 0], 0.25 * np.exp(-0.3) + 0.75 * np.exp(-1.5))
    with pytest.raises(ValueError, match="from_rates"):
        jg.distribution(jg.examples.cliff(), "stay", 0, times=[1])


def test_an_action_with_no_jumps_is_drawn_once_and_not_again():
    rates, half = np.zeros((2, 2, 2)), np.full((2, 2), 0.5)
    rates[0, 1, 1] = 1  # In state 0, action 0 waits for ever, and action 1 leaves for the reward.
    mdp = jg.from_rates(rates, [0, 1], 0.1)
    for evaluate in jg.evaluate, jax.jit(jg.evaluate):
        assert_allclose(evaluate(mdp, half), [0.5 * 10 / 1.1, 10], rtol=1e-13)
    assert_allclose(jg.evaluate(jg.induced_chain(mdp, half)), jg.evaluate(mdp, half), rtol=1e-13)
    assert np.isnan(jg.stationary(mdp, half, 0)).all()
    assert np.isnan(jg.distribution(mdp, half, 0, times=[5.0])).all()
    assert_allclose(jg.distribution(mdp, half, 1, times=[5.0]), [[0, 1]])
    with pytest.raises(ValueError, match="may never jump"):
        jg.stationary(jg.induced_chain(mdp, half), None, 0)


def test_costs_and_features_are_rates():
    idle = jg.from_rates(np.zeros((1, 2, 1)), [[0, 2]], 0.1)
    found = jg.solve_constrained(idle, 0, [[[0, 1]]], [4])
    assert_allclose([found.utility, found.costs[0], found.prices[0]], [8, 4, 2])
    machine = jg.from_rates([[0, 1], [3, 0]], discount_rate=0.5)
    generator = np.array([[-1, 1], [3, -3]])
    time = jg.successor(machine, features=np.eye(2)[:, None])
    assert_allclose(time, np.linalg.inv(0.5 * np.eye(2) - generator))
    absorbed = jg.successor(jg.from_rates([[0, 4], [0, 0]]), features=np.eye(2)[:, None])
    assert_allclose(absorbed, [[0.25, np.nan], [0, np.nan]])


@pytest.mark.parametrize(
    "rates", [[[-1, 3], [1, -3]], [[-3, 1], [0, -2]], [[-1.01, 1], [0, 0]], [[-0.3, 0.2], [0, 0]]]
)
def test_a_diagonal_that_does_not_balance_its_row_is_refused(rates):
    for given in rates, scipy.sparse.csr_array(np.array(rates)):
        with pytest.raises(ValueError, match=r"rates\[state=0.*transpose it.*add a state"):
            jg.from_rates(given)


def test_the_rounding_of_a_published_generator_is_forgiven():
    rates = np.zeros((4, 4))
    rates[:3] = [-0.1154, 0.1019, 0.0083, 0.0051], [0.33, -1, 0.33, 0.33], [0, 617.3, -1234, 616.7]
    assert_allclose(jg.from_rates(rates).transition[1, 0], [1 / 3, 0, 1 / 3, 1 / 3])


def test_a_mixture_of_rates_is_not_taken_for_one_rate():
    mdp = jg.from_rates([[[0, 0.1], [0, 10]], [[0, 0], [0, 0]]])
    policy = np.full((2, 2), 0.5)
    still_there = jg.distribution(mdp, policy, 0, times=[1.0])[0, 0]
    assert_allclose(still_there, (np.exp(-0.1) + np.exp(-10)) / 2)
    jg.save("chain.npz", jg.induced_chain(mdp, policy))
    with pytest.raises(ValueError, match=r"state=0.*mixes actions whose rates differ"):
        jg.distribution(jg.load("chain.npz"), None, 0, times=[1.0])
