"""A model remembers which steps end an episode."""

from pathlib import Path

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests import forms

# State 0 moves to state 1 and earns 5, which ends the episode. State 1 moves to 0 and loses 1.
INDEX, SURELY = np.array([[[1]], [[0]]]), np.ones((2, 1, 1))


def shuttle(form="dense", ends=(True, False)):
    return jg.MDP(forms.FORMS[form](INDEX, SURELY), [5, -1], 0.9, ends=np.array(ends))


@pytest.mark.parametrize("form", forms.FORMS)
@pytest.mark.parametrize("ends", [(True, False), [[[False, True]]]], ids=["state", "next state"])
def test_after_the_end_the_process_stays_and_earns_nothing(form, ends):
    mdp = shuttle(form, ends)
    assert_allclose(jg.evaluate(mdp), [5, 3.5])
    assert_allclose(jg.evaluate(mdp.replace(discount=0.5).replace(reward=[6, -1])), [6, 2])
    assert_allclose(jg.evaluate(mdp.replace(transition=mdp.transition)), [5, 3.5])
    for model in mdp, jg.induced_chain(mdp, None), jg.induced_chain(mdp, np.ones((2, 1))):
        assert_allclose(jg.distribution(model, None, 1, 3), [[0, 1], [1, 0], [0, 1], [0, 1]])
        assert_allclose(jg.stationary(model), [0, 1])
        average = jg.solve_average(model)
        assert_allclose([average.gain, average.bias], [[0, 0], [5, 4]])


def test_the_end_holds_under_jit_and_in_a_simulation():
    def follow(mdp):
        return jg.distribution(mdp, None, 1, 3)[-1], jg.stationary(mdp)

    assert_allclose(jax.jit(follow)(shuttle("ragged")), [[0, 1]] * 2)
    path = jg.simulate(jax.random.key(0), shuttle(), None, 1, 4)
    assert_array_equal(path, [[1, 0, 1, 1], [0, 0, -1, -1]])


def test_a_step_may_end_with_some_probability():
    table = {0: {0: [(0.25, 1, 4, True), (0.75, 1, 4, False)]}, 1: {0: [(1, 0, 0, False)]}}
    mdp = jg.from_gymnasium(table, 0.9)
    jg.save("half.csv", mdp), jg.save("half.npz", mdp)
    rows = "state,next_state,probability,reward,discount,terminated\n"
    Path("rows.csv").write_text(rows + "0,1,.25,4,0,TRUE\n0,1,.75,4,.9,\n1,0,1,0,.9,no\n")
    loaded = [jg.load(name) for name in ("half.csv", "half.npz", "rows.csv")]
    for model in mdp, mdp.replace(reward=[4, 0]), jg.with_memory(mdp, [0]), *loaded:
        assert_allclose(jg.evaluate(model)[0], 4 / (1 - 0.75 * 0.81))
        assert_allclose(jg.evaluate(model.replace(discount=1))[0], 16)
        assert_allclose(jg.distribution(model, None, 0, 2)[2], [0.75, 0.25])
    states = jg.simulate(jax.random.key(0), mdp, None, np.zeros(4000, int), 4)[0]
    assert abs(states[:, 2].mean() - 0.25) < 0.03


def test_taxi_keeps_its_ends_under_a_new_discount():
    env = gymnasium.make(next(x for x in gymnasium.registry if x.startswith("Taxi")))
    taxi, expected = jg.from_gymnasium(env, 0.99), jg.solve(jg.from_gymnasium(env, 0.9))
    jg.save("taxi.npz", taxi), jg.save("taxi.csv", taxi)
    for model in taxi.replace(discount=0.9), jg.load("taxi.npz", discount=0.9):
        assert_allclose(jg.solve(model).utility, expected.utility)
    assert_allclose(jg.solve(jg.load("taxi.csv", discount=0.9)).utility, expected.utility)
    states, actions = jax.device_get(jg.simulate(jax.random.key(0), taxi, expected.policy, 1, 40))
    paid = np.where(actions < 0, 0, np.asarray(taxi.reward)[states, actions])
    assert_allclose(paid @ 0.9 ** np.arange(40), expected.utility[1])


def test_an_episode_ends_in_continuous_time():
    machine = jg.from_rates([[0, 2], [5, 0]]).replace(ends=[True, False])
    assert_allclose(jg.distribution(machine, None, 0, times=[1.0])[0, 0], np.exp(-2))


def test_ends_go_by_labels_and_are_checked():
    names = {"states": ["a", "b"]}
    mdp = jg.MDP(
        forms.dense(INDEX, SURELY), 1, 0.5, ends=pd.Series({"b": False, "a": True}), **names
    )
    assert_allclose(jg.evaluate(mdp), [1, 1.5])
    assert_allclose(jg.evaluate(mdp.replace(ends=None, discount=0.5)), 2)
    with pytest.raises(ValueError, match="Give discount too"):
        mdp.replace(ends=None)
    with pytest.raises(ValueError, match=r"ends\[state=1, action=0\] is 2"):
        shuttle(ends=[0, 2])


def test_stack_gives_every_model_what_one_of_them_has():
    plain = jg.MDP(forms.dense(INDEX, SURELY), [5, -1], [[[0.5, 0.5]]])
    both = jg.stack([shuttle(), plain])
    assert_allclose(jg.evaluate(both), [[5, 3.5], [6, 2]])
    assert_allclose(jg.evaluate(both.replace(discount=0.5)), [[5, 1.5], [6, 2]])
    with pytest.raises(ValueError, match=r"models\[1\] has the shape"):
        jg.stack([plain, jg.examples.cliff()])
    for solver in jg.solve, jg.evaluate, jg.certify, jg.solve_total, jg.spectral_radius:
        with pytest.raises(ValueError, match=r"stack\(models\)"):
            solver([plain, plain])
