"""Batch axes broadcast as in NumPy, and what the instances share is never copied."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from tests.routes import ROUTES

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
T = RNG.dirichlet(np.ones(4), (4, 3))
REWARDS, GAMMAS = RNG.normal(size=(2, 4, 3)), np.array([0.5, 0.9])
POLICIES = RNG.dirichlet(np.ones(3), (5, 4))

CALLS = {
    "evaluate": jg.evaluate,
    "successor": jg.successor,
    "features": lambda m, p: jg.successor(m, p, features=np.eye(4)[:, :2]),
    "radius": jg.spectral_radius,
    "q_values": lambda m, p: jg.q_values(m, p[..., 0]),
    "initial": lambda m, p: jg.solve(m, initial=p.argmax(-1)).utility,
    "temperature": lambda m, p: jg.solve_soft(m, p[..., 0, 0]).utility,
    "final": lambda m, p: jg.solve_finite(m, 3, final=p[..., 0]).utility,
    "evaluate_finite": lambda m, p: jg.evaluate_finite(m, p, 3),
    "function of the step": lambda m, p: jg.evaluate_finite(m, lambda t: p, 3),
    "distribution": lambda m, p: jg.distribution(m, p, 0, 3),
    "start": lambda m, p: jg.occupancy(
        m, [0, 1, 2, 0], np.pad(p[..., 0, :], [(0, 0)] * (p.ndim - 2) + [(0, 1)])
    ),
    "stationary": jg.stationary,
    "induced_chain": lambda m, p: jg.evaluate(jg.induced_chain(m, p)),
    "value_gap": lambda m, p: jg.value_gap(m, p, 0.7).regret,
    "gamma": lambda m, p: jg.solve(jg.optimizing_mdp(m, p[..., 0, 0])).q,
    "duration": lambda m, p: jg.solve_average(m, duration=p).gain,
}


@pytest.mark.parametrize("name", CALLS)
def test_every_combination_equals_the_single_calls(name):
    call, models = CALLS[name], jg.MDP(T[None], REWARDS, GAMMAS)
    each = [
        [call(jg.MDP(T, r, g), p) for p in POLICIES] for r, g in zip(REWARDS, GAMMAS, strict=True)
    ]
    assert_allclose(call(models[:, None], POLICIES), each, rtol=1e-11, atol=1e-12)
    assert_allclose(call(models[0], POLICIES), each[0], rtol=1e-11, atol=1e-12)
    with pytest.raises(ValueError, match=r"models\[:, None\]"):
        call(models, POLICIES)


def test_samples_have_the_joint_batch_axes():
    models = jg.MDP(T[None], REWARDS, GAMMAS)
    policies = jg.random_policy(KEY, models, batch=5)
    states, actions = jg.simulate(KEY, models, policies, 0, 6)
    assert states.shape == (5, 2, 6)
    assert_array_equal(actions, np.take_along_axis(policies, states, -1))
    assert jg.td_learning(KEY, models, policies, 2).shape == (5, 2, 4)
    assert jg.step(KEY, models, 0, 1).reward.tolist() == REWARDS[:, 0, 1].tolist()


def test_solutions_stand_for_their_policies():
    mdp = jg.MDP(T, REWARDS[0], 0.9)
    best, plan = jg.solve(mdp), jg.solve_finite(mdp, 4, final=[9, 0, 0, -9])
    assert len(np.unique(plan.policy, axis=0)) > 1
    assert_allclose(jg.evaluate(mdp, best), best.utility)
    for model in mdp, lambda _: mdp:
        assert_allclose(jg.evaluate_finite(model, plan, 4, final=[9, 0, 0, -9]), plan.utility)
    by_hand = jg.distribution(mdp, lambda t: plan.policy[t], 0, 3)
    assert_allclose(jg.distribution(mdp, plan, 0, 3), by_hand)
    states, actions = jg.simulate(KEY, mdp, plan, 0, 4)
    assert_array_equal(actions, plan.policy[np.arange(4), states])
    with pytest.raises(ValueError, match="changes with the step"):
        jg.evaluate(mdp, plan)
    with pytest.raises(ValueError, match="plan for 4 steps"):
        jg.evaluate_finite(mdp, plan, 5)


def test_a_shared_array_keeps_its_one_row(tmp_path):
    models = jg.MDP(T, REWARDS[0], 0.9)[None].replace(discount=np.linspace(0.1, 0.9, 5))
    jg.save(tmp_path / "m.npz", models)
    for kept, shape in [
        (models, (5,)),
        (jg.load(tmp_path / "m.npz"), (5,)),
        (models[1:4], (3,)),
        (models[[4, 0]], (2,)),
        (models[np.arange(5) > 2], (2,)),
        (models[:, None], (5, 1)),
    ]:
        assert kept.batch_shape == shape
        assert kept.transition.size == T.size
        assert kept.reward.size == 12
    assert_allclose(models[[4, 0]].discount[:, 0, 0], [0.9, 0.1])
    assert_allclose(models[3].transition, T)
    assert jg.stack(models).transition.shape == (5, 4, 3, 4)
    assert "batch (5,)" in repr(models)


def test_a_bad_value_names_its_instance():
    with pytest.raises(ValueError, match=r"discount\[instance=1, state=0, action=0\] is -1"):
        jg.MDP(T[None], REWARDS[:1], [0.5, -1])


def episodic(form):
    """A reward decides which actions are available, and whether the last state is terminal."""
    transition, rewards = T.copy(), RNG.normal(size=(3, 4, 3)) - 2
    transition[3] = np.eye(4)[3]
    rewards[:2, 3], rewards[1, :3, 0], rewards[2, :3, 1] = 0, -np.inf, -np.inf
    rows = {
        "dense": transition,
        "successors": jg.Successors(np.broadcast_to(np.arange(4), T.shape), transition),
        "scipy": scipy.sparse.csr_array(transition.reshape(12, 4)),
    }[form]
    return jg.MDP(rows, 0, 1.0)[None].replace(reward=rewards), [
        jg.MDP(rows, r, 1.0) for r in rewards
    ]


@pytest.mark.parametrize("form", ["dense", "successors", "scipy"])
@pytest.mark.parametrize("solver", [jg.solve, jg.solve_total, jg.solve_average, jg.solve_soft])
def test_rewards_decide_the_masks_of_a_shared_transition(solver, form):
    models, each = episodic(form)
    assert models.terminal[:, 3].tolist() == [True, True, False]
    found = solver(models)
    for i, model in enumerate(each):
        assert_allclose(found[0][i], solver(model)[0], rtol=1e-11, atol=1e-13)
        assert_allclose(found.policy[i], solver(model).policy, atol=1e-11)


def environment(size, slow):
    """A ring mixes too slowly for sweeps."""
    transition = RNG.dirichlet(np.ones(size), (size, 3))
    if slow:
        moves = np.stack([np.roll(np.eye(size), k, 1) for k in (-1, 0, 1)], 1)
        transition = 0.8 * moves + 0.2 * moves.mean(1, keepdims=True)
    return transition


@pytest.mark.parametrize(
    ("route", "size"),
    [
        ("plain", 20),
        pytest.param("jit", 20, marks=pytest.mark.exhaustive),
        pytest.param("jit", 5, marks=pytest.mark.exhaustive),
        pytest.param("gpu, jit", 20, marks=pytest.mark.exhaustive),
        pytest.param("parallel", 60, marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_for_one_environment_agree_with_numpy(route, size):
    def calls(models, policy):
        best, soft = jg.solve(models), jg.solve_soft(models)
        return best.status, soft.status, best.policy, jg.evaluate(models, policy), best, soft

    rewards, policy = RNG.normal(size=(40, size, 3)), RNG.dirichlet(np.ones(3), size)
    rewards[7, 2, 1] = rewards[9, 2, 0] = -np.inf  # The policy takes only the second.
    policy[2] = 0.5, 0, 0.5
    for slow in False, True:
        for discount in np.where(np.arange(40) == 5, 0.8, 0.9), np.linspace(0, 1.1, 40):
            models = jg.MDP(environment(size, slow)[None], rewards, discount)
            found, expected = (ROUTES[x](calls, models, policy) for x in (route, "numpy"))
            for ours, theirs in zip(found[:4], expected, strict=False):
                assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)
            for ours, theirs in zip(found[4:], expected[4:], strict=True):
                ok = ours.status == jg.Status.OK
                error = abs(ours.utility - theirs.utility).max(1)
                assert (error <= ours.error_bound + theirs.error_bound)[ok].all()
                assert (ours.error_bound[ok] < 1e-7).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda m: jg.evaluate(m, np.full((100, 3), 1 / 3)),
        lambda m: jg.solve(m).utility,
        lambda m: jg.solve_soft(m).utility,
        lambda m: jg.solve_finite(m, 3).utility,
        lambda m: jg.evaluate_finite(m, np.zeros(100, int), 3),
    ],
)
def test_vmap_and_grad_make_no_matrix_for_each_instance(call):
    def loss(transition, rewards):
        model = jg.MDP(transition, 0.0, 0.9)
        return jax.vmap(lambda reward: call(model.replace(reward=reward)))(rewards).sum()

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (x.aval.size for x in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from sizes(inner)

    traced = jax.make_jaxpr(jax.grad(loss, (0, 1)))(jnp.ones((100, 3, 100)), jnp.ones((50, 100, 3)))
    assert 50 * 300 <= max(sizes(traced.jaxpr)) < 50 * 100 * 100


def test_a_bad_instance_spoils_no_shared_gradient():
    def loss(transition, rewards):
        return jg.evaluate(jg.MDP(transition[None], rewards, 0.9), POLICIES[0])[0].sum()

    spoiled = REWARDS.copy()
    spoiled[1, 2, 0] = np.nan
    gradient = jax.jit(jax.grad(loss))
    assert_allclose(gradient(T, spoiled), gradient(T, REWARDS), rtol=1e-12)


def test_another_reward_does_not_hide_a_bad_discount():
    replaced = jax.jit(lambda g: jg.MDP(T[None], 0, g).replace(reward=REWARDS))(np.array([-1, 0.5]))
    assert jg.solve(replaced).status.tolist() == [jg.Status.INVALID, jg.Status.OK]
