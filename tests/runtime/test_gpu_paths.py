"""The code that only a GPU reaches by default, run on CPU devices with the GPU's method."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgamma as jg
from jaxgamma.runtime import chunks, machine
from jaxgamma.runtime.plan import force_route

RNG = np.random.default_rng(0)
ARRAYS = RNG.dirichlet(np.ones(3), (150, 3, 2)), RNG.normal(size=(150, 3, 2))
UTILITY = RNG.normal(size=(150, 3))
EXPECTED = ARRAYS[1] + 0.9 * np.einsum("nsat,nt->nsa", ARRAYS[0], UTILITY)


def sharded(kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,))
    return jax.NamedSharding(mesh, jax.P("batch"))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "place",
    [
        lambda: None,
        lambda: jax.devices()[1],
        lambda: sharded(jax.sharding.AxisType.Explicit),
        lambda: sharded(jax.sharding.AxisType.Auto),
    ],
)
def test_results_are_placed_as_the_input_was(place, platform, monkeypatch):
    monkeypatch.setattr("jaxgamma.runtime.plan._GPU_TILE_ENTRIES", 2**9)  # Several chunks.
    models = jax.device_put(jg.MDP(*ARRAYS, 0.9), place())
    with force_route(platform=platform):
        found = jg.q_values(models, UTILITY)
    assert_allclose(found, EXPECTED, rtol=1e-12)
    assert found.committed == models.reward.committed
    assert found.sharding.is_equivalent_to(models.reward.sharding, 3)


def test_a_short_batch_is_padded_little_and_long_results_narrow_a_chunk(monkeypatch):
    def record(one, tree, *leaves):
        lengths.append(max(map(len, leaves)))
        raise InterruptedError

    lengths, models = [], jax.device_put(jg.MDP(*ARRAYS, 0.9), jax.devices()[0])
    monkeypatch.setattr(chunks, "_run_chunk", record)
    monkeypatch.setattr("jaxgamma.runtime.plan._GPU_TILE_ENTRIES", 2**18)
    for count, steps in (17, 10), (150, 10), (150, 4000):
        with force_route(platform="gpu"), pytest.raises(InterruptedError):
            jg.solve_finite(models[:count], steps)
    assert lengths == [32, 256, 8]


def test_the_memory_guard_looks_at_the_host_too(monkeypatch):
    class Gpu:
        def memory_stats(self):
            return {"bytes_limit": 2**36}

    monkeypatch.setattr(jax, "local_devices", lambda **_: [Gpu()])
    monkeypatch.setattr(machine, "memory_left", lambda: [2**20])
    assert (machine.free_memory(), machine.free_memory(on_each_device=True)) == (2**20, 2**36)


@pytest.mark.slow
def test_verdicts_that_are_reduced_on_the_device_equal_those_of_the_host():
    def claim(model, key):
        return jg.Check(model.reward.max(), 1.5, applies=model.discount[0, 0] < 1)

    def counts():
        content = jg.verify(claim, instances=700, n_states=3, n_actions=2).to_dict()
        kept = "held", "violated", "skipped", "worst_index", "histogram", "among_met"
        return content["coverage"], [content["claims"]["claim"][name] for name in kept]

    with force_route(platform="gpu"):
        on_device = counts()
    assert on_device == counts()
    assert on_device[1][1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jg.solve, jg.solve_soft])
def test_sums_that_take_several_rounds_end_as_numpys_do(solver):
    """Some discounts diverge. On the cycle, which does not mix, the sweeps give up."""
    rng, size = np.random.default_rng(0), 30
    mixing = rng.dirichlet(np.ones(size), (size, 2))
    cycle = np.eye(size)[(np.arange(size)[:, None] + [1, 2]) % size]
    reward, gamma = rng.normal(size=(24, size, 2)), np.tile([0.5, 0.9, 0.999, 1.05], 6)
    on_a_gpu = jax.jit(solver)
    for transition in mixing, cycle:
        models = jg.MDP(transition[None], reward, gamma)
        with force_route(platform="gpu"):
            found = on_a_gpu(models)
        expected = jax.tree.map(lambda *x: np.stack(x), *map(solver, models))
        assert found.status.tolist() == expected.status.tolist()
        assert (expected.status == jg.Status.OK).sum() == 18
        assert_allclose(found.utility, expected.utility, rtol=1e-10)
        assert_allclose(found.policy, expected.policy, atol=1e-9)
