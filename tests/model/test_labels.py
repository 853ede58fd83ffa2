"""Pandas objects go by their labels. Each is shuffled, and compared with plain arrays."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg

STATES, ACTIONS = ["new", "worn", "broken"], ["run", "mend"]
RNG = np.random.default_rng(0)
T, R, G = RNG.dirichlet(np.ones(3), (3, 2)), RNG.normal(size=(3, 2)), RNG.uniform(0, 0.9, (3, 2))
MASK = np.array([[True, False], [True, True], [False, True]])
NAMED = jg.MDP(T, R, G, MASK, states=STATES, actions=ACTIONS)


def by_pair(x):
    return pd.DataFrame(x, STATES, ACTIONS).iloc[[2, 0, 1], ::-1]


def by_step(x):
    return pd.DataFrame(x, STATES, STATES).iloc[[1, 2, 0], [2, 0, 1]]


def stacked(x, columns=STATES):
    rows = pd.MultiIndex.from_product([STATES, ACTIONS])
    return pd.DataFrame(x.reshape(6, -1), rows, columns).iloc[[3, 5, 0, 1, 4, 2]]


def by_name(mdp, x):
    return dict(zip(mdp.states, np.asarray(x), strict=True))


@pytest.mark.parametrize(
    "build",
    [
        lambda: jg.MDP(T, by_pair(R), by_pair(G), by_pair(MASK), states=STATES, actions=ACTIONS),
        lambda: jg.MDP(stacked(T).iloc[:, ::-1], by_pair(R), by_pair(G), by_pair(MASK)),
        lambda: jg.MDP(
            stacked(T).drop([("new", "mend"), ("broken", "run")]), by_pair(R).stack(), by_pair(G)
        ),
        lambda: jg.MDP(T, 0, 0, states=STATES, actions=ACTIONS).replace(
            reward=by_pair(R), discount=by_pair(G), available=by_pair(MASK).astype("boolean")
        ),
        lambda: jg.from_toolbox(
            [by_step(T[:, 0]), by_step(T[:, 1]).iloc[::-1]],
            *(pd.DataFrame(x, STATES).iloc[::-1] for x in (R, G, MASK)),
        ),
        lambda: jg.MDP(
            scipy.sparse.csr_array(T.reshape(6, 3)),
            pd.DataFrame(R, STATES, ACTIONS),
            by_pair(G),
            by_pair(MASK),
        ),
    ],
)
def test_constructors(build):
    mdp = build()
    assert by_name(mdp, jg.solve(mdp).utility) == pytest.approx(
        by_name(NAMED, jg.solve(NAMED).utility)
    )


def test_a_chain_from_frames_by_step_and_a_batch_of_them():
    paid = RNG.normal(size=(3, 3))
    expected = np.linalg.solve(np.eye(3) - 0.9 * T[:, 0], (T[:, 0] * paid).sum(1))
    chain = jg.markov_chain(by_step(T[:, 0]), by_step(paid).iloc[::-1], 0.9)
    assert by_name(chain, jg.evaluate(chain)) == pytest.approx(by_name(NAMED, expected))
    batch = jg.markov_chain([by_step(T[:, 0]), by_step(T[:, 1]).iloc[::-1]], states=STATES)
    assert_allclose(batch.transition[:, :, 0], T.swapaxes(0, 1))


def test_labels_name_the_states_and_a_default_index_does_not():
    rows, reward = [[0.9, 0.1], [0, 1]], pd.Series({"dead": 0, "well": 1})
    assert jg.evaluate(jg.markov_chain(rows, reward, 0.9, states=["well", "dead"]))[
        0
    ] == pytest.approx(1 / 0.19)
    assert jg.markov_chain(rows, reward, 0.9).states == ("dead", "well")
    assert jg.markov_chain(pd.DataFrame(rows), pd.Series([1, 0])).states is None
    assert jg.markov_chain(pd.DataFrame(rows, columns=["a", "b"])).states == ("a", "b")


def test_a_state_with_a_column_but_no_row_is_terminal():
    frame = pd.DataFrame([[0.75, 0.25], [0.4, 0.6]], ["door", "shelf"], ["shelf", "till"])
    for reward in 1, pd.Series({"shelf": 1, "door": 1}), frame * 0 + 1:
        with pytest.warns(UserWarning, match="Terminal states: till"):
            shop = jg.markov_chain(frame, reward)
        assert shop.terminal.tolist() == [False, False, True]
        assert jg.distribution(shop, None, "door", 2)[2, 2] == pytest.approx(0.7)
        assert_allclose(jg.evaluate(shop), [1 + 0.75 / 0.6, 1 / 0.6, 0])
    with pytest.raises(ValueError, match=r"state='till'.* is 5, but the state is terminal"):
        jg.markov_chain(frame, pd.Series({"door": 0, "shelf": 0, "till": 5}))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: NAMED.replace(reward=by_pair(R).rename({"worn": "wron"})),
            "'wron', which is no state",
        ),
        (lambda: NAMED.replace(discount=by_pair(G).drop("worn")), "no entry for the state 'worn'"),
        (lambda: NAMED.replace(reward=by_pair(R).iloc[[0, 1, 2, 2]]), "'worn' .* more than once"),
        (lambda: jg.evaluate(NAMED, by_pair(MASK / 1).rename(columns=str.upper)), "'MEND'"),
        (lambda: jg.distribution(jg.markov_chain([[1]]), None, pd.Series({"a": 1.0}), 1), "'a'"),
        (lambda: jg.markov_chain(by_step(T[:, 0]).rename(columns=str.upper)), "no label is both"),
        (lambda: jg.markov_chain(by_step(T[:, 0]), states=[*STATES, "sold"]), "'sold'"),
        (lambda: jg.MDP(by_step(T[:, 0]), 0, 1), "use markov_chain"),
    ],
)
def test_a_label_that_does_not_match_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_costs_features_and_rates():
    one = jg.MDP(np.ones((1, 2, 1)), [[0, 2]], 0.9, actions=["rest", "push"])
    cost = pd.DataFrame([[1, 0]], columns=["push", "rest"])
    assert jg.solve_constrained(one, 0, [cost], [4]).utility == pytest.approx(8)
    features, policy = RNG.normal(size=(3, 2, 4)), [0, 1, 1]
    labelled = stacked(features, list("wxyz"))
    assert_allclose(*(jg.successor(NAMED, policy, features=x) for x in (labelled, features)))
    assert_allclose(
        jg.tabular(
            T, features=labelled.sort_index(key=lambda x: x.map((STATES + ACTIONS).index))
        ).build.features,
        features,
    )
    rates = jg.from_rates(stacked(T), by_pair(R), by_pair(G), states=STATES, actions=ACTIONS)
    assert_allclose(jg.solve(rates).utility, jg.solve(jg.from_rates(T, R, G)).utility)


def test_evidence_is_matched_with_the_model():
    policies, values = np.array([[0, 0, 1], [0, 1, 1]]), RNG.normal(size=(2, 3))
    frames = (pd.DataFrame(x, columns=STATES) for x in (policies, values))
    labelled = jg.Utilities(next(frames).iloc[:, ::-1], next(frames).iloc[:, [1, 2, 0]])
    loss = jax.jit(lambda evidence: evidence.loss(NAMED))
    assert loss(labelled) == pytest.approx(jg.Utilities(policies, values).loss(NAMED))


def test_names_that_are_numbers():
    still = jg.markov_chain(np.eye(3), states=[1, 2, 3])
    for start in 1, np.int64(1), jax.numpy.array(1):
        with pytest.raises(ValueError, match="'2' for the state at position 1, or '1' for"):
            jg.distribution(still, None, start, 0)
    with pytest.raises(ValueError, match="position or a name"):
        jg.simulate(jax.random.key(0), still, None, [2, 2], 1)
    assert_array_equal(jg.distribution(still, None, "1", 0), [[1, 0, 0]])
    shuffled = jg.markov_chain(np.eye(3), states=[2, 0, 1])
    assert_array_equal(
        jg.distribution(shuffled, None, pd.Series({0: 1.0, 1: 0, 2: 0}), 0), [[0, 1, 0]]
    )
    with pytest.raises(ValueError, match="has 0, which is no state"):
        still.replace(reward=pd.Series([1, 2, 3]))


@pytest.mark.parametrize(
    ("start", "cause"),
    [([0, 0, 1], "states or a distribution"), ([0.5, 0.2, 0], "sums to 0.7"), (3, "0 to 2")],
)
def test_simulate_checks_its_start(start, cause):
    with pytest.raises(ValueError, match=cause):
        jg.simulate(jax.random.key(0), NAMED, [0, 0, 1], start, 1)


def test_a_polars_frame_goes_by_its_labels():
    moves = pl.DataFrame({"wet": [0.1, 0.5], "dry": [0.9, 0.5]})
    named = moves.insert_column(0, pl.Series("from", ["dry", "wet"]))[::-1]
    paid = pl.DataFrame({"state": ["wet", "dry"], "reward": [0, 1]})
    for frame in named.drop("from")[::-1], named:
        chain = jg.markov_chain(frame, paid, 0.9, states=["dry", "wet"])
        assert_allclose(chain.transition[:, 0], [[0.9, 0.1], [0.5, 0.5]])
        assert_allclose(chain.reward[:, 0], [1, 0])
    assert jg.markov_chain(named.drop("from")).states == ("wet", "dry")
    cliff = jg.examples.cliff()
    for policy in (
        pl.DataFrame({"down": [0.0, 1, 1], "stay": [1.0, 0, 0]}),
        pl.DataFrame({"state": ["high", "low", "middle"], "action": ["down", "stay", "down"]}),
    ):
        assert_allclose(jg.evaluate(cliff, policy), [100, 80, 70])


def test_an_empty_frame_is_refused_as_bad_input():
    with pytest.raises(jg.InputError, match="none of them empty"):
        jg.markov_chain(pd.DataFrame())
