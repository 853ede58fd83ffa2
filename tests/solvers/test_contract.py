"""The solvers on each route, against enumeration in fractions.

The discounted solvers run on every route. The others have fewer kernels, and so fewer routes.
"""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import entr

import jaxgamma as jg
from tests import oracle
from tests.routes import ROUTES

COUNT = 200
ARRAYS = oracle.degenerate(0, COUNT)
# A tile has lanes up to 14 states, is eliminated along its rows up to 48, and is swept above that.
QUICK = [("numpy", 4), ("plain", 4), ("jit", 4), ("jit, one by one", 4), ("plain", 53)]
SLOW = [("gpu, jit", 4), ("plain", 26)]
OTHERS = [(route, 4) for route in ROUTES if (route, 4) not in QUICK + SLOW]
OTHERS += [("numpy", 53), ("jit", 20), ("gpu, plain", 20)]
EVERYWHERE = pytest.mark.parametrize(
    ("route", "size", "dtype"),
    [
        *((*case, np.float64) for case in QUICK),
        ("plain", 4, np.float32),
        pytest.param("numpy", 4, np.float32, marks=pytest.mark.slow),
        *(pytest.param(*case, np.float64, marks=pytest.mark.slow) for case in SLOW),
        *(pytest.param(*case, np.float64, marks=pytest.mark.exhaustive) for case in OTHERS),
    ],
)
SOME_ROUTES = pytest.mark.parametrize(
    "route",
    [
        "numpy",
        "plain",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("jit", "gpu, plain")),
    ],
)


@functools.cache
def truths():
    models = [oracle.Exact(m) for m in jax.device_get(jg.MDP(*ARRAYS))]
    return models, [m.solve() for m in models]


def build(size, dtype):
    *floats, available = oracle.pad_states(ARRAYS, size)
    return jg.MDP(*(x.astype(dtype) for x in floats), available)


@functools.cache
def solved_alone():
    return ROUTES["numpy"](jg.solve, build(4, np.float64))


def test_the_models_cover_every_outcome():
    outcomes = [(status, admissible) for status, _, admissible in truths()[1]]
    for outcome in [("OK", True), ("OK", False), ("UNBOUNDED", False), ("DIVERGENT", False)]:
        assert outcomes.count(outcome) >= 10


@EVERYWHERE
def test_solve(route, size, dtype):
    found = ROUTES[route](jg.solve, build(size, dtype))
    assert found.utility.dtype == dtype
    for i, (model, (status, best, admissible)) in enumerate(zip(*truths(), strict=True)):
        assert jg.Status(found.status[i]).name == status, i
        if status == "OK":
            error = abs(oracle.exact(found.utility[i, :4].astype(float)) - best).max()
            assert error <= found.error_bound[i]
            assert not admissible or found.error_bound[i] < 1e5 * np.finfo(dtype).eps
            assert model.utility(found.policy[i, :4]) == list(best)
            tied = model.available & (model.reward + model.kernel @ best == best[:, None])
            assert not admissible or (found.policy[i, :4] == tied.argmax(1)).all(), i
        else:
            assert np.isnan(found.utility[i]).all()
            assert np.isnan(found.q[i]).all()
            assert (found.policy[i] == -1).all()
    alone = solved_alone()
    assert_array_equal(found.policy[:, :4], alone.policy)
    if "plain" in route or route == "numpy":  # Only NumPy can bound the error beside a tied loop.
        assert_array_equal(np.isfinite(found.error_bound), np.isfinite(alone.error_bound))


@EVERYWHERE
def test_evaluate_and_successor_are_nan_exactly_where_the_series_diverges(route, size, dtype):
    mdp = build(size, dtype)
    policy = np.argmax(mdp.available * np.random.default_rng(1).uniform(1, 2, mdp.reward.shape), -1)
    expected = np.array(
        [oracle.as_floats(m.utility(p[:4])) for m, p in zip(truths()[0], policy, strict=True)]
    )
    assert (np.isnan(expected).any(1) & ~np.isnan(expected).all(1)).sum() > 10
    close = {"rtol": 200 * np.finfo(dtype).eps, "atol": 200 * np.finfo(dtype).eps}
    np.testing.assert_allclose(ROUTES[route](jg.evaluate, mdp, policy)[:, :4], expected, **close)
    paid = np.take_along_axis(np.array(mdp.reward), policy[..., None], -1)
    np.testing.assert_allclose(
        (ROUTES[route](jg.successor, mdp, policy) @ paid)[:, :4, 0], expected, **close
    )


def test_a_stochastic_policy_mixes_discount_and_transition_together():
    mdp = build(4, np.float64)
    policy = np.where(ARRAYS[3].all(-1, keepdims=True), [0.25, 0.75], ARRAYS[3])
    expected = [
        oracle.as_floats(oracle.utility((p[..., None] * m.kernel).sum(1), (p * m.reward).sum(1)))
        for m, p in zip(truths()[0], oracle.exact(policy), strict=True)
    ]
    np.testing.assert_allclose(jg.evaluate(mdp, policy), expected, rtol=1e-12, atol=1e-13)


