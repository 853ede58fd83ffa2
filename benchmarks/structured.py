"""Matrix-free models: the inventory against value iteration, and a product of three chains.

python -m benchmarks.structured
"""

import dataclasses
import resource

import jax
import jax.numpy as jnp
import numpy as np

import jaxgamma as jg
from benchmarks.timing import race, start

ACCURACY, RADIUS = 1e-8, 0.9792122518


@jax.jit
def value_iteration(mdp: jg.MDP) -> jax.Array:
    """On the same operator. It is told the radius, so that it stops as soon as it may."""
    reward, operator = jnp.where(mdp.available, mdp.reward, -jnp.inf), mdp.transition

    def sweep(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        utility = (reward + mdp.discount * operator.expect(state[0], *operator.params)).max(1)
        return utility, jnp.abs(utility - state[0]).max()

    first = jnp.zeros(mdp.n_states), jnp.array(jnp.inf)
    return jax.lax.while_loop(
        lambda state: state[1] * RADIUS / (1 - RADIUS) > ACCURACY, sweep, first
    )[0]


def inventory() -> None:
    mdp = jg.examples.inventory()
    plain = mdp.replace(transition=dataclasses.replace(mdp.transition, expect_policy=None))
    times = race(
        {
            "solve": lambda: jg.solve(mdp, tolerance=ACCURACY),
            "plain": lambda: jg.solve(plain, tolerance=ACCURACY),
            "sweeps": lambda: value_iteration(mdp),
        }
    )
    ours, plainly, sweeps = times.values()
    np.testing.assert_allclose(ours.result.utility, sweeps.result, atol=2 * ACCURACY, rtol=0)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"inventory: {ours.best:.3f} s ({ours.first:.1f} s with compilation), "
        f"bound {ours.result.error_bound:.1e}"
    )
    print(
        f"  value iteration {sweeps.best:.3f} s, {sweeps.best / ours.best:.1f}x; "
        f"peak {memory:.2f} GiB"
    )
    print(f"  without expect_policy {plainly.best:.3f} s, {sweeps.best / plainly.best:.1f}x")


def expect(utility: jax.Array, *chains: jax.Array) -> jax.Array:
    return jnp.einsum("ai,bj,ck,ijk->abc", *chains, utility.reshape(25, 25, 25)).reshape(-1, 1)


def product() -> None:
    rng = np.random.default_rng(0)
    chains = tuple(0.8 * np.eye(25) + 0.2 * rng.dirichlet(np.ones(25), 25) for _ in range(3))
    discount = np.repeat(np.linspace(0.9, 1.02, 25), 625)
    reward = rng.normal(1, 1, 25**3)

    @jax.jit
    @jax.value_and_grad
    def mean_utility(chains: tuple[jax.Array, ...]) -> jax.Array:
        return jg.evaluate(jg.MDP(jg.Operator(expect, 25**3, 1, chains), reward, discount)).mean()

    (_, gradient), first, best = race({"": lambda: mean_utility(chains)}, 3)[""]
    direction, step = [np.eye(25) - chain for chain in chains], 1e-5
    above, below = (
        mean_utility(tuple(c + s * d for c, d in zip(chains, direction, strict=True)))[0]
        for s in (step, -step)
    )
    slope = sum(map(np.vdot, gradient, direction))
    np.testing.assert_allclose(slope, (above - below) / (2 * step), rtol=1e-6)
    print(f"15,625 states, utility and gradient: {best:.3f} s ({first:.1f} s with compilation)")


if __name__ == "__main__":
    start(cpu_devices=1)
    inventory()
    product()
