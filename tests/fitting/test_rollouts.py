"""From `rollout` to a fitted model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import log_expit, logsumexp

import jaxgamma as jg

LAYOUT = ["....G", ".~~..", ".....", "$.~.."]
CELLS = np.array(list("".join(LAYOUT)))
KINDS = "state-action", "state", "constant", "transition"
KEY = jax.random.key(0)


def world():
    plain = jg.examples.gridworld(LAYOUT, slip=0.1, reward={"G": 5, "~": -1, "$": 0.1})
    return plain.replace(discount=np.select([CELLS == "~", CELLS == "$"], [0.5, 0.8], 0.9))


def returns(paths):
    so_far = np.cumprod(paths.discount[:, :-1], 1)
    return paths.reward[:, 0] + (so_far * paths.reward[:, 1:]).sum(1)


def two_sides(mdp, seed, count, **options):
    starts = np.random.default_rng(seed).integers(mdp.n_states, size=2 * count)
    policy = np.full(mdp.reward.shape, 1 / mdp.n_actions)
    paths = jax.device_get(jg.rollout(jax.random.key(seed), mdp, policy, starts, 8, **options))
    return [jg.Trajectory(*(x[i::2] for x in paths)) for i in (0, 1)]


def judged(seed, count):
    first, second = two_sides(world(), seed, count)
    wins = (returns(first) - returns(second) > np.random.default_rng(seed).logistic(size=count))[
        :, None
    ]
    return jg.Segments(
        *(jax.tree.map(lambda a, b, w=w: np.where(w, a, b), first, second) for w in (wins, ~wins))
    )


def ridge(params):
    return sum((x**2).sum() for x in params.values()) / 2


@pytest.mark.parametrize("restart", [False, True])
def test_the_return_of_a_segment_is_that_of_its_trajectory(restart):
    mdp = world().replace(ends=np.full((20, 4), 0.1))
    first, second = two_sides(mdp, 0, 200, restart=restart)
    expected = log_expit(returns(first) - returns(second))
    assert_allclose(jg.Segments(first, second).log_likelihood(mdp), expected, rtol=1e-12)
    traced = jax.jit(lambda *sides: jg.Segments(*sides).log_likelihood(mdp))(first, second)
    assert_allclose(traced, expected, rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_tabular_keeps_names_ends_and_terminal_states(kind):
    """State 0 may pay 1 and end, or stay. State 1 always ends, and state 2 is terminal."""
    transition, ends = np.eye(3)[[[1, 0], [1, 1], [2, 2]]], [[1, 0], [1, 1], [0, 0]]
    reward = np.array([[1.0, 0], [0, 0], [0, 0]])
    mdp = jg.MDP(transition, reward, 0.5, ends=ends, terminal=2, states=["a", "b", "c"])
    family = jg.tabular(mdp, discount=kind)
    member = family.build(family.params | {"reward": reward + np.array([[0], [0], [7]])})
    assert member.states == mdp.states
    assert_array_equal(member.terminal, mdp.terminal)
    assert_allclose(jg.solve_soft(member).policy[0, 0], 0.550, atol=1e-3)
    assert_allclose(jg.solve_soft(member).utility, jg.solve_soft(mdp).utility, atol=1e-5)


def test_a_known_discount_is_not_fitted():
    family = jg.tabular(world(), discount=np.linspace(0.1, 1.5, 20))
    assert list(family.params) == ["reward"]
    expected = np.where(CELLS == "G", 1, np.linspace(0.1, 1.5, 20))
    assert_allclose(family.build(family.params).discount[:, 2], expected)


@pytest.mark.parametrize("kind", ["state-action", "state"])
def test_a_shared_discount_is_smooth_and_admissible(kind):
    worlds = jg.random_mdp(KEY, 4, 3, batch=(2,), family="sparse").transition
    family, rng = jg.tabular(worlds, discount=kind), np.random.default_rng(0)
    for scale in 0.1, 3, 30:
        params = jax.tree.map(lambda x, s=scale: s * rng.normal(size=x.shape), family.params)
        assert jg.certify(family.build(params)).admissible.all()

    def along(step):
        moved = family.params | {"log_weights": step * np.arange(4.0)}
        return np.asarray(family.build(moved).discount)

    assert_allclose(along(1e-6) - along(0), along(0) - along(-1e-6), atol=1e-10)


@pytest.mark.parametrize(
    ("kind", "seeds"),
    [
        pytest.param("state", 2, marks=pytest.mark.slow),
        *(pytest.param(kind, 3, marks=pytest.mark.exhaustive) for kind in KINDS[::2] + KINDS[3:]),
        pytest.param("state", 100, marks=pytest.mark.exhaustive),
    ],
)
def test_a_penalised_fit_converges(kind, seeds):
    family = jg.tabular(world(), discount=kind)
    fits = [jg.fit(family, judged(seed, 4000), penalty=ridge) for seed in range(seeds)]
    assert np.mean([found.converged for found in fits]) >= 0.95


def test_a_fit_that_does_not_converge_says_why():
    chain = jg.tabular(np.ones((1, 1, 1)), discount=0.5)
    kinked = jg.Parametric(0.0, lambda r: jg.markov_chain([[1.0]], r, 0.5))
    assert "Raise max_steps" in str(jg.fit(chain, jg.Utilities([[0]], [[3.0]]), max_steps=0))
    assert "kink" in str(jg.fit(kinked, lambda m: 1 + abs(m.reward.sum() ** 3 - 0.31)))


@pytest.mark.slow
def test_maximum_causal_entropy_against_numpy():
    plain = jg.examples.gridworld(LAYOUT, discount=1.0, reward=0.0)
    ahead, goal = np.asarray(plain.transition).argmax(2), CELLS == "G"
    features = np.stack([CELLS[ahead] == kind for kind in "G~$"], 2) * ~goal[:, None, None] * 1.0
    expert = plain.replace(reward=features @ [3, -1, 0.3])
    plan = jg.solve_finite(expert, 6, temperature=1)
    shown = jax.device_get(jg.rollout(KEY, expert, plan, np.full(500, 11), 6))

    def loss(weights):
        utility, total = np.zeros(20), 0
        for t in reversed(range(6)):
            q = features @ weights + utility[ahead]
            utility = np.where(goal, 0, logsumexp(q, 1))
            each = (q - utility[:, None])[shown.state[:, t], shown.action[:, t]]
            total -= each[shown.running[:, t]].sum()
        return total

    found = jg.fit(jg.tabular(plain, features=features, discount=1.0), jg.Choices(shown, steps=6))
    assert_allclose(found.params["reward"], minimize(loss, np.zeros(3)).x, atol=1e-3)
    assert_allclose(found.loss, loss(np.asarray(found.params["reward"])), rtol=1e-12)
    traced = jax.jit(lambda paths: jg.Choices(paths, steps=6).loss(found.mdp))(shown)
    assert_allclose(traced, found.loss, rtol=1e-12)
    visits = jg.occupancy(found.mdp, jg.solve_finite(found.mdp, 6, temperature=1), 11, steps=6)
    observed = features[shown.state, shown.action].sum(1).mean(0)
    assert_allclose(np.einsum("sa,saf->f", visits, features), observed, atol=1e-5)


def test_choices_over_a_horizon_need_times_within_it():
    with pytest.raises(jg.InputError, match="both time and steps"):
        jg.Choices([0], [0], steps=3)
    with pytest.raises(jg.InputError, match=r"row 1: time\[1\] is 3"):
        jg.Choices([0, 0], [0, 0], time=[0, 3], steps=3).loss(world())


def test_a_finite_occupancy_gives_the_finite_utility():
    mdp = jg.random_mdp(KEY, 5, 3, batch=(20,), radius=1.2)
    plan = jg.solve_finite(mdp, 7)
    visits = jg.occupancy(mdp, plan, 2, steps=7)
    assert_allclose((visits * mdp.reward).sum((1, 2)), plan.utility[:, 0, 2], rtol=1e-11)
    policy = np.full((20, 4), 0.25)
    assert_allclose(jg.occupancy(world(), policy, 0, steps=400), jg.occupancy(world(), policy, 0))
    assert not jg.occupancy(world(), policy, 0, steps=0).any()


def test_soft_control_near_a_reference():
    mdp, tau = world(), 0.3
    reference = np.random.default_rng(0).dirichlet(np.ones(4), 20) * [1, 1, 0, 1]
    reference /= reference.sum(1, keepdims=True)
    utility, steps = np.zeros(20), np.asarray(mdp.discount[..., None] * mdp.transition)
    for _ in range(400):
        q = np.asarray(mdp.reward) + steps @ utility
        utility = np.where(CELLS == "G", 0, tau * logsumexp(q / tau, 1, b=reference))
    found = jg.solve_soft(mdp, tau, reference=reference)
    assert np.abs(found.utility - utility).max() <= found.error_bound < 1e-10
    assert_allclose(found.q, q, atol=1e-12)
    assert_allclose(found.policy, reference * np.exp((q - utility[:, None]) / tau), atol=1e-12)

    def total(x):
        tilted = reference * jnp.exp(x * jnp.arange(4))[None]
        return jg.solve_soft(mdp, tau + x, reference=tilted / tilted.sum(1, keepdims=True)).q.sum()

    assert_allclose(jax.jit(jax.grad(total))(0.0), (total(1e-6) - total(-1e-6)) / 2e-6, rtol=1e-6)


def test_a_gridworld_is_differentiable_in_its_numbers():
    def total(x):
        numbers = {"slip": x, "reward": {"G": 5 + x, "~": -x}, "discount": {"~": 0.4 + x}}
        return jg.solve(jg.examples.gridworld(LAYOUT, **numbers)).utility.sum()

    slope = (total(0.1 + 1e-6) - total(0.1 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.grad(total))(0.1), slope, rtol=1e-6)


def test_evidence_takes_solutions_by_name_and_empty_rows_in_terminal_states():
    mdp = world()
    best = jg.solve(mdp)
    stochastic = np.eye(4)[best.policy] * (CELLS != "G")[:, None]
    for policy in best, stochastic:
        assert jg.Utilities([policy], best.utility[None]).loss(mdp) < 1e-20


def test_a_reference_has_a_derivative_where_its_probability_is_0():
    def utility(share):
        one = jg.MDP(np.ones((1, 2, 1)), [[0, 1.0]], 0.5)
        return jg.solve_soft(one, reference=jnp.array([[1 - share, share]])).utility[0]

    assert_allclose(jax.jit(jax.grad(utility))(0.0), 2 * (np.e - 1))


def test_the_times_of_choices_are_those_of_the_plan_even_after_a_restart():
    mdp = jg.MDP(np.eye(2)[[[0, 1], [1, 1]]], [[0, 1], [0, 0]], 0.9, terminal=1)
    paths = jg.rollout(KEY, mdp, jg.solve_finite(mdp, 5, temperature=1), 0, 5, restart=True)
    assert jg.Choices(paths, steps=5).time.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(jg.InputError, match="no steps"):
        jg.Choices(jg.rollout(KEY, mdp, [0, 0], 0, 0))


def test_tabular_takes_a_model_that_a_traced_function_closes_over():
    mdp = world()
    assert jax.jit(lambda x: jg.tabular(mdp).params["reward"] + x)(1.0).sum() == 80
