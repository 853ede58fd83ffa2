import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import jaxgamma as jg
from tests import oracle
from tests.routes import ROUTES


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "within"), [(np.float64, 1e-9), (np.float32, 1.0)])
def test_against_value_iteration(dtype, within):
    mdp = jg.random_mdp(jax.random.key(0), 4, 3, batch=(40,), family="sparse", dtype=dtype)
    mdp = mdp.replace(available=(mdp.reward > -1).at[..., 0].set(True))
    tau = np.geomspace(1e-3, 10, 40).astype(dtype)
    kernel = np.array(mdp.discount, np.longdouble)[..., None] * np.array(mdp.transition)
    reward, utility = np.where(mdp.available, mdp.reward, -np.inf), np.zeros((40, 4))
    for _ in range(2000):
        q = reward + np.einsum("nsat,nt->nsa", kernel, utility)
        utility = tau[:, None] * logsumexp(q / tau[:, None, None], -1)
    found = jg.solve_soft(mdp, tau)
    assert (abs(utility - np.array(found.utility)).max(1) <= np.array(found.error_bound)).all()
    assert found.error_bound.max() < within
    assert_allclose(
        found.policy, softmax(q / tau[:, None, None], -1).astype(float), atol=within / 100
    )


@pytest.mark.parametrize("route", ["plain", pytest.param("jit", marks=pytest.mark.exhaustive)])
def test_float32_keeps_the_odds_of_a_choice_over_a_long_horizon(route):
    """A machine wears, and can be replaced. Its residual is within rounding long before the end."""
    age = np.arange(90)
    keep = 0.4 * np.eye(90) + 0.6 * np.eye(90)[np.minimum(age + 1, 89)]
    transition = np.stack([keep, np.tile(keep[0], (90, 1))], 1)
    reward = np.stack([-0.0023 * age, np.full(90, -10)], 1)
    relative = np.zeros(90)
    for _ in range(3000):
        q = reward + 0.9999 * transition @ (relative - relative[0])
        relative = logsumexp(q, 1)
    mdp = jg.MDP(*map(np.float32, (transition, reward, 0.9999)))
    assert_allclose(ROUTES[route](jg.solve_soft, mdp).policy, softmax(q, 1), rtol=0.005)


def test_degenerate_models_are_solved_or_say_why():
    mdp = jg.MDP(*oracle.degenerate(0, 300))
    soft, hard = jax.device_get((jg.solve_soft(mdp), jg.solve(mdp)))
    ok = soft.status == jg.Status.OK
    assert ok[np.array(jg.certify(mdp).admissible)].all()
    assert (soft.status[~ok] == np.maximum(hard.status[~ok], jg.Status.UNBOUNDED)).all()
    backup = np.where(mdp.terminal, 0, logsumexp(soft.q, -1))
    assert_allclose(soft.utility[ok], backup[ok], atol=1e-11)


@pytest.mark.parametrize(
    ("discount", "status"), [((1, 0), "UNBOUNDED"), ((1, 1), "OK"), ((2, 2), "DIVERGENT")]
)
def test_creep_is_unbounded_and_a_terminal_state_earns_no_entropy(discount, status):
    found = jg.solve_soft(jg.MDP(np.ones((1, 2, 1)), 0, [discount]))
    assert found.status == jg.Status[status]
    assert_allclose(found.utility, 0 if status == "OK" else np.nan)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("route", ["numpy", pytest.param("jit", marks=pytest.mark.slow)])
def test_rounding_does_not_pass_a_creep_off_as_convergence(route, dtype):
    """One state has two ways to stay at a cost, and may leave with a prize.

    Then exp(u) = 2·exp(u − cost) + exp(prize), which has a solution only if the cost is above
    log 2. If the second way to stay is unavailable, the cost must be above 0.
    """
    prize, ways, extra = (
        x.ravel() for x in np.meshgrid(np.geomspace(0.1, 300, 12), [1, 2], [0, 0.01])
    )
    stay = -np.log(ways) - extra
    mdp = jg.MDP(
        np.ones((len(prize), 1, 3, 1), dtype),
        np.stack([stay, stay, prize], -1)[:, None].astype(dtype),
        np.array([[[1, 1, 0]]], dtype),
        np.stack([ways > 0, ways > 1, ways > 0], -1)[:, None],
    )
    found, bounded = ROUTES[route](jg.solve_soft, mdp), extra > 0
    assert (found.status[bounded] == jg.Status.OK).all()
    failures = [jg.Status.UNBOUNDED] + [jg.Status.NOT_CONVERGED] * (route == "jit")
    assert np.isin(found.status[~bounded], failures).all()
    expected = prize[bounded] - np.log(-np.expm1(-extra[bounded]))
    assert_allclose(found.utility[bounded, 0], expected, rtol=1000 * np.finfo(dtype).eps)


def test_simulated_frequencies():
    policy = [[1, 0], [0.25, 0.75], [1, 0]]
    states, actions = jg.simulate(
        jax.random.key(0), jg.examples.slippery_cliff(), policy, np.full(20_000, 2), 3
    )
    assert_allclose(np.bincount(states[:, 2]) / 20_000, [0.375, 0.375, 0.25], atol=0.01)
    assert_allclose(actions[states == 1].mean(), 0.75, atol=0.01)
    states, actions = jg.simulate(jax.random.key(0), jg.examples.cliff(), [1, 1, 1], 2, 4)
    assert (states.tolist(), actions.tolist()) == ([2, 1, -1, -1], [1, 1, -1, -1])
