import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from tests.oracle import Exact

pytestmark = pytest.mark.slow


def two_policies(model, key):
    return jax.random.randint(key, (2, model.n_states), 0, model.n_actions)


def higher_value_means_higher_utility(model, key):
    gap = jax.vmap(jg.value_gap, (None, 0, None))(model, two_policies(model, key), 0.9)
    return jg.Check(gap.utility[1] - gap.utility[0], 1e-9, gap.value[0] > gap.value[1] + 1e-9)


@pytest.mark.exhaustive
def test_a_reversal_is_small_simple_and_true_in_fractions(tmp_path):
    found = jg.falsify(higher_value_means_higher_utility)
    assert (found.model.n_states, found.model.n_actions) == (1, 3)
    for numbers in found.model.reward, found.model.discount:
        assert_allclose(numbers, np.round(numbers, 2), rtol=1e-15)
    exact, policies = Exact(found.model), np.array(two_policies(found.model, found.key))
    assert exact.utility(policies[1])[0] > exact.utility(policies[0])[0]
    q = exact.reward + exact.kernel @ exact.solve()[1]
    assert q[0, policies[0, 0]] > q[0, policies[1, 0]]  # With one state, value follows Q*.
    assert "state  action  next state  reward  discount" in str(found)
    for name in "found.npz", "found.csv":
        found.save(tmp_path / name)
        assert (jg.load(tmp_path / name).discount == found.model.discount).all()


def nearby_models(key, n_states, n_actions):
    keys = jax.random.split(key)
    first, other = (jg.random_mdp(k, n_states, n_actions, discount=0.9) for k in keys)
    return first, first.replace(transition=0.95 * first.transition + 0.05 * other.transition)


def too_tight(pair, key):
    """The simulation lemma, without its second factor of the horizon."""
    first, second = (jg.evaluate(model, [0] * model.n_states) for model in pair)
    distance = jnp.abs(pair[0].transition - pair[1].transition).sum(-1).max()
    return jg.Check(
        jnp.abs(first - second).max(), distance * jnp.abs(pair[0].reward).max() / 0.1 + 1e-9
    )


@pytest.mark.exhaustive
def test_a_pair_from_the_users_sampler_comes_back_unchanged(tmp_path):
    found = jg.falsify(too_tight, models=nearby_models, max_actions=1)
    first, second = found.model
    assert (first.discount == 0.9).all()
    assert (second.reward == first.reward).all()
    assert (second.transition >= 0.95 * first.transition).all()
    assert found.check.error > found.check.tolerance
    assert "model[1]:" in str(found)
    found.save(tmp_path / "pair.npz")
    assert jg.load(tmp_path / "pair.npz").batch_shape == (2,)


def far_from_a_needle(model, key):
    target = jnp.array([3.3, -4.1])[: model.n_states, None]
    distance = jnp.square(model.reward - target).sum() + jnp.square(model.discount[0] - 2.5).sum()
    return jg.Check(-distance, -0.01)


@pytest.mark.exhaustive
def test_the_gradient_finds_what_sampling_cannot():
    assert jg.verify(far_from_a_needle, instances=200_000, n_states=2, n_actions=1).ok
    model = jg.falsify(far_from_a_needle, max_states=2, max_actions=1).model
    assert_allclose(model.reward[:, 0], [3.3, -4.1], atol=0.1)
    assert_allclose(model.discount[0], 2.5, atol=0.1)
    assert Exact(model).solve()[2]


@pytest.mark.exhaustive
def test_climbing_does_not_mistake_rounding_for_a_counterexample():
    def bellman(model, key):
        utility = jg.evaluate(model)
        return jg.Check(jnp.abs(jg.q_values(model, utility)[:, 0] - utility), 1e-12)

    def amplified(model, key):
        third = model.reward**9 / 3
        return jg.Check(
            jnp.abs(third + third + third - model.reward**9 + (third / 7) * 7 - third), 1e-7
        )

    assert jg.falsify(bellman, max_states=2, max_actions=1) is None
    assert jg.falsify(amplified, max_states=1, max_actions=1) is None


@pytest.mark.exhaustive
def test_a_true_bound_survives():
    def bounded_by_horizon(model, key):
        utility, horizon = jg.evaluate(model), jg.successor(model).sum(-1)
        return jg.Check(jnp.abs(utility), jnp.abs(model.reward).max() * horizon * (1 + 1e-9))

    assert jg.falsify(bounded_by_horizon, max_states=2, max_actions=1) is None


def test_what_weakens_the_answer_is_said():
    tiny = {"max_states": 1, "max_actions": 1}
    with pytest.warns(UserWarning, match="skipped or undecided on every model"):
        assert jg.falsify(lambda *_: jg.Check(1.0, 0.0, False), **tiny) is None
    with pytest.warns(UserWarning, match="may be rounding"):
        assert jg.falsify(lambda *_: jg.Check(1e-16, 0.0), **tiny) is not None

    def needs_two_states(model, key):
        return jg.Check(model.reward.reshape(2)[0], 1.0)

    with pytest.warns(UserWarning, match="left out: 1×1"):
        assert jg.falsify(needs_two_states, max_actions=1).model.n_states == 2
    with pytest.raises(TypeError, match=r"must return a jaxgamma.Check.*not bool"):
        jg.falsify(lambda *_: True, **tiny)


def test_hard_models_are_searched_too(capsys):
    def patient(model, key):
        return jg.Check(model.discount.max(), 1 - 1e-7)

    found = jg.falsify(patient, max_states=1, max_actions=1)
    assert 1 - 1e-7 < found.model.discount[0, 0] < 1
    assert "1 state, 1 action (size 1 of 1)" in capsys.readouterr().err
    assert jg.falsify(patient, models="default", max_states=1, max_actions=1) is None


def test_inputs_are_climbed_over_rounded_printed_and_saved(tmp_path):
    def inputs(key, model):
        return {"x": jax.random.normal(key, (3,)), "gamma": jax.random.normal(key), "n": 2}

    def away_from_a_needle(model, inputs):
        distance = jnp.square(inputs["x"] - jnp.array([5.5, -4, 6])).sum()
        return jg.Check(-distance - jnp.square(model.reward[0, 0] - inputs["n"]), -0.01)

    model, _, check = found = jg.falsify(away_from_a_needle, inputs=inputs)
    assert str(jax.device_get(found)) == str(found._replace(check=check)) == str(found)
    assert (model.reward.tolist(), check.error) == ([[2]], 0)
    assert "inputs['gamma'] = 0\ninputs['n'] = 2\ninputs['x'] = [5.5, -4, 6]" in str(found)
    found.save(tmp_path / "found.npz")
    found.save(tmp_path / "found.csv")
    beside = json.loads((tmp_path / "found.inputs.json").read_text())
    for saved in np.load(tmp_path / "found.npz"), beside:
        assert list(saved["inputs['x']"]) == [5.5, -4, 6]
