"""Gains that the rounding of a large utility would hide."""

import jax
import numpy as np
import pytest

import jaxgamma as jg
from tests import oracle


def best_policy(transition, reward, gamma):
    """Textbook policy iteration, in the dtype of its arguments."""
    states, policy = np.arange(len(reward)), reward.argmax(1)
    for _ in range(20):
        system = np.eye(len(states), dtype=reward.dtype) - gamma * transition[states, policy]
        policy = (
            reward + gamma * transition @ np.linalg.solve(system, reward[states, policy])
        ).argmax(1)
    return policy


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", [jg.solve, jax.jit(jg.solve)], ids=["plain", "jit"])
def test_float32_picks_no_more_wrong_policies_than_the_textbook(route):
    rng, gamma = np.random.default_rng(0), np.float32(0.9999)
    transition = rng.dirichlet(np.ones(30), (100, 30, 4)).astype(np.float32)
    reward = (rng.normal(size=(100, 30, 4)) + 1).astype(np.float32)
    pairs = list(zip(transition, reward, strict=True))
    exact = np.array(
        [best_policy(t.astype(float), r.astype(float), float(gamma)) for t, r in pairs]
    )
    textbook = np.array([best_policy(t, r, gamma) for t, r in pairs])
    found = route(jg.MDP(transition, reward, gamma))
    assert found.utility.dtype == np.float32
    assert (found.policy != exact).any(1).sum() <= min((textbook != exact).any(1).sum(), 1)


def loop_or_leave(rewards, discounts, prize):
    """A cycle whose every state may also leave, for the prize."""
    size = len(rewards)
    transition, reward = np.zeros((size + 1, 2, size + 1)), np.zeros((size + 1, 2))
    transition[np.arange(size), 0, (np.arange(size) + 1) % size] = 1
    transition[:, 1, size] = transition[size, 0, size] = 1
    discount = np.ones_like(reward)
    reward[:size, 0], reward[:size, 1], discount[:size, 0] = rewards, prize, discounts
    return transition, reward, discount


@pytest.mark.parametrize("prize", [1e15, -1e17, 1e150])
@pytest.mark.parametrize(
    ("rewards", "discounts", "status"),
    [
        ([1, 0], [1, 1], "UNBOUNDED"),
        ([3, -2], [1, 1], "UNBOUNDED"),
        ([1e-9, 1e-9], [1, 1], "UNBOUNDED"),
        ([1, 0], [2, 0.5], "UNBOUNDED"),
        ([2, -2], [1, 1], "OK"),
        ([2, -3], [1, 1], "OK"),
    ],
)
def test_a_loop_that_gains_is_unbounded_beside_any_reward(rewards, discounts, status, prize):
    arrays = loop_or_leave(rewards, discounts, prize)
    batch = jg.MDP(*(np.stack([x] * 20) for x in arrays))
    assert jg.solve(jg.MDP(*arrays)).status == jg.Status[status]
    assert (jg.solve(batch).status == jg.Status[status]).all()
    assert np.isin(
        jax.jit(jg.solve)(batch).status, [jg.Status[status], jg.Status.NOT_CONVERGED]
    ).all()
    assert np.isnan(jg.optimizing_mdp(batch, 0.5).reward).all() == (status != "OK")


def test_total_reward_sees_a_small_gain_inside_a_loop_of_large_rewards():
    transition = np.eye(2)[[[0, 1], [0, 0]]]
    assert (
        jg.solve_total(jg.MDP(transition, [[1, 1e18], [-2e18, -2e18]], 1)).utility == np.inf
    ).all()


def three_ways(transition, reward, discount):
    """The solutions of a batch of 20 models: one by one, together, and under `jit`."""
    batch = jg.MDP(transition, reward, discount)
    alone = jax.tree.map(lambda *x: np.stack(x), *map(jg.solve, batch))
    return batch, jax.device_get([alone, jg.solve(batch), jax.jit(jg.solve)(batch)])


def test_of_two_actions_with_one_row_the_one_that_pays_more_is_taken():
    cases = [(1, 1.01, 1 - 1e-12), (1, 1 + 1e-6, 1 - 1e-8), (1, 1 + 1e-12, 1 - 1e-12)]
    cases += [(1e-300, 2e-300, 0.5), (-2, -1.99, 1 - 1e-12)]
    *rewards, gamma = np.array(cases * 4).T
    reward = np.broadcast_to(np.stack(rewards, 1)[:, None], (20, 3, 2))
    for found in three_ways(np.full((20, 3, 2, 3), [0.5, 0.25, 0.25]), reward, gamma)[1]:
        assert (found.policy == 1).all()


def test_the_bound_covers_what_a_nearly_tied_policy_loses():
    rng, pairs = np.random.default_rng(0), (20, 3, 2)
    patience = 10.0 ** -rng.integers(6, 13, 20)
    reward = 1 + rng.integers(-100, 100, pairs) * 2.2e-16 / patience[:, None, None]
    reward[::4] = 1e-300 * rng.normal(size=(5, 3, 2))
    patience[::4] = 0.1
    batch, solutions = three_ways(np.eye(3)[rng.integers(3, size=pairs)], reward, 1 - patience)
    for i, model in enumerate(map(oracle.Exact, jax.device_get(batch))):
        best = model.solve()[1]
        for found in solutions:
            assert max(best - model.utility(found.policy[i])) <= found.error_bound[i]
            assert i % 4 or model.utility(found.policy[i]) == list(best)
