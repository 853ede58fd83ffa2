"""Optimal control of many small models, against textbook JAX.

python -m benchmarks.solve [STATES ...]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxgamma as jg
from benchmarks.timing import race, start


@jax.jit
@jax.vmap
def textbook(transition: jax.Array, reward: jax.Array, discount: jax.Array) -> jax.Array:
    """Policy iteration from the greedy policy, with no status, bound or care for ties."""
    states = jnp.arange(len(reward))

    def improve(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        policy = state[0]
        matrix = discount[states, policy, None] * transition[states, policy]
        utility = jnp.linalg.solve(jnp.eye(len(reward)) - matrix, reward[states, policy])
        better = (reward + discount * (transition @ utility)).argmax(1)
        return better, utility, (better != policy).any()

    first = reward.argmax(1), reward[:, 0], jnp.bool(True)
    return jax.lax.while_loop(lambda state: state[2], improve, first)[1]


def measure(n_states: int) -> None:
    count = int(np.clip(2**22 // n_states**2, 32, 2**16))
    models = jg.random_mdp(jax.random.key(0), n_states, 4, batch=(count,))
    own_vmap = jax.jit(jax.vmap(jg.solve))
    times = race(
        {
            "textbook": lambda: textbook(models.transition, models.reward, models.discount),
            "solve": lambda: jg.solve(models).utility,
            "vmap": lambda: own_vmap(models).utility,
            "parallel": lambda: jg.parallel(jg.solve)(models).utility,
        }
    )
    base = times.pop("textbook")
    for timing in times.values():
        np.testing.assert_allclose(timing.result, base.result, atol=1e-9)
    ratios = "".join(f"{base.best / timing.best:12.1f}x" for timing in times.values())
    compiling = times["solve"].first - times["solve"].best
    print(
        f"{n_states:6}{count:8}{base.best / count * 1e6:13.1f}{ratios}{compiling:12.1f}", flush=True
    )


if __name__ == "__main__":
    start()
    print("states  models  textbook us        solve  vmap(solve)     parallel   compile s")
    for size in map(int, sys.argv[1:] or [4, 8, 16, 32, 64, 256]):
        measure(size)
