"""Rollouts, and the standard problems that they are run on."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests.forms import FORMS

KEY = jax.random.key(0)


def returns(path):
    weights = np.cumprod(np.c_[np.ones(len(path.reward)), path.discount[:, :-1]], 1)
    return (weights * path.reward).sum(1)


@pytest.mark.parametrize("form", ["dense", "successors", "ragged"])
def test_returns_are_samples_of_the_utility(form):
    rng = np.random.default_rng(0)
    rows = FORMS[form](rng.integers(5, size=(5, 2, 3)), rng.dirichlet(np.ones(3), (5, 2)))
    mdp = jg.MDP(rows, rng.normal(1, 1, (5, 2)), rng.uniform(0.5, 1.1, (5, 2)), ends=0.3)
    policy, starts = rng.dirichlet([1, 1], 5), np.full(4000, 2)
    path = jg.rollout(KEY, mdp, policy, starts, 40)
    sums = returns(path)
    assert abs(sums.mean() - jg.evaluate(mdp, policy)[2]) < 4 * sums.std() / 4000**0.5
    assert_array_equal(path.next_state[:, :-1], path.state[:, 1:])
    assert_array_equal(path.running[:, 1:], path.discount[:, :-1] > 0)
    assert not np.asarray(path.reward)[~path.running].any()


def test_a_restart_draws_the_start_again_and_a_log_gives_the_model_back():
    world = jg.examples.gridworld(["..G"], discount=0.5)
    path = jg.rollout(KEY, world, "right", [0.5, 0.5, 0], 400, restart=True)
    assert path.running.all()
    assert_array_equal(path.discount, np.where(path.next_state == 2, 0, 0.5))
    assert_array_equal(path.reward, path.next_state == 2)
    assert 0.4 < path.state[1:][path.discount[:-1] == 0].mean() < 0.6
    log = jg.to_frame(world, path).drop(columns="discount")
    again = jg.from_log(log, discount=0.5)
    assert dict(zip(again.states, jg.evaluate(again).tolist(), strict=True))["r0c0"] == 0.5


def test_a_log_keeps_the_ends_of_episodes():
    mdp = jg.MDP([[[0, 1]], [[1, 0]]], 1, 0.9, ends=[False, True])
    log = jg.to_frame(mdp, jg.rollout(KEY, mdp, None, 0, 6, restart=True)).drop(columns="discount")
    assert_allclose(jg.evaluate(jg.from_log(log, discount=0.9)), [1.9, 1])


def test_an_unavailable_action_gives_nan_and_simulate_gives_the_same_path():
    cliff = jg.examples.cliff()
    path = jax.jit(jg.rollout, static_argnums=4)(KEY, cliff, np.array([1, 1, 1]), 2, 4)
    assert_array_equal(path.reward, [-2, -10, np.nan, np.nan])
    assert_array_equal(jg.simulate(KEY, cliff, [1, 1, 1], 2, 4), path[:2])


def test_many_steps_from_a_table_are_those_from_the_rows():
    mdp = jg.random_mdp(KEY, 7, 2, branching=3)
    found = jg.step(KEY, mdp, np.zeros(20_000, int), 1).next_state
    shares = np.bincount(found, minlength=7) / 20_000
    assert_array_equal(shares > 0, mdp.transition[0, 1] > 0)
    assert_allclose(shares, mdp.transition[0, 1], atol=0.015)


@pytest.mark.slow
def test_garnets_and_concentration():
    rows = np.asarray(
        jg.random_mdp(KEY, 8, 4, batch=200, branching=3, concentration=0.3).transition
    )
    assert ((rows > 0).sum(-1) == 3).all()
    assert_allclose((rows > 0).mean((0, 1, 2)), 3 / 8, atol=0.03)
    assert_allclose((rows**2).sum(-1).mean(), (0.3 + 1) / (3 * 0.3 + 1), atol=0.01)  # Dirichlet's.
    with pytest.raises(ValueError, match="only 8 states"):
        jg.random_mdp(KEY, 8, 4, branching=9)


def test_four_rooms_and_a_large_gridworld():
    rooms = jg.examples.four_rooms()
    row = rooms.transition[rooms.states.index("r1c1"), rooms.actions.index("up")]
    moves = {rooms.states[s]: float(row[s]) for s in np.flatnonzero(row)}
    assert moves == pytest.approx({"r0c1": 2 / 3, "r1c0": 1 / 9, "r1c2": 1 / 9, "r2c1": 1 / 9})
    assert jg.classes(rooms).label.max() == 0
    field = jg.examples.gridworld(["." * 40] * 39 + ["." * 39 + "G"])
    assert_allclose(jg.solve(field).utility[0], 0.9**77)
    with pytest.raises(ValueError, match="Row 1 of layout has 2 cells"):
        jg.examples.gridworld("...\n..")


@pytest.mark.skipif("JAXGAMMA_DATA" not in os.environ, reason="JAXGAMMA_DATA names no folder.")
def test_river_swim_is_the_published_one():
    table = jg.load(Path(os.environ["JAXGAMMA_DATA"]) / "craam/riverswim_mdp.csv", discount=0.95)
    river = jg.examples.river_swim()
    assert_allclose(river.transition, table.transition)
    assert_allclose(river.reward, table.reward)
