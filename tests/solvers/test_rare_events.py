"""Where every Γ is at most 1, sums keep their digits however long the horizon is."""

from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests import forms, oracle

RARE = np.array([0.5, 1e-6, 1e-12, 1e-15, 1e-40] * 4)


def rare_exits(chances=RARE):
    rows = [[[0.5, 0.5, 0], [1 - e, 0, e], [0, 0, 1]] for e in chances]
    return jg.markov_chain(np.array(rows), [[1, 1, 0]])


def sums(mdp):
    occupancy = jg.occupancy(mdp, None, 0)[..., 0]
    return jg.evaluate(mdp)[..., 0], jg.successor(mdp)[..., 0, :], occupancy


@pytest.mark.parametrize(
    "call",
    [lambda x: map(np.stack, zip(*map(sums, x), strict=True)), sums, jax.jit(sums)],
    ids=["alone", "batch", "jit"],
)
def test_a_rare_exit(call):
    utility, visits, occupancy = call(rare_exits())
    expected = np.stack([2 / RARE, 1 / RARE, RARE**0], 1)
    assert_allclose(utility, 3 / RARE, rtol=1e-13)
    assert_allclose([visits, occupancy], [expected] * 2, rtol=1e-13)


def test_the_gradient_keeps_its_digits_too():
    chain = rare_exits([1e-15])[0]
    gradient = jax.grad(lambda x: jg.evaluate(chain.replace(reward=x * np.array([1, 1, 0])))[0])
    assert_allclose(gradient(1.0), 3e15, rtol=1e-13)


def walk(size, up):
    """The model's arrays, and the expected steps from the bottom to the top."""
    index = np.clip(np.arange(size)[:, None, None] + [-1, 1], 0, size - 1)
    index[-1] = size - 1
    up, down, step, total = Fraction(up), Fraction(1 - up), 0, 0
    for _ in range(size - 1):
        total += (step := (up + down + down * step) / up)
    return index, np.broadcast_to([float(down), float(up)], index.shape), float(total)


@pytest.mark.parametrize("form", forms.FORMS)
@pytest.mark.parametrize(
    ("size", "up"),
    [(20, 0.1), (70, 0.25), pytest.param(200, 0.47, marks=pytest.mark.exhaustive), (200, 0.25)],
)
def test_a_walk_against_the_drift(form, size, up):
    *arrays, steps = walk(size, up)
    assert size > 20 or steps == pytest.approx(1.899635227977644e18, rel=1e-14)
    mdp = jg.MDP(forms.FORMS[form](*arrays), np.arange(size) < size - 1, 1)
    assert_allclose(jg.evaluate(mdp)[0], steps, rtol=1e-11)
    assert_allclose(jg.occupancy(mdp, None, 0)[:-1].sum(), steps, rtol=1e-11)
    features = np.ones((size, 1, 1))
    assert_allclose(jg.successor(mdp, features=features)[0, 0], steps + 1, rtol=1e-11)
    if form != "operator":
        assert_allclose(jg.successor(mdp)[0, :-1].sum(), steps, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "size"), [("dense", 70), ("operator", 70), ("successors", 200)])
def test_a_walk_against_the_drift_under_jit(form, size):
    *arrays, steps = walk(size, 0.25)
    mdp = jg.MDP(forms.FORMS[form](*arrays), np.arange(size) < size - 1, 1)
    assert_allclose(jax.jit(jg.evaluate)(mdp)[0], steps, rtol=1e-11)


@pytest.mark.exhaustive
def test_a_wide_graph_with_a_discount_near_1():
    rng, size = np.random.default_rng(0), 3000
    index = rng.integers(size, size=(size, 1, 4))
    mdp = jg.MDP(jg.Successors(index, rng.dirichlet(np.ones(4), (size, 1))), 1, 1 - 2**-38)
    assert_allclose(jg.evaluate(mdp), 2**38, rtol=1e-11)
    assert_allclose(jg.occupancy(mdp, None, 0).sum(), 2**38, rtol=1e-11)


def test_a_large_operator_gives_nan_in_place_of_few_digits():
    mixing = jg.Operator(lambda u: (0 * u + u.mean())[:, None], 3000, 1)
    assert_allclose(jg.evaluate(jg.MDP(mixing, 1, 1 - 2**-20)), 2**20, rtol=1e-8)
    assert np.isnan(jg.evaluate(jg.MDP(mixing, 1, 1 - 2**-38))).all()


@pytest.mark.parametrize("size", [4, 300])
def test_a_class_that_never_ends_is_nan_beside_a_rare_exit(size):
    rows = scipy.sparse.eye_array(size).tolil()
    rows[0, 0], rows[0, 1], rows[1, 1], rows[1, 0], rows[1, 2] = 0, 1, 0, 1, 1e-20
    found = jg.evaluate(jg.markov_chain(rows.tocsr(), np.arange(size) != 2))
    assert_allclose(found[:4], [2e20, 2e20, 0, np.nan], rtol=1e-12)


def test_a_stochastic_policy_and_a_discount_by_next_state():
    rng = np.random.default_rng(0)
    transition, policy = rng.multinomial(8, [0.25] * 4, (4, 2)) / 8, np.full((4, 2), 0.5)
    discount, reward = 1 - rng.integers(3, size=(4, 2, 4)) * 2.0**-50, rng.random((4, 2))
    matrix = (oracle.exact(transition) * oracle.exact(discount)).sum(1) / 2
    expected = oracle.as_floats(oracle.utility(matrix, oracle.exact(reward).sum(1) / 2))
    assert_allclose(jg.evaluate(jg.MDP(transition, reward, discount), policy), expected, rtol=1e-13)


def test_stiff_rates_keep_their_digits_through_every_file():
    stiff = jg.from_rates([[0, 3e12], [3e12, 0]], [1, 0], 0.03)
    models = [stiff, stiff.replace(states=["a", "b"]), jg.induced_chain(stiff, None)]
    for name in "stiff.npz", "stiff.csv", "stiff.xlsx":
        jg.save(name, stiff)
        models.append(jg.load(name))
    for model in models:
        assert_allclose(jg.evaluate(model), 50 / 3, rtol=1e-12)
    assert_allclose(jax.jit(jg.evaluate)(stiff), 50 / 3, rtol=1e-12)
    assert_allclose(jg.solve_total(stiff).utility, 50 / 3, rtol=1e-12)
    assert_allclose(jg.evaluate(stiff.replace(reward=1, discount=0.5)), 2)


@pytest.mark.parametrize("size", [4, 30])
def test_tiny_numbers_survive_lapack_in_float32(size):
    transition = np.eye(size, dtype=np.float32)
    transition[0, -1] = 1e-30
    reward = (np.arange(size) == size - 1).astype(np.float32)

    def first(reward):
        return jg.evaluate(jg.markov_chain(transition, reward, np.float32(0.5)))[0]

    assert_allclose(jax.jit(first)(reward), 2e-30, rtol=1e-6)
    assert_allclose(jax.jit(jax.grad(first))(reward)[-1], 2e-30, rtol=1e-6)
