"""A function of the step means what it means in Python, and inputs are read at the call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg
from jaxgamma.runtime.machine import aligned_empty

REWARDS = [
    (lambda t: 2**-t, 5, 1.9375),
    (lambda t: (t >= 2) + (t >= 4), 6, 6),
    (lambda t: {"year0": 1.0, "year2": 1.0}.get(f"year{t}", 0.0), 4, 2),
]


@pytest.mark.parametrize(("reward", "steps", "total"), REWARDS)
def test_it_is_called_with_python_integers(reward, steps, total):
    def worth(scale):
        def model(t):
            assert type(t) is int
            return jg.markov_chain([[1]], scale * reward(t))

        return jg.evaluate_finite(model, None, steps)[0, 0]

    assert worth(1.0) == total
    assert jax.jit(jax.value_and_grad(worth))(2.0) == (2 * total, total)


def test_a_jitted_function_is_traced_and_gives_the_same_answer():
    calls, models = [], jg.random_mdp(jax.random.key(0), 3, 2, batch=(20,))

    def model(t):
        calls.append(t)
        return models.replace(reward=models.reward / (1 + t))

    traced = jg.solve_finite(jax.jit(model), 30)
    assert len(calls) <= 2
    assert_allclose(jg.solve_finite(model, 30).utility, traced.utility)


def test_under_a_transformation_the_steps_may_differ_in_kind():
    cliff, coin = jg.examples.cliff(), np.array([[1, 0], [0.5, 0.5], [0.5, 0.5]])
    policies = ["stay", "stay", coin, "down", coin]
    expected = jg.evaluate(
        cliff, "down", prefix=[np.eye(2)[[0, 0, 0]]] * 2 + [coin, np.eye(2)[[0, 1, 1]], coin]
    )
    found = jax.jit(lambda u: jg.evaluate_finite(cliff, policies.__getitem__, 5, final=u))
    assert_allclose(found(jg.evaluate(cliff, "down"))[0], expected)


def test_a_bad_model_at_a_later_step_makes_the_gradient_nan():
    def worth(p):
        return jg.evaluate_finite(lambda t: jg.markov_chain([[p if t else 1.0]], 1), None, 2)[0, 0]

    assert np.isnan(jax.jit(jax.value_and_grad(worth))(0.5)).all()


def test_a_step_size_is_called_with_python_integers():
    chain, key = jg.markov_chain([[1]], 1, 0), jax.random.key(0)
    found = jg.td_learning(key, chain, None, 3, step_size=lambda t: 2 ** -(t + 1))
    assert_allclose(found, 1 - 0.5 * 0.75 * 0.875)


def aligned(x):
    """JAX reads such an array in place."""
    array = aligned_empty(x.shape, x.dtype)
    array[...] = x
    return array


RING = jg.markov_chain(np.roll(np.eye(200), 1, 1), discount=1)


def _weighted(weights):
    return jg.MDP(
        jg.Operator(lambda u: (weights @ u) + jnp.zeros((200, 1)), 200, 1), np.arange(200), 0.5
    )


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda x: jg.distribution(RING, None, x, 6000), lambda found: found[0]),
        (lambda x: jg.evaluate_finite(RING, None, 6000, final=x), lambda found: found[0]),
        (lambda x: jg.Utilities(np.zeros((1, 200), int), x[None]), lambda found: found.values),
        (_weighted, jg.evaluate),
        (
            lambda x: jg.MDP(
                jg.Operator(lambda u, w: (w @ u) + jnp.zeros((200, 1)), 200, 1, x),
                np.arange(200),
                0.5,
            ),
            jg.evaluate,
        ),
    ],
)
def test_an_array_may_be_refilled_after_the_call(make, use):
    first = np.eye(200)[3]
    expected, buffer = use(make(first.copy())), aligned(first)
    found = make(buffer)
    buffer[:] = np.eye(200)[7]
    assert_array_equal(use(found), expected)
