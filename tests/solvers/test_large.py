"""Sparse and matrix-free models, against the dense solvers, NumPy and published answers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests import oracle


def as_sparse(transition):
    index = np.argsort(-transition, -1)[..., :2]
    return jg.Successors(index, np.take_along_axis(transition, index, -1))


def expect(u, rows):
    return rows @ u


def as_operator(transition):
    return jg.Operator(expect, *transition.shape[:2], (transition,))


@functools.cache
def degenerate(form):
    transition, *rest = oracle.degenerate(0, 300)
    if form == "operator":
        return jax.vmap(lambda t, *rest: jg.MDP(as_operator(t), *rest))(transition, *rest)
    return jg.MDP(as_sparse(transition) if form == "sparse" else transition, *rest)


each_form = pytest.mark.parametrize("form", ["sparse", "operator"])


@pytest.mark.exhaustive
@each_form
def test_solve_on_degenerate_models(form):
    found, dense = (jax.device_get(jg.solve(degenerate(f))) for f in (form, "dense"))
    assert_array_equal(degenerate(form).terminal, degenerate("dense").terminal)
    assert_array_equal(found.status, dense.status)
    assert_allclose(found.q, dense.q, atol=1e-11)
    ok = found.status == jg.Status.OK
    assert (abs(found.utility - dense.utility).max(1)[ok] <= found.error_bound[ok]).all()
    assert found.error_bound[np.array(jg.certify(degenerate("dense")).admissible)].max() < 1e-9


@each_form
def test_evaluate_on_degenerate_models(form):
    available = np.array(degenerate(form).available)
    policy = available / available.sum(-1, keepdims=True)
    expected = np.array(jg.evaluate(degenerate("dense"), policy))
    found = jg.evaluate(degenerate(form), policy)
    if form == "operator":  # With no rows to follow, a failure may spoil every state.
        expected[np.isnan(expected).any(1) & np.isnan(found).all(1)] = np.nan
    assert_allclose(found, expected, atol=1e-11)


@pytest.mark.exhaustive
def test_certify_and_radius_on_degenerate_models():
    sparse, dense = degenerate("sparse"), degenerate("dense")
    assert_array_equal(jg.certify(sparse).admissible, jg.certify(dense).admissible)
    radius = np.array(jg.spectral_radius(sparse))
    found = ~np.isnan(radius)
    assert found.mean() > 0.9
    assert_allclose(radius[found], jg.spectral_radius(dense)[found], rtol=1e-12)


@pytest.mark.exhaustive
@each_form
def test_derivatives_and_soft_control_with_tomorrows_discount(form):
    base = jg.random_mdp(jax.random.key(0), 5, 2, family="sparse")
    rows, tomorrow = np.array(base.transition), np.linspace(0.5, 1.05, 5)[None, None]

    def derivatives(transition):
        def loss(x):
            mdp = jg.MDP(transition, x * base.reward, x * tomorrow)
            return jg.solve_soft(jg.optimizing_mdp(mdp, 0.5)).utility.sum()

        return jax.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (1.0,)))(0.9)

    assert_allclose(
        derivatives(as_sparse(rows) if form == "sparse" else as_operator(rows)),
        derivatives(rows),
        rtol=1e-9,
    )


def test_the_gradient_reaches_what_an_operator_closes_over():
    def utility(stay):
        lazy = jg.Operator(lambda u: (stay * u + (1 - stay) * u[::-1])[:, None], 2, 1)
        return jg.evaluate(jg.MDP(lazy, [1, -1], 0.9))[0]

    assert_allclose(jax.grad(utility)(0.75), 1.8 / (1 - 0.9 * 0.5) ** 2)


def ring(reward, discount):
    size = len(reward)
    return jg.MDP(
        jg.Successors(np.roll(np.arange(size), -1)[:, None, None], np.ones((size, 1, 1))),
        reward,
        discount,
    )


def test_a_ring_of_100000_states_stays_sparse():
    mdp = ring(np.ones(100_000), 0.9)
    assert_allclose(jg.evaluate(mdp), 10)
    with pytest.raises(ValueError, match=r"100,000 × 100,000.*GiB"):
        jg.successor(mdp)


def test_a_slowly_mixing_ring_converges_and_a_growing_one_diverges():
    reward = np.random.default_rng(0).normal(size=2000)
    found = jg.solve(ring(reward, 0.999))
    expected = np.fft.ifft(
        np.fft.fft(reward) / (1 - 0.999 * np.exp(2j * np.pi * np.fft.fftfreq(2000)))
    ).real
    assert abs(found.utility - expected).max() <= found.error_bound < 1e-7
    for discount in (1.0, np.resize([2, 0.5], 2000), np.resize([2, 0.6], 2000)):
        assert jg.solve(ring(reward, discount)).status == jg.Status.DIVERGENT
    doubling = np.where(np.arange(2000) < 70, 2.0, 0)
    assert_allclose(jg.solve(ring(np.eye(2000)[70], doubling)).utility[0], 2.0**70)


@pytest.mark.slow
def test_inventory():
    mdp = jg.examples.inventory()
    found = jg.solve(mdp)
    assert_allclose(
        found.utility[np.array([0, -1])], [6.5764730879, 52.1770521689], atol=1e-9, rtol=0
    )
    assert found.error_bound < 1e-8
    assert_allclose(jg.spectral_radius(mdp), 0.9792122518, atol=1e-10, rtol=0)
    with pytest.raises(ValueError, match="an Operator has none"):
        jg.successor(mdp, found.policy)


def test_bad_sparse_rows():
    with pytest.raises(
        ValueError, match=r"index\[state=1, action=0, successor=1\] is 2, but the states are 0 to 1"
    ):
        jg.MDP(jg.Successors([[[0, -1]], [[0, 2]]], [[[1, 0]], [[0.5, 0.5]]]), 0, 0.9)
    with pytest.raises(ValueError, match=r"transition\[state=0, action=0\] sums to 0.9"):
        jg.MDP(jg.Operator(lambda u: 0.9 * u[:, None], 2, 1), 0, 0.9)


def test_finite_horizons():
    mdp = jg.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 0], [0, 0]], [[2, 1], [1, 1]])
    found = jg.solve_finite(mdp, 3, final=[0, 5])
    assert_array_equal(found.utility, [[23, 5], [11, 5], [5, 5]])
    assert_array_equal(found.policy[:, 0], [0, 0, 1])
    assert 0 < found.error_bound < 1e-12
    assert jg.solve_finite(mdp, 3, final=[jnp.nan, 0]).status == jg.Status.INVALID


def test_a_shortcut_for_one_policy_must_agree():
    def stay(u):
        return jnp.stack([u, u], 1)

    with pytest.raises(ValueError, match="expect_policy differs from expect at state=0"):
        jg.MDP(jg.Operator(stay, 3, 2, expect_policy=lambda u, _: u[::-1]), 0, 0.9)


@pytest.mark.parametrize("gamma", [0.999, 1 - 1e-7])
def test_an_operator_that_comes_to_rest_where_nothing_is_paid(gamma):
    below = np.maximum(np.arange(200) - 1, 0)
    line = jg.Operator(lambda u: u[below][:, None], n_states=200, n_actions=1)
    found = jg.solve(jg.MDP(line, -1.0 * (np.arange(200) > 0), gamma))
    assert found.status == jg.Status.OK
    np.testing.assert_allclose(found.utility, -np.r_[0, np.cumsum(gamma ** np.arange(199))], 1e-9)
