"""Total reward, against enumeration in fractions, closed forms and published values."""

import csv
import os
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests import oracle
from tests.forms import FORMS, ragged


def model(text):
    """From "state action next probability reward" for each step. Other states are terminal."""
    rows = [",".join(line.split()) for line in text.split(";")]
    Path("m.csv").write_text("\n".join(["state,action,next_state,probability,reward", *rows]))
    return jg.load("m.csv", discount=1)


def earned(matrix, reward):
    """One policy's total reward, from the sign of the mean reward in each closed class."""
    n = len(reward)
    reach = np.linalg.matrix_power((matrix > 0) + np.eye(n), n) > 0
    closed = np.array([(reach[:, s] >= reach[s]).all() for s in range(n)])
    closed &= ~(reach & (matrix.sum(1) < 1)).any(1)
    drift = np.zeros(n)
    for s in np.flatnonzero(closed & (reach & (reward != 0)).any(1)):
        inner, paid = matrix[np.ix_(reach[s], reach[s])].copy(), reward[reach[s]]
        inner[:, 0] = Fraction(0)
        cycle = (oracle.inverse(inner) @ paid)[0]
        drift[s] = np.nan if cycle == 0 else np.sign(float(cycle)) * np.inf
    passing = np.where(closed[:, None], Fraction(0), matrix)
    finite = oracle.inverse(passing) @ np.where(closed, Fraction(0), reward)
    with np.errstate(invalid="ignore"):
        return finite.astype(float) + np.where(reach, drift, 0).sum(1)


@pytest.mark.parametrize("rewards", [(0, 0, 0, 1), (0, 0, -1), (-2, -1, 0, 0, 1)], ids=str)
def test_against_every_policy_in_fractions(rewards):
    transition, reward, discount, available = oracle.degenerate(len(rewards), 60)
    rng = np.random.default_rng(0)
    reward = rng.choice(rewards, reward.shape)
    discount = np.where(rng.random(reward.shape) < 0.75, 1, discount.clip(0, 1))
    models = jg.MDP(transition, reward, discount, available)
    for mdp, *fields in zip(models, *jax.device_get(jg.solve_total(models)), strict=True):
        found, exact = jg.Solution(*fields), oracle.Exact(mdp)

        def under(policy, exact=exact):
            return earned(exact.matrix(policy), exact.reward[exact.states, list(policy)])

        every = np.array([under(policy) for policy in exact.policies()])
        best, known = np.fmax.reduce(every), ~np.isnan(found.utility)
        assert (known | np.isnan(every).any(0)).all()
        assert (found.status == jg.Status.OK) == known.all()
        known &= ~np.isnan(best)
        assert_allclose(
            found.utility[known], best[known], rtol=0, atol=min(found.error_bound, 1e-12)
        )
        if not np.isnan(every).any():
            assert found.error_bound < 1e-11
            assert_allclose(under(found.policy), best, atol=1e-13)
            assert_allclose(found.q[exact.states, found.policy], best, atol=1e-13)


def test_a_free_loop_and_a_trap():
    waiting = jg.solve_total(model("s wait s 1 0; s leave end 1 -5"))
    assert (waiting.utility[0], waiting.policy[0]) == (0, 0)
    mdp = model("s risky goal .9 -1; s risky stuck .1 -1; s safe goal 1 -3; stuck safe stuck 1 -1")
    found = jg.solve_total(mdp)
    assert (found.status, found.policy[0]) == (jg.Status.OK, 1)
    assert_array_equal(found.utility, [-3, -np.inf, 0])
    assert_array_equal(found.q[0], [-np.inf, -3])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a go b 1 2; b go a 1 -1; b quit end 1 9", [np.inf, np.inf, 0]),
        ("a go b 1 1; b go a 1 -2; b quit end 1 9", [10, 9, 0]),
        ("a go b 1 1; b go a 1 -1; c go end 1 4", [np.nan, np.nan, 4, 0]),
        ("a go b 1 .1; b go c 1 .2; c go a 1 -.3", [np.nan] * 3),
        ("a go b 1 1; b go a 1 -1; b quit end 1 9", [10, 9, 0]),
        ("a go b 1 1; b go a 1 -1; b quit end 1 -9", [np.nan, np.nan, 0]),
        (
            "s go up .5 0; s go down .5 0; up go up 1 1; down go down 1 -1",
            [np.nan, np.inf, -np.inf],
        ),
    ],
)
def test_loops_that_pay(text, expected):
    found = jg.solve_total(model(text))
    assert_allclose(found.utility, expected)
    assert found.status == (jg.Status.DIVERGENT if np.isnan(expected).any() else jg.Status.OK)


