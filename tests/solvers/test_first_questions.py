"""Hitting, classes and the reward up to a time, against fractions, enumeration and SciPy."""

import itertools
import math
from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests import oracle


def sparse_chains(count, size=5):
    rng = np.random.default_rng(0)
    return np.eye(size)[rng.integers(size, size=(count, size, 2))].mean(2)


def reach(moves):
    return np.linalg.matrix_power(np.eye(len(moves)) + moves, len(moves)) > 0


@pytest.mark.parametrize("count", [16, pytest.param(80, marks=pytest.mark.slow)])
def test_hitting_against_fractions(count):
    chains = sparse_chains(count)
    found = jg.hitting(jg.markov_chain(chains), None, [0], avoid=1)
    for moves, probability, time in zip(chains, *found, strict=True):
        moves[:2] = 0
        hopeful = oracle.exact(moves * reach(moves)[:, :1])
        assert_allclose(
            probability, np.float64(oracle.utility(hopeful, oracle.exact(np.eye(5)[0])))
        )
        steps = oracle.utility(oracle.exact(moves), oracle.exact(1.0 * (np.arange(5) > 1)))
        assert_allclose(time, [math.inf if x is None else float(x) for x in steps])
    assert np.isinf(found.time).any()


@pytest.mark.parametrize("size", [20, 300])
def test_a_rare_event_keeps_its_digits(size):
    up = 0.1 if size == 20 else 0.45
    walk = scipy.sparse.diags_array([1 - up, up], offsets=[-1, 1], shape=(size, size)).tolil()
    walk[0, 0], walk[-1, -1] = 1 - up, up
    chain, odds = jg.markov_chain(walk.tocsr()), Fraction(1 - up) / Fraction(up)
    chance = jg.hitting(chain, None, size - 1, avoid=0).probability[1]
    assert_allclose(chance, float((odds - 1) / (odds ** (size - 1) - 1)), rtol=1e-9)
    steps = sum((odds ** (k + 1) - 1) / (odds - 1) for k in range(size - 1)) / Fraction(up)
    assert_allclose(jg.hitting(chain, None, size - 1).time[0], float(steps), rtol=1e-9)


def test_hitting_in_real_time_and_past_the_end_of_an_episode():
    def time(rate):
        rates = jax.numpy.array([[0, rate, 0], [1, 0, 4], [0, 0, 0]])
        return jg.hitting(jg.from_rates(rates), None, 2).time[0]

    assert_allclose(jax.jit(jax.value_and_grad(time))(2.0), [1.25 / 2 + 0.25, -1.25 / 4])
    line = jg.MDP(np.eye(3)[[1, 2, 2], None], 0, 1, ends=[0.25, 1, 0])
    assert_allclose(jg.hitting(line, None, 2), [[0.75, 1, 1], [np.inf, 1, 0]])
    assert jg.classes(line).closed.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("target", "avoid", "cause"),
    [("top", None, "no state"), ([0, 1, 0], None, "give booleans"), ([0, 2], "high", "in both")],
)
def test_a_bad_set_of_states(target, avoid, cause):
    with pytest.raises(ValueError, match=cause):
        jg.hitting(jg.examples.cliff(), "stay", target, avoid=avoid)


def test_classes_against_powers_of_the_matrix():
    chains = sparse_chains(60)
    chains[::2] = np.eye(5)[chains[::2].argmax(-1)]
    found = jg.classes(jg.markov_chain(chains))
    for moves, label, closed, period in zip(chains, *map(np.asarray, found), strict=True):
        paths = reach(moves)
        assert ((label[:, None] == label) == (paths & paths.T)).all()
        assert (closed == (paths <= paths.T).all(1)).all()
        assert list(dict.fromkeys(label)) == list(range(label.max() + 1))
        powers = list(itertools.accumulate([moves] * 15, np.matmul))
        returns = ([n for n, x in enumerate(powers, 1) if x[s, s]] for s in range(5))
        assert period.tolist() == [math.gcd(*x) for x in returns]
    assert found.period.max() > 2


