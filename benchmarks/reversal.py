"""How often the optimizing MDP reverses the order of two suboptimal policies.

python -m benchmarks.reversal
"""

import jax
import jax.numpy as jnp

import jaxgamma as jg
from benchmarks.timing import start

MODELS, STATES, ACTIONS, RADIUS = 20_000, 6, 3, 0.9
GAMMAS = 0, 0.5, 0.8, 0.9, 0.99
SPREADS = 0, 0.05, 0.1, 0.2, 0.4, 0.8


def compare(key, spread):
    """For each γ, whether two random policies are reversed in state 0, and whether that counts."""
    keys = jax.random.split(key, 3)
    mdp = jg.random_mdp(keys[0], STATES, ACTIONS)
    mdp = mdp.replace(discount=jnp.exp(spread * jax.random.normal(keys[1], (STATES, ACTIONS))))
    mdp = mdp.replace(discount=mdp.discount * RADIUS / jg.spectral_radius(mdp))
    policies, best = jax.random.randint(keys[2], (2, STATES), 0, ACTIONS), jg.solve(mdp)

    def at(gamma):
        ordinary = jg.optimizing_mdp(mdp, gamma, solution=best)
        return jax.vmap(jg.evaluate, (None, 0))(ordinary, policies)[:, 0]

    utility = jax.vmap(jg.evaluate, (None, 0))(mdp, policies)[:, 0]
    values = jax.vmap(at)(jnp.array(GAMMAS))
    lead, value_lead = utility[0] - utility[1], values[:, 0] - values[:, 1]
    counts = (utility.max() < best.utility[0] - 1e-9) & (jnp.abs(lead) > 1e-9)
    return jnp.sign(lead) * value_lead < -1e-9, counts


if __name__ == "__main__":
    start()
    keys, run = (
        jax.random.split(jax.random.key(0), MODELS),
        jg.parallel(jax.vmap(compare, (0, None))),
    )
    print("spread of log Γ", *(f"γ = {gamma}".rjust(9) for gamma in GAMMAS))
    for spread in SPREADS:
        reversed_, counts = run(keys, float(spread))
        print(f"{spread:<15}", *(f"{share:9.1%}" for share in reversed_[counts].mean(0)))
