"""Samples: single steps, trajectories and random policies."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import require_count
from jaxgamma.model.batches import Batched, joint_batch_shape
from jaxgamma.model.dynamics import is_valid, require_rows, step_reward
from jaxgamma.model.labels import is_pandas
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.naming import (
    actions_of,
    has_names,
    is_one_hot,
    numbered,
    numbered_states,
    states_of,
)
from jaxgamma.model.policy import Policy, follow, is_deterministic
from jaxgamma.model.sampling import simplex
from jaxgamma.model.transitions.form import index_at
from jaxgamma.model.validation import non_negative, sums_to_one
from jaxgamma.runtime.batch_axes import over_batch
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import broadcast, known_value
from jaxgamma.runtime.routes import Needs
from jaxgamma.solvers.arguments import check_start, require_states
from jaxgamma.solvers.timeline import Model, Recursion, first_model, first_policy, unfold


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
    require_rows(mdp, "step")
    state, action = numbered(states_of(mdp), state), numbered(actions_of(mdp), action)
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
        draw, valid = require_rows(mdp, "step").sampler(mdp.discount), is_valid(mdp)

        def one(level: Array, state: Array, action: Array) -> tuple[Array, ...]:
            in_range = (
                (state >= 0) & (state < mdp.n_states) & (action >= 0) & (action < mdp.n_actions)
            )
            following, discount = draw(level, state, action)
            reward = step_reward(mdp, state, action, following)
            possible = valid & in_range & mdp.available[state, action]
            return ~possible, following, reward, jnp.where(mdp.terminal[state], 0, discount)

        failed, following, *numbers = over_batch(one, draws[0].ndim, *draws)
        reward, discount = (nan_where(failed, x, mdp) for x in numbers)
        return Step(jnp.where(failed, -1, following).astype(state.dtype), reward, discount)

    levels = jax.random.uniform(key, state.shape, mdp.reward.dtype)
    return over_batch(in_one_model, len(mdp.batch_shape), mdp, levels, state, action)


def simulate(
    key: PRNGKeyArray, mdp: Model, policy: Any, start: Any, steps: int
) -> tuple[Int[Array, "... steps"], Int[Array, "... steps"]]:
    """Sample a trajectory: the states that it visits, and the action that it takes in each.

    The first state is `start`, and the process stays in a terminal state. After a step that ends
    the episode, it stays in the state that it entered, and takes no action, which is shown as −1.
    In continuous time, a step is a jump.

    From the first state in which the policy takes an unavailable action, both arrays are −1. A bad
    start raises a `ValueError`. Under `jit`, it makes both arrays −1 throughout.

    Args:
        key: A JAX random key.
        mdp: The model, or a function from the step t = 0, 1, … to that step's model.
        policy: As for `evaluate`, or a function of the step.
        start: A state, or an array of states that begins with the model's batch axes, for one
            trajectory from each. Floats `[S]` are a distribution to draw the start from.
            Integers that could be states or a distribution, such as `[0, 0, 1]`, are refused.
        steps: The length of a trajectory.

    >>> states, actions = jg.simulate(jax.random.key(0), jg.examples.cliff(), [0, 1, 1], 2, 4)
    >>> print(states, actions)
    [2 1 0 0] [1 1 0 0]
    """
    first, steps = first_model(mdp), require_count("steps", steps, 0)
    require_rows(first, "simulate")
    start, batch = (
        _check_starts(first, start),
        joint_batch_shape(first, first_policy(first, policy)),
    )
    if jnp.issubdtype(start.dtype, jnp.floating):
        batch = joint_batch_shape(Batched(None, batch), Batched.of(start, 1, "start"))
        key, for_start = jax.random.split(key)
        drawn = jax.random.categorical(for_start, jnp.log(jnp.maximum(start, 0)), shape=batch)
        start = jnp.where(non_negative(start).all(-1) & sums_to_one(start.sum(-1)), drawn, -1)
    # Axes of `start` beyond those of a batch of models are more walkers in the same model.
    shared = len(batch) if first.batch_shape or not batch else start.ndim
    own, walkers = start.shape[:shared], start.shape[shared:]
    batch = joint_batch_shape(Batched(None, batch), Batched(None, own, "start"))
    start = jnp.broadcast_to(start.astype(int), batch + walkers)
    given = Batched(keys_for(key, start.shape), batch), Batched(start, batch)
    return unfold(_WALK, mdp, first, policy, steps, *given)


def _check_starts(mdp: MDP, start: Any) -> Array:
    """Integer states, or a distribution. A numbered Series of integers is a column of states."""
    is_series = is_pandas(start) and start.ndim == 1
    is_column = is_series and {start.dtype.kind, start.index.dtype.kind} <= set("iu")
    named, start = has_names(start), numbered_states(mdp, start.to_numpy() if is_column else start)
    if not is_deterministic(start) or start.dtype == bool:
        return jnp.asarray(check_start(mdp, 1.0 * start).value)
    require_states(mdp, start)
    in_doubt = not (named or isinstance(start, jax.core.Tracer) or mdp.n_states == 1)
    if in_doubt and (is_one_hot(mdp, start) or (is_column and start.sum() == 1)):
        raise InputError(
            "start could be several states or a distribution. For a distribution, give floats. "
            "For states, give their names as text, such as ['0', '1']."
        )
    return jnp.asarray(start)


class _Walkers(NamedTuple):
    states: Int[Array, "*N"]
    ended: Bool[Array, "*N"]
    keys: PRNGKeyArray
    """For each walker, one a step."""
    time: Int[Array, ""]


def _at_the_start(mdp: MDP, given: tuple[Array, Array], steps: int) -> _Walkers:
    keys, start = given
    keys = over_batch(lambda key: jax.random.split(key, max(steps, 1)), start.ndim, keys)
    return _Walkers(start, jnp.zeros_like(start, bool), keys, jnp.int32(0))


def _walking(mdp: MDP, policy: Policy, _: Any) -> Callable[[_Walkers], tuple[_Walkers, Any]]:
    rows = require_rows(mdp, "simulate")
    draw = rows.sampler(mdp.discount if mdp.ends is None else mdp.ends)
    impossible, policy = follow(mdp, policy).impossible, jnp.asarray(policy)

    def move(state: Array, ended: Array, key: PRNGKeyArray) -> list[Array]:
        for_action, for_move = jax.random.split(key)
        alive = (state >= 0) & (state < mdp.n_states) & (ended | ~impossible[state])
        choice = policy[state]
        action = choice if is_deterministic(policy) else sample_index(for_action, choice)
        level = jax.random.uniform(for_move, dtype=mdp.reward.dtype)
        following, chance_of_ending = draw(level, state, action)
        following, action = jnp.where(ended, state, following), jnp.where(ended, -1, action)
        if mdp.ends is not None:
            ended |= jax.random.bernoulli(jax.random.fold_in(for_move, 1), chance_of_ending)
        return [ended, *(jnp.where(alive, x.astype(int), -1) for x in (following, state, action))]

    def advance(now: _Walkers) -> tuple[_Walkers, Any]:
        ended, following, *taken = over_batch(
            lambda state, ended, keys: move(state, ended, keys[now.time]), now.states.ndim, *now[:3]
        )
        return _Walkers(following, ended, now.keys, now.time + 1), taken

    return advance


def _trajectories(last: _Walkers, taken: list[Array], *_: Any) -> tuple[Array, ...]:
    return tuple(jnp.moveaxis(x, 0, -1) for x in taken)


_WALK = Recursion(_at_the_start, _walking, _trajectories, lambda _: 2, needs=Needs.JAX)


def sample_index(key: PRNGKeyArray, probability: Array) -> Array:
    return index_at(jax.random.uniform(key, dtype=probability.dtype), probability)


def keys_for(key: PRNGKeyArray, shape: tuple[int, ...]) -> PRNGKeyArray:
    """One key for each index of that shape."""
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
