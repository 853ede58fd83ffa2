import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests import forms

POLICIES = [[0, 0], [0, 1], [1, 0], [1, 1]]
STAY, DOWN = [0, 0, 0], [0, 1, 1]
CLIFF = {"policies": [STAY, DOWN, DOWN], "prefix": [[STAY], [DOWN], [STAY]]}
VALUES = np.array([[100, 0, 50], [np.nan, 80, 70], [np.nan, 70, 60]])


def alternating(gamma=0.9, form="dense", dtype=float):
    index = np.array([[[1], [1]], [[0], [0]]])
    return jg.MDP(forms.FORMS[form](index, np.ones(index.shape, dtype)), 0, gamma)


def in_order(order):
    rows = [[policy, 0] for policy in order]
    return jg.Preferences(POLICIES, rows[:-1], rows[1:])


def occupancies(mdp, policies, prefix):
    """`[P,S,S·A]`, from the utilities of each reward that pays for one action alone."""
    rewards = np.eye(mdp.reward.size).reshape(-1, *mdp.reward.shape)
    pairs = list(zip(policies, prefix or [None] * len(policies), strict=True))
    each = [[jg.evaluate(mdp.replace(reward=r), p, prefix=x) for p, x in pairs] for r in rewards]
    return np.moveaxis(each, 0, -1)


@pytest.mark.parametrize(
    ("gamma", "form", "dtype"),
    [(0.9, form, float) for form in forms.FORMS]
    + [(1e-6, "dense", float), (0.9999, "dense", float), (0.9, "dense", np.float32)],
)
def test_a_reward_gives_8_of_the_24_orders(gamma, form, dtype):
    mdp, possible = alternating(gamma, form, dtype), 0
    visits = occupancies(alternating(gamma), POLICIES, None)[:, 0]
    for order in itertools.permutations(range(4)):
        found, gaps = jg.represent(mdp, in_order(order)), -np.diff(visits[list(order)], axis=0)
        if found.status == jg.Status.OK:
            possible += 1
            assert_allclose((gaps @ np.ravel(found.mdp.reward)).min(), found.margin, rtol=1e-3)
            assert found.margin > 0
        else:
            assert found.status == jg.Status.INFEASIBLE
            assert_allclose(np.asarray(found.witness) @ gaps, 0, atol=1e-6 * abs(gaps).max())
            assert_allclose(found.witness.sum(), 1, rtol=1e-6)
    assert possible == 8


