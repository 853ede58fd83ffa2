"""Published answers, and faults that other solvers have had."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg

STAY, DOWN = [0, 0, 0], [0, 1, 1]
SWAP = np.array([[0.0, 1], [1, 0]])


def two_by_two(transition, reward, discount, **more):
    return jg.MDP(np.array(transition, float), reward, discount, **more)


def chain(transition, reward, discount):
    """A chain with its one action twice, so that these tests share compiled programs."""
    return jg.MDP(np.repeat(np.array(transition, float)[:, None], 2, 1), reward, discount)


def test_cliff_paths():
    cliff = jg.examples.cliff()
    assert_allclose(jg.evaluate(cliff, STAY), [100, 0, 50])
    for n, expected in enumerate([(80, 70), (70, 60), (61.25, 55), (53.59375, 52.5)]):
        prefix = np.zeros((n, 3), int)
        assert_allclose(jg.evaluate(cliff, DOWN, prefix=prefix)[1:], expected)


def test_a_prefix_is_followed_in_order():
    # From high: down to middle, stay there once, and then go down.
    assert_allclose(jg.evaluate(jg.examples.cliff(), DOWN, prefix=[DOWN, STAY])[2], -2 + 0.9 * 70)


@pytest.mark.parametrize("gamma", [0.0, 0.3, 0.9, 0.999])
def test_the_optimizing_mdp_reverses_the_cliff(gamma):
    gap = jg.value_gap(jg.examples.cliff(), STAY, gamma)
    assert_allclose(
        gap.value[1:], [(70 - 80 * gamma) / (1 - gamma), (60 - 70 * gamma) / (1 - gamma)]
    )
    assert gap.value[1] > gap.value[2]
    assert_allclose(gap.predicted_utility, [100, 0, 50], atol=1e-9)


def test_slippery_cliff():
    assert_allclose(jg.evaluate(jg.examples.slippery_cliff(), [0, 1, 0])[2], 182.5)
    assert jg.solve(jg.examples.slippery_cliff(2.0)).status == jg.Status.UNBOUNDED


def test_asset_prices():
    consol = [87.56860139, 109.25108965, 148.67554548, 242.55144082, 753.87100476]
    option = [64.30843769, 80.05179282, 108.67734545, 176.83933585, 603.87100476]
    assert_allclose(jg.evaluate(jg.examples.consol()), consol, rtol=1e-9)
    assert_allclose(jg.solve(jg.examples.call_option()).utility, option, rtol=1e-7)


def test_hills():
    assert_allclose(jg.spectral_radius(jg.examples.hills()), 0.99963003, atol=1e-8)
    assert_allclose(jg.examples.hills().discount.max(), 1.052, atol=1e-3)


def test_puterman():
    mdp = two_by_two([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]], [[5, 10], [-1, -np.inf]], 0.95)
    assert_allclose(jg.solve(mdp).utility, [-8.57142857, -20])


def test_forest():
    wait, cut = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
    mdp = jg.MDP(np.stack([wait, cut], 1), [[0, 0], [0, 1], [4, 2]], 0.9)
    assert_allclose(jg.solve(mdp).utility, [26.244, 29.484, 33.484])


def test_ties_end_at_once():
    found = jg.solve(two_by_two([[[0.1, 0.9], [0.2, 0.8]]] * 2, 1, 0.9))
    assert_allclose(found.utility, 10)
    assert found.iterations == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_that_only_rounding_breaks_do_not_cycle(dtype):
    models = jg.random_mdp(
        jax.random.key(1), 12, 3, batch=(500,), family="sparse", discount=0.999, dtype=dtype
    )
    found = jg.solve(models.replace(reward=1.0))
    assert (found.status == jg.Status.OK).all()
    assert_allclose(found.utility, 1000, rtol=3000 * np.finfo(dtype).eps)
    assert np.isfinite(found.error_bound).all()
    assert np.median(found.iterations) == 1


def test_values_settle_as_well_as_the_policy():
    assert_allclose(jg.solve(chain([[0.5, 0.5]] * 2, [1, 3], 0.95)).utility, [39, 41])


def test_undiscounted():
    mdp = two_by_two([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[-1, -3], [0, 0]], 1)
    assert_allclose(jg.solve(mdp).utility, [-3, 0])
    assert_allclose(jg.evaluate(mdp, [0, 0]), [np.nan, 0])


def test_divergence_behind_a_finite_solution():
    assert np.isnan(jg.evaluate(chain(SWAP, 1, [2, 0.6]), [0, 0])).all()
    found = jg.solve(chain(SWAP, 1, [2, 0.6]))
    assert found.status == jg.Status.DIVERGENT
    assert "DIVERGENT" in repr(found)
    assert "terminal state" in repr(found)
    assert_allclose(jg.solve(chain(SWAP, 1, [2, 0.4])).utility, [15, 7])


def test_zero_times_minus_infinity():
    def utility(reward, policy):
        return jg.evaluate(jg.MDP(np.ones((1, 2, 1)), reward, 0.5), policy)[0]

    value, slopes = jax.value_and_grad(utility, (0, 1))(
        jnp.array([[1, -jnp.inf]]), jnp.array([[1.0, 0]])
    )
    assert value == 2
    assert_allclose(slopes[0], [[2, 0]])
    assert np.isfinite(slopes[1]).all()


def test_a_forbidden_action_with_an_empty_row():
    found = jg.solve(two_by_two([[[1, 0], [0, 0]]] * 2, -1, 0.9, available=[[True, False]]))
    assert_allclose(found.q, [[-10, -np.inf]] * 2)


def test_float32_reports_its_error():
    found = jg.solve(jg.markov_chain(np.ones((1, 1), np.float32), 1, 0.999))
    truth = 1 / (1 - float(np.float32(0.999)))
    assert abs(float(found.utility[0]) - truth) <= found.error_bound
    assert 0 < found.error_bound < 2


def test_the_bound_covers_a_gain_too_small_to_switch_on():
    mdp = two_by_two([[[1, 0]] * 2] * 2, [[1, 2**-40 + 2**-51]], [[0, 1 - 2**-40]])
    found = jg.solve(mdp, initial=[0, 0])
    assert abs(found.utility[0] - (1 + 2**-11)) <= found.error_bound < 0.1


def corridor(length, discount, goal=1.0):
    """Action 0 idles, action 1 advances; the last state is terminal."""
    onward = np.eye(length)[np.minimum(np.arange(length) + 1, length - 1)]
    reward, discounts = np.zeros((length, 2)), np.full((length, 2), float(discount))
    reward[-2, 1], discounts[:, 0], discounts[-1] = (
        goal,
        min(discount, 1) if discount <= 1 else 0.5,
        1,
    )
    return jg.MDP(np.stack([np.eye(length), onward], 1), reward, discounts)


@pytest.mark.parametrize("discount", [0.99, 1])
def test_a_corridor_may_take_a_round_a_state_but_a_long_one_does_not(discount):
    short, long = (jg.solve(corridor(length, discount)) for length in (120, 1000))
    assert_allclose([short.utility[0], long.utility[0]], discount ** np.array([118, 998]))
    assert short.iterations > 100
    assert long.iterations < 5
    assert max(short.error_bound, long.error_bound) < 1e-11


@pytest.mark.parametrize("max_steps", [0, 5])
def test_the_step_limit_is_not_convergence(max_steps):
    found = jg.solve(corridor(120, 0.99), max_steps=max_steps)
    assert found.status == jg.Status.NOT_CONVERGED
    assert np.isnan(found.utility).all()


def test_a_tolerance_is_a_promise():
    assert jg.solve(jg.examples.cliff(), tolerance=1e-9).status == jg.Status.OK
    assert jg.solve(jg.examples.cliff(), tolerance=1e-17).status == jg.Status.NOT_CONVERGED


def test_a_huge_horizon_is_not_divergence():
    mdp = corridor(200, 2)
    found, certificate = jg.solve(mdp), jg.certify(mdp)
    assert found.utility[0] == 2.0**198
    assert found.error_bound < 1e-10 * 2.0**198
    assert certificate.admissible
    assert (
        jg.q_values(mdp.replace(reward=0.0), certificate.weights).max(1) < certificate.weights
    ).all()
    assert jg.spectral_radius(mdp, np.ones(200, int)) == 0
    assert not jg.certify(mdp.replace(discount=mdp.discount.at[0, 0].set(1))).admissible


def test_overflow_is_invalid_and_spoils_only_the_states_it_reaches():
    mdp = corridor(200, 2**10)
    assert jg.solve(mdp).status == jg.Status.INVALID
    utility = jg.evaluate(mdp, np.ones(200, int))
    assert np.isnan(utility[0])
    assert utility[-12] == 2.0**100
    visits = jg.successor(mdp, np.ones(200, int))
    assert np.isnan(visits[:90]).all()
    assert (visits[110, 110:].tolist(), visits[110, :110].sum()) == (
        [1024.0**n for n in range(90)],
        0,
    )


def test_divergence_is_seen_through_underflow():
    mdp = corridor(200, 1e-5)
    assert np.isnan(
        jg.evaluate(mdp.replace(discount=mdp.discount.at[-1].set(2)), np.ones(200, int))
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [12, 53])
def test_a_radius_of_one_up_to_rounding_diverges(size):
    models = jg.random_mdp(jax.random.key(2), size, 2, batch=(300,), radius=1.0)
    assert np.isnan(jg.evaluate(models, np.zeros((300, size), int))).all()
    assert np.isnan(jg.successor(models, np.zeros((300, size), int))).all()


def test_impossible_actions():
    cliff, nan = jg.examples.cliff(), np.nan
    assert_allclose(jg.evaluate(cliff, [1, 0, 1]), [nan, 0, -2])
    assert_allclose(jg.evaluate(cliff, [0, 2, 1]), [100, nan, nan])
    assert_allclose(jg.evaluate(cliff, [0, -1, 0]), [100, nan, 50])
    improper = np.array([[1, 0], [0.5, 0.4], [1, 0]])
    assert_allclose(jax.jit(jg.evaluate)(cliff, improper), [100, nan, 50])
    assert_allclose(jg.evaluate(cliff, [[0.5, 0.5], [0, 1], [1, 0]]), [nan, nan, 50])
    assert_allclose(jg.evaluate(cliff, STAY, prefix=[[0, 7, 0]]), [100, nan, 50])
    assert_allclose(jg.q_values(cliff, [1, nan, 1]), [[10.9, -np.inf], [nan, -9.1], [25.5, nan]])


def test_the_successor_is_nan_in_the_rows_that_reach_an_impossible_action():
    visits = jg.successor(jg.examples.cliff(), [0, 2, 1])
    assert_allclose(visits, [[10, 0, 0], [np.nan] * 3, [np.nan] * 3])


def test_a_traced_gamma_out_of_range_spoils_the_optimizing_mdp():
    gammas = np.array([-0.1, 0, 0.9, 1, np.nan])
    ordinary = jax.vmap(jg.optimizing_mdp, (None, 0))(jg.examples.cliff(), gammas)
    assert np.isnan(ordinary.reward[:, 0, 0]).tolist() == [True, False, False, True, True]


def test_the_gap_exposes_a_wrong_optimum():
    cliff = jg.examples.cliff()
    best = jg.solve(cliff)
    gap = jg.value_gap(cliff, DOWN, 0.9, solution=best._replace(utility=best.utility + 1))
    # Every reward is then 0.9 too low, but the best policy still has no regret.
    assert_allclose(gap.regret, 0, atol=1e-12)
    assert_allclose(gap.predicted_utility - gap.utility, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jg.evaluate(m), "2 actions, so a policy is needed"),
        (lambda m: jg.evaluate(m, [0.0, 1.0, 1.0]), "integer actions"),
        (lambda m: jg.evaluate(jg.stack([m] * 3), [STAY, DOWN]), r"models\[:, None\]"),
        (lambda m: jg.q_values(m, [1, 2]), r"needs \[\.\.\., 3\]"),
        (lambda m: jg.optimizing_mdp(m, 1.0), "below 1"),
        (lambda m: jg.solve(m, max_steps=-1), "max_steps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(jg.examples.cliff())
