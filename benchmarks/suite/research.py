"""The calls of research code: one environment varied many ways, and one model inside a loop.

Each is timed under `jit` on one device, from the arrays to the utilities, beside plain JAX.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxgamma as jg
from benchmarks.suite import textbook

INSTANCES, TURNS, GAMMA = 400, 200, 0.95

_OURS = {
    "solve": lambda mdp, policy: jg.solve(mdp)[::4],  # The utility and the error bound.
    "solve_soft": lambda mdp, policy: jg.solve_soft(mdp)[::4],
    "solve_finite": lambda mdp, policy: jg.solve_finite(mdp, textbook.STEPS).utility,
    "evaluate": jg.evaluate,
    "evaluate_finite": lambda mdp, policy: jg.evaluate_finite(mdp, policy, textbook.STEPS),
}
SHARED = (
    "solve/rewards",
    "solve/discounts",
    "evaluate/policies",
    "evaluate/rewards",
    "successor/features",
    "solve_soft/rewards",
    "solve_finite/rewards",
)
_GRADIENTS = {"grad": "evaluate", "grad_soft": "solve_soft"}
IN_A_LOOP = tuple(
    f"{name}/loop"
    for name in ("solve", "solve_soft", "solve_finite", "evaluate_finite", *_GRADIENTS)
)


def _transition(row, rng):
    if row.family != "grid":
        return rng.dirichlet(np.ones(row.states), (row.states, row.actions))
    side = math.isqrt(row.states)
    return jg.examples.gridworld(["." * side] * side, slip=0.15).transition


def _in_a_loop(name, row):
    """Each turn of `lax.map` takes another model."""
    keys = jax.random.split(jax.random.key(0))
    models = jg.random_mdp(keys[0], row.states, row.actions, batch=TURNS, dtype=row.dtype)

    def plain(mdp, policy):
        solver = getattr(textbook, "implicit_soft" if name == "grad_soft" else solved)
        return solver(mdp.transition, mdp.reward, mdp.discount, policy)

    def looped(f):
        def loss(mdp, policy):
            return (jax.tree.leaves(f(mdp, policy))[0] ** 2).sum()

        def gradient(mdp, policy):
            return jax.grad(loss, allow_int=True)(mdp, policy).discount

        turn = gradient if name in _GRADIENTS else f
        return lambda *arrays: jax.lax.map(lambda x: turn(*x), arrays)

    policies, solved = (
        jg.random_policy(keys[1], models, stochastic=True),
        _GRADIENTS.get(name, name),
    )
    return looped(plain), looped(_OURS[solved]), (models, policies)


def _shared(name, varied, transition, rewards, policies):
    many = {"rewards": 1, "features": 1, "discounts": 2, "policies": 3}[varied]
    discounts = jnp.linspace(0.5, 0.99, INSTANCES, dtype=rewards.dtype)
    arrays = [transition, rewards[0], jnp.asarray(GAMMA, rewards.dtype), policies[0]]
    arrays[many] = (rewards, discounts, policies)[many - 1]

    def one(transition, reward, gamma, policy):
        solver = getattr(textbook, "evaluate" if name == "successor" else name)
        return solver(transition, reward, jnp.full(reward.shape, gamma), policy)

    def ours(transition, reward, gamma, policy):
        if name == "successor":
            features = jnp.moveaxis(reward, 0, 2)
            return jg.successor(jg.MDP(transition, 0, gamma), policy, features=features).T
        reward = reward if many == 1 else reward[None]
        return _OURS[name](jg.MDP(transition[None], reward, gamma), policy)

    return jax.vmap(one, [0 if i == many else None for i in range(4)]), ours, arrays


def contenders(row, full):
    (name, varied), rng = row.task.split("/"), np.random.default_rng(0)
    transition = _transition(row, rng)
    shape = (INSTANCES, *transition.shape[:2])
    drawn = transition, rng.normal(size=shape), rng.dirichlet(np.ones(shape[2]), shape[:2])
    transition, rewards, policies = (jnp.asarray(x, row.dtype) for x in drawn)
    if varied == "loop":
        plain, ours, arrays = _in_a_loop(name, row)
    else:
        plain, ours, arrays = _shared(name, varied, transition, rewards, policies)
    calls = {"plain JAX": jax.jit(plain), "jaxgamma, jit": jax.jit(ours)}
    calls |= {} if varied == "loop" else {"jaxgamma": ours}
    return {name: functools.partial(call, *arrays) for name, call in calls.items()}


def require_agreement(row, answers):
    answers = {name: np.asarray(jax.tree.leaves(x)[0]) for name, x in answers.items()}
    expected = answers["plain JAX"]
    for name, answer in answers.items():
        error = np.abs(answer - expected).max()
        if not error <= np.finfo(row.dtype).eps ** 0.4 * np.abs(expected).max():
            raise AssertionError(f"{name} differs from plain JAX by {error:.2g}.")
    return {name: len(answer) for name, answer in answers.items()}