def test_stationary_points_to_classes():
    with pytest.warns(UserWarning, match=r"2 closed classes.*classes\(mdp"):
        assert np.isnan(jg.stationary(jg.markov_chain(np.eye(2)))).all()


def by_scipy(rates, paid, alpha, time):
    size = len(rates)
    whole = np.zeros((size + 1, size + 1))
    whole[:-1] = np.c_[rates - np.diag(rates.sum(1) + alpha), paid]
    return scipy.linalg.expm(whole * time)[:-1, -1]


@pytest.mark.parametrize("size", [4, 150])
@pytest.mark.parametrize("alpha", [0, 0.3, -0.05])
def test_the_reward_up_to_a_time(size, alpha):
    rng = np.random.default_rng(0)
    rates, paid = np.roll(np.diag(rng.uniform(1, 3, size)), 1, 1), rng.normal(size=size)
    mdp = jg.from_rates(rates if size == 4 else scipy.sparse.csr_array(rates), paid, alpha)
    expected = [by_scipy(rates, paid, alpha, t) for t in (7, 0, 0.5)]
    assert_allclose(jg.evaluate_finite(mdp, None, times=[7, 0, 0.5]), expected, atol=1e-11)


def test_the_reward_of_an_absorbed_process_and_its_derivative():
    def total(rate):
        machine = jg.from_rates(jax.numpy.array([[0, rate], [0, 0]]), [1, 0])
        return jg.evaluate_finite(machine, None, times=[0.5])[0, 0]

    value, slope = jax.jit(jax.value_and_grad(total))(2.0)
    assert_allclose([value, slope], [0.3160602794, (0.5 * math.exp(-1) - 0.3160602794) / 2])


def test_a_mixed_policy_tends_to_its_utility():
    rng = np.random.default_rng(1)
    mdp = jg.from_rates(rng.exponential(size=(3, 2, 3)), rng.normal(size=(3, 2)), 0.5)
    policy = rng.dirichlet([1, 1], 3)
    utility = jg.evaluate(mdp, policy)
    assert_allclose(jg.evaluate_finite(mdp, policy, times=[200])[0], utility)


def test_a_large_stiff_process():
    """Pairs of states swap at 1e9, so the pairs form a slow chain with half the slow rates."""
    rates = np.resize([1e9, 1e-2], 601)
    generator = scipy.sparse.diags_array([rates, rates], offsets=[1, -1]).tocsr()
    slow = 0.005 * (np.eye(301, k=1) + np.eye(301, k=-1))
    expected = scipy.linalg.expm(1e4 * (slow - np.diag(slow.sum(1))))[0]
    mdp = jg.from_rates(generator, np.arange(602) < 2)
    found = jg.distribution(mdp, None, 0, times=[1e4])[0]
    assert_allclose(found.reshape(-1, 2).sum(1), expected, atol=1e-9)
    total = jg.evaluate_finite(mdp, None, times=[1e4])[0, 0]
    assert_allclose(total, by_scipy(slow, np.eye(301)[0], 0, 1e4)[0], rtol=1e-8)


def test_results_as_frames():
    cliff = jg.examples.slippery_cliff()
    frame = jg.to_frame(cliff, jg.hitting(cliff, "stay", "middle"))
    assert frame.iloc[2].to_dict() == {"state": "high", "probability": 1, "time": 2}
    frame = jg.to_frame(cliff, jg.distribution(cliff, "stay", "high", 3))
    assert frame.iloc[-1].to_dict() == {"step": 3, "state": "high", "value": 0.125}
    assert list(jg.to_frame(cliff, jg.solve(cliff).q)) == ["state", "action", "value"]
    with pytest.raises(ValueError, match="neither by state"):
        jg.to_frame(cliff, np.zeros(4))