@EVERYWHERE
def test_certify_gives_evidence_either_way(route, size, dtype):
    found = ROUTES[route](jg.certify, build(size, dtype))
    for i, (model, (_, _, admissible)) in enumerate(zip(*truths(), strict=True)):
        assert found.admissible[i] == admissible
        if admissible:
            w = oracle.exact(found.weights[i, :4].astype(float))
            assert (w > 0).all()
            assert (model.kernel @ w < w[:, None]).all()
            longest = np.max([oracle.inverse(model.matrix(p)).sum(1) for p in model.policies()], 0)
            tied = model.available & (1 + model.kernel @ longest == longest[:, None])
            assert_array_equal(found.policy[i, :4], tied.argmax(1))
        else:
            assert tuple(found.policy[i, :4]) in model.policies()
            assert oracle.inverse(model.matrix(found.policy[i, :4])) is None


@pytest.mark.parametrize(
    ("route", "size", "dtype"),
    [("numpy", 4, np.float64), ("plain", 4, np.float64), ("plain", 4, np.float32)]
    + [pytest.param(*x, np.float64, marks=pytest.mark.slow) for x in (("jit", 4), ("plain", 53))],
)
def test_spectral_radius(route, size, dtype):
    mdp = build(size, dtype)
    policy = np.argmax(mdp.available, -1)
    one, largest = (ROUTES[route](jg.spectral_radius, mdp, *rest) for rest in ([policy], []))
    slack = 100 * float(np.finfo(dtype).eps)
    for i, model in enumerate(truths()[0][:100]):
        for radius, policies in ((one[i], [policy[i, :4]]), (largest[i], list(model.policies()))):
            above, below = (
                oracle.Fraction(float(radius) * (1 + s * slack) + 1e-30) for s in (1, -1)
            )
            assert all(oracle.inverse(model.matrix(p) / above) is not None for p in policies)
            assert radius == 0 or any(
                oracle.inverse(model.matrix(p) / below) is None for p in policies
            )
    assert np.isfinite(largest).all()


@pytest.mark.slow
@SOME_ROUTES
def test_theorem_7_has_the_exact_utility_on_both_sides(route):
    mdp, policy = build(4, np.float64), ARRAYS[3].argmax(-1)
    gap = ROUTES[route](lambda *args: jg.value_gap(*args, 0.5), mdp, policy)
    for i, (model, (_, best, admissible)) in enumerate(zip(*truths(), strict=True)):
        if admissible:
            expected = oracle.as_floats(model.utility(policy[i]))
            assert_allclose([gap.utility[i], gap.predicted_utility[i]], [expected] * 2, atol=1e-12)
            assert_allclose(gap.value[i] + gap.regret[i], oracle.as_floats(best), atol=1e-12)


@SOME_ROUTES
def test_the_soft_optimum_solves_its_equation_and_has_one_status(route):
    mdp = build(4, np.float64)
    found = ROUTES[route](jg.solve_soft, mdp)
    assert_array_equal(found.status, ROUTES["numpy"](jg.solve_soft, mdp).status)
    checked = np.array([admissible for *_, admissible in truths()[1]]) & ~mdp.terminal.any(1)
    assert checked.sum() > 20
    for i, model in enumerate(truths()[0]):
        if checked[i]:
            q = model.reward.astype(float) + model.kernel.astype(float) @ found.utility[i]
            assert_allclose(
                np.log((np.exp(q) * model.available).sum(1)), found.utility[i], atol=1e-12
            )
            assert found.error_bound[i] < 1e-10
            policy = oracle.exact(found.policy[i])
            policy /= policy.sum(1, keepdims=True)
            paid = (policy * model.reward).sum(1) + oracle.exact(entr(found.policy[i]).sum(1))
            own = oracle.utility((policy[..., None] * model.kernel).sum(1), paid)
            assert abs(own - oracle.exact(found.utility[i])).max() <= found.error_bound[i]


@SOME_ROUTES
def test_the_best_gain_is_the_limit_of_patient_utilities(route):
    mdp, patience = build(4, np.float64)[:60], 1 - oracle.Fraction(1, 10**20)
    found = ROUTES[route](jg.solve_average, mdp)
    assert (found.status == jg.Status.OK).all()
    assert_array_equal(found.policy, ROUTES["numpy"](jg.solve_average, mdp).policy)
    for i, model in enumerate(truths()[0][:60]):

        def gain(policy, i=i, model=model):
            rows = model.states, list(policy)
            visits = oracle.inverse(patience * oracle.exact(ARRAYS[0][i])[rows])
            return ((1 - patience) * visits @ model.reward[rows]).astype(float)

        best = np.max([gain(policy) for policy in model.policies()], 0)
        assert_allclose([found.gain[i], gain(found.policy[i])], [best] * 2, atol=1e-13)
        assert (best - gain(found.policy[i]) <= found.error_bound[i] + 1e-18).all()


