"""A call takes one of several routes: NumPy, chunks through the shortcuts, or one program."""

import logging

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from jaxgamma.runtime.plan import force_route
from jaxgamma.verification.run.plan import Job, by_name, plan
from tests.solvers.test_transformations import SOLVERS


def mixture(n_states, count):
    """Fast and slow mixing, ties, divergence, and one state whose reward dwarfs the others'."""
    rng, pairs = np.random.default_rng(n_states), (count, n_states, 2)
    transition = rng.dirichlet(np.ones(n_states), pairs)
    transition[1::5] = np.eye(n_states)[rng.integers(n_states, size=pairs)][1::5]
    reward, discount = rng.normal(size=pairs), rng.uniform(0.5, 0.99, pairs)
    reward[2::5], discount[2::5] = 1, 0.9
    discount[3::10] += 0.6
    transition[4::5, ..., 0], reward[4::5, 0] = 0, 1e30
    return transition / transition.sum(-1, keepdims=True), reward, discount


@pytest.mark.exhaustive
@pytest.mark.parametrize("n_states", [5, 30])
def test_a_batch_agrees_with_linear_algebra_on_each_model(n_states):
    transition, reward, discount = arrays = mixture(n_states, 40)
    models, states = jg.MDP(*arrays), np.arange(n_states)
    found, certificate = jax.device_get((jg.solve(models), jg.certify(models)))
    first = np.asarray(jg.evaluate(models, 0 * states))
    assert_array_equal(found.status == jg.Status.OK, np.arange(40) % 10 != 3)
    assert_array_equal(certificate.admissible, found.status == jg.Status.OK)
    assert np.isnan(first[3::10]).all()
    for i in np.flatnonzero(certificate.admissible):
        weights = discount[i, ..., None] * transition[i]
        kept = states[int(i % 5 == 4) :]  # No state leads to the one with the huge reward.
        for policy, utility in (found.policy[i], found.utility[i]), (0 * states, first[i]):
            system = np.eye(n_states) - weights[states, policy]
            expected = np.linalg.solve(system[kept][:, kept], reward[i, states, policy][kept])
            assert_allclose(utility[kept], expected, rtol=1e-11, atol=1e-12)
        best = (reward[i] + weights @ found.utility[i]).max(1)
        assert_allclose(best, found.utility[i], rtol=1e-11, atol=1e-12)
        assert found.error_bound[i] < 1e-10 * np.abs(best).max()
        assert (weights @ certificate.weights[i] < certificate.weights[i, :, None]).all()


@pytest.mark.slow
def test_a_mixed_batch_has_the_same_answers_under_jit():
    models = jg.MDP(*mixture(30, 120))
    found, expected = jax.jit(jg.solve)(models), jg.solve(models)
    assert_array_equal(found.status, expected.status)
    assert_allclose(found.utility, expected.utility, rtol=1e-11, atol=1e-12)


def test_a_negative_probability_put_in_by_hand_is_not_solved():
    leaves, tree = jax.tree.flatten(jg.MDP(*mixture(5, 40)))
    edited = np.array(leaves[0])
    edited[0, 0, 0, :2] += [-1, 1]
    assert jg.solve(tree.unflatten([edited, *leaves[1:]])).status[0] == jg.Status.INVALID


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_gives_the_types_that_a_trace_does(solver, dtype):
    mdp = jg.MDP(*(x[0].astype(dtype) for x in mixture(5, 1)))
    chex.assert_trees_all_equal_shapes_and_dtypes(solver(mdp), jax.eval_shape(solver, mdp))


def test_one_model_and_a_new_batch_length_compile_nothing(caplog):
    jg.solve(jg.MDP(*mixture(5, 40)))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        mdp = jg.MDP(*mixture(7, 3))[0]
        for solver in jg.solve, jg.certify, jg.solve_soft, jg.spectral_radius:
            solver(mdp)
        jg.evaluate(jg.optimizing_mdp(mdp, 0.9), np.zeros(7, int))
        jg.solve(jg.MDP(*mixture(5, 33)))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_a_model_does_not_share_memory_with_its_arguments():
    arrays = [np.array(jax.numpy.asarray(x[0])) for x in mixture(5, 1)]
    mdp = jg.MDP(*arrays)
    expected = jax.tree.map(np.array, mdp)
    for x in arrays:
        x *= 0
    chex.assert_trees_all_equal(mdp, expected)


def test_a_gpu_has_one_program_for_each_size():
    jobs = Job(100, 3, 2, is_short=True), Job(10**6, 3, 2), Job(5000, 3, 2, "hard")
    with force_route(platform="gpu"):
        assert len({part.streams[0] for part in plan(by_name(None), jobs)}) == 1


@pytest.mark.slow
def test_a_claim_that_needs_much_memory_gets_narrow_tiles(monkeypatch):
    def hungry(model, key):
        return jg.Check(jax.numpy.sort(jax.random.uniform(key, (10_000,)))[0], 1)

    monkeypatch.setattr("jaxgamma.verification.run.stream.free_memory", lambda **_: 2**21)
    report = jg.verify(hungry, instances=20, n_states=2, n_actions=1)
    assert report["hungry"].held == 20
    assert report._parts[0].streams[0].width * 80_000 < 2**21


def test_a_gpu_learns_in_blocks_what_a_cpu_learns():
    key, cliff = jax.random.key(0), jg.examples.slippery_cliff()
    with force_route(platform="gpu"):
        found = jg.q_learning(key, cliff, [10, 200])
    assert_allclose(found, jg.q_learning(key, cliff, [10, 200]), rtol=1e-13)


@pytest.mark.exhaustive
def test_a_long_run_of_models_that_a_shortcut_cannot_solve():
    slow, fast = (
        jg.random_mdp(jax.random.key(0), 64, 4, batch=(count,), family=family)
        for count, family in ((50, "deterministic"), (27, "dense"))
    )
    models = jax.tree.map(lambda *x: np.concatenate(x), slow, fast)
    found = jax.jit(jg.solve)(models)
    assert (found.status == jg.Status.OK).all()
    expected = np.einsum("nsat,nt->nsa", models.transition, found.utility)
    backup = (models.reward + models.discount * expected).max(-1)
    np.testing.assert_allclose(found.utility, backup, rtol=1e-11, atol=1e-11)
