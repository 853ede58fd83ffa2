"""Each task as one would write it in JAX for one model, with no status, bound or care for ties."""

import jax
import jax.numpy as jnp

ROUNDS = 100  # Rounding can make plain policy iteration cycle.


def matrix(transition, discount, policy):
    states = jnp.arange(len(policy))
    return discount[states, policy, None] * transition[states, policy]


def evaluate(transition, reward, discount, policy):
    system = jnp.eye(len(policy), dtype=reward.dtype) - matrix(transition, discount, policy)
    return jnp.linalg.solve(system, reward[jnp.arange(len(policy)), policy])


def successor(transition, reward, discount, policy):
    identity = jnp.eye(len(policy), dtype=reward.dtype)
    return jnp.linalg.inv(identity - matrix(transition, discount, policy))


def spectral_radius(transition, reward, discount, policy):
    return jnp.abs(jnp.linalg.eigvals(matrix(transition, discount, policy))).max()


def expect(transition, utility):
    return jnp.matmul(transition, utility, precision="highest")


def policy_iteration(transition, reward, discount):
    def improve(state):
        policy, _, _, rounds = state
        utility = evaluate(transition, reward, discount, policy)
        better = (reward + discount * expect(transition, utility)).argmax(1)
        return better, utility, (better != policy).any() & (rounds < ROUNDS), rounds + 1

    first = reward.argmax(1), reward[:, 0], jnp.bool(True), 0
    return jax.lax.while_loop(lambda state: state[2], improve, first)[:2]


def solve(transition, reward, discount, policy):
    return policy_iteration(transition, reward, discount)[1]


def certify(transition, reward, discount, policy):
    horizon = policy_iteration(transition, jnp.ones_like(reward), discount)[1]
    return jnp.where((horizon > 0).all(), horizon, jnp.nan)


def optimizing_mdp(transition, reward, discount, policy):
    return reward + (discount - 0.9) * expect(
        transition, solve(transition, reward, discount, policy)
    )


def gradient(transition, reward, discount, policy):
    """By one adjoint solve. `jax.grad` would make two independent ones, which can deadlock."""
    best, utility = policy_iteration(transition, reward, discount)
    system = jnp.eye(len(best), dtype=reward.dtype) - matrix(transition, discount, best)
    visits = jnp.linalg.solve(system.T, jnp.ones_like(utility))
    taken = jax.nn.one_hot(best, reward.shape[1], dtype=reward.dtype)
    return taken * visits[:, None] * expect(transition, utility)
