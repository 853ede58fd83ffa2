"""One instance's transitions and discounts as a matrix. It may have lanes."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.lanes import choose, every
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.model.mdp import MDP, unchecked


def is_valid(mdp: MDP) -> Bool[Array, "*B"]:
    """The constructor marks a bad instance with NaN rewards. A discount may be edited later."""
    sound = (mdp.discount >= 0) & (mdp.discount < jnp.inf)
    if sound.ndim > mdp.reward.ndim:
        sound = every(jnp.moveaxis(sound, 2, 0))
    return every(every(sound & (jnp.abs(mdp.reward) < jnp.inf)))


def discounted(mdp: MDP, action: Int[Array, " S"] | None = None) -> Matrix:
    """K = Γ·T, with nothing beyond a terminal state: all rows, or those of one action a state."""
    discount = mdp.discount if mdp.discount.ndim > mdp.reward.ndim else mdp.discount[:, :, None]
    discount = jnp.where(mdp.terminal[:, None, None], 0, discount)
    if action is None:
        return Dense(discount * mdp.transition)
    return Dense(choose(discount, action) * choose(mdp.transition, action))


def undiscounted(mdp: MDP) -> Matrix:
    """T."""
    return discounted(with_constant_discount(mdp, 1))


def with_constant_discount(mdp: MDP, gamma: Array | float) -> MDP:
    """The ordinary MDP with the same T and R. Below γ = 1 it has no terminal state."""
    discount = jnp.full_like(mdp.reward, gamma)
    return unchecked(mdp, discount=discount, terminal=jnp.zeros_like(mdp.terminal))


def outcomes(mdp: MDP, state: Array, action: Array) -> tuple[Int[Array, " J"], Array]:
    """The next states of one state and action, and their probabilities."""
    return jnp.arange(mdp.n_states), mdp.transition[state, action]


def step_discount(mdp: MDP, state: Array, action: Array, following: Array) -> Array:
    """Γ of those steps."""
    by_next_state = mdp.discount.ndim > mdp.reward.ndim
    return mdp.discount[(state, action, following) if by_next_state else (state, action)]
