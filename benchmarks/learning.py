"""Γ from simulated preferences, segments and choices: more data, and against a constant γ.

python -m benchmarks.learning
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgamma as jg
from benchmarks.timing import start

STATES, ACTIONS, ENVIRONMENTS, POLICIES, LENGTH = 3, 2, 8, 8, 4
REPEATS, HELD_OUT, SIZES = 8, 50_000, (500, 5_000, 50_000)


def truth(varying: bool) -> jg.MDP:
    """Environments with one R and one Γ."""
    rng = np.random.default_rng(0)
    transition = rng.dirichlet(np.full(STATES, 0.3), (ENVIRONMENTS, STATES, ACTIONS))
    reward = np.array([[1.0, -0.5], [-1.0, 0.5], [2.0, 0.0]])
    discount = np.array([[0.8, 0.3], [0.4, 0.85], [0.2, 0.6]]) if varying else np.full((1, 1), 0.6)
    return jg.MDP(transition, reward[None], discount[None])


def _ordered(
    key: jax.Array, first: jax.Array, second: jax.Array, log_probability: jax.Array
) -> tuple[jax.Array, jax.Array]:
    kept = jax.random.bernoulli(key, jnp.exp(log_probability)).reshape(-1, *[1] * (first.ndim - 1))
    return jnp.where(kept, first, second), jnp.where(kept, second, first)


def preferences(
    key: jax.Array, mdp: jg.MDP, count: int, weights: jax.Array | None
) -> jg.Preferences:
    policies = np.array(list(np.ndindex(*[ACTIONS] * STATES)))
    keys = jax.random.split(key)
    first, second = jax.random.randint(keys[0], (2, count, 2), 0, jnp.array([POLICIES, STATES]))
    chance = jg.Preferences(policies, first, second).log_likelihood(mdp)
    return jg.Preferences(policies, *_ordered(keys[1], first, second, chance), weights=weights)


def segments(key: jax.Array, mdp: jg.MDP, count: int, weights: jax.Array | None) -> jg.Segments:
    keys, at_random = jax.random.split(key, 3), np.full((STATES, ACTIONS), 1 / ACTIONS)
    starts = jax.random.randint(keys[0], (2, count), 0, STATES)
    first, second = jnp.stack(jg.simulate(keys[1], mdp, at_random, starts, LENGTH), -1)
    chance = jg.Segments(first, second).log_likelihood(mdp)
    return jg.Segments(*_ordered(keys[2], first, second, chance), weights=weights)


def choices(key: jax.Array, mdp: jg.MDP, count: int, weights: jax.Array | None) -> jg.Choices:
    keys = jax.random.split(key)
    environment, state = jax.random.randint(
        keys[0], (count, 2), 0, jnp.array([ENVIRONMENTS, STATES])
    ).T
    action = jax.random.categorical(keys[1], jg.solve_soft(mdp).q[environment, state])
    return jg.Choices(state, action, environment=environment, weights=weights)


def study(
    observe, varying: np.ndarray, sizes: np.ndarray, keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each run: the mean error in Γ, and the held-out gain over the best constant γ a row."""
    both = jax.tree.map(lambda *x: jnp.stack(x), truth(False), truth(True))

    def run(varying: jax.Array, size: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        mdp = both[varying] if observe is choices else both[varying][0]
        for_training, for_testing = jax.random.split(key)
        seen = observe(for_training, mdp, int(sizes.max()), jnp.arange(sizes.max()) < size)
        unseen = observe(for_testing, mdp, HELD_OUT, None)
        free, constant = (
            jg.fit(jg.tabular(mdp.transition, discount=d), seen).mdp
            for d in ("state-action", "constant")
        )
        return jnp.abs(free.discount - mdp.discount).mean(), (
            unseen.loss(constant) - unseen.loss(free)
        ) / HELD_OUT

    return jax.jit(lambda *runs: jax.lax.map(lambda args: run(*args), runs))(varying, sizes, keys)


def main() -> None:
    start()
    varying, sizes, _ = np.meshgrid([1, 0], SIZES, range(REPEATS), indexing="ij")
    keys = jax.random.split(jax.random.key(0), sizes.size)
    print(f"medians of {REPEATS}, at {SIZES} rows")
    for observe in (preferences, segments, choices):
        error, gain = (
            np.median(x.reshape(sizes.shape), -1)
            for x in study(observe, varying.ravel(), sizes.ravel(), keys)
        )
        for row, name in enumerate(("varying", "constant")):
            print(
                f"{observe.__name__:12}{name:9} error {error[row].round(3)}  "
                f"gain {gain[row].round(5)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
