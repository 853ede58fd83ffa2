"""What a compiled kernel costs to compile, and what it settles with no help from the host."""

from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import lu_factor

import jaxgamma as jg
from benchmarks.compiling import PROGRAMS
from jaxgamma.linalg.factors import factorise, substitute
from jaxgamma.runtime import compiling, dispatch, machine
from jaxgamma.runtime.backend import host
from jaxgamma.runtime.plan import PLAIN


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_stays_within_its_budget_of_fused_kernels(name):
    program = PROGRAMS[name]
    assert 10 < program.kernels(program.ours) <= program.budget


def everyday(size):
    """Ordinary, inadmissible, and undiscounted with a terminal state and tied actions."""
    radius = np.tile([0.9, 1.3], 10)
    drawn = jg.random_mdp(jax.random.key(size), size, 2, batch=(20,), radius=radius)
    transition, reward, discount = (
        np.array(x) for x in (drawn.transition, drawn.reward, drawn.discount)
    )
    transition[:8] = np.eye(size)[np.minimum(np.arange(size)[:, None] + [0, 1], size - 1)]
    reward[:8], discount[:8] = 0, 1
    reward[:4, :-1] = -1
    reward[4:8, -2, 1] = 1  # Staying ties with going on, but never ends.
    return jg.MDP(transition, reward, discount)


@pytest.mark.parametrize("size", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (16, 50))])
def test_the_kernel_itself_settles_everyday_models(size):
    models = everyday(size)
    expected = jax.tree.map(lambda *x: np.stack(x), *(tuple(jg.solve(m)) for m in models))
    assert {jg.Status.OK} < set(expected[3].tolist())
    found = jax.jit(jg.solve)(models)
    assert_array_equal(found.status, expected[3])
    assert_array_equal(found.policy, expected[2])
    assert_allclose(found.utility, expected[0], rtol=1e-10)
    # Beside a tied loop, a plain call asks the host for a finite bound. It asks nothing else.
    others = np.tile(np.r_[:4, 8:20], 2)
    with mock.patch.object(dispatch, "_in_numpy", side_effect=AssertionError("It gave up.")):
        assert_array_equal(jg.solve(models[others]).status, expected[3][others])


def test_a_plain_call_on_arrays_that_seem_to_be_on_a_gpu():
    models = everyday(4)
    expected = jg.solve(models)
    with (
        mock.patch.object(dispatch, "platform_of", return_value="gpu"),
        mock.patch.object(dispatch, "local_mesh", return_value=None),
        mock.patch("jaxgamma.runtime.plan.default_platform", return_value="gpu"),
        mock.patch.object(
            dispatch, "in_chunks_on_one_gpu", wraps=dispatch.in_chunks_on_one_gpu
        ) as on_the_device,
    ):
        found = jg.solve(models)
    assert on_the_device.called
    assert_array_equal(found.status, expected.status)
    assert_allclose(found.utility, expected.utility, rtol=1e-10)


def test_numpys_global_generator_is_left_alone():
    size = 400
    later = np.minimum(np.arange(size) + 1, size - 1).reshape(-1, 1, 1)
    chain = jg.from_rates(jg.Successors(later, np.full(later.shape, 50.0)), 0.0, 0.1)
    np.random.seed(0)
    assert_allclose(jg.distribution(chain, None, 0, times=[3.0]).sum(), 1)
    assert np.random.random() == np.random.RandomState(0).random()


def test_the_limit_on_memory_mappings_is_the_systems_own(tmp_path):
    for name, text in ("sys/vm/max_map_count", "1000\n"), ("self/maps", "a\nb\n"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert compiling._mappings_left(tmp_path) == 998


def test_a_device_that_reports_no_memory_is_taken_for_a_small_one():
    device = mock.Mock(**{"memory_stats.return_value": {"bytes_limit": 0}})
    with mock.patch.object(jax, "local_devices", return_value=[device]):
        assert getattr(machine.device_memory, "__wrapped__", machine.device_memory)() == 2**33


@pytest.mark.parametrize("on_host", [True, False])
def test_lapack_exchanges_no_rows_of_a_growing_matrix_and_keeps_tiny_numbers(on_host):
    rng, size = np.random.default_rng(0), 60
    weights, later = np.exp(0.3 * rng.normal(size=size)), rng.permutation(size)
    matrix = np.eye(size)[later] * (0.9 * weights / weights[later])[:, None]
    assert (lu_factor((np.eye(size) - matrix).T)[1] != np.arange(size)).any()
    b = 1e-290 * rng.uniform(1, 2, (size, 1))
    with host(on_host):
        packed, is_clean = factorise(matrix, PLAIN)
        found = [substitute(packed, b, transposed) for transposed in (False, True)]
    assert is_clean
    for x, m in zip(found, (matrix, matrix.T), strict=True):
        assert_allclose(x, np.linalg.solve(np.eye(size) - m, b), rtol=1e-12)


def test_one_large_model_has_the_same_utility_with_and_without_a_derivative():
    """Without one it is found by sweeps, and with one by factors that are kept."""
    mdp, policy = jg.random_mdp(jax.random.key(0), 50, 2), np.zeros(50, int)

    def total(reward):
        return jg.evaluate(mdp.replace(reward=reward), policy).sum()

    value, slope = jax.jit(jax.value_and_grad(total))(mdp.reward)
    assert_allclose(slope[:, 0], jg.successor(mdp, policy).sum(0), rtol=1e-11)
    assert_allclose([value, jax.jit(total)(mdp.reward)], total(mdp.reward), rtol=1e-11)
