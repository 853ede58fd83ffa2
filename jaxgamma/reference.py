"""The paper's formulas in plain JAX, for one ordinary model.

Read this file first. The rest of the package computes the same things, and the tests say so. It
adds what is missing here: checks, statuses, error bounds, sparse models and speed. These functions
assume that every action is available and that every policy has a utility. If that is not so, they
return wrong numbers.

T is `[S,A,S]`. R and Γ are `[S,A]`, and so is a policy, which holds probabilities.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Transition = Float[Array, "S A S"]
ByPair = Float[Array, "S A"]
ByState = Float[Array, " S"]


def policy_matrix(transition: Transition, discount: ByPair, policy: ByPair) -> Float[Array, "S S"]:
    """M(s,s') = Σ_a π(a|s)·Γ(s,a)·T(s,a,s')."""
    return ((policy * discount)[:, :, None] * transition).sum(1)


def successor(transition: Transition, discount: ByPair, policy: ByPair) -> Float[Array, "S S"]:
    """Theorem 4: S = I + M + M² + … = (I − M)⁻¹."""
    matrix = policy_matrix(transition, discount, policy)
    return jnp.linalg.inv(jnp.eye(len(matrix)) - matrix)


def evaluate(transition: Transition, reward: ByPair, discount: ByPair, policy: ByPair) -> ByState:
    """The utility solves u = r + M u."""
    matrix = policy_matrix(transition, discount, policy)
    return jnp.linalg.solve(jnp.eye(len(matrix)) - matrix, (policy * reward).sum(1))


def q_values(transition: Transition, reward: ByPair, discount: ByPair, utility: ByState) -> ByPair:
    """Q = R + Γ·T·u."""
    return reward + discount * (transition * utility).sum(2)


def solve(
    transition: Transition, reward: ByPair, discount: ByPair
) -> tuple[ByState, Int[Array, " S"]]:
    """The optimal utility u* and its actions, by policy iteration."""

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, actions, _ = state
        utility = evaluate(transition, reward, discount, jax.nn.one_hot(actions, reward.shape[1]))
        q = q_values(transition, reward, discount, utility)
        gains = q.max(1) > utility + 1e-12 * abs(utility).max()  # More than rounding.
        return utility, jnp.where(gains, q.argmax(1), actions), gains.any()

    first = reward.max(1), reward.argmax(1), jnp.bool(True)
    return lax.while_loop(lambda state: state[2], improve, first)[:2]


def optimizing_mdp(
    transition: Transition, reward: ByPair, discount: ByPair, gamma: float
) -> ByPair:
    """Theorem 6: with the reward Q* − γ·T·u*, the constant discount γ gives the same Q*."""
    best, _ = solve(transition, reward, discount)
    return q_values(transition, reward, discount - gamma, best)


def predicted_utility(
    transition: Transition, reward: ByPair, discount: ByPair, policy: ByPair, gamma: float
) -> ByState:
    """Theorem 7: u = u* − S (I − γP) (v* − v), where v is the value in the optimizing MDP."""
    constant = jnp.full_like(discount, gamma)
    best, _ = solve(transition, reward, discount)
    new_reward = q_values(transition, reward, discount - gamma, best)
    best_value, _ = solve(transition, new_reward, _after(best, constant))
    regret = best_value - evaluate(transition, new_reward, _after(best_value, constant), policy)
    loss = regret - policy_matrix(transition, constant, policy) @ regret
    return best - successor(transition, _after(loss, discount), policy) @ loss


def _after(earlier: Array, x: Array) -> Array:
    """`x`, once `earlier` is known. Two batched LAPACK calls at once can deadlock JAX 0.10."""
    return x + 0 * earlier.sum()
