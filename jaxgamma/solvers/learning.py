"""TD(0) and Q-learning, from sampled transitions."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgamma.batching import over_batch
from jaxgamma.model.dynamics import is_valid, outcomes, require_rows
from jaxgamma.model.mdp import MDP
from jaxgamma.model.policy import Policy, fit_policy, follow, is_deterministic
from jaxgamma.model.sampling import require_count
from jaxgamma.solvers.simulation import keys_for, sample_index

StepSize = float | Callable[[Array], Any] | None
Target = Callable[[PRNGKeyArray, Array], Array]


def td_learning(
    key: PRNGKeyArray,
    mdp: MDP,
    policy: Any,
    steps: int | Sequence[int],
    *,
    step_size: StepSize = None,
) -> Float[Array, "... S"]:
    """TD(0): an estimate of `evaluate(mdp, policy)`, by u(s) += α·(R + Γ·u(s') − u(s)).

    Each step samples one action and one next state from every state. The estimate starts at 0,
    and has no error bound. Where the utility does not exist, it is whatever the updates made it.

    Args:
        key: A JAX random key. For many seeds, use `jax.vmap`.
        mdp: The model, dense or with `Successors`.
        policy: As for `evaluate`.
        steps: How many. With a rising list of T numbers, the result has the estimate after each,
            on an axis of length T before S.
        step_size: α: a number, or a function of the step such as an Optax schedule. By default
            (1 + t)^−0.7. Where Γ exceeds 1, larger steps can make Q-learning explode for long.

    >>> cliff = jg.examples.cliff()
    >>> print(jg.td_learning(jax.random.key(0), cliff, [0, 1, 1], 100_000).round(1))
    [100.  80.  70.]
    """
    require_rows(mdp, "td_learning")
    policy, shared = fit_policy(mdp, policy)
    schedule = _Schedule.of(steps, step_size)
    return _td_learning(keys_for(key, mdp.batch_shape), mdp, policy, schedule, shared)


def q_learning(
    key: PRNGKeyArray, mdp: MDP, steps: int | Sequence[int], *, step_size: StepSize = None
) -> Float[Array, "... S A"]:
    """An estimate of `solve(mdp).q`, by Q(s,a) += α·(R + Γ·max Q(s',·) − Q(s,a)).

    Each step samples one next state for every state and action. It is −inf where the action is
    unavailable. The arguments and the caveats are those of `td_learning`.

    >>> q = jg.q_learning(jax.random.key(0), jg.examples.slippery_cliff(), 10_000)
    >>> print(q.argmax(-1))
    [0 1 0]
    """
    require_rows(mdp, "q_learning")
    return _q_learning(keys_for(key, mdp.batch_shape), mdp, _Schedule.of(steps, step_size))


def _default_step_size(step: Array) -> Array:
    return (1.0 + step) ** -0.7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Schedule:
    stops: Int[Array, "*T"]
    factor: Any
    shape: Callable[[Array], Any] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, steps: Any, step_size: StepSize) -> "_Schedule":
        stops = [require_count("steps", n, 0) for n in np.ravel(steps).tolist()]
        rising = all(a <= b for a, b in itertools.pairwise([*stops, 2**31 - 1]))
        if np.ndim(steps) > 1 or not stops or not rising:
            raise ValueError("steps must be a number below 2**31, or a rising list of them.")
        ends = jnp.array(stops, jnp.int32).reshape(np.shape(steps))
        if step_size is None or callable(step_size):
            return cls(ends, 1.0, step_size or _default_step_size)
        if not isinstance(step_size, jax.core.Tracer) and not 0 < step_size <= 1:
            raise ValueError(f"step_size must be above 0 and at most 1, not {step_size}.")
        return cls(ends, step_size, jnp.ones_like)

    def run(self, key: PRNGKeyArray, target: Target, start: Array) -> Array:
        def step(t: Array, estimate: Array) -> Array:
            alpha = jnp.asarray(self.factor * self.shape(t), estimate.dtype)
            return estimate + alpha * (target(jax.random.fold_in(key, t), estimate) - estimate)

        def until(state: tuple[Array, Array], stop: Array) -> tuple[tuple[Array, Array], Array]:
            estimate = lax.fori_loop(state[0], stop, step, state[1])
            return (stop, estimate), estimate

        estimates = lax.scan(until, (jnp.int32(0), start), self.stops.ravel())[1]
        return estimates.reshape(self.stops.shape + start.shape)


def _sampled_backup(
    mdp: MDP, key: PRNGKeyArray, state: Array, action: Array, utility: Array
) -> Array:
    """R + Γ·u(s'), for one next state."""
    targets, probability = outcomes(mdp, state, action)
    outcome = sample_index(key, probability)
    discount = jnp.broadcast_to(mdp.discount[state, action], probability.shape)[outcome]
    ends = mdp.terminal[state] | (discount == 0)
    return mdp.reward[state, action] + jnp.where(ends, 0, discount * utility[targets[outcome]])


@functools.partial(jax.jit, static_argnums=4)
def _td_learning(keys: Array, mdp: MDP, policy: Policy, schedule: _Schedule, shared: bool) -> Array:
    def one(key: PRNGKeyArray, mdp: MDP, policy: Policy) -> Array:
        def at(key: PRNGKeyArray, state: Array, utility: Array) -> Array:
            if is_deterministic(policy):
                return _sampled_backup(mdp, key, state, policy[state], utility)
            for_action, key = jax.random.split(key)
            return _sampled_backup(
                mdp, key, state, sample_index(for_action, policy[state]), utility
            )

        def target(key: PRNGKeyArray, utility: Array) -> Array:
            states = jnp.arange(mdp.n_states)
            return jax.vmap(at, (0, 0, None))(jax.random.split(key, len(states)), states, utility)

        # A NaN spreads to every state from which an impossible action is sampled.
        _, reward, impossible = follow(mdp, policy)
        return schedule.run(key, target, jnp.where(impossible, jnp.nan, 0 * reward))

    return over_batch(one, len(mdp.batch_shape), keys, mdp, policy, shared=(False, False, shared))


@jax.jit
def _q_learning(keys: Array, mdp: MDP, schedule: _Schedule) -> Array:
    def one(key: PRNGKeyArray, mdp: MDP) -> Array:
        def target(key: PRNGKeyArray, q: Array) -> Array:
            best = q.max(1, where=mdp.available, initial=-jnp.inf)
            backup = functools.partial(_sampled_backup, mdp, utility=best)
            return over_batch(backup, 2, keys_for(key, q.shape), *jnp.indices(q.shape))

        q = schedule.run(key, target, 0 * mdp.reward)
        available = jnp.broadcast_to(mdp.available, q.shape)
        return jnp.where(is_valid(mdp), jnp.where(available, q, -jnp.inf), jnp.nan)

    return over_batch(one, len(mdp.batch_shape), keys, mdp)
