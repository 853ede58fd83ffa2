"""A change of units, in the data or in a parameter, changes neither the answer nor the verdict."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from benchmarks import bus
from benchmarks.suite import fitting as recovery

SCALES = np.array([1e-9, 1e-7, 1e-3, 1, 1e6, 1e9])


@pytest.mark.exhaustive
@pytest.mark.parametrize("own_loss", [False, True])
def test_utilities_in_any_unit(own_loss):
    models, policies, values = recovery.problems(4)

    def recover(transition, policies, values):
        seen = jg.Utilities(policies, values)
        found = jg.fit(jg.tabular(transition), seen.loss if own_loss else seen)
        return found.mdp.discount, found.converged

    each = jax.jit(jax.vmap(recover))
    for scale in SCALES:
        discount, converged = each(models.transition, policies, scale * values)
        assert converged.all(), scale
        assert_allclose(discount, models.discount, atol=1e-6)


@pytest.mark.slow
def test_parameters_in_any_unit_and_their_standard_errors():
    # At γ = 0 this is a logit with one rate for each state, whose answers are in closed form.
    choices = jg.Choices([0, 0, 1, 1], [0, 1, 0, 1], weights=[20, 80, 70, 30])

    @jax.jit
    def estimate(unit):
        def build(params):
            paid = jnp.cumsum(params * unit)
            return jg.MDP(np.full((2, 2, 2), 0.5), jnp.stack([0 * paid, paid], 1), 0.0)

        model = jg.Parametric(jnp.array([1.0, 0]) / unit, build)
        found = jg.fit(model, choices)
        return found.params * unit, jg.standard_errors(model, choices, found) * unit

    first, second = 1 / 20 + 1 / 80, 1 / 70 + 1 / 30
    for unit in [*zip(SCALES, SCALES[::-1], strict=True), (1e9, 1e9), (1e-9, 1e-9)]:
        params, errors = estimate(np.array(unit))
        assert_allclose(params, np.log([4, 3 / 7 / 4]), rtol=1e-7)
        assert_allclose(errors, np.sqrt([first, first + second]), rtol=1e-6)


@pytest.mark.exhaustive
def test_a_fit_that_has_not_converged_has_no_standard_errors():
    coin = jg.Parametric(0.0, lambda x: jg.MDP(np.ones((1, 2, 1)), [[0, x]], 0.5))
    tosses = jg.Choices([0, 0], [0, 1], weights=[20, 80])
    found = jg.fit(coin, tosses, max_steps=1)
    assert not found.converged
    assert np.isnan(jg.standard_errors(coin, tosses, found))


@pytest.mark.exhaustive
@pytest.mark.skipif("JAXGAMMA_DATA" not in os.environ, reason="set JAXGAMMA_DATA")
def test_rusts_model_in_float32_is_right_or_says_that_it_is_not():
    panel = bus.read(Path(os.environ["JAXGAMMA_DATA"], "bus", "panel.csv"))
    with jax.enable_x64(False):
        found = jg.fit(bus.bus_model(panel), jg.Choices(panel["state"], panel["replaced"]))
    assert not found.converged or np.allclose(found.params, [10.07494, 2.29309], atol=0.02)
