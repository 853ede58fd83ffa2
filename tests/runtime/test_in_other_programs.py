"""The library inside someone else's program: a long sweep, a mesh, or another release of XLA."""

import gc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from jaxgamma.runtime import compiling


@pytest.mark.slow
def test_a_sweep_over_sizes_keeps_a_bounded_number_of_programs(monkeypatch):
    def live_programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 2)
    monkeypatch.setattr(compiling, "_programs", type(compiling._programs)())
    counts = []
    for size in range(2, 7):
        models = jg.markov_chain(np.tile(np.eye(size), (20, 1, 1)), 1, 0.5)
        assert_allclose(jg.q_values(models, np.ones(size)), 1.5)
        counts.append(live_programs())
    assert counts[-1] <= counts[2]


def test_calls_work_inside_a_callers_mesh():
    def calls():
        models = jg.random_mdp(jax.random.key(0), 4, 3, batch=70)
        policy = np.zeros(4, int)
        return jg.evaluate(models, policy), jg.parallel(lambda m: m.reward.sum((-2, -1)))(models)

    expected = calls()
    with jax.set_mesh(jax.make_mesh((2,), ("theirs",))):
        found = calls()
        report = jg.verify(
            lambda mdp, key: jg.Check(mdp.reward.max(), 100), instances=64, n_states=3, n_actions=2
        )
    assert report.ok
    for ours, plain in zip(found, expected, strict=True):
        assert_allclose(ours, plain, rtol=1e-13)


def test_an_option_that_xla_does_not_know_is_left_out():
    options = compiling.known_options({"xla_no_such_option": 1, **compiling.ONE_CORE_EACH})
    assert options == compiling.ONE_CORE_EACH
    assert compiling.bounded_jit(lambda x: x + 1, options={"xla_no_such_option": 1})(1) == 2
