"""Seeded property tests against enumeration in fractions."""

import functools

import jax
import numpy as np
import pytest

import jaxgamma as jg
from tests import oracle

COUNT = 300
ARRAYS = oracle.degenerate(0, COUNT)
KERNELS = pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (4, np.float64),
        (4, np.float32),
        pytest.param(26, np.float64, marks=pytest.mark.slow),  # Wide tiles of larger models.
        (53, np.float64),  # LAPACK.
    ],
)


@functools.cache
def truths():
    models = [oracle.Exact(m) for m in jax.device_get(jg.MDP(*ARRAYS))]
    return models, [m.solve() for m in models]


def build(size, dtype):
    *floats, available = oracle.pad_states(ARRAYS, size)
    return jg.MDP(*(x.astype(dtype) for x in floats), available)


def test_the_models_cover_every_outcome():
    outcomes = [(status, admissible) for status, _, admissible in truths()[1]]
    for outcome in [("OK", True), ("OK", False), ("UNBOUNDED", False), ("DIVERGENT", False)]:
        assert outcomes.count(outcome) >= 10


@KERNELS
def test_solve(size, dtype):
    found = jax.device_get(jg.solve(build(size, dtype)))
    assert found.utility.dtype == dtype
    for i, (model, (status, best, admissible)) in enumerate(zip(*truths(), strict=True)):
        assert jg.Status(found.status[i]).name == status, i
        if status == "OK":
            error = abs(oracle.exact(found.utility[i, :4].astype(float)) - best).max()
            assert error <= found.error_bound[i]
            assert not admissible or found.error_bound[i] < 1e5 * np.finfo(dtype).eps
            assert model.utility(found.policy[i, :4]) == list(best)
        else:
            assert np.isnan(found.utility[i]).all()
            assert np.isnan(found.q[i]).all()
            assert (found.policy[i] == -1).all()


@KERNELS
def test_evaluate_and_successor_are_nan_exactly_where_the_series_diverges(size, dtype):
    mdp = build(size, dtype)
    policy = np.argmax(mdp.available * np.random.default_rng(1).uniform(1, 2, mdp.reward.shape), -1)
    expected = np.array(
        [oracle.as_floats(m.utility(p[:4])) for m, p in zip(truths()[0], policy, strict=True)]
    )
    assert (np.isnan(expected).any(1) & ~np.isnan(expected).all(1)).sum() > 10
    close = {"rtol": 200 * np.finfo(dtype).eps, "atol": 200 * np.finfo(dtype).eps}
    np.testing.assert_allclose(jg.evaluate(mdp, policy)[:, :4], expected, **close)
    paid = np.take_along_axis(np.array(mdp.reward), policy[..., None], -1)
    np.testing.assert_allclose(
        (np.array(jg.successor(mdp, policy)) @ paid)[:, :4, 0], expected, **close
    )


def test_a_stochastic_policy_mixes_discount_and_transition_together():
    mdp = build(4, np.float64)
    policy = np.where(ARRAYS[3].all(-1, keepdims=True), [0.25, 0.75], ARRAYS[3])
    expected = [
        oracle.as_floats(oracle.utility((p[..., None] * m.kernel).sum(1), (p * m.reward).sum(1)))
        for m, p in zip(truths()[0], oracle.exact(policy), strict=True)
    ]
    np.testing.assert_allclose(jg.evaluate(mdp, policy), expected, rtol=1e-12, atol=1e-13)


@KERNELS
def test_certify_gives_evidence_either_way(size, dtype):
    found = jax.device_get(jg.certify(build(size, dtype)))
    for i, (model, (_, _, admissible)) in enumerate(zip(*truths(), strict=True)):
        assert found.admissible[i] == admissible
        if admissible:
            w = oracle.exact(found.weights[i, :4].astype(float))
            assert (w > 0).all()
            assert (model.kernel @ w < w[:, None]).all()
        else:
            assert tuple(found.policy[i, :4]) in model.policies()
            assert oracle.inverse(model.matrix(found.policy[i, :4])) is None


@KERNELS
def test_spectral_radius(size, dtype):
    mdp = build(size, dtype)
    policy = np.argmax(mdp.available, -1)
    one, largest = np.array(jg.spectral_radius(mdp, policy)), np.array(jg.spectral_radius(mdp))
    slack = 100 * float(np.finfo(dtype).eps)
    for i, model in enumerate(truths()[0][:100]):
        for radius, policies in ((one[i], [policy[i, :4]]), (largest[i], list(model.policies()))):
            above, below = (
                oracle.Fraction(float(radius) * (1 + s * slack) + 1e-30) for s in (1, -1)
            )
            assert all(oracle.inverse(model.matrix(p) / above) is not None for p in policies)
            assert radius == 0 or any(
                oracle.inverse(model.matrix(p) / below) is None for p in policies
            )
    assert np.isfinite(largest).all()


@pytest.mark.parametrize("family", ["dense", "sparse", "deterministic"])
def test_large_models_agree_with_numpy(family):
    mdp = jg.random_mdp(jax.random.key(0), 53, 2, batch=(COUNT,), family=family)
    found = jax.device_get(jg.solve(mdp))
    kernel, reward = np.array(mdp.discount[..., None] * mdp.transition), np.array(mdp.reward)
    matrix = np.take_along_axis(kernel, found.policy[..., None, None], 2)[:, :, 0]
    paid = np.take_along_axis(reward, found.policy[..., None], 2)
    utility = np.linalg.solve(np.eye(53) - matrix, paid)[..., 0]
    np.testing.assert_allclose(found.utility, utility, atol=1e-10)
    np.testing.assert_allclose(
        found.q, reward + np.einsum("nsat,nt->nsa", kernel, utility), atol=1e-10
    )
    np.testing.assert_allclose(found.q.max(-1), utility, atol=1e-10)
    inverse = np.linalg.inv(np.eye(53) - matrix)
    np.testing.assert_allclose(jg.successor(mdp, found.policy), inverse, atol=1e-10)
    radius = abs(np.linalg.eigvals(matrix)).max(-1)
    np.testing.assert_allclose(jg.spectral_radius(mdp, found.policy), radius, rtol=1e-11)
