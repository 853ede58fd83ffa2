"""Sparse models with structure, on every route, against their dense twins and closed forms."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from benchmarks import families
from jaxgamma.linalg import sparse, sparse_lu
from jaxgamma.runtime.plan import force_route
from tests import oracle
from tests.forms import FORMS, dense, ragged


@pytest.fixture
def really_dense(monkeypatch):
    monkeypatch.setattr(sparse, "_MOST_FILLED", -1)


@pytest.mark.parametrize("family", families.FAMILIES, ids=lambda f: f.__name__)
@pytest.mark.parametrize("gamma", [0.99, 1])
def test_families_take_few_rounds(family, gamma):
    transition, reward = family(2500)
    found = jg.solve(jg.MDP(transition, reward, gamma))
    assert_allclose(found.utility, families.baseline(transition, reward, gamma), rtol=1e-10)
    assert found.error_bound < 1e-9 * abs(found.utility).max()
    assert found.iterations <= 12


def test_the_bound_on_a_corridor_of_ties_needs_no_second_solve(caplog):
    with caplog.at_level("DEBUG", "jaxgamma.rounds"):
        found = jg.solve(jg.MDP(*families.corridor(20_000), 0.99))
    assert found.error_bound < 1e-8
    assert 1 <= len(caplog.records) <= 3


def test_a_corridor_with_its_reward_at_the_far_end():
    size = 20_000
    index = (np.arange(size)[:, None, None] + np.array([[-1], [1]])).clip(0, size - 1)
    last, ends = np.arange(size) == size - 1, np.isin(np.arange(size), (0, size - 1))
    found = jg.solve(jg.MDP(ragged(index, np.ones(index.shape)), 1.0 * last, 1.0 - ends))
    assert_array_equal(found.utility[1:], 1)
    assert found.iterations < 10


@pytest.mark.parametrize("banded", [True, False])
@pytest.mark.usefixtures("really_dense")
def test_degenerate_blocks_fail_exactly_where_their_dense_twins_do(banded):
    """Many small models side by side, so that one matrix has many singular blocks."""
    arrays = oracle.degenerate(1, 400)
    models, order = jg.MDP(*arrays), np.arange(1600)
    order = order if banded else np.random.default_rng(0).permutation(order)
    rows = scipy.sparse.block_diag(list(arrays[0].reshape(400, 8, 4)), "csr")
    rows = rows[(2 * order[:, None] + [0, 1]).ravel()][:, order]
    whole = jg.MDP(rows, *(x.reshape(1600, 2)[order] for x in arrays[1:]))
    for weights in arrays[3] * 1.0, arrays[3] * [1, 0] + ~arrays[3][..., :1] * [0, 1.0]:
        policy = weights / weights.sum(-1, keepdims=True)
        expected = np.ravel(jg.evaluate(models, policy))[order]
        assert_allclose(jg.evaluate(whole, policy.reshape(1600, 2)[order]), expected, atol=1e-12)
    assert_allclose(jg.spectral_radius(whole), np.max(jg.spectral_radius(models)))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("really_dense")
def test_every_solver_agrees_with_the_dense_twin_in_every_state(seed):
    rng, shape = np.random.default_rng(seed), (150, 2, 2)
    index = (np.arange(150)[:, None, None] + rng.integers(-4, 2 + seed % 3, shape)).clip(0, 149)
    probability = rng.dirichlet([1, 1], shape[:2])
    reward = -rng.uniform(1, 2, shape[:2]) * 10.0 ** (np.arange(150)[:, None] // 10 * (seed % 2))
    discount = rng.choice([0.5, 0.9, 1, 1 + 0.1 * seed], shape[:2], p=[0.3, 0.5, 0.15, 0.05])
    twin, mdp = (jg.MDP(form(index, probability), reward, discount) for form in (dense, ragged))
    for solve in jg.solve, jg.solve_soft:
        assert solve(mdp).status == solve(twin).status
        assert_allclose(solve(mdp).utility, solve(twin).utility, rtol=1e-10)
    assert_allclose(jg.certify(mdp).weights, jg.certify(twin).weights, rtol=1e-10)
    assert_allclose(jg.spectral_radius(mdp), jg.spectral_radius(twin), rtol=1e-10)


@pytest.mark.parametrize("form", ["successors", "ragged"])
def test_one_huge_reward_hides_no_other_state(form):
    """Aiyagari's household, with rewards down to −1e20."""
    assets, income = np.linspace(1e-10, 20, 200), np.array([0.0, 1])
    consumption = (income + 1.01 * assets[:, None]).reshape(400, 1) - assets
    reward = np.where(consumption > 0, -0.5 / np.maximum(consumption, 1e-100) ** 2, -np.inf)
    index = np.broadcast_to(np.arange(400).reshape(200, 2), (400, 200, 2))
    probability = np.broadcast_to(np.tile([[0.9, 0.1], [0.1, 0.9]], (200, 1))[:, None], index.shape)
    found = jg.solve(jg.MDP(FORMS[form](index, probability), reward, 0.96))
    assert_allclose(found.utility[-1], -26.0600801607668, rtol=1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("padding", [0, 300])
def test_nine_successes_in_a_row(form, padding):
    states = np.arange(10 + padding)
    index = np.where(states[:, None] < 9, np.c_[states + 1, 0 * states], states[:, None])[:, None]
    transition = FORMS[form](index, np.broadcast_to([0.1, 0.9], index.shape))
    found = jg.solve(jg.MDP(transition, 0.1 * (states == 8), 1.0))
    if form != "operator" or found.status != jg.Status.NOT_CONVERGED:
        assert abs(found.utility[0] - 1) <= found.error_bound < 1e-3


def test_overflow_spoils_only_the_states_that_lead_to_it():
    index = np.maximum(np.arange(1500) - 1, 0).reshape(-1, 1, 1)
    mdp = jg.MDP(ragged(index, np.ones(index.shape)), 1.0, np.r_[0, np.full(1499, 2.0)])
    utility = jg.evaluate(mdp)
    assert_allclose(utility[:1000], 2.0 ** np.arange(1, 1001) - 1)
    assert np.isnan(utility[1030:]).all()
    assert jg.solve(mdp).status == jg.Status.INVALID


def test_the_route_follows_the_graph():
    def foreseen(index):
        order = rng.permutation(len(index))
        index = np.argsort(order)[index[order]][:, None]
        return sparse_lu.foresee(ragged(index, np.ones(index.shape)).tocoo().tocsr())

    rng, states = np.random.default_rng(0), np.arange(64_000)[:, None]
    assert foreseen((states + np.r_[-1, 1, -250, 250]) % 64_000) == sparse_lu.Fill.LIGHT
    assert (
        foreseen((states * rng.random((64_000, 5))).astype(int)) == sparse_lu.Fill.LIGHT
    )  # No cycle.
    assert (
        foreseen((states + np.r_[-1, 1, -40, 40, -1600, 1600]).clip(0, 63_999))
        == sparse_lu.Fill.HEAVY
    )
    assert foreseen(rng.integers(64_000, size=(64_000, 3))) == sparse_lu.Fill.TOO_HEAVY


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_host", [True, False])
@pytest.mark.parametrize("form", ["successors", "ragged"])
def test_a_large_model_under_jit_vmap_and_grad(form, has_host, monkeypatch):
    """A GPU's program calls back to the host, unless JAX has no CPU back end."""
    monkeypatch.setattr("jaxgamma.runtime.plan.has_cpu_backend", lambda: has_host)
    jax.clear_caches()
    index = np.maximum(np.arange(300)[:, None, None] - np.array([[0], [1]]), 0)
    line = jg.MDP(FORMS[form](index, np.ones(index.shape)), -1.0 * (index[:, :1, 0] > 0), 0.5)

    def last(gamma):
        nearly_best = (np.arange(300) % 100 < 99) * 1
        return jg.solve(line.replace(discount=gamma), initial=nearly_best).utility[-1]

    with force_route(platform="gpu"):
        program = jax.jit(jax.vmap(jax.value_and_grad(last))).lower(gamma := np.array([0.9, 0.999]))
    assert ("callback" in program.as_text()) == has_host
    steps = np.arange(299)[:, None]
    expected = -(gamma**steps).sum(0), -(steps * gamma ** (steps - 1)).sum(0)
    assert_allclose(program.compile()(gamma), expected, rtol=1e-9)


def test_a_failed_allocation_is_a_memory_error(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("SUPERLU_MALLOC fails for buf in intCalloc()")

    monkeypatch.setattr("jaxgamma.linalg.sparse_lu.spilu", refuse)
    ring = jg.Successors((np.arange(1, 1001) % 1000).reshape(-1, 1, 1), np.ones((1000, 1, 1)))
    with pytest.raises(MemoryError, match="1,000 states"):
        jg.solve(jg.MDP(ring, 1, 0.9))