@pytest.mark.parametrize("gamma", [0, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("unit", [1e-150, 1, 1e150])
def test_no_constant_discount_gives_the_cliffs_utilities(gamma, unit):
    cliff, seen = jg.examples.cliff(), jg.Utilities(values=unit * VALUES, **CLIFF)
    assert_allclose(jg.represent(cliff, seen).mdp.reward, unit * cliff.reward, atol=1e-9 * unit)
    found = jg.represent(mdp := cliff.replace(discount=gamma), seen)
    assert found.status == jg.Status.INFEASIBLE
    assert_allclose(np.tensordot(found.witness, occupancies(mdp, **CLIFF)), 0, atol=1e-11)
    assert np.nansum(found.witness * VALUES) > 0.01
    assert "policy 2 from state" in str(found)


@pytest.mark.parametrize("gamma", [0, 0.5, 0.9, 0.99])
def test_their_order_alone_needs_only_some_patience(gamma):
    seen = np.argwhere(~np.isnan(VALUES)).tolist()
    pairs = [(x, y) for x in seen for y in seen if VALUES[*x] > VALUES[*y]]
    order = jg.Preferences(CLIFF["policies"], *zip(*pairs, strict=True), prefix=CLIFF["prefix"])
    found = jg.represent(jg.examples.cliff().replace(discount=gamma), order)
    assert found.status == (jg.Status.OK if gamma else jg.Status.INFEASIBLE)


@pytest.mark.parametrize("seed", range(12))
def test_what_a_reward_made_is_represented(seed):
    rng, family = np.random.default_rng(seed), ("dense", "sparse", "deterministic")[seed % 3]
    mdp = jg.random_mdp(jax.random.key(0), 6, 3, batch=12, family=family)[seed]
    policies = rng.integers(3, size=(10, 6))
    mdp = mdp.replace(reward=mdp.reward * (rng.random((6, 3)) < 0.6))
    values = np.array([jg.evaluate(mdp, policy) for policy in policies])
    found = jg.represent(mdp, jg.Utilities(policies, values))
    assert_allclose([jg.evaluate(found.mdp, p) for p in policies], values, atol=1e-10)
    values[0, 0] += 1e-6
    noisy = jg.Utilities([*policies, policies[0]], [*values, jg.evaluate(mdp, policies[0])])
    assert jg.represent(mdp, noisy).status == jg.Status.INFEASIBLE


def test_a_difference_far_in_the_future_is_seen():
    prefix = np.zeros((2, 80, 1), int)
    late = jg.Preferences([[0], [1]], [[1, 0]], [[0, 0]], prefix=prefix)
    assert_allclose(jg.represent(jg.MDP(np.ones((1, 2, 1)), 0, 0.5), late).margin, 4 * 0.5**80)


def test_rounding_that_cannot_tell_says_so():
    found = jg.represent(alternating(1 - 1e-13), in_order([1, 2, 0, 3]))
    assert found.status == jg.Status.NOT_CONVERGED


def test_a_batch_under_jit_and_the_derivative_of_the_margin():
    def margin(gamma):
        loop = jg.MDP(np.ones((1, 2, 1)), 0, gamma)
        return jg.represent(loop, jg.Preferences([[0], [1]], [[1, 0]], [[0, 0]])).margin

    assert_allclose(jax.jit(jax.grad(margin))(0.5), 2 / (1 - 0.5) ** 2)
    batch = jg.MDP(alternating().transition[None], 0, np.array([0.9, 0.0, 1.1]))
    for found in (f(batch, in_order([3, 2, 1, 0])) for f in (jg.represent, jax.jit(jg.represent))):
        assert found.status.tolist() == [jg.Status.OK, jg.Status.INFEASIBLE, jg.Status.INVALID]


@pytest.mark.parametrize(
    ("mdp", "evidence", "message"),
    [
        (alternating(1.1), in_order([0, 1]), "Policy 0 has no utility from the state '0'"),
        (alternating(), jg.Preferences(POLICIES, [[0, 0], [7, 0]], [[1, 0]] * 2), "row 1"),
        (alternating(), jg.Choices([0], [0]), "Segments or Utilities, not Choices"),
    ],
)
def test_bad_input(mdp, evidence, message):
    with pytest.raises(ValueError, match=message):
        jg.represent(mdp, evidence)


def test_indifference_segments_and_starts():
    loop = jg.MDP(np.ones((1, 3, 1)), 0, 0.5)
    order = jg.Preferences([[0], [1], [2]], [[0, 0], [1, 0]], [[1, 0], [2, 0]])
    found = jg.represent(loop, order, indifferent=[True, False])
    assert_allclose(found.mdp.reward, [[1, 1, -1]])
    clash = jg.Preferences([[0], [1]], [[0, 0], [1, 0]], [[1, 0], [0, 0]])
    assert jg.represent(loop, clash, indifferent=[True, False]).status == jg.Status.INFEASIBLE

    # With a discount below 1, the better action is better sooner.
    one, late, early = [[0, 0], [-1, -1]], [[0, 1], [0, 0]], [[0, 0], [0, 1]]
    patient = jg.Segments([one, late], [[[0, 1], [-1, -1]], early])
    assert jg.represent(loop, patient).status == jg.Status.INFEASIBLE
    assert_allclose(jg.represent(loop.replace(discount=2), patient).margin, 2)

    # A lottery cannot be better than both of its outcomes.
    apart, starts = jg.markov_chain(np.eye(2), 0, 0.5), [[1, 0], [0, 1], [0.5, 0.5]]
    mixed = jg.Preferences([[0, 0]], [[0, 2], [0, 2]], [[0, 0], [0, 1]], starts=starts)
    assert_allclose(jg.represent(apart, mixed).witness, [0.5, 0.5])
    between = jg.Preferences([[0, 0]], [[0, 0], [0, 2]], [[0, 2], [0, 1]], starts=starts)
    assert_allclose(between.loss(jg.represent(apart, between).mdp), 2 * np.log1p(np.exp(-2)))


def test_orders_with_tiny_probabilities_are_decided():
    rng, policies = np.random.default_rng(0), np.array(list(itertools.product([0, 1], repeat=3)))
    for _ in range(60):
        mdp, order = jg.MDP(rng.dirichlet(np.full(3, 0.1), (3, 2)), 0, 0.9), rng.permutation(8)
        rows = np.c_[order, 0 * order]
        found = jg.represent(mdp, jg.Preferences(policies, rows[:5], rows[1:6]))
        assert found.status in (jg.Status.OK, jg.Status.INFEASIBLE)
        if found.status == jg.Status.OK:
            assert (np.diff(jg.evaluate(found.mdp, policies[order[:6]])[:, 0]) < 0).all()


def test_whole_utilities_of_a_large_model():
    world = jg.examples.gridworld(["." * 40] * 40, slip=0.2)
    world = world.replace(reward=np.random.default_rng(0).normal(size=(1600, 4)))
    policies = np.random.default_rng(1).integers(4, size=(3, 1600))
    values = np.array(jg.evaluate(world, policies))
    found = jg.represent(world, jg.Utilities(policies, values))
    assert_allclose(jg.evaluate(found.mdp, policies), values, atol=1e-10)
    values[0] += 1
    found = jg.represent(world, jg.Utilities(policies, values))
    assert found.status == jg.Status.INFEASIBLE
    assert abs((found.witness * jg.evaluate(world, policies)).sum()) < 1e-12
    assert (found.witness * values).sum() > 1e-3