def defeating(n, reward=0.0):
    """Haddad and Monmege's chain: from the middle, n heads in a row to either side.

    A second action in the middle takes 0.5 for sure. State 0 pays 1 and ends, and the last ends.
    """
    states = np.arange(2 * n + 1)
    index = np.stack([np.where(states < n, states - 1, states + 1), 0 * states + n], 1)
    index[n], probability = (n - 1, n + 1), np.full((len(states), 2, 2), 0.5)
    probability[n, 0] = 0.7, 0.3
    rewards = np.c_[np.full(len(states), reward), np.full(len(states), -np.inf)]
    rewards[n, 1], rewards[0, 0], rewards[-1, 0] = 0.5, 1, 0
    discount = np.c_[(states > 0) & (states < 2 * n), 0 * states]
    return jg.MDP(
        ragged(index.clip(0, 2 * n)[:, None].repeat(2, 1), probability), rewards, discount
    )


@pytest.mark.parametrize("n", [20, 45, 52, 300, 1500])
def test_a_gain_too_small_for_a_float_is_found(n):
    found = jg.solve_total(defeating(n))
    assert abs(found.utility[n] - 0.7) <= found.error_bound < 1e-10
    assert found.policy[n] == 0


def test_3e90_steps_and_too_many_for_a_float():
    found = jg.solve_total(defeating(300, reward=1.0))
    assert abs(found.utility[300] - 3 * 2.0**299) <= found.error_bound < 1e81
    assert jg.solve_total(defeating(1500, reward=1.0)).status == jg.Status.INVALID


def walk(size, chances):
    """A line that ends at both sides, and pays 1 for ending at the left."""
    index = (np.arange(size)[:, None, None] + np.array([[-1, 1]] * len(chances))).clip(0, size - 1)
    probability = np.broadcast_to([[p, 1 - p] for p in chances], index.shape)
    ends = np.isin(np.arange(size), (0, size - 1))
    return jg.MDP(ragged(index, probability), 1.0 * (np.arange(size) == 0), 1.0 - ends)


def test_a_fair_walk_of_two_billion_steps_keeps_its_digits():
    found = jg.solve_total(walk(100_001, [0.5]))
    assert_allclose(found.utility, np.arange(100_000, -1, -1) / 100_000, rtol=1e-13)
    assert found.error_bound < 1e-9


def test_a_sure_win_is_proved_although_a_tied_policy_takes_for_ever():
    mdp = walk(20_000, [0.1, 0.9])
    found = jg.solve_total(mdp.replace(discount=1.0 * (np.arange(20_000) > 0)))
    assert abs(found.utility - 1).max() <= found.error_bound < 1e-12


def test_a_rare_event():
    rows = [[1, 3e-20, 1e-20], [0, 1, 0], [0, 0, 1]]
    assert_allclose(jg.solve_total(jg.markov_chain(rows, [0, 1, 0], [1, 0, 0])).utility[0], 0.75)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_every_form_under_jit_vmap_and_two_derivatives(form):
    index = np.array([[[0, 0], [0, 1]], [[1, 1], [2, 2]], [[2, 2], [2, 2]]])
    template = jg.MDP(FORMS[form](index, np.full(index.shape, 0.5)), 0.0, 1.0)

    def first(discount):
        rewards = np.array([[0, 1], [0, -1], [-1, -1]])
        discounts = (
            np.array([[1, 0], [1, 1], [1, 1]]) + np.array([[0, 1], [0, 0], [0, 0]]) * discount
        )
        return jg.solve_total(template.replace(reward=rewards, discount=discounts)).utility[0]

    orders = jax.jit(jax.vmap(lambda x: (first(x), *jax.value_and_grad(jax.grad(first))(x))))
    assert_allclose(np.array(orders(np.array([1.0, 1.5]))).T, [[2, 2, 4], [np.nan] * 3])


def test_what_it_refuses():
    with pytest.raises(ValueError, match=r"state=high, action=stay\] is above 1"):
        jg.solve_total(jg.examples.slippery_cliff())
    assert jg.solve_total(jg.examples.cliff(), max_steps=0).status == jg.Status.NOT_CONVERGED


@pytest.mark.slow
@pytest.mark.skipif("JAXGAMMA_DATA" not in os.environ, reason="JAXGAMMA_DATA is not set")
def test_the_quantitative_verification_benchmark_set():
    folder = Path(os.environ["JAXGAMMA_DATA"]) / "qvbs"
    problems = list(csv.DictReader((folder / "index.csv").read_text().splitlines()))
    assert problems
    for problem in problems:
        mdp = jg.load(folder / problem["file"])
        found, published = jg.solve_total(mdp), float(problem["utility"])
        error = abs(found.utility[mdp.states.index(problem["start"])] - published)
        assert error <= min(1e-12 * abs(published), found.error_bound), problem["file"]
        assert found.error_bound < 1e-10 * abs(found.utility).max(), problem["file"]
