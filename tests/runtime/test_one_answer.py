"""An instance's answer does not depend on its batch, its route or the number of devices."""

import pickle
import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from jaxgamma.runtime import machine
from jaxgamma.runtime.plan import Call, Place, Solver, Storage, make_plan
from tests import forms
from tests.routes import ROUTES


def copies(mdp, count):
    return jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], count, 0), mdp)


def grid(side, slip=0.0):
    """Next states and probabilities for four moves, with a goal in the last corner."""
    row, column = np.divmod(np.arange(side * side), side)
    moves = [(row, column + 1), (row + 1, column), (row, column - 1), (row - 1, column)]
    moved = np.stack(
        [np.clip(r, 0, side - 1) * side + np.clip(c, 0, side - 1) for r, c in moves], 1
    )
    index = np.stack([np.roll(moved, turn, 1) for turn in (0, 1, -1)], -1)
    index[-1] = side * side - 1
    return index, np.broadcast_to([1 - 2 * slip, slip, slip], index.shape).copy()


def two_wells(n_states, n_actions=1):
    """A line that drifts away from the state 40% along it. A second action waits."""
    states, turn = np.arange(n_states), int(0.4 * n_states)
    index = np.clip(states[:, None] + [-1, 0, 1], 0, n_states - 1)
    probability = np.where((states < turn)[:, None], [0.4, 0.5, 0.1], [0.1, 0.5, 0.4])
    probability = np.stack([probability, np.broadcast_to([0, 1, 0], index.shape)], 1)
    reward = np.stack([states / (n_states - 1), -np.ones(n_states)], 1)
    arrays = np.stack([index] * 2, 1), probability, reward
    index, probability, reward = (x[:, :n_actions] for x in arrays)
    return jg.MDP(forms.dense(index, probability), reward, 1)


@pytest.mark.parametrize(
    ("call", "place", "solver"),
    [
        (Call(16, 8, 256), Place.NUMPY, None),
        (Call(17, 8, 256), Place.CHUNKS, Solver.LANES),
        (Call(17, 15, 900), Place.CHUNKS, Solver.ROWS),
        (Call(17, 49, 9604), Place.CHUNKS, Solver.SWEEPS),
        (Call(17, 15, 900, is_shared=True), Place.CHUNKS, Solver.SHARED),
        (Call(17, 9, 324, "gpu"), Place.CHUNKS, Solver.LAPACK),
        (Call(1, 8, 256, is_traced=True), Place.TRACED, Solver.LAPACK),
        (Call(1, 1024, 2**22, "gpu"), Place.NUMPY, None),
        (Call(1, 1000, 3000, "gpu", Storage.SPARSE), Place.NUMPY, None),
        (Call(1, 1000, 3000, "gpu", Storage.FUNCTION), Place.TRACED, None),
        (Call(1, 1000, 3000, "gpu", Storage.SPARSE, is_traced=True), Place.CALLBACK, None),
        (Call(99, 8, 256, needs=Place.NUMPY), Place.NUMPY, None),
    ],
)
def test_the_plan_of_a_call(call, place, solver):
    plan = make_plan(call)
    assert (plan.place, solver and plan.solver) == (place, solver)


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [16, 17, 100])
def test_a_tied_free_loop_meets_its_tolerance_however_many_a_batch_has(count):
    rows = [[[1, 0, 0], [0, 0.3, 0.7]], [[0, 0, 1]] * 2, [[0, 0, 1]] * 2]
    discount = np.where(np.arange(100) < count, 1, 0.9)
    found = jg.solve(jg.MDP([rows], [[0, 1, 0]], discount), tolerance=1e-6)
    assert (found.status == jg.Status.OK).all()
    assert_allclose(found.utility[:count, 0], 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["plain", "gpu, plain", "jit"])
def test_the_frozen_lake_has_one_policy(route):
    lake = jg.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"), 1.0)
    alone, found = jg.solve(lake), ROUTES[route](jg.solve, copies(lake, 17))
    assert_array_equal(found.policy[0], alone.policy)
    assert_allclose(jg.evaluate(lake, alone.policy), alone.utility, atol=1e-12)
    assert route == "jit" or (found.error_bound < 1e-12).all()


def test_a_step_limit_means_the_same_in_any_plain_batch():
    index = np.clip(np.arange(130)[:, None, None] + np.array([[-1], [1]]), 0, 129)
    corridor = jg.MDP(forms.dense(index, np.ones(index.shape)), np.arange(130) == 129, 0.99)
    statuses = [jg.solve(copies(corridor, n), max_steps=20).status[0] for n in (16, 17)]
    assert statuses == [jg.Status.OK] * 2
    statuses = [jg.solve(copies(corridor, n), max_steps=0).status[0] for n in (16, 17)]
    assert statuses == [jg.Status.NOT_CONVERGED] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["dense", "successors"])