@SOME_ROUTES
def test_backward_induction_takes_the_first_best_action(route):
    found = ROUTES[route](lambda mdp: jg.solve_finite(mdp, 3), build(4, np.float64))
    kernels = ARRAYS[2][..., None] * ARRAYS[0]  # Quarters multiply and add exactly.
    later = np.zeros((COUNT, 4))
    for step in 2, 1, 0:
        q = np.where(ARRAYS[3], ARRAYS[1] + np.einsum("nsat,nt->nsa", kernels, later), -np.inf)
        assert_array_equal(found.utility[:, step], later := q.max(-1))
        assert_array_equal(found.policy[:, step], q.argmax(-1))


@pytest.mark.parametrize("route", ["plain", "jit"])
def test_total_reward_is_the_optimum_wherever_every_policy_ends(route):
    mdp = build(4, np.float64)[:60]
    found, checked = ROUTES[route](jg.solve_total, mdp), 0
    for i, (_, best, admissible) in enumerate(truths()[1][:60]):
        if admissible and ARRAYS[2][i].max() <= 1:
            assert_allclose(found.utility[i], oracle.as_floats(best), atol=1e-13)
            assert max(best - truths()[0][i].utility(found.policy[i])) <= found.error_bound[i]
            checked += 1
    assert checked > 5


@SOME_ROUTES
def test_a_chain_step_by_step_in_sum_and_in_the_long_run(route):
    mdp, policy = build(4, np.float64)[:60], ARRAYS[3][:60].argmax(-1)

    def follow(mdp, policy):
        over_time = jg.distribution(mdp, policy, 0, 3)[:, -1]
        return over_time, jg.occupancy(mdp, policy, 0), jg.stationary(mdp, policy, 0)

    third, occupancy, shares = ROUTES[route](follow, mdp, policy)
    patience = 1 - oracle.Fraction(1, 10**20)
    for i, model in enumerate(truths()[0][:60]):
        moves = ARRAYS[0][i][model.states, policy[i]]
        assert_array_equal(third[i], np.linalg.matrix_power(moves, 3)[0])
        limit = (1 - patience) * oracle.inverse(patience * oracle.exact(moves))[0]
        assert_allclose(shares[i], limit.astype(float), atol=1e-14)
        utility = oracle.as_floats(model.utility(policy[i]))[0]
        assert_allclose((occupancy[i] * np.asarray(mdp.reward[i])).sum(), utility, atol=1e-12)


@pytest.mark.parametrize("route", ["plain", pytest.param("jit", marks=pytest.mark.slow)])
def test_a_limit_that_does_not_bind_leaves_the_optimum(route):
    admissible = np.flatnonzero([admissible for *_, admissible in truths()[1]])[:20]
    mdp = build(4, np.float64)[admissible]
    costs = np.ones((1, 4, 2)) * ~np.asarray(mdp.terminal)[:, None, :, None]
    found = ROUTES[route](lambda mdp: jg.solve_constrained(mdp, 0, costs, [1e6]), mdp)
    assert_allclose(found.utility, [float(truths()[1][i][1][0]) for i in admissible], atol=1e-12)
    for i, policy, utility in zip(admissible, found.policy, found.utility, strict=True):
        assert_allclose(float(truths()[0][i].utility(policy.argmax(1))[0]), utility, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["dense", "sparse", "deterministic"])
def test_large_models_agree_with_numpy(family):
    mdp = jg.random_mdp(jax.random.key(0), 53, 2, batch=(COUNT,), family=family)
    found = jax.device_get(jg.solve(mdp))
    kernel, reward = np.array(mdp.discount[..., None] * mdp.transition), np.array(mdp.reward)
    matrix = np.take_along_axis(kernel, found.policy[..., None, None], 2)[:, :, 0]
    paid = np.take_along_axis(reward, found.policy[..., None], 2)
    utility = np.linalg.solve(np.eye(53) - matrix, paid)[..., 0]
    np.testing.assert_allclose(found.utility, utility, atol=1e-10)
    np.testing.assert_allclose(
        found.q, reward + np.einsum("nsat,nt->nsa", kernel, utility), atol=1e-10
    )
    np.testing.assert_allclose(found.q.max(-1), utility, atol=1e-10)
    inverse = np.linalg.inv(np.eye(53) - matrix)
    np.testing.assert_allclose(jg.successor(mdp, found.policy), inverse, atol=1e-10)
    radius = abs(np.linalg.eigvals(matrix)).max(-1)
    np.testing.assert_allclose(jg.spectral_radius(mdp, found.policy), radius, rtol=1e-11)
