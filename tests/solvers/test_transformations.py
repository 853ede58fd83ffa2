"""One contract, over every solver: jit, vmap, shard_map, and two derivatives in both modes."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import jaxgamma as jg
from jaxgamma.runtime.plan import force_route

POLICY = np.array([[0.25, 0.75], [1, 0], [0.5, 0.5]])


def uniform(mdp):
    return jnp.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions, mdp.reward.dtype)


SOLVERS = {
    "evaluate": lambda m: jg.evaluate(m, uniform(m), prefix=jnp.zeros((2, m.n_states), int)),
    "q_values": lambda m: jg.q_values(m, jnp.arange(m.n_states)),
    "successor": lambda m: jg.successor(m, uniform(m)),
    "spectral_radius": jg.spectral_radius,
    "certify": lambda m: jg.certify(m).weights,
    "solve": lambda m: jg.solve(m).q,
    "solve_soft": lambda m: jg.solve_soft(m, 0.7).policy,
    "optimizing_mdp": lambda m: jg.optimizing_mdp(m, 0.9).reward,
    "value_gap": lambda m: jg.value_gap(m, uniform(m), 0.9).predicted_utility,
}
each_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


@functools.cache
def models():
    with jax.core.eval_context():
        return jg.random_mdp(jax.random.key(0), 3, 2, batch=(4,))


def moved(x, poison):
    """The models, with T, R and Γ all depending on x, and the last model spoiled."""
    m = models()
    transition = m.transition + 0.1 * x * (m.transition[..., ::-1] - m.transition)
    discount = (m.discount * (1 + 0.05 * x)).at[3].add(poison)
    return jg.MDP(transition, m.reward + x * m.reward[..., ::-1], discount)


@each_solver
@pytest.mark.slow
def test_derivatives_match_differences_and_ignore_a_bad_neighbour(solver):
    def loss(x, poison):
        return jnp.log1p(solver(moved(x, poison))[:3] ** 2).sum()

    # One program holds both modes and both orders.
    @jax.jit
    def derivatives(x, poison):
        (value, reverse), (forward, second) = jax.jvp(
            lambda x: jax.value_and_grad(loss)(x, poison), (x,), (1.0,)
        )
        return value, reverse, forward, second

    step = 1e-5
    below, here, above = (np.array(derivatives(0.3 + d, 0.0)) for d in (-step, 0, step))
    assert_allclose(here[1:3], (above[0] - below[0]) / (2 * step), rtol=1e-7)
    assert_allclose(here[3], (above[1] - below[1]) / (2 * step), rtol=1e-6)
    for poison in (np.nan, np.inf, -9.0, 50.0, 1e200):
        assert_allclose(derivatives(0.3, poison), here, rtol=1e-13)


@pytest.mark.parametrize("solver", [jg.evaluate, jg.successor, lambda m: jg.solve(m).utility])
def test_a_second_derivative_through_a_loop_that_holds_the_discount_fixed(solver):
    def total(gamma):
        def turn(reward):
            return reward * solver(jg.markov_chain([[1.0]], 1 + 0 * reward, gamma)).sum()

        return jax.lax.map(turn, jnp.array([1.0, 2.0])).sum()

    assert_allclose(jax.jit(jax.hessian(total))(0.5), 3 * 2 / 0.5**3)


def test_reverse_over_reverse():
    def utility(gamma):
        return jg.solve(jg.markov_chain([[1]], 1, gamma)).utility[0]

    assert_allclose(jax.jit(jax.grad(jax.grad(utility)))(0.5), 2 / 0.5**3)


@pytest.mark.slow
@each_solver
def test_nested_vmap_inside_shard_map_matches_the_batched_call(solver):
    spec, mesh = PartitionSpec("x"), Mesh(jax.devices(), ("x",))
    mapped = jax.jit(
        jax.shard_map(jax.vmap(jax.vmap(solver)), mesh=mesh, in_specs=spec, out_specs=spec)
    )
    nested = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), models())
    expected = solver(models())
    assert_allclose(mapped(nested).reshape(expected.shape), expected, rtol=1e-12)


def test_many_policies_on_each_of_many_models():
    policies = np.array([[0, 0, 0], [1, 0, 1], [1, 1, 1]])
    found = jax.vmap(lambda p: jg.evaluate(models(), p))(policies)
    assert_allclose(found, [jg.evaluate(models(), p) for p in policies], rtol=1e-13)


def test_an_empty_batch():
    assert jg.evaluate(models()[:0], POLICY).shape == (0, 3)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_parallel_takes_any_length_and_shared_arguments(count):
    # With 3 models, the one policy of 3 states looks like a batch.
    some, policy = models()[:count], jnp.array([0, 1, 1])
    assert_allclose(jg.parallel(jg.evaluate)(some, policy), jg.evaluate(models(), policy)[:count])


@pytest.mark.parametrize(
    ("f", "other"),
    [
        (lambda m, x: jg.evaluate(m, POLICY, prefix=x), np.eye(4, 3, dtype=int)),
        (lambda m, x: jg.q_values(m, x), np.arange(12.0).reshape(4, 3)),
        (
            lambda m, x: jg.q_values(m, jnp.ones(3)) * (x["a"] @ x["b"]),
            dict.fromkeys("ab", np.ones(4)),
        ),
        (lambda m, key: jg.simulate(key, m, POLICY, 0, 20)[0], np.uint32([0, 1])),
    ],
    ids=["prefix", "batched", "shared pair", "key"],
)
def test_parallel_equals_the_plain_call_when_an_argument_looks_like_a_batch(f, other):
    assert_allclose(jg.parallel(f)(models(), other), f(models(), other), rtol=1e-13)


def test_parallel_uses_every_device_and_passes_keywords():
    found = jg.parallel(jg.solve)(models(), max_steps=50, tolerance=1e-6)
    assert len(found.utility.devices()) == 2
    assert_allclose(found.q, SOLVERS["solve"](models()))
    with pytest.raises(ValueError, match="leading batch axis"):
        jg.parallel(jg.solve)(models()[0])


def test_new_values_do_not_retrace():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=2)  # Once alone, and once under parallel.
    def f(mdp, scale):
        return jg.q_values(mdp, scale * jnp.ones(3))

    compiled = jax.jit(f)
    for seed in range(3):
        mdp = jg.random_mdp(jax.random.key(seed), 3, 2, batch=(4,))
        assert_allclose(compiled(mdp, seed / 2), jg.parallel(f)(mdp, seed / 2))


def abstract(n_states, dtype=jnp.float32):
    return jax.eval_shape(
        lambda: jg.random_mdp(jax.random.key(0), n_states, 2, batch=(5,), dtype=dtype)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    # `value_gap` traces most of the others again.
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x == "value_gap")) for x in SOLVERS],
)
def test_float32_stays_float32_at_full_precision_and_lapack_is_never_batched(name):
    solver = SOLVERS[name]

    def with_gradient(mdp):
        return solver(mdp), jax.grad(lambda g: solver(mdp.replace(discount=g)).sum())(mdp.discount)

    traced = jax.jit(with_gradient).trace(abstract(40))
    assert {x.dtype.name for x in traced.jaxpr.out_avals} == {"float32"}
    text = traced.lower().as_text()
    on_a_gpu = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", on_a_gpu)
    assert all("precision = [HIGHEST, HIGHEST]" in x for x in products if "xf32>" in x)
    assert set(re.findall(r"@lapack_.* : \(tensor<(\d+)x", text)) <= {"1"}


@pytest.mark.parametrize("n_states", [pytest.param(8, marks=pytest.mark.exhaustive), 40])
@pytest.mark.slow
def test_the_gpu_kernels_lower_for_cuda_and_are_right(n_states):
    traced = jax.jit(lambda m: [solver(m) for solver in SOLVERS.values()]).trace(abstract(n_states))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "lapack" not in text
    assert "callback" not in text
    radius = np.array([0.9, 1.1, 0.5])
    mdp = jg.random_mdp(jax.random.key(0), n_states, 2, batch=(3,), radius=radius)
    with force_route(platform="gpu"):
        lowered = jax.jit(jg.solve).lower(mdp)
        found = lowered.compile()(mdp)
    # On a GPU, larger models are factorised together.
    factorised = "".join(re.findall(r"getrf.*", lowered.as_text()))
    assert ("tensor<3x40x40xf64>" in factorised) == (n_states == 40)
    assert found.status.tolist() == [jg.Status.OK, jg.Status.DIVERGENT, jg.Status.OK]
    q = mdp.reward[0] + mdp.discount[0] * (np.array(mdp.transition[0]) @ found.utility[0])
    assert_allclose(q.max(-1), found.utility[0], atol=1e-12)
