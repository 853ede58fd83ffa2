import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests.oracle import Exact


def test_an_errand_needs_memory():
    """The shop pays, but only for someone who has been to the bank since the last visit."""
    hall, bank, shop = np.eye(3)
    town = jg.MDP(
        [[bank, shop], [hall, hall], [hall, hall]], 0, 0.9, states=("hall", "bank", "shop")
    )
    errand = jg.with_memory(
        town, [[0, 1, 0], [1, 1, 0]], reward=[[0, 0, 0], [0, 0, 1]], memories=("broke", "cash")
    )
    best = jg.solve(errand)
    assert errand.states[3] == "hall, cash"
    assert best.policy.reshape(2, 3)[:, 0].tolist() == [0, 1]
    assert_allclose(best.utility[0], 0.9**3 / (1 - 0.9**4))
    forgetful = [Exact(errand).utility(p * 2)[0] for p in itertools.product((0, 1), repeat=3)]
    assert max(forgetful) == 0


@pytest.mark.parametrize("sparse", [False, True])
def test_utility_is_the_sum_over_histories(sparse):
    rng, shape = np.random.default_rng(0), (2, 3, 2, 3)
    transition = np.asarray(jg.random_mdp(jax.random.key(0), 3, 2).transition)
    update, reward, discount = (
        rng.integers(2, size=shape),
        rng.normal(size=shape),
        rng.random(shape),
    )
    order = np.broadcast_to([2, 0, 1], transition.shape)
    rows = jg.Successors(order, transition[..., [2, 0, 1]]) if sparse else transition
    internal = jg.with_memory(jg.MDP(rows, 0, 1), update, reward=reward, discount=discount)

    def best(m, s, steps):
        return steps and max(
            sum(
                p
                * (
                    reward[m, s, a, t]
                    + discount[m, s, a, t] * best(update[m, s, a, t], t, steps - 1)
                )
                for t, p in enumerate(transition[s, a])
            )
            for a in range(2)
        )

    expected = [best(m, s, 3) for m in range(2) for s in range(3)]
    assert_allclose(jg.solve_finite(internal, 3).utility[0], expected)


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        ([[0, 0, 2], [0, 0, 0]], r"update\[0, 2\] is 2"),
        ([[0, 1], [0, 1]], "shape"),
        ([0.5], "integers"),
    ],
)
def test_bad_updates(update, cause):
    with pytest.raises(ValueError, match=cause):
        jg.with_memory(jg.examples.cliff(), update)
