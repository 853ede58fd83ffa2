"""A model keeps its order and its names, and nothing is read in two ways."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests.forms import FORMS

KEY = jax.random.key(0)
LOG = "state,action,reward,next_state\n1,1,0,1\n1,0,1,1\n0,0,0,0\n0,1,2,0\n"


def test_numbers_keep_their_numbers():
    Path("log.csv").write_text(LOG)
    mdp = jg.from_log("log.csv", discount=0.5)
    assert_allclose(jg.solve(mdp).utility, [4, 2])
    assert_allclose(jg.evaluate(mdp, [0, 0]), [0, 2])
    assert jg.from_log([10, 9, -1, 10]).states == ("-1", "9", "10")


def test_states_and_actions_fix_the_order():
    Path("log.csv").write_text(LOG)
    with pytest.warns(UserWarning, match="Terminal states: 2, 3"):
        mdp = jg.from_log("log.csv", discount=0.5, states=4, actions=[1, 0, 7])
    assert mdp.actions == ("1", "0", "7")
    assert_array_equal(mdp.terminal, [False, False, True, True])
    assert_allclose(jg.evaluate(mdp, jg.solve(mdp).policy), [4, 2, 0, 0])
    with pytest.raises(jg.InputError, match="could be a position or a name"):
        jg.evaluate(mdp, [0, 0, 0, 0])
    with pytest.raises(jg.InputError, match=r"line 2 .* the state '1' is not listed"):
        jg.from_log("log.csv", states=1)


def test_categories_give_the_order():
    steps = {"state": ["a", "b"], "next_state": ["b", "a"]}
    frames = (
        pd.DataFrame(steps, dtype=pd.CategoricalDtype(["b", "a"])),
        pl.DataFrame(steps, dict.fromkeys(steps, pl.Enum(["b", "a"]))),
    )
    assert [jg.from_log(x).states for x in frames] == [("b", "a")] * 2


def test_our_own_log_of_river_swim_comes_back():
    river = jg.examples.river_swim()
    path = jg.rollout(KEY, river, np.tile([0.1, 0.9], (6, 1)), np.full(20, 3), 500)
    estimate = jg.from_log(jg.to_frame(river, path))
    assert estimate.actions == river.actions
    assert_allclose(estimate.discount, 0.95)
    assert_allclose(jg.evaluate(river, jg.solve(estimate))[0], 6138, rtol=1e-3)
    assert_allclose(jg.from_log(jg.to_frame(river, path), discount=0.5).discount, 0.5)
    with pytest.raises(jg.InputError, match="to_frame"):
        jg.from_log(path)


def test_a_discount_of_zero_is_logged_as_no_end():
    cycle = jg.markov_chain([[0, 1], [1, 0]], [1, 2], [0, 0.9])
    path = jg.rollout(KEY, cycle, None, 0, 7)
    for log in jg.to_frame(cycle, path), jg.to_frame(path):
        assert_allclose(jg.solve_average(jg.from_log(log)).gain, 1.5)
    assert jg.to_frame(cycle, jg.rollout(KEY, cycle, None, 0, 0)).empty


def test_a_restart_is_logged_with_the_discount_of_the_model():
    world = jg.examples.gridworld(["..G"], discount=0.5)
    again = jg.from_log(jg.to_frame(world, jg.rollout(KEY, world, "right", 0, 7, restart=True)))
    assert (again.states, again.actions, again.ends) == (world.states, world.actions, None)
    assert_allclose(jg.successor(again), jg.successor(world, "right"))


def test_a_solution_goes_by_its_names():
    cliff = jg.examples.slippery_cliff()
    other = permuted(cliff, [2, 0, 1], [1, 0])
    solution, best = jg.solve(other), [100, 80, 182.5]
    assert_allclose(jg.evaluate(cliff, solution), best)
    assert_allclose(jg.evaluate(cliff, pickle.loads(pickle.dumps(solution))), best)
    assert_allclose(jg.evaluate(cliff, jg.solve_soft(other, 1e-3)), best)
    assert_allclose(jg.solve(jg.optimizing_mdp(cliff, 0.9, solution=solution)).utility, best)
    assert jg.to_frame(cliff, solution).action.tolist() == ["stay", "down", "stay"]
    plans = (jg.evaluate_finite(cliff, jg.solve_finite(x, 30), 30) for x in (cliff, other))
    assert_allclose(*plans)
    with pytest.raises(jg.InputError, match="has no state 'top'"):
        jg.evaluate(cliff.replace(states=["low", "middle", "top"]), solution)
    with pytest.raises(jg.InputError, match="takes the action 'down'"):
        jg.evaluate(cliff.replace(actions=["stay", "jump"]), solution)


def test_a_named_solution_is_still_a_tuple_and_a_pytree():
    cliff = jg.examples.cliff()
    solution = jg.solve(permuted(cliff, [2, 0, 1], [1, 0]))
    utility, *_ = solution
    assert isinstance(solution, jg.Solution)
    assert utility is solution.utility
    carried, stacked = jax.lax.scan(lambda x, _: (x, x._replace(iterations=0)), solution, length=2)
    assert_allclose(jax.jit(jg.evaluate)(cliff, carried), [100, 80, 70])
    assert_allclose(jg.evaluate(cliff, jax.vmap(lambda x: x)(stacked)), [[100, 80, 70]] * 2)


def test_a_labelled_series_is_no_batch():
    shared, by_state = (
        jg.examples.cliff()[None],
        pd.Series({"high": 0.3, "low": 0.1, "middle": 0.2}),
    )
    found = jg.evaluate(shared.replace(discount=by_state), "stay")
    assert_allclose(found, [[10 / 0.9, 0, 25 / 0.7]])
    found = jg.evaluate(shared.replace(discount=0.5, ends=by_state > 0.25), "stay")
    assert_allclose(found, [[20, 0, 25]])
    assert shared.replace(discount=pd.Series([0.1, 0.2])).batch_shape == (2,)
    with pytest.raises(jg.InputError, match="by state or by instance"):
        shared.replace(discount=pd.Series([0.1, 0.2, 0.3]))


def test_square_shapes_are_refused_and_each_meaning_can_be_written():
    mdp = jg.random_mdp(KEY, 2, 2, discount=0.9)
    reward, one_hot = np.asarray(mdp.reward), [[0, 1], [1, 0]]
    with pytest.raises(jg.InputError, match=r"reward\[None\].*reward\[:, :, None\]"):
        jg.MDP(mdp.transition[None], reward, 0.9)
    assert_array_equal(mdp[None].replace(reward=reward[None]).reward, [reward])
    assert_array_equal(mdp[None].replace(reward=reward[:, :, None]).reward[..., 0], reward)
    with pytest.raises(jg.InputError, match=r"give floats.*jnp\.array"):
        jg.evaluate(mdp, one_hot)
    assert_allclose(jg.evaluate(mdp, np.array(one_hot, float)), jg.evaluate(mdp, [1, 0]))
    assert_allclose(jg.evaluate(mdp, jnp.array(one_hot))[0], jg.evaluate(mdp, [0, 1]))


def test_starts_broadcast_as_in_numpy():
    cliff, policies, starts = jg.examples.cliff(), [[0, 0, 0], [0, 1, 1]], [[1, 2], [2, 1]]
    for mdp in cliff, cliff[None]:
        states = jg.simulate(KEY, mdp, policies, starts, 2)[0]
        assert_array_equal(states[..., 1], [[1, 1], [2, 0]])
    with pytest.raises(jg.InputError, match="must be one key"):
        jg.rollout(jax.random.split(KEY), cliff, "stay", 0, 2)


def test_a_chain_needs_no_policy_for_its_occupancy():
    assert_allclose(jg.occupancy(jg.markov_chain([[1]], discount=0.5), start=0), [[2]])


def test_models_that_keep_different_originals_can_be_stacked():
    ring = jg.Successors(np.array([[[1, 0]], [[2, 1]], [[0, 2]]]), np.full((3, 1, 2), 0.5))
    mdp = jg.MDP(ring, [[[1, 2, 3]]], [[[0.1, 0.2, 0.3]]])
    models = [mdp, mdp.replace(discount=0.5), mdp.replace(reward=1)]
    assert_allclose(jg.evaluate(jg.stack(models)), list(map(jg.evaluate, models)))


def permuted(mdp, states, actions):
    """A dense model with no ends, in another order."""
    pairs = np.ix_(states, actions)
    return jg.MDP(
        mdp.transition[pairs][..., np.array(states)],
        *(x[pairs] for x in (mdp.reward, mdp.discount, mdp.available)),
        states=np.array(mdp.states)[states],
        actions=np.array(mdp.actions)[actions],
    )


def drawn(seed, form, shuffled=False):
    """A random model with names, terminal states and ends. `shuffled` changes only its order."""
    rng = np.random.default_rng(seed)
    index, chance = rng.integers(5, size=(5, 3, 2)), rng.dirichlet([1, 1], (5, 3))
    terminal, available = (
        rng.permutation(5) < 2,
        rng.permuted(np.tile([1, 1, 0], (5, 1)), axis=1) > 0,
    )
    reward, discount = rng.normal(size=(5, 3)) * ~terminal[:, None], rng.uniform(0.3, 0.95, (5, 3))
    ends = rng.choice([0, 0, 0.5, 1], (5, 3))
    s, a = (rng.permutation(n) if shuffled else np.arange(n) for n in (5, 3))
    pairs = np.ix_(s, a)
    return jg.MDP(
        FORMS[form](np.argsort(s)[index[pairs]], (chance * ~terminal[:, None, None])[pairs]),
        *(x[pairs] for x in (reward, discount, available)),
        states=np.array(list("edcba"))[s],
        actions=np.array(list("zxy"))[a],
        ends=ends[pairs],
        terminal=terminal[s],
    )


def results(mdp, policy):
    """Of every solver, with the states in alphabetical order."""
    order = np.argsort(mdp.states)
    by_state = [
        jg.solve(mdp).utility,
        jg.solve_soft(mdp).utility,
        jg.solve_total(mdp).utility,
        jg.solve_average(mdp).gain,
        jg.solve_finite(mdp, 4, final=dict.fromkeys(mdp.states, 1)).utility[0],
        jg.evaluate(mdp, policy),
        jg.successor(mdp, policy)[:, order[0]],
        jg.occupancy(mdp, policy, "a").sum(1),
        jg.stationary(mdp, policy, "b"),
        jg.distribution(mdp, policy, "c", 3)[-1],
        jg.hitting(mdp, policy, "d").probability,
        jg.certify(mdp).weights,
        jg.spectral_radius(mdp) + 0 * order,
        jg.solve_soft(mdp.replace(discount=0.9, reward=-1)).utility,
    ]
    return np.array(by_state)[:, order]


def saved(mdp, suffix):
    jg.save(f"model.{suffix}", mdp)
    return jg.load(f"model.{suffix}")


@pytest.mark.parametrize("seed", range(6))
def test_nothing_that_keeps_a_model_changes_its_results(seed):
    form = ["dense", "successors", "ragged"][seed % 3]
    mdp = drawn(seed, form)
    policy, going_on = jg.solve(mdp), mdp.discount / np.where(mdp.ends < 1, 1 - mdp.ends, 1)
    fields = "transition", "reward", "available", "states", "actions", "terminal"
    copies = [mdp.replace(**{name: getattr(mdp, name)}) for name in fields]
    copies += [mdp.replace(discount=going_on), mdp.replace(ends=mdp.ends, discount=going_on)]
    copies += [saved(mdp, suffix) for suffix in ("npz", "csv", "tsv", "xlsx")]
    copies += [jg.load(jg.to_frame(mdp)), jg.stack([mdp, mdp])[1], mdp[None][0]]
    assert {(x.states, x.actions) for x in copies} == {(mdp.states, mdp.actions)}
    expected = results(mdp, policy)
    for number, copy in enumerate([*copies, drawn(seed, form, shuffled=True)]):
        assert_allclose(results(copy, policy), expected, 1e-12, 1e-12, err_msg=f"copy {number}")
