"""With no discount, `Choices` is a plain logit, and `Utilities` a linear regression."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxgamma as jg

DESIGN = np.column_stack([np.ones(4), [-1, 0, 1, 3]])


def build(beta):
    return jg.MDP(np.full((4, 2, 4), 0.25), jnp.outer(DESIGN @ beta, np.arange(2)), 0.0)


LOGIT, TRUTH = jg.Parametric(np.zeros(2), build), np.array([0.5, -0.7])


@pytest.mark.slow
def test_against_statsmodels():
    rng = np.random.default_rng(0)
    states, people = rng.integers(4, size=600), rng.integers(40, size=600)
    actions = (DESIGN[states] @ TRUTH + rng.normal(size=40)[people] > rng.logistic(size=600)) * 1
    choices, peer = jg.Choices(states, actions), sm.Logit(actions, DESIGN[states])
    found, named = jg.fit(LOGIT, choices), [f"person {i}" for i in people]
    by_person = {"cov_type": "cluster", "cov_kwds": {"groups": people, "use_correction": False}}
    for ours, theirs in (
        ({}, {}),
        ({"method": "sandwich"}, {"cov_type": "HC0"}),
        ({"clusters": named}, by_person),
    ):
        right = peer.fit(disp=0, **theirs)
        assert_allclose(jg.covariance(LOGIT, choices, found, **ours), right.cov_params(), rtol=1e-5)
    text, (low, high) = jg.summary(LOGIT, choices, found, clusters=named), right.conf_int()[1]
    shown = (
        "params[1]",
        f"{right.params[1]:.5g}",
        f"{right.bse[1]:.4g}",
        f"[{low:.5g},",
        f"{high:.5g}]",
    )
    assert tuple(text.splitlines()[2].split()) == shown
    assert f"{right.llf:.8g}\nObservations: 600\nStandard errors: sandwich, 40 clusters" in text

    # A weight counts as that many rows.
    rows, counts = np.unique([states, actions, people], axis=1, return_counts=True)
    grouped = jg.Choices(*rows[:2], weights=counts)
    assert_allclose(
        jg.standard_errors(LOGIT, grouped, found, clusters=rows[2]), right.bse, rtol=1e-5
    )


@pytest.mark.exhaustive
def test_utilities_against_least_squares():
    values = np.random.default_rng(0).normal(size=(9, 4))
    seen, peer = (
        jg.Utilities(np.ones((9, 4), int), values),
        sm.OLS(values.ravel(), np.tile(DESIGN, (9, 1))),
    )
    found = jg.fit(LOGIT, seen)
    assert_allclose(
        jg.standard_errors(LOGIT, seen, found, method="sandwich"),
        peer.fit(cov_type="HC0").bse,
        rtol=1e-5,
    )
    text = jg.summary(LOGIT, seen, found)
    assert f"{peer.fit().llf:.8g}" in text
    assert f"{peer.fit().bse[1]:.4g}" in text


@pytest.mark.exhaustive
def test_intervals_cover_the_truth_and_clusters_matter():
    """Each person's five answers are one answer, repeated."""
    rng, runs = np.random.default_rng(0), 2000
    states = rng.integers(4, size=(runs, 300))
    actions = (DESIGN[states] @ TRUTH > rng.logistic(size=states.shape)) * 1

    @jax.jit
    @jax.vmap
    def covers(states, actions):
        choices = jg.Choices(states.repeat(2), actions.repeat(2), weights=np.tile([2, 3], 300))
        found = jg.fit(LOGIT, choices, max_steps=100)
        naive = jg.standard_errors(LOGIT, choices, found, method="sandwich")
        clustered = jg.standard_errors(LOGIT, choices, found, clusters=np.arange(300).repeat(2))
        return abs(found.params - TRUTH)[None] < 1.96 * jnp.stack(
            [naive * 5**0.5, clustered, naive]
        )

    *right, wrong = covers(states, actions).mean(0)
    assert_allclose(np.array(right), 0.95, atol=0.02)
    assert wrong.max() < 0.7


@pytest.mark.exhaustive
def test_what_is_free_or_at_an_edge_gets_no_number():
    def three(p):
        paid = jnp.array([[p["level"], p["level"] + p["fair"]], [0, p["always"]]])
        return jg.MDP(np.full((2, 2, 2), 0.5), paid, 0.0)

    model = jg.Parametric({"always": 0.0, "fair": 0.0, "level": 0.0}, three)
    choices = jg.Choices([0, 0, 1], [0, 1, 1], weights=[20, 80, 30])
    found = jg.fit(model, choices)
    rows = jg.summary(model, choices, found, method="sandwich").splitlines()[1:4]
    assert [" ".join(row.split()) for row in rows] == [
        "always - - - at an edge",
        "fair 1.3863 0.25 [0.8963, 1.8763]",
        "level - - - not identified",
    ]
    table = jg.covariance(model, choices, found, method="sandwich")
    assert np.isfinite(table).sum() == 1
    unfinished = jg.summary(model, choices, jg.fit(model, choices, max_steps=1), method="sandwich")
    assert "Converged: no" in unfinished
    assert "[" not in unfinished


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"clusters": [0, 1]}, "2 labels, but the evidence has 3 rows"),
        ({"clusters": [0, np.nan, 1]}, r"clusters\[1\] is missing"),
        ({"clusters": ["a"] * 3}, "one label"),
        ({"clusters": [0, 1, 2], "method": "hessian"}, "go with method='sandwich'"),
    ],
)
def test_bad_clusters(options, cause):
    found = jg.Fit(None, np.zeros(2), 0.0, None, True, False, 0)
    with pytest.raises(ValueError, match=cause):
        jg.standard_errors(LOGIT, jg.Choices([0, 1, 2], [0, 1, 0]), found, **options)


def test_a_function_gets_errors_only_as_a_negative_log_likelihood():
    coin = jg.Parametric(0.0, lambda x: jg.MDP(np.ones((1, 2, 1)), [[0, x]], 0.5))

    def loss(mdp):
        return 2 * (mdp.reward[0, 1] - 3) ** 2  # One observation of 3, with a deviation of 0.5.

    found = jg.fit(coin, loss)
    assert_allclose(jg.standard_errors(coin, loss, found, negative_log_likelihood=True), 0.5)
    for report in jg.standard_errors, jg.covariance, jg.summary:
        for evidence in loss, [jg.Choices([0], [1]), jg.Utilities([[1]], [[6]])]:
            with pytest.raises(ValueError, match="negative_log_likelihood=True"):
                report(coin, evidence, found)
