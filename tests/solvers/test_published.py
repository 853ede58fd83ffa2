"""Published models, written as their users would write them."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxgamma as jg


def sick_sicker(progression):
    death, (onset, cure, worsen) = (
        1 - np.exp(-0.002 * np.array([1, 3, 10])),
        1 - np.exp(-np.array([0.15, 0.5, progression])),
    )
    alive = np.array([[1 - onset, onset, 0], [cure, 1 - cure - worsen, worsen], [0, 0, 1]])
    rows = np.vstack([np.column_stack([alive * (1 - death[:, None]), death]), [0, 0, 0, 1]])
    return jg.markov_chain(rows, states=["H", "S1", "S2", "D"])


@pytest.mark.parametrize(
    ("a", "b", "cost", "qalys"),
    [
        (0, 0, 152281.754738, 21.0318903681),
        (1, 0, 285889.452912, 21.8259368701),
        (0, 1, 260222.079374, 22.5049038291),
        (1, 1, 380377.893552, 23.4638309628),
    ],
)
def test_sick_sicker(a, b, cost, qalys):
    simpson = np.r_[1, np.tile([4, 2], 36)[:-1], 1, 0, 0, 0] / 3 + np.r_[[0] * 72, 3, 9, 9, 3] / 8
    trace = jg.distribution(sick_sicker(0.105 * 0.6**b), None, "H", 75)
    years = (simpson / 1.03 ** np.arange(76)) @ trace
    costs = np.array([2000, 4000, 15000, 0]) + (12000 * a + 13000 * b) * np.array([0, 1, 1, 0])
    assert_allclose(
        [years @ costs, years @ np.array([1, 0.75 + 0.2 * a, 0.5, 0])], [cost, qalys], rtol=1e-10
    )


@pytest.mark.parametrize(
    ("cycles", "cost", "years"), [(0, 44663.4535637, 7.9912066), (2, 50601.6513312, 8.9373889)]
)
def test_hiv_therapy(cycles, cost, years):
    counts = np.array([[1251, 350, 116, 17], [0, 731, 512, 15], [0, 0, 1312, 437], [0, 0, 0, 1]])
    mono, alive = counts / counts.sum(1, keepdims=True), np.array([1, 1, 1, 0])

    def model(t):
        rows = jnp.where(t < cycles, 0.509 * mono + 0.491 * np.eye(4), mono)
        paid = alive * (np.array([2756, 3052, 9007, 0]) + 2278 + 2086.5 * (t < cycles))
        return jg.markov_chain(rows, rows @ paid / 1.06, 1 / 1.06)

    assert_allclose(jg.evaluate_finite(model, None, 20)[0, 0], cost, rtol=1e-10)
    assert_allclose(jg.distribution(model, None, 0, 20)[1:].sum(0) @ alive, years, rtol=1e-8)


ASSETS = np.linspace(1e-10, 20, 200)


def mean_assets(r, w):
    cash = (w * np.array([0.1, 1]) + (1 + r) * ASSETS[:, None]).reshape(-1, 1) - ASSETS
    index = np.broadcast_to(2 * np.arange(200)[:, None] + np.arange(2), (400, 200, 2))
    chance = np.broadcast_to(np.tile([[0.9, 0.1], [0.1, 0.9]], (200, 1))[:, None], index.shape)
    household = jg.MDP(jg.Successors(index, chance), np.log(cash.clip(1e-300)), 0.96, cash > 0)
    return np.asarray(jg.stationary(household, jg.solve(household).policy)) @ ASSETS.repeat(2)


def test_aiyagari():
    def demand(r):
        return (0.33 / (r + 0.05)) ** (1 / 0.67)

    assert_allclose(mean_assets(0.03, 0.956), 5.46045787, rtol=1e-8)
    r = brentq(
        lambda r: mean_assets(r, 0.67 * demand(r) ** 0.33) - demand(r), 0.02, 0.04, xtol=1e-6
    )
    assert (round(r, 4), round(demand(r), 2)) == (0.0313, 8.09)


def test_howards_taxicab():
    rows = [[8, 4, 4], [1, 12, 3], [4, 2, 10], [8, 0, 8], [1, 14, 1], [0, 0, 0]]
    rows += [[4, 4, 8], [2, 12, 2], [12, 1, 3]]
    fares = [[8, 2.75, 4.25], [16, 15, -np.inf], [7, 4, 4.5]]
    found = jg.solve_average(jg.MDP(np.reshape(rows, (3, 3, 3)) / 16, fares, 1))
    assert found.policy.tolist() == [1, 1, 1]
    assert (
        abs(Fraction(float(found.gain[0])) - Fraction(1588, 119))
        <= float(found.error_bound)
        < 1e-12
    )


def naor():
    rates, n = np.zeros((31, 2, 31)), np.arange(31)
    rates[n[:-1], 1, n[1:]], rates[n[1:], :, n[:-1]] = 1, 0.95
    return rates, 15 * np.outer(n < 30, [0, 1]), np.outer(n, [1, 1])


def test_naors_queue():
    rates, fees, length = naor()
    queue, duration = jg.from_rates(rates, fees - length, 0), jg.from_rates(rates, 1, 0).reward
    found = jg.solve_average(queue, duration=duration)
    assert_allclose(found.gain, 9.582159715209677, rtol=1e-13)
    assert found.policy[:6].tolist() == [1, 1, 1, 1, 0, 0]


def test_naors_queue_under_a_limit():
    rates, fees, length = naor()
    queue, costs = jg.from_rates(rates, fees, 0.05), np.broadcast_to(length, fees.shape)
    found = jg.solve_constrained(queue, 0, [costs], [30])
    assert_allclose(
        [found.utility, *found.prices, *found.costs], [230.954546037, 2.00181867, 30], rtol=3e-9
    )
    assert np.flatnonzero(found.policy.max(1) < 1).tolist() == [3]
