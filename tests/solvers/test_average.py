import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxgamma as jg
from tests.forms import FORMS, dense


def thin(seed, count, size=4):
    """Often periodic, with several closed classes and with ties."""
    rng = np.random.default_rng(seed)
    index = rng.integers(size, size=(count, size, 2, 2))
    index = np.where(rng.random((count, size, 1, 1)) < 0.2, np.arange(size)[:, None, None], index)
    first = rng.choice([1, 1, 0.5, 0.25], (count, size, 2))
    moves = np.array(
        [dense(i, np.stack([p, 1 - p], -1)) for i, p in zip(index, first, strict=True)]
    )
    return (
        moves,
        rng.integers(-3, 4, first.shape).astype(float),
        rng.choice([0.5, 1, 3], first.shape),
    )


def limit_of(moves):
    lazy = (moves + np.eye(len(moves))) / 2
    for _ in range(30):
        lazy = lazy @ lazy
        lazy /= lazy.sum(1, keepdims=True)
    return lazy


def gain_of(moves, reward, duration, policy):
    chosen = np.arange(len(moves)), np.asarray(policy)
    limit = limit_of(moves[chosen])
    return limit @ (limit @ reward[chosen] / (limit @ duration[chosen]))


@pytest.mark.parametrize("route", ["batch", "one", "sparse"])
def test_against_enumeration(route, monkeypatch):
    moves, reward, duration = thin(0, 150 if route == "batch" else 60)
    if route == "sparse":
        for module in "linalg.long_run", "solvers.stationary":
            monkeypatch.setattr(f"jaxgamma.{module}.FEW_STATES", 0)
    models, several = jg.MDP(moves, reward, 0.5), 0
    batch = (
        jax.device_get(jg.solve_average(models, duration=duration)) if route == "batch" else None
    )
    for i, arrays in enumerate(zip(moves, reward, duration, strict=True)):
        found = (
            jax.tree.map(lambda x, i=i: x[i], batch)
            if batch
            else jg.solve_average(models[i], duration=duration[i])
        )
        best = np.max([gain_of(*arrays, p) for p in itertools.product((0, 1), repeat=4)], 0)
        assert_allclose([found.gain, gain_of(*arrays, found.policy)], [best] * 2, atol=1e-12)
        assert found.error_bound < 1e-11
        rows, paid, time = (x[np.arange(4), np.asarray(found.policy)] for x in arrays)
        assert_allclose(found.bias, paid - time * best + rows @ found.bias, atol=1e-11)
        assert_allclose(limit_of(rows) @ (time * found.bias), 0, atol=1e-11)
        several += np.ptp(best) > 1e-9
    assert several > 10


@pytest.mark.parametrize("form", FORMS)
def test_against_a_linear_program(form):
    rng, size = np.random.default_rng(1), 120
    rows = rng.integers(size, size=(size, 3, 2)), rng.dirichlet([1, 1], (size, 3))
    rows[0][:4] = rng.integers(4, size=(4, 3, 2))
    rows[0][4:7] = 5
    reward = rng.normal(size=(size, 3))
    change = (dense(*rows) - np.eye(size)[:, None]).reshape(-1, size)
    system = np.block([[change, 0 * change], [-np.eye(size).repeat(3, 0), change]])
    best = linprog(
        np.repeat([1, 0], size),
        system,
        np.r_[[0] * reward.size, -reward.ravel()],
        bounds=(None, None),
    )
    assert_allclose(
        jg.solve_average(jg.MDP(FORMS[form](*rows), reward, 1)).gain, best.x[:size], atol=1e-9
    )


@pytest.mark.parametrize("size", [6, 90, 3000])
def test_swimming_up_a_river(size):
    index = np.clip(np.arange(size)[:, None, None] + [[-1, 0, 0], [-1, 0, 1]], 0, size - 1)
    chance, reward = np.broadcast_to([[1, 0, 0], [0.1, 0.6, 0.3]], index.shape), np.zeros((size, 2))
    reward[0, 0], reward[-1, 1] = 0.005, 1
    found = jg.solve_average(jg.MDP(jg.Successors(index, chance), reward, 1))
    assert_allclose(found.gain, 2 / 3 / (1 - 3.0**-size), rtol=1e-12)
    assert found.policy.min() == 1


def test_a_tiny_leak_to_a_better_class_is_taken():
    moves = np.array([[[1, 0], [1, 1e-30]], [[0, 1], [0, 1]]])
    assert jg.solve_average(jg.MDP(moves, [[1, 0], [2, 2]], 1)).gain.tolist() == [2, 2]


def test_derivatives_and_failures():
    def solved(p, duration=1.0, **options):
        chain = jg.markov_chain(jnp.array([[1 - p, p], [0.3, 0.7]]), reward=[1, 0])
        return jg.solve_average(chain, duration=duration, **options)

    assert_allclose(jax.grad(lambda p: solved(p).gain[1])(0.1), -0.3 / 0.4**2)
    assert_allclose(jax.grad(lambda p: solved(p).bias[0])(0.1), 0.2 / 0.4**3)
    assert jax.jit(solved)(0.1, 0.0).status == jg.Status.INVALID
    assert solved(0.1, max_steps=0).status == jg.Status.NOT_CONVERGED
    with pytest.raises(ValueError, match=r"duration\[state=1, action=0\] must be above 0"):
        solved(0.1, [1, 0])
