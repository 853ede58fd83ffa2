import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg

HALVES = np.full((2, 2, 2), 0.5)


def edited(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (edited(HALVES, (1, 0, 1), 0.4), 0, 0.9),
            r"transition\[state=1, action=0\] sums to 0.9, not 1",
        ),
        (
            (edited(HALVES, (0, 1), [1.5, -0.5]), 0, 0.9),
            r"state=0, action=1, next_state=1\] is -0.5",
        ),
        ((HALVES, [[0, 0], [0, np.nan]], 0.9), r"reward\[state=1, action=1\] is nan"),
        ((HALVES, np.inf, 0.9), r"reward\[state=0, action=0\] is inf"),
        ((HALVES, 0, [0.9, -0.1]), r"discount\[state=1, action=0\] is -0.1"),
        ((HALVES, [0, -np.inf], 0.9), r"available\[state=1\] leaves no action"),
        ((np.stack([HALVES] * 3), 0, [0.9, 0.9, np.nan]), r"discount\[instance=2, state=0"),
        ((HALVES[0], 0, 0.9), "markov_chain"),
        ((np.full((3, 2, 2), 0.5), 0, 0.9), "swap the first two axes"),
        ((HALVES, [1, 2, 3], 0.9), r"reward has shape \(3,\)"),
        ((np.stack([HALVES] * 3), np.zeros((2, 2)), 0.9), "Batch axes come first"),
        ((HALVES, "much", 0.9), "real numbers"),
        ((HALVES, [[1, 2], [3]], 0.9), "rectangular"),
        ((HALVES, 0, 0.9, HALVES[0]), "booleans"),
    ],
)
def test_errors_name_the_place_and_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        jg.MDP(*arguments)


def test_names():
    with pytest.raises(ValueError, match=r"state='b', action='go'"):
        jg.MDP(HALVES, 0, [[0, 0], [0, -1]], states=["a", "b"], actions=["wait", "go"])
    with pytest.raises(ValueError, match="'a' 2 times"):
        jg.MDP(HALVES, 0, 0.9, states=["a", "a"])


def test_rounding_is_forgiven():
    sevenths = np.full((7, 7), 1 / 7, np.float32).astype(float)
    assert_allclose(jg.evaluate(jg.markov_chain(sevenths, 1, 0.99999)), 1e5, rtol=1e-9)
    assert jg.markov_chain(np.full((3, 3), 1 / 3, np.float32), 1, 0.9).reward.dtype == np.float32
    assert (jg.MDP(HALVES, 0, -2e-16).discount == 0).all()


def test_rewards_and_discounts_by_next_state():
    mdp = jg.MDP(
        edited(HALVES, (0, 0), [1, 0]), edited(HALVES * [4, 8], (0, 0, 1), -np.inf), [[[0.5, 0.25]]]
    )
    assert_array_equal(mdp.reward, [[2, 3], [3, 3]])
    assert_array_equal(mdp.discount, np.broadcast_to([0.5, 0.25], (2, 2, 2)))
    assert mdp.available.all()
    assert_array_equal(jg.MDP(HALVES, 0, [0.5, 0.25]).discount, [[0.5, 0.5], [0.25, 0.25]])


def test_what_an_unavailable_action_holds_is_ignored():
    junk = edited(HALVES, (slice(None), 1), np.nan)
    mdp = jg.MDP(junk, junk[..., 0], junk[..., 0], [[True, False]])
    assert_allclose(jg.solve(mdp).utility, 1)


def test_terminal_states_follow_replace():
    mdp = jg.MDP(np.stack([np.eye(2)] * 2, 1), [0, 0], [1, 0.9])
    assert mdp.terminal.tolist() == [True, False]
    assert not mdp.replace(reward=1).terminal.any()


def test_under_jit_a_bad_value_is_invalid_and_alone():
    rows = np.stack([HALVES, edited(HALVES, (1, 0, 1), 0.4)])
    found = jax.jit(lambda t: jg.solve(jg.MDP(t, 1, 0.5)))(rows)
    assert found.status.tolist() == [jg.Status.OK, jg.Status.INVALID]
    assert_allclose(found.utility, [[2, 2], [np.nan] * 2])


def test_a_batch_is_a_sequence():
    mdp = jg.MDP(HALVES[None], np.arange(3)[:, None], 0.5)
    assert (len(mdp), mdp.batch_shape, mdp[1:].batch_shape) == (3, (3,), (2,))
    assert [float(m.reward[0, 0]) for m in mdp] == [0, 1, 2]
    assert mdp[-1].reward[0, 0] == 2
    for index in (3, -4, (0, 0), jnp.array(3), [0, 5]):
        with pytest.raises(IndexError):
            mdp[index]
    with pytest.raises(AttributeError):
        mdp.reward = 0


@pytest.mark.parametrize(
    ("family", "successors"), [("dense", 5), ("sparse", 2), ("deterministic", 1)]
)
def test_random_models(family, successors):
    def radii(mdp):
        return abs(np.linalg.eigvals((mdp.discount[..., None] * mdp.transition)[:, :, 1])).max(-1)

    mdp = jg.random_mdp(jax.random.key(0), 5, 2, batch=(50,), family=family)
    assert ((mdp.transition > 0).sum(-1) == successors).all()
    assert (mdp.discount > 1).any((1, 2)).mean() > 0.5
    assert radii(mdp).max() < 1
    assert_allclose(
        radii(jg.random_mdp(jax.random.key(0), 5, 2, batch=(50,), family=family, radius=1.5)), 1.5
    )


def test_the_gradient_of_a_model_can_be_printed():
    gradient = jax.grad(lambda mdp: mdp.reward.sum(), allow_int=True)(jg.examples.cliff())
    assert repr(gradient) == "MDP(3 states, 2 actions, float64)"
    assert gradient._repr_html_() is None


def test_a_name_that_a_table_cannot_give_back_is_not_saved():
    with pytest.raises(ValueError, match="cannot be kept in a table"):
        jg.save("nul.csv", jg.markov_chain([[1]], states=["a\0b"]))
