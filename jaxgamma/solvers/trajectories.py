"""Sampled trajectories."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import require_count
from jaxgamma.model.batches import Batched, joint_batch_shape
from jaxgamma.model.dynamics import require_rows, step_reward
from jaxgamma.model.labels import has_names, is_pandas
from jaxgamma.model.mdp import MDP
from jaxgamma.model.naming import is_one_hot, numbered_states
from jaxgamma.model.policy import Policy, follow, is_deterministic
from jaxgamma.model.solutions import is_plan
from jaxgamma.model.transitions.form import cumulative
from jaxgamma.model.validation import non_negative, sums_to_one
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.plan import Place
from jaxgamma.runtime.random_numbers import require_one_key
from jaxgamma.solvers.arguments import check_start, require_states
from jaxgamma.solvers.simulation import keys_for
from jaxgamma.solvers.timeline import (
    Model,
    Recursion,
    first_model,
    first_policy,
    require_room,
    unfold,
)


class Trajectory(NamedTuple):
    """The result of `rollout`. Each field has the steps on its last axis.

    >>> print(jg.rollout(jax.random.key(0), jg.examples.cliff(), "down", "high", 3).reward)
    [ -2. -10.  10.]
    """

    state: Int[Array, "... steps"]
    action: Int[Array, "... steps"]
    reward: Float[Array, "... steps"]
    discount: Float[Array, "... steps"]
    """Γ of the step, which multiplies all that follows. It is 0 if the step ends the episode."""
    next_state: Int[Array, "... steps"]
    running: Bool[Array, "... steps"]
    """False in a terminal state and after the episode, where the reward and discount are 0."""


def rollout(
    key: PRNGKeyArray, mdp: Model, policy: Any, start: Any, steps: int, *, restart: bool = False
) -> Trajectory:
    """Sample a trajectory, with the reward and the discount of each step.

    The sum R₀ + Γ₀R₁ + Γ₀Γ₁R₂ + … is a sample of the utility, and the fields fit the losses of
    rlax as they are. The states and actions are those that `simulate` gives for the same key. From
    the first state in which the policy takes an unavailable action, they are −1, and the rewards
    and discounts are NaN.

    Args:
        key: A JAX random key.
        mdp: As for `simulate`.
        policy: As for `simulate`.
        start: As for `simulate`.
        steps: The length of a trajectory.
        restart: If true, a step that ends the episode or enters a terminal state has the discount
            0, and the next step begins from `start` again. A distribution is drawn from afresh.

    >>> path = jg.rollout(jax.random.key(0), jg.examples.cliff(), "down", "high", 3)
    >>> print(path.state, path.next_state, path.discount)
    [2 1 0] [1 0 0] [0.9 0.9 0.9]
    """
    return _walk(key, mdp, policy, start, steps, restart, _ROLLOUT)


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
        policy: As for `evaluate_finite`.
        start: A state, or an array of states for one trajectory from each. Its axes broadcast with
            the batch axes of the model and the policy. Floats `[...,S]` are distributions.
            Integers that could be states or a distribution, such as `[0, 0, 1]`, are refused.
        steps: The length of a trajectory.

    >>> states, actions = jg.simulate(jax.random.key(0), jg.examples.cliff(), [0, 1, 1], 2, 4)
    >>> print(states, actions)
    [2 1 0 0] [1 1 0 0]
    """
    return _walk(key, mdp, policy, start, steps, False, _SIMULATION)


def _walk(
    key: PRNGKeyArray,
    mdp: Model,
    policy: Any,
    start: Any,
    steps: int,
    restart: bool,
    recursion: Recursion,
) -> Any:
    require_one_key(key)
    first, steps, spread = first_model(mdp), require_count("steps", steps, 0), None
    require_rows(first, "rollout" if recursion is _ROLLOUT else "simulate")
    start = _check_starts(first, start)
    batch = joint_batch_shape(first, first_policy(first, policy))
    if jnp.issubdtype(start.dtype, jnp.floating):
        batch = joint_batch_shape(Batched(None, batch), spread := Batched.of(start, 1, "start"))
        key, for_start = jax.random.split(key)
        drawn = jax.random.categorical(for_start, jnp.log(jnp.maximum(start, 0)), shape=batch)
        start = jnp.where(non_negative(start).all(-1) & sums_to_one(start.sum(-1)), drawn, -1)
    batch = joint_batch_shape(Batched(None, batch), Batched.of(start, 0, "start"))
    start = jnp.broadcast_to(start.astype(int), batch)
    given = Batched(keys_for(key, batch), batch), Batched(start, batch)
    require_room(first, batch, steps, 8)
    again = (spread or given[1]) if restart else None
    # The length of this empty array says how often one model's rows will be drawn from.
    is_changing = callable(mdp) or callable(policy) or is_plan(policy)
    walkers = start.size // max(math.prod(first.batch_shape), 1)
    uses = np.zeros((walkers * (1 if is_changing else steps), 0))
    return unfold(recursion, mdp, first, policy, steps, *given, again, uses)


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


