"""Fitting as machine learning does it: networks, penalties, minibatches and validation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests import forms


def coin_model(params):
    return jg.MDP(np.ones((1, 2, 1)), [[0, params["link"](params["odds"])]], 0)


COIN = jg.Parametric({"odds": 0.0, "link": jnp.positive, "name": "coin"}, coin_model)
TOSSES = jg.Choices([0, 0], [0, 1], weights=[20, 80])


@pytest.mark.exhaustive
def test_leaves_that_are_not_numbers_are_passed_on():
    found = jg.fit(COIN, TOSSES)
    assert (found.params["link"], found.params["name"]) == (jnp.positive, "coin")
    assert_allclose(found.params["odds"], np.log(4))
    assert_allclose(jg.standard_errors(COIN, TOSSES, found)["odds"], 0.25)


@pytest.mark.exhaustive
def test_a_penalised_fit_solves_its_own_equation_and_has_no_errors():
    found = jg.fit(COIN, TOSSES, penalty=lambda params: 5 * params["odds"] ** 2)
    odds = found.params["odds"]
    assert found.converged
    assert_allclose(80 - 100 * jax.nn.sigmoid(odds), 10 * odds, rtol=1e-6)
    assert_allclose(found.loss, TOSSES.loss(found.mdp) + 5 * odds**2)
    assert np.isnan(jg.standard_errors(COIN, TOSSES, found)["odds"])
    text = jg.summary(COIN, TOSSES, found)
    assert "was penalised" in text
    assert f"Log-likelihood: {-TOSSES.loss(found.mdp):.8g}" in text


@pytest.mark.exhaustive
def test_minibatches_approach_the_estimate_and_validation_stops_on_the_way():
    rows = jg.Choices(np.zeros(100), np.arange(100) >= 20)
    options = {"optimizer": optax.sgd(2e-4), "batch_size": 20, "key": jax.random.key(0)}
    found = jg.fit(COIN, rows, **options)
    assert_allclose(found.params["odds"], np.log(4), atol=0.06)
    assert_allclose(found.loss, rows.loss(found.mdp))
    early = jg.fit(COIN, rows, validation=jg.Choices([0, 0], [0, 1], weights=[1, 2]), **options)
    assert_allclose(early.params["odds"], np.log(2), atol=0.005)
    assert not early.converged
    assert "stopped early" in jg.summary(COIN, rows, early)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 4}, "needs an optimizer"),
        ({"penalty": 0.1}, "penalty must be a function"),
        ({"validation": jg.Choices([0], [5])}, "In validation: Choices: row 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jg.fit(COIN, TOSSES, **options)


@pytest.mark.parametrize("form", forms.FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_real_arrays_give_an_admissible_discount(form, dtype):
    rng = np.random.default_rng(0)
    rows = rng.integers(5, size=(5, 2, 3)), rng.dirichlet(np.ones(3), (5, 2)).astype(dtype)
    transition, full = forms.FORMS[form](*rows), forms.dense(*rows)
    logits, log_weights = (rng.normal(size=shape).astype(dtype) for shape in ((5, 2), 5))
    weights = np.exp(log_weights)
    expected = weights[:, None] / (full @ weights) / (1 + np.exp(-logits))
    assert_allclose(jg.admissible_discount(transition, logits, log_weights), expected, rtol=1e-5)
    for scale in 100, 1e30:
        discount = jg.admissible_discount(transition, scale * logits, scale * log_weights)
        assert jg.certify(jg.MDP(full, 0, discount)).admissible


@pytest.mark.exhaustive
def test_a_discount_for_each_transition_is_recovered():
    truth = jg.markov_chain([[0.5, 0.5], [0.2, 0.8]], [1, -1], [[0.3, 1.4], [0.5, 0.8]])

    def misfit(mdp):
        return ((mdp.discount - truth.discount) ** 2).sum() + (
            (mdp.reward - truth.reward) ** 2
        ).sum()

    model = jg.tabular(truth.transition, discount="transition")
    assert_allclose(jg.fit(model, misfit).mdp.discount, truth.discount, atol=1e-6)
    sparse = jg.tabular(
        jg.Successors([[[1, 0]], [[0, 1]]], np.full((2, 1, 2), 0.5)), discount="transition"
    )
    wild = jax.tree.map(lambda x: 9 * jax.random.normal(jax.random.key(0), x.shape), sparse.params)
    assert jg.certify(sparse.build(wild)).admissible


def test_a_batch_of_logits_may_share_one_transition():
    transition, rng = jg.examples.hills().transition, np.random.default_rng(0)
    logits, log_weights = rng.normal(size=(40, 15, 1)), rng.normal(size=(40, 15))
    weights = np.exp(log_weights)
    ahead = np.einsum("sat,nt->nsa", transition, weights)
    expected = weights[..., None] / ahead / (1 + np.exp(-logits))
    np.testing.assert_allclose(jg.admissible_discount(transition, logits, log_weights), expected)


@pytest.mark.exhaustive
def test_a_second_fit_has_its_own_names():
    def build(params):
        return jg.MDP(np.ones((1, 2, 1)), [[0, params["x"]]], 0.5, actions=params["names"])

    for names in ("a", "b"), ("b", "a"):
        family = jg.Parametric({"x": 0.0, "names": names}, build)
        assert jg.fit(family, jg.Choices([0, 0], [0, 1], weights=[20, 80])).mdp.actions == names
