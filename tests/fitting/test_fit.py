import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from benchmarks.suite import fitting as recovery


@pytest.mark.slow
def test_discounts_are_recovered_from_utilities_in_one_call():
    models, policies, values = recovery.problems(16)
    found = jax.jit(jax.vmap(recovery.recover))(models.transition, policies, values)
    assert models.discount.max() > 1
    assert_allclose(found, models.discount, atol=1e-6)


def cliff_paths():
    """The paper's eleven: three that stay, and eight that go down after 0 to 3 stays."""
    stay, down, nan = [0, 0, 0], [0, 1, 1], np.nan
    prefix = [[stay] * 3] + [[stay] * n + [down] * (3 - n) for n in range(4)]
    values = [[100, 0, 50], [nan, 80, 70], [nan, 70, 60], [nan, 61.25, 55], [nan, 53.59375, 52.5]]
    return jg.Utilities([stay] + [down] * 4, values, prefix=prefix)


@pytest.mark.exhaustive
def test_the_cliff_is_fitted_exactly_by_a_varying_discount_and_by_no_constant_one():
    cliff, paths = jg.examples.cliff(), cliff_paths()
    model = jg.tabular(cliff.transition, available=cliff.available)
    found = jg.fit(model, paths)
    assert found.converged
    assert found.loss < 1e-14
    assert_allclose(found.mdp.discount[1:, 0], [0.875, 0.5], atol=1e-7)
    assert (np.diff(found.history) < 0).all()

    # At one γ utility is linear in R, so least squares gives the best fit that there is.
    def best_loss(gamma):
        def predicted(reward):
            mdp = cliff.replace(reward=reward, discount=gamma)
            return jax.vmap(lambda p, first: jg.evaluate(mdp, p, prefix=first))(
                paths.policies, paths.prefix
            )

        seen = ~np.isnan(paths.values)
        design = jax.jacfwd(predicted)(jnp.ones((3, 2)))[seen].reshape(11, 6)
        return (
            0.5
            * (
                (design @ jnp.linalg.lstsq(design, paths.values[seen])[0] - paths.values[seen]) ** 2
            ).sum()
        )

    floor = jax.jit(lambda g: jax.lax.map(best_loss, g))(np.linspace(0, 0.999, 1000)).min()
    constant = jg.fit(
        jg.tabular(cliff.transition, available=cliff.available, discount="constant"), paths
    )
    assert floor > 1
    assert_allclose(constant.loss, floor, rtol=1e-3)


def loop(discount):
    return jg.markov_chain([[1.0]], 1.0, discount)


