import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit

import jaxgamma as jg
from tests.forms import FORMS

STAY, DOWN, PAD = [0, 0, 0], [0, 1, 1], [-1, -1]


def test_likelihoods_by_hand():
    cliff = jg.examples.cliff()
    preferences = jg.Preferences([STAY, DOWN], [[0, 2], [1, 1]], [[1, 2], [1, 2]], weights=[2, 3])
    assert_allclose(preferences.log_likelihood(cliff), log_expit([50 - 70, 80 - 70]))
    assert_allclose(preferences.loss(cliff), -log_expit([-20, 10]) @ [2, 3])
    segments = jg.Segments([[[2, 1], [1, 1], [0, 0]]], [[[2, 0], PAD, PAD]])
    assert_allclose(segments.log_likelihood(cliff), log_expit(-2 - 0.9 * 10 + 0.81 * 10 - 25))


def test_a_segment_is_discounted_by_the_state_that_it_reaches():
    chain = jg.markov_chain(np.full((2, 2), 0.5), [1, 10], [[0.5, 0.25]])
    assert_allclose(
        jg.Segments([[[0, 0], [1, 0]]], [[[0, 0], [0, 0]]]).log_likelihood(chain),
        log_expit(3.5 - 1.5),
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jg.Choices([0, 3], [0, 0]), r"row 1: states\[1\] is 3, but the states are 0 to 2"),
        (lambda: jg.Choices([0, 1], [0, -1]), "row 1: actions"),
        (lambda: jg.Choices([1, 1, 0], [1, 1, 1]), "row 2.*unavailable"),
        (lambda: jg.Choices([1, 1, 0], [1, 1]), "row 2 has no match"),
        (lambda: jg.Choices([1, 1.5], [1, 1]), "row 1.*not an index"),
        (lambda: jg.Choices([1, 1], [1, 1], weights=[1, -1]), "row 1: weights"),
        (lambda: jg.Choices([1], [1], environment=[1]), "row 0: environment"),
        (lambda: jg.Utilities([STAY, [1, 0, 0]], np.zeros((2, 3))), "row 1.*unavailable"),
        (lambda: jg.Utilities([STAY], np.zeros((2, 3))), "row 1 has no match"),
        (lambda: jg.Utilities([STAY], [[0, np.inf, 0]]), "row 0.*NaN marks"),
        (lambda: jg.Utilities(np.full((1, 3, 2), 0.4), np.zeros((1, 3))), "not a distribution"),
        (
            lambda: jg.Preferences([STAY], [[0, 0], [1, 0]], [[0, 1], [0, 1]]),
            "row 1: the policy of better",
        ),
        (lambda: jg.Segments([[[1, 0], [1, 0]]], [[PAD, [1, 0]]]), "row 0.*padding"),
        (lambda: jg.Segments([[[0, 1]]], [[[0, 0]]]), "row 0.*unavailable"),
    ],
)
def test_bad_evidence_names_the_row(make, message):
    with pytest.raises(ValueError, match=message):
        jg.fit(jg.Parametric(1.0, jg.examples.slippery_cliff), make())


def test_under_jit_a_bad_index_is_nan_and_not_clamped():
    loss = jax.jit(lambda steps: jg.Segments(steps, steps).loss(jg.examples.cliff()))
    assert_allclose(loss(np.array([[[2, 0]]])), np.log(2))
    assert np.isnan(loss(np.array([[[3, 0]]])))


@pytest.mark.slow
@pytest.mark.parametrize("discount", ["state-action", "state", "constant"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_tabular_model_is_admissible(discount, dtype):
    environments = jg.random_mdp(jax.random.key(0), 3, 2, batch=(2,), family="sparse", dtype=dtype)
    model, rng = jg.tabular(environments.transition, discount=discount), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 30, (200, *x.shape)).astype(dtype), model.params)
    built = jax.vmap(model.build)(params)
    assert jg.certify(built).admissible.all()
    assert (built.discount[:, 0] == built.discount[:, 1]).all()
    assert (built.discount > 1).any() == (discount != "constant")


@pytest.mark.parametrize("form", ["dense", "successors", "ragged"])
def test_segments_pay_the_reward_of_the_step_that_happened(form):
    index, probability = np.array([[[1, 2]], [[1, 1]], [[2, 2]]]), np.full((3, 1, 2), 0.5)
    by_step = np.array([[[0, 10, -10]], [[0, 0, 0]], [[0, 0, 0.0]]])
    reward = np.take_along_axis(by_step, index, 2) if form == "successors" else by_step
    gamble = jg.MDP(FORMS[form](index, probability), reward, 0.9)
    seen = jg.Segments([[[0, 0], [1, 0]], [[0, 0], [-1, -1]]], [[[0, 0], [2, 0]]] * 2)
    assert_allclose(seen.log_likelihood(gamble), -np.log1p(np.exp([-20, -10])))


def test_logged_numbers_are_names_and_are_not_taken_for_positions():
    log = pd.DataFrame({"id": 0, "time": range(101), "state": "s", "action": [1] * 80 + [0] * 21})
    with pytest.warns(UserWarning, match="no column reward"):
        mdp = jg.from_log(log, discount=0.5, actions=[1, 0]).replace(reward=[[np.log(4), 0]])
    named = jg.Choices(log["state"][:100], log["action"][:100].astype(str))
    assert_allclose(np.exp(named.log_likelihood(mdp)), [0.8] * 80 + [0.2] * 20)
    for evidence in (
        jg.Choices(log["state"], log["action"]),
        jg.Segments([[[0, 1]]], [[[0, 0]]]),
        jg.Segments([[["s", 1]]], [[["s", "0"]]]),
    ):
        with pytest.raises(ValueError, match="could be a position or a name"):
            evidence.loss(mdp)


def test_every_kind_of_evidence_takes_names():
    cliff, policies = jg.examples.cliff(), [[0, 0, 0], [0, 1, 1], [0, 0, 1]]
    named = ["stay", ["stay", "down", "down"], {"middle": "stay", "high": "down"}]
    values = np.arange(9.0).reshape(3, 3)
    for by_name, by_position in (
        (
            jg.Utilities(named, values, prefix=[["stay"]] * 3),
            jg.Utilities(policies, values, prefix=[policies[:1]] * 3),
        ),
        (
            jg.Preferences(named, [[2, "high"]], [[1, "low"]]),
            jg.Preferences(policies, [[2, 2]], [[1, 0]]),
        ),
        (
            jg.Segments([[["low", "stay"], [-1, -1]]], [[["high", "stay"], ["high", "down"]]]),
            jg.Segments([[[0, 0], [-1, -1]]], [[[2, 0], [2, 1]]]),
        ),
    ):
        assert by_position.loss(cliff) > 1
        assert_allclose(by_name.loss(cliff), by_position.loss(cliff))
    with pytest.raises(ValueError, match="Did you mean 'high'"):
        jg.Choices(["hihg"], ["stay"]).loss(cliff)
