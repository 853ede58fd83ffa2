"""Samples: single steps and random policies."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import require_count
from jaxgamma.model.batches import Batched, joint_batch_shape
from jaxgamma.model.dynamics import is_valid, require_rows, step_reward
from jaxgamma.model.labels import numbered
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.naming import actions_of, states_of
from jaxgamma.model.policy import Policy
from jaxgamma.model.sampling import simplex
from jaxgamma.model.transitions.form import index_at
from jaxgamma.runtime.batch_axes import over_batch
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import broadcast, known_value
from jaxgamma.runtime.random_numbers import require_one_key


class Step(NamedTuple):
    """The result of `step`: one sampled transition.

    If the action cannot be taken, the next state is −1 and the two numbers are NaN.

    >>> print(jg.step(jax.random.key(0), jg.examples.cliff(), "high", "down").discount)
    0.9
    """

    next_state: Int[Array, "..."]
    reward: Float[Array, "..."]
    discount: Float[Array, "..."]
    """Γ of this step, which multiplies the utility of `next_state`. It is 0 in a terminal state."""


def step(key: PRNGKeyArray, mdp: MDP, state: Any, action: Any) -> Step:
    """Sample the next state, and give the reward and the discount of the step that happened.

    `reward + discount * u[next_state]` is then a sample of the action's utility, so a learner can
    pass `discount` wherever it would pass a per-step γ. The reward and the discount are
    differentiable in R and Γ. Rows of a table that have the same next state count as their mean.
    In continuous time, they are the means for one jump, and not rates.

    Args:
        key: A JAX random key.
        mdp: The model, in any form but an `Operator`.
        state: A state, by name or number, or an array of states that begins with the model's batch
            axes. Each entry gets a sample of its own.
        action: The same for the action. The two are broadcast together.

    Raises:
        ValueError: For an action that is not available. Under `jit` or `vmap`, the result is −1
            and NaN instead.

    >>> found = jg.step(jax.random.key(0), jg.examples.cliff(), "middle", "down")
    >>> print(found.next_state, found.reward, found.discount)
    0 -10.0 0.9
    """
    require_one_key(key)
    require_rows(mdp, "step")
    state = numbered(states_of(mdp), state, "state")
    action = numbered(actions_of(mdp), action, "action")
    try:
        shape = np.broadcast_shapes(state.shape, action.shape)
    except ValueError:
        raise InputError(
            f"state has shape {state.shape} and action {action.shape}, which differ."
        ) from None
    rank = len(mdp.batch_shape)
    shape = joint_batch_shape(mdp, Batched(None, shape[:rank], "state")) + shape[rank:]
    state, action = broadcast(state, shape), broadcast(action, shape)
    _require_available(mdp, state, action)
    return _steps(key, mdp, state, action)


def _require_available(mdp: MDP, state: Any, action: Any) -> None:
    available, state, action = known = [known_value(x) for x in (mdp.available, state, action)]
    if any(x is None for x in known):
        return
    state, action = np.asarray(state), np.asarray(action)
    instance = np.indices(state.shape, sparse=True)[: len(mdp.batch_shape)]
    available = np.broadcast_to(available, state.shape[: len(instance)] + available.shape[-2:])
    for place in np.argwhere(~available[*instance, state, action])[:1]:
        name, where = actions_of(mdp).names[action[*place]], states_of(mdp).names[state[*place]]
        raise InputError(f"The action {name!r} is not available in the state {where!r}.")


@bounded_jit
def _steps(key: PRNGKeyArray, mdp: MDP, state: Array, action: Array) -> Step:
    def in_one_model(mdp: MDP, *draws: Array) -> Step:
        draw, valid = require_rows(mdp, "step").sampler(mdp.discount, draws[0].size), is_valid(mdp)

        def one(level: Array, state: Array, action: Array) -> tuple[Array, ...]:
            in_range = (state >= 0) & (state < mdp.n_states)
            in_range &= (action >= 0) & (action < mdp.n_actions)
            following, discount = draw(level, state, action)
            reward = step_reward(mdp, state, action, following)
            possible = valid & in_range & mdp.available[state, action]
            return ~possible, following, reward, jnp.where(mdp.terminal[state], 0, discount)

        failed, following, *numbers = over_batch(one, draws[0].ndim, *draws)
        reward, discount = (nan_where(failed, x, mdp) for x in numbers)
        return Step(jnp.where(failed, -1, following).astype(state.dtype), reward, discount)

    levels = jax.random.uniform(key, state.shape, mdp.reward.dtype)
    return over_batch(in_one_model, len(mdp.batch_shape), mdp, levels, state, action)


def sample_index(key: PRNGKeyArray, probability: Array) -> Array:
    return index_at(jax.random.uniform(key, dtype=probability.dtype), probability)


def keys_for(key: PRNGKeyArray, shape: tuple[int, ...]) -> PRNGKeyArray:
    """One key for each index of that shape."""
    require_one_key(key)
    keys = jax.random.split(key, math.prod(shape))
    return keys.reshape(shape + keys.shape[1:])


def random_policy(
    key: PRNGKeyArray, mdp: MDP, *, batch: int | Sequence[int] = (), stochastic: bool = False
) -> Policy:
    """A policy for each instance, drawn uniformly from those that use only available actions.

    It is integer actions `[...,S]` or, if `stochastic`, probabilities `[...,S,A]`. With `batch`,
    there are that many policies for each instance, along new first axes.

    >>> print(jg.random_policy(jax.random.key(0), jg.examples.cliff(), stochastic=True)[0])
    [1. 0.]
    """
    require_one_key(key)
    require_model(mdp)
    batch = tuple(require_count("batch", n, 0) for n in np.ravel(np.array(batch, object)))
    shape = (*batch, *mdp.batch_shape, mdp.n_states, mdp.n_actions)
    require_memory("These policies", 3 * math.prod(shape) * mdp.reward.dtype.itemsize)
    return _draw(shape, mdp.reward.dtype, bool(stochastic), key, mdp.available)


@functools.partial(bounded_jit, n_static=3)
def _draw(
    shape: tuple[int, ...], dtype: Any, stochastic: bool, key: PRNGKeyArray, available: Array
) -> Policy:
    weights = simplex(key, shape, dtype, jnp.broadcast_to(available, shape))
    return weights if stochastic else weights.argmax(-1).astype(jnp.int32)