def perpetuity(value):
    return jg.Utilities([[0]], [[value]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [None, optax.lbfgs(), optax.adam(optax.cosine_decay_schedule(1.0, 1500))],
    ids=["default", "lbfgs", "adam"],
)
def test_a_step_into_divergence_backs_off(optimizer):
    # The first step of each leaves the interval from 0 to 1.
    found = jg.fit(jg.Parametric(0.5, loop), perpetuity(10.0), optimizer=optimizer)
    assert np.isfinite(found.history).all()
    assert_allclose(found.params, 0.9, atol=1e-3 if optimizer else 1e-9)


@pytest.mark.slow
def test_a_start_that_diverges():
    with pytest.raises(ValueError, match="starting parameters"):
        jg.fit(jg.Parametric(1.5, loop), perpetuity(10.0))


def test_the_step_limit_is_not_convergence_and_progress_is_reported():
    heard = []
    found = jg.fit(
        jg.Parametric(0.5, loop), perpetuity(10.0), max_steps=2, progress=lambda *x: heard.append(x)
    )
    assert not found.converged
    assert heard == [(2, found.loss)]
    assert len(found.history) == 3


def test_the_edge_is_reported_and_changed_data_is_not_served_from_a_cache():
    model = jg.tabular(np.ones((1, 1, 1)), discount="constant")

    def evidence(mdp):
        return (mdp.discount.sum() - wanted) ** 2

    wanted = np.array(0.7)
    assert_allclose(jg.fit(model, evidence).mdp.discount, 0.7)
    wanted = np.array(1.5)
    with pytest.warns(UserWarning, match="edge of admissibility"):
        found = jg.fit(model, evidence)
    assert found.at_edge
    assert not found.converged
    assert found.mdp.discount < 1


@pytest.mark.parametrize(
    ("evidence", "reason"),
    [
        (jg.Choices([0, 1], [0, 1]), "3 probabilities for 11 unknowns"),
        (
            jg.Utilities([[0, 0, 0], [0, 1, 0], [1, 0, 1], [1, 0, 1]], np.zeros((4, 3))),
            "action 1 in state 1",
        ),
        (jg.Segments([[[0, 0]]], [[[0, 1]]]), "one step"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_evidence_that_cannot_identify_the_discount_warns(evidence, reason):
    with pytest.raises(UserWarning, match=reason):
        jg.fit(jg.tabular(np.full((3, 2, 3), 1 / 3)), evidence)


@pytest.mark.exhaustive
def test_standard_errors_of_a_binomial_and_of_what_is_not_identified():
    model = jg.tabular(np.ones((1, 2, 1)), discount="constant")
    tosses = jg.Segments([[[0, 1]], [[0, 0]]], [[[0, 0]], [[0, 1]]], weights=[80, 20])
    with pytest.warns(UserWarning, match="cannot identify"):
        found = jg.fit(model, tosses)

    def quantities(mdp):
        return jnp.stack(
            [mdp.reward[0, 1] - mdp.reward[0, 0], mdp.reward[0, 0], mdp.discount[0, 0]]
        )

    assert_allclose(quantities(found.mdp)[0], np.log(4), atol=1e-6)
    for method in ("hessian", "outer"):
        errors = jg.standard_errors(model, tosses, found, method=method, of=quantities)
        assert_allclose(errors, [(1 / 80 + 1 / 20) ** 0.5, np.inf, np.inf], rtol=1e-5)


@pytest.mark.exhaustive
def test_a_batch_of_fits_is_split_over_devices():
    models, *evidence = recovery.problems(4)
    found = jg.parallel(jax.vmap(recovery.recover))(models.transition, *evidence)
    assert_allclose(found, models.discount, atol=1e-6)
    assert len(found.devices()) == 2


@pytest.mark.exhaustive
def test_a_discount_that_overshoots_to_zero_comes_back():
    models, policies, values = recovery.problems(256)
    found = recovery.recover(models.transition[104], policies[104], values[104])
    assert_allclose(found, models.discount[104], atol=1e-6)


@pytest.mark.slow
def test_a_saddle_is_left():
    alternating = jg.tabular(np.eye(2)[[[1, 1], [0, 0]]])
    policies = [[0, 1], [1, 0], [0, 0], [1, 1]]
    pairs = np.array([[[b, 0], [w, 0]] for b in (0, 1) for w in (2, 3)])
    seen = jg.Preferences(policies, pairs[:, 0], pairs[:, 1])
    with warnings.catch_warnings(action="ignore"):  # It runs on to the edge.
        assert jg.fit(alternating, seen, max_steps=50).loss < 4 * np.log(2) - 0.1


@pytest.mark.exhaustive
def test_a_saddle_among_many_curved_directions_is_not_convergence():
    def loss(mdp):
        x = mdp.reward[0]
        return (
            1 + (np.arange(1, 11) * x[2:] ** 2).sum() + (x[0] * x[1] - 1) ** 2 + (x[0] - x[1]) ** 2
        )

    model = jg.Parametric(np.zeros(12), lambda x: jg.MDP(np.ones((1, 12, 1)), x[None], 0.5))
    assert not jg.fit(model, loss, max_steps=0).converged
    found = jg.fit(model, loss)
    assert found.converged
    assert found.loss == pytest.approx(1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("discount", [1.0, 1.5])
def test_a_likelihood_with_no_infinite_sum_has_no_edge(discount):
    model = jg.Parametric(0.5, lambda x: jg.markov_chain([[1]], 1, x))
    two, one = [[0, 0], [0, 0]], [[0, 0], [-1, -1]]
    seen = jg.Segments([two, one], [one, two], weights=[np.exp(discount), 1])
    found = jg.fit(model, seen)
    assert (found.converged, found.at_edge) == (True, False)
    assert found.params == pytest.approx(discount)
    error = np.sqrt(1 + np.exp(-discount))  # One over the root of n·p·(1 − p).
    assert jg.standard_errors(model, seen, found) == pytest.approx(error)


@pytest.mark.slow
def test_more_than_a_thousand_parameters_are_fitted_by_default():
    """L-BFGS takes over from BFGS at that size."""
    wanted = np.linspace(-1, 1, 1200).reshape(2, 600)

    def build(reward):
        return jg.MDP(np.full((2, 600, 2), 0.5), reward, 0.9)

    found = jg.fit(jg.Parametric(0 * wanted, build), lambda m: ((m.reward - wanted) ** 2).sum())
    assert found.converged
    np.testing.assert_allclose(found.params, wanted, atol=1e-7)


def test_sophia_is_given_the_loss_and_lookahead_is_refused():
    model = jg.Parametric(jnp.zeros(1), lambda x: jg.markov_chain([[1.0]], x, 0.5))
    evidence = jg.Utilities([[0]], [[2.0]])
    found = jg.fit(model, evidence, optimizer=optax.contrib.sophia(0.05), max_steps=200)
    assert_allclose(found.params, 1, atol=0.02)
    with pytest.raises(ValueError, match="Pass its inner optimiser"):
        jg.fit(model, evidence, optimizer=optax.lookahead(optax.adam(0.1), 5, 0.5))