class _Luck(NamedTuple):
    """For each step. It is all drawn before the loop, where that is vectorised."""

    action: Float[Array, " T"]
    move: Float[Array, " T"]
    ending: Float[Array, " T"]
    restart: Int[Array, " T"] | None
    """The state from which the next episode begins, if this step ends one."""


class _Walker(NamedTuple):
    state: Int[Array, ""]
    ended: Bool[Array, ""]
    luck: _Luck
    time: Int[Array, ""]


def _at_the_start(mdp: MDP, given: Any, steps: int) -> _Walker:
    key, start, again, _ = given

    def of_one_step(key: PRNGKeyArray, start: Array) -> _Luck:
        for_action, for_move = jax.random.split(key)
        keys = for_action, for_move, *(jax.random.fold_in(for_move, n) for n in (1, 2))
        action, move, ending, level = (jax.random.uniform(x, dtype=mdp.reward.dtype) for x in keys)
        if again is not None and not is_deterministic(again):
            sums = cumulative(again)
            wanted = jnp.maximum(level * sums[-1], jnp.finfo(sums.dtype).tiny)
            start = jnp.searchsorted(sums, wanted).astype(start.dtype)
        return _Luck(action, move, ending, None if again is None else start)

    luck = jax.vmap(of_one_step, (0, None))(jax.random.split(key, max(steps, 1)), start)
    return _Walker(start, jnp.zeros_like(start, bool), luck, jnp.int32(0))


def _walking(mdp: MDP, policy: Policy, given: Any) -> Callable[[_Walker], tuple[_Walker, Any]]:
    mdp, policy = jax.tree.map(jnp.asarray, (mdp, policy))
    rows, draws = require_rows(mdp, "simulate"), len(given[3])
    draw = rows.sampler(mdp.discount, draws)
    draw_end = None if mdp.ends is None else rows.sampler(mdp.ends, draws)
    impossible = follow(mdp, policy).impossible
    sums = None if is_deterministic(policy) else cumulative(jax.lax.stop_gradient(policy))

    def choice(state: Array, level: Array) -> Array:
        if sums is None:
            return policy[state]
        wanted = jnp.maximum(level * sums[state, -1], jnp.finfo(sums.dtype).tiny)
        return (sums[state] < wanted).sum()

    def move(state: Array, ended: Array, luck: _Luck) -> tuple[Array, Array, Trajectory]:
        alive = (state >= 0) & (state < mdp.n_states) & (ended | ~impossible[state])
        action, running = choice(state, luck.action), alive & ~ended & ~mdp.terminal[state]
        following, discount = draw(luck.move, state, action)
        reward, stops = step_reward(mdp, state, action, following), jnp.bool(False)
        if draw_end is not None:  # The model's discount is the mean over ending and going on.
            chance = draw_end(luck.move, state, action)[1]
            stops, discount = luck.ending < chance, discount / jnp.where(chance < 1, 1 - chance, 1)
        following, action = jnp.where(ended, state, following), jnp.where(ended, -1, action)
        step = state, action, following
        state, action, following = (jnp.where(alive, x.astype(int), -1) for x in step)
        if luck.restart is None:
            after = following, ended | stops
        else:
            stops = alive & (stops | mdp.terminal[following])
            after = jnp.where(stops, luck.restart, following), ended
        numbers = jnp.where(running, reward, 0), jnp.where(running & ~stops, discount, 0)
        return *after, Trajectory(state, action, *numbers, following, running)

    def advance(now: _Walker) -> tuple[_Walker, Any]:
        luck = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, now.time, 0, False, allow_negative_indices=False),
            now.luck,
        )
        state, ended, taken = move(now.state, now.ended, luck)
        return _Walker(state, ended, now.luck, now.time + 1), taken

    return advance


def _trajectory(last: _Walker, taken: Trajectory, _: Any, inputs: Any) -> Trajectory:
    reward, discount = (nan_where(taken.state < 0, x, inputs) for x in taken[2:4])
    return taken._replace(reward=reward, discount=discount)


def _states_and_actions(*args: Any) -> tuple[Array, Array]:
    return _trajectory(*args)[:2]


_ROLLOUT = Recursion(_at_the_start, _walking, _trajectory, lambda _: 8, needs=Place.TRACED)
_SIMULATION = _ROLLOUT._replace(finish=_states_and_actions)
