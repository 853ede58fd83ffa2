"""A state that was declared terminal stays so."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests.forms import FORMS

KEY = jax.random.key(0)
# A line of three states. Action 0 steps ahead, action 1 stays, and the last state has no rows.
INDEX = np.array([[[1, 0], [0, 0]], [[2, 0], [1, 0]], [[0, 0], [0, 0]]])
CHANCE = np.array([[[1.0, 0], [1, 0]], [[1, 0], [1, 0]], [[0, 0], [0, 0]]])


def test_a_goal_stays_terminal_under_a_new_discount():
    world = jg.examples.gridworld(["...G"], discount=0.9)
    again = world.replace(discount=0.9)
    assert jg.solve_soft(again).utility[3] == 0
    assert_allclose(jg.successor(again, "right")[0, 3], 0.729)
    paths = (jg.rollout(KEY, x, "right", 0, 7, restart=True) for x in (world, again))
    assert_array_equal(*paths)
    released = world.replace(terminal=(), discount=0.9)
    assert_allclose(jg.solve_soft(released).utility[3], 10 * np.log(4))


def test_a_state_with_no_rows_in_a_table_stays_terminal():
    table = pd.DataFrame({"state": ["a"], "next_state": "b", "probability": 1, "reward": 1})
    chain = jg.load(table, discount=0.9).replace(discount=0.5, reward=3)
    assert_array_equal(chain.terminal, [False, True])
    assert_array_equal(jg.evaluate(chain), [3, 0])


def test_one_reward_for_all_steps_skips_it_and_a_reward_by_state_is_refused():
    world = jg.examples.gridworld([".G"])
    assert_array_equal(jg.solve(world.replace(reward=-1)).utility, [-1, 0])
    assert_array_equal(jg.evaluate(world.replace(reward=[[[0, 5]]]), "right"), [5, 0])
    with pytest.raises(jg.InputError, match=r"state='r0c1'.*reward by next state.*ends="):
        world.replace(reward=[0, 1])
    under_jit = jax.jit(lambda reward: world.replace(reward=reward))(jnp.array([0.0, 1]))
    assert jg.solve(under_jit).status == jg.Status.INVALID


def test_a_state_can_be_declared_later():
    ring = jg.markov_chain(np.roll(np.eye(3), 1, 1), -1, 1, states=list("abc"))
    assert_array_equal(jg.evaluate(ring.replace(terminal="c")), [-2, -1, 0])
    with pytest.raises(jg.InputError, match="the state is terminal"):
        ring.replace(reward=[1, 2, 3]).replace(terminal="c")
    each = ring[None].replace(terminal=np.eye(3, dtype=bool)[:2])
    assert_array_equal(jg.evaluate(each), [[0, -2, -1], [-1, 0, -2]])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_takes_empty_rows(form):
    rows = FORMS[form](INDEX.copy(), CHANCE.copy())
    if form == "ragged":
        rows.eliminate_zeros()
    mdp = jg.MDP(rows, -1, 0.5, terminal=2)
    for x in mdp, mdp.replace(transition=rows), mdp.replace(discount=0.5).replace(reward=-1):
        assert_array_equal(x.terminal, [False, False, True])
        assert_allclose(jg.solve(x).utility, [-1.5, -1, 0])
        assert_allclose(jg.distribution(x, [0, 0, 1], 0, 4)[-1], [0, 0, 1])
    ending = jg.MDP(rows, 1, 0.5, ends=[False, False, True])
    assert_allclose(jg.evaluate(ending, [0, 0, 0]), [1.75, 1.5, 1])
    assert_allclose(jg.distribution(ending, [0, 0, 0], 0, 4)[-1], [0, 0, 1])


def test_it_survives_jit_and_vmap():
    mdp = jg.MDP(FORMS["dense"](INDEX, CHANCE), -1, 0.5, terminal=[2])
    changed = jax.jit(jax.vmap(lambda m, x: m.replace(discount=x), (None, 0)))(mdp, jnp.ones(2))
    assert jax.tree.structure(changed) == jax.tree.structure(mdp)
    assert_allclose(jg.solve(changed.replace(discount=0.9)).utility, [[-1.9, -1, 0]] * 2)
    built = jax.jit(lambda s: jg.MDP(mdp.transition, -1, 1, terminal=s))(1)
    assert_array_equal(built.terminal, [False, True, False])


def test_the_messages_about_an_empty_row_offer_a_way_that_works():
    rows = [[0, 1], [0, 0]]
    with pytest.raises(jg.InputError, match=r"state=1.*terminal=\.$"):
        jg.markov_chain(rows, [1, 0], 0.5)
    with pytest.raises(jg.InputError, match=r"terminal=.*ends="):
        jg.MDP(np.array(rows)[:, None], [1, 0], 0.5)
    with pytest.raises(jg.InputError, match="terminal="):
        jg.MDP(np.array(rows)[:, None], [1, 0], 0.5, [[True], [False]])
    for given in rows, scipy.sparse.csr_array(rows):
        assert_array_equal(jg.evaluate(jg.markov_chain(given, [1, 0], 0.5, terminal=1)), [1, 0])


def test_in_continuous_time():
    process = jg.from_rates([[0, 2], [5, 0]], 3, 1, states=["up", "down"], terminal="down")
    assert_allclose(jg.evaluate(process), [1, 0])
    assert_allclose(jg.distribution(process, None, "up", times=[1.0])[0, 0], np.exp(-2))
    assert_array_equal(process.replace(discount=0.5).terminal, [False, True])


def test_derived_models_keep_it():
    world = jg.examples.gridworld([".G"])
    chain = jg.induced_chain(world, "right").replace(discount=0.5, reward=1)
    assert_array_equal(jg.evaluate(chain), [1, 0])
    larger = jg.with_memory(world, [1, 0], reward=[1, 2]).replace(discount=0.5)
    assert_array_equal(jg.evaluate(larger, "right"), [1, 0, 2, 0])
    mixed = jg.stack([world, world.replace(terminal=())]).replace(discount=0.5)
    assert_array_equal(mixed.terminal[:, 1], [True, False])


def test_a_policy_may_be_empty_only_in_a_terminal_state():
    mdp = jg.MDP([[[0, 1], [1, 0]], [[0, 1], [0, 1]]], [[1, 0], [0, 0]], 1)
    policy = np.array([[1.0, 0], [0, 0]])
    assert_array_equal(jg.evaluate(mdp, policy), [1, 0])
    assert_array_equal(jax.jit(jg.evaluate)(mdp, policy), [1, 0])
    assert_array_equal(jg.distribution(mdp, policy, 0, 3)[-1], [0, 1])
    assert_array_equal(jg.evaluate_finite(mdp, policy, 3, final=[0, 2])[0], [3, 2])
    with pytest.raises(jg.InputError, match=r"policy\[state='0'\] is \[0\. 0\.\]"):
        jg.evaluate(mdp, policy[::-1])


def test_a_policy_may_take_any_action_in_a_declared_state():
    table = pd.DataFrame({"state": "a", "action": ["x", "y"], "next_state": "b", "prob": 1})
    mdp = jg.load(table.assign(reward=[1, 3]), discount=1)
    assert_array_equal(jg.evaluate(mdp, np.full((2, 2), 0.5)), [2, 0])
    assert_array_equal(jg.evaluate(mdp, [1, 1]), [3, 0])