def test_ties_and_gradients_on_a_grid_agree_under_jit(form):
    reward = np.repeat(np.where(np.arange(144) < 143, -1.0, 0)[:, None], 4, 1)
    mdp = jg.MDP(forms.FORMS[form](*grid(12)), reward, 0.95)
    policy = np.where(np.arange(144) % 12 < 11, 0, 1)  # Right until the wall, and then down.
    policy[-1] = 0
    assert_array_equal(jg.solve(mdp).policy, policy)

    def first(reward):
        found = jg.solve(mdp.replace(reward=reward))
        return found.utility[0], found.policy

    gradient, traced = jax.jit(jax.grad(first, has_aux=True))(reward)
    assert_array_equal(traced, policy)
    assert_allclose(gradient, jg.occupancy(mdp, policy, 0), atol=1e-12)


@pytest.mark.parametrize("side", [5, 60])
def test_where_the_first_tied_action_never_ends_the_policy_heads_for_the_goal(side):
    index, probability = (x[:, ::-1] for x in grid(side))  # The first action goes up.
    reward = (index[..., 0] == side**2 - 1) & (np.arange(side**2) < side**2 - 1)[:, None]
    found = jg.solve(jg.MDP(jg.Successors(index, probability), reward, 1))
    assert_array_equal(found.policy[:-1], np.where(np.arange(side**2 - 1) < side**2 - side, 2, 3))


def test_a_subnormal_chance_is_no_chance():
    rows = np.array([[1, 1e-40], [0, 1]], np.float32)
    chain = jg.markov_chain(rows, np.float32([1, 1]), np.float32([0.5, 2]))
    for utility in jg.evaluate(chain), jax.jit(jg.evaluate)(chain):
        assert_allclose(utility, [2, np.nan])


@pytest.mark.parametrize("n_states", [60, 96, 97, 100, 300])
@pytest.mark.parametrize("n_actions", [1, 2])
def test_average_reward_between_two_deep_wells(n_states, n_actions):
    found = jg.solve_average(two_wells(n_states, n_actions))
    assert found.status == jg.Status.OK
    assert found.error_bound < 1e-9
    assert_allclose(found.gain, 1 - 1 / (3 * (n_states - 1)), rtol=1e-7)


def test_average_reward_under_jit_falls_back_to_decimals():
    """The time to cross between the wells is beyond float64."""
    found = jax.jit(jg.solve_average)(two_wells(60, 2))
    assert (found.status, found.error_bound < 1e-9) == (jg.Status.OK, True)
    assert_allclose(found.gain, 1 - 1 / (3 * 59), rtol=1e-7)


def test_average_reward_counts_its_rounds_in_every_kind_of_arithmetic():
    rounds = int(jg.solve_average(mdp := two_wells(60, 2)).iterations)
    assert rounds >= 3
    assert jg.solve_average(mdp, max_steps=rounds).status == jg.Status.OK
    assert jg.solve_average(mdp, max_steps=1).iterations == 1


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("solver", [jg.solve, jax.vmap(jg.solve)], ids=["batch", "vmap"])
def test_a_sharded_batch_is_solved_where_it_lies(explicit, solver):
    mesh = jax.make_mesh((2,), ("x",)) if explicit else Mesh(jax.devices(), ("x",))
    models = jg.random_mdp(jax.random.key(0), 3, 2, batch=(8,))
    split = NamedSharding(mesh, PartitionSpec("x"))
    sharded = jax.device_put(models, split)
    program = jax.jit(solver).lower(sharded).compile()
    found = program(sharded).utility
    assert "all-gather" not in program.as_text()
    assert found.sharding.is_equivalent_to(split, 2)
    assert_allclose(np.asarray(found), jg.solve(models).utility, rtol=1e-12)


def test_a_sharded_batch_meets_arguments_that_are_not_sharded():
    models = jg.random_mdp(jax.random.key(0), 3, 2, batch=(8,))
    split = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x"))
    policies = np.arange(24).reshape(8, 3) % 2
    found = jax.jit(jg.evaluate)(jax.device_put(models, split), policies)
    assert_allclose(np.asarray(found), jg.evaluate(models, policies), rtol=1e-12)


SHIFT = np.array([1])


def _shifted(u):
    return u[(jnp.arange(5) + SHIFT) % 5][:, None]


def test_a_model_with_an_operator_is_pickled_unless_its_function_has_changed(monkeypatch):
    mdp = jg.MDP(jg.Operator(_shifted, 5, 1), np.arange(5), 0.9)
    stored = pickle.dumps(mdp)
    assert_array_equal(jg.evaluate(pickle.loads(stored)), jg.evaluate(mdp))
    monkeypatch.setitem(globals(), "SHIFT", np.array([2]))
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(stored)


def test_overlapping_calls_leave_the_threads_of_blas_as_they_were(monkeypatch):
    def counts():
        return {
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        }

    def second():
        with machine.blas_on_every_core():
            entered.set()
            left.wait()

    jg.solve(two_wells(60))  # It loads SciPy's BLAS.
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    entered, left, thread = threading.Event(), threading.Event(), threading.Thread(target=second)
    with threadpoolctl.threadpool_limits(1, "blas") as limits:
        monkeypatch.setattr(machine, "_limited", [limits])
        with machine.blas_on_every_core():
            thread.start()
            entered.wait()
            during = counts()
        left.set()
        thread.join()
        assert (during, counts()) == ({2}, {1})
