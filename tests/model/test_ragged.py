"""Rows of any length: everything that takes a model gives what it gives for the dense twin."""

import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxgamma as jg

RNG = np.random.default_rng(0)
FULL = RNG.random((5, 2, 5)) * (RNG.random((5, 2, 5)) < 0.4) + 0.1 * np.eye(5)[::-1, None]
FULL /= FULL.sum(-1, keepdims=True)
FULL[2, 0] = 0
AVAILABLE, POLICY = FULL.any(-1), np.array([0, 1, 1, 0, 1])
REWARD, DISCOUNT = RNG.normal(size=FULL.shape), RNG.uniform(0.2, 0.9, FULL.shape)


def sparse(full):
    return scipy.sparse.csr_array(full.reshape(-1, len(full)))


def twins():
    return [jg.MDP(rows, REWARD, DISCOUNT, AVAILABLE) for rows in (sparse(FULL), FULL)]


def through(path):
    def reload(mdp):
        jg.save(path, mdp)
        return jg.solve(
            jg.load(path).replace(transition=mdp.transition) if "npz" in path else jg.load(path)
        ).utility

    return reload


USES = {
    "successor": lambda m: jg.successor(m, POLICY),
    "jit": lambda m: jax.jit(jg.solve)(m).q,
    "simulate": lambda m: jg.simulate(jax.random.key(0), m, POLICY, 0, 50),
    "q_learning": lambda m: jg.q_learning(jax.random.key(0), m, 20),
    "memory": lambda m: (
        jg.solve(jg.with_memory(m, [[[[0, 1, 0, 1, 1]]], [[[1] * 5]]], discount=[0.5, 0.9])).q
    ),
    "segments": lambda m: jg.Segments(
        *[np.stack(jg.simulate(jax.random.key(k), m, POLICY, [0, 1], 4), -1) for k in (0, 1)]
    ).loss(m),
    "batch": lambda m: (
        jg.solve(
            jax.vmap(lambda g: m.replace(discount=g))(np.array([0.5, 0.9])).replace(reward=1.0)
        ).q
    ),
    "archive": through("m.npz"),
    "table": through("m.csv"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_like_the_dense_twin(use):
    assert_allclose(*map(use, twins()), rtol=1e-12)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_array", "dok_array"])
def test_any_scipy_format_with_a_sparse_reward(kind):
    rows = getattr(scipy.sparse, kind)(sparse(FULL))
    assert_allclose(jg.MDP(rows, sparse(REWARD), 0.9, AVAILABLE).reward, twins()[1].reward)


def test_as_many_entries_as_states_and_a_discount_by_tomorrow():
    ring = scipy.sparse.csr_array(np.roll(np.eye(3, dtype=int), 1, 1))
    chain = jg.markov_chain(ring, [1, 0, 0], [[0, 0.5, 2]])
    ring.data[:] = ring.indices[:] = ring.indptr[:] = 0  # The model has its own copy.
    assert_allclose(jg.evaluate(chain), [1, 0, 0])
    assert_allclose(jg.evaluate(chain.replace(reward=[0, 0, 1])), [1, 2, 1])


def test_new_transitions_keep_each_steps_reward_or_ask_for_it():
    fewer = FULL * (FULL.max(-1, keepdims=True) == FULL)
    fewer = (fewer > 0) * 1.0
    mdp, twin = twins()
    for rows in sparse(fewer), fewer:
        assert_allclose(
            jg.solve(mdp.replace(transition=rows)).q, jg.solve(twin.replace(transition=fewer)).q
        )
    with pytest.raises(ValueError, match=r"never given. Give reward too"):
        mdp.replace(transition=sparse(np.roll(FULL, 1, 2)), discount=0.5)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"shape \(10, 4\), but it must be \[S·A, S\]"):
        jg.MDP(sparse(FULL)[:, :4], 0, 0.9)
    with pytest.raises(ValueError, match=r"transition\[state=2, action=0\] sums to 0,"):
        jg.MDP(sparse(FULL), 0, 0.9)
    bad = FULL.copy()
    bad[3, 1, 1] = -1
    with pytest.raises(ValueError, match=r"state='d', action=1, next_state='b'\] is -1"):
        jg.MDP(sparse(bad), 0, 0.9, AVAILABLE, states=list("abcde"))


@pytest.mark.parametrize("source", ["table", "quantecon", "toolbox"])
def test_one_row_of_20000_successors_takes_little_memory(source):
    size = 20_000
    rows = scipy.sparse.vstack(
        [np.full((1, size), 1 / size), scipy.sparse.eye_array(size - 1, size)], "csr"
    )
    steps = rows.tocoo()
    lines = (f"{s},go,{t},{p},1" for s, t, p in zip(steps.row, steps.col, steps.data, strict=True))
    Path("m.csv").write_text("\n".join(["state,action,next_state,probability,reward", *lines]))
    pairs = {"s_indices": np.arange(size), "a_indices": np.zeros(size, int)}
    tracemalloc.start()
    mdp = {
        "table": lambda: jg.load("m.csv", discount=0.5),
        "quantecon": lambda: jg.from_quantecon(
            SimpleNamespace(R=np.ones(size), Q=rows, beta=0.5, **pairs)
        ),
        "toolbox": lambda: jg.from_toolbox([rows], [rows > 0], 0.5),
    }[source]()
    utility, peak = jg.solve(mdp).utility, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(utility, 2)
    assert peak < 2**26


def test_actions_with_names_of_their_own_are_refused():
    lines = (f"{s},leave {s},{s + 1},1,1" for s in range(30_000))
    Path("m.csv").write_text("\n".join(["state,action,next_state,probability,reward", *lines]))
    with pytest.raises(ValueError, match=r"30,000 different actions.*renumber"):
        jg.load("m.csv", discount=0.5)
