"""Nothing that was derived from an old argument, or an old variable, survives a new one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgamma as jg

RNG = np.random.default_rng(0)
OLD, NEW = RNG.dirichlet(np.ones(3), (2, 3, 2))
PAID = RNG.normal(size=(3, 2, 3))
HEADER = "state,action,next_state,probability,reward,discount\n"


def test_a_reward_by_next_state_is_averaged_anew(tmp_path):
    mdp = jg.MDP(OLD, PAID, 0.9)
    for name in "m.npz", "m.csv":
        jg.save(tmp_path / name, mdp)
    sparse = jg.Successors(np.broadcast_to([2, 1, 0], NEW.shape), NEW[..., ::-1])
    for model in (
        mdp,
        mdp.replace(discount=0.5),
        jax.jit(lambda m: m)(mdp),
        jg.MDP(OLD[None], PAID[None], 0.9)[0],
        jg.load(tmp_path / "m.npz"),
        jg.load(tmp_path / "m.csv"),
        jg.from_toolbox(OLD.swapaxes(0, 1), PAID.swapaxes(0, 1), 0.9),
    ):
        for rows in NEW, sparse:
            assert_allclose(model.replace(transition=rows).reward, (NEW * PAID).sum(-1))
    assert_array_equal(mdp.replace(reward=2.0).replace(transition=NEW).reward, 2)


def test_tomorrows_discount_follows_new_successors():
    tomorrow, ones = np.array([[[0.5, 0.6, 0.7]]]), np.ones((3, 1, 1))
    stay, move = (jg.Successors(np.reshape(x, (3, 1, 1)), ones) for x in ([0, 1, 2], [1, 2, 0]))
    moved = jg.MDP(stay, 10 * tomorrow, tomorrow).replace(transition=move)
    assert_allclose(moved.discount[:, 0], [0.6, 0.7, 0.5])
    assert_allclose(moved.reward[:, 0], [6, 7, 5])


def test_minus_infinity_forbids_an_action_only_while_it_can_be_met():
    safe, risky = np.eye(2)[[[0, 0], [0, 0]]], np.eye(2)[[[0, 1], [0, 0]]]
    mdp = jg.MDP(risky, np.broadcast_to([1, -np.inf], (2, 2, 2)), 0.9)
    assert mdp.available.tolist() == [[True, False], [True, True]]
    assert mdp.replace(transition=safe).available.all()


def test_what_the_model_was_never_told_must_be_given(tmp_path):
    (tmp_path / "m.csv").write_text(HEADER + "a,go,a,0.5,1,0.9\na,go,b,0.5,3,0.9\nb,go,b,1,0,0.9\n")
    mdp = jg.load(tmp_path / "m.csv")
    again = mdp.replace(transition=[[[0.25, 0.75]], [[0, 1]]])
    assert_allclose(again.reward[:, 0], [2.5, 0])
    with pytest.raises(ValueError, match="go in state b now has a next state whose reward"):
        again.replace(transition=np.full((2, 1, 2), 0.5))
    with pytest.raises(ValueError, match="down in state low was unavailable"):
        jg.examples.cliff().replace(transition=OLD, available=True)


def test_an_operator_is_what_its_function_said_when_the_model_was_built():
    def expect(u):
        return (stay * u + (1 - stay) * u[::-1])[:, None]

    models = {}
    for stay in 0.75, 0.25:
        models[stay] = jg.MDP(jg.Operator(expect, 2, 1), [1, -1], 0.9)
    for share, mdp in models.items():
        assert_allclose(jg.evaluate(mdp)[0], 1 / (1 - 0.9 * (2 * share - 1)))


def test_a_step_size_is_what_its_function_says_now():
    def step_size(t):
        return alpha + 0 * t

    loop = jg.markov_chain([[1.0]], 1.0, 0.0)
    for alpha in 0.5, 0.25:
        assert jg.td_learning(jax.random.key(0), loop, None, 1, step_size=step_size) == alpha


def test_verify_runs_what_a_claim_and_a_sampler_say_now():
    def sample(key, *_):
        return jnp.full(2, level)

    def claim(x, key):
        return jg.Check(x, jax.jit(lambda: jnp.asarray(limits)[1])())

    verdicts = []
    for level, limits in (1.0, np.r_[0, 2.0]), (1.0, np.r_[0, 0.5]), (0.1, np.r_[0, 0.5]):  # noqa: B007
        verdicts.append(jg.verify(claim, instances=9, n_states=1, n_actions=1, models=sample).ok)
    assert verdicts == [True, False, True]


def test_new_transitions_reopen_no_closed_action_and_revive_no_invalid_model():
    rng, mask = np.random.default_rng(0), np.array([[True, False], [True, True]])
    moves, paid = rng.dirichlet([1, 1], (2, 2)), rng.normal(size=(2, 2, 2))
    mdp = jg.MDP(moves, paid, 0.9)
    assert (mdp.replace(available=mask).replace(transition=moves).available == mask).all()
    both = jg.stack([mdp, jg.MDP(moves, paid[..., 0], 0.9, mask)])
    assert (both.replace(transition=moves[None]).available[1] == mask).all()
    bad = jax.jit(lambda gamma: jg.MDP(moves, paid, gamma))(-0.5)
    assert jg.solve(bad.replace(transition=moves)).status == jg.Status.INVALID
