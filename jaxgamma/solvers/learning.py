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

from jaxgamma.errors import InputError
from jaxgamma.linalg.derivative import linear_solve, with_derivatives_of
from jaxgamma.model.arrays import as_array, require_count
from jaxgamma.model.batches import Batched, joint_batch_shape, run
from jaxgamma.model.dynamics import is_valid, require_rows
from jaxgamma.model.labels import count_axes
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.model.naming import by_labels, by_state
from jaxgamma.model.policy import (
    Policy,
    check_policy,
    follow,
    follow_for_ever,
    is_deterministic,
    probabilities,
)
from jaxgamma.runtime.backend import dot, xp
from jaxgamma.runtime.batch_axes import over_batch
from jaxgamma.runtime.compiling import with_options
from jaxgamma.runtime.control import highest
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.nan_results import nan_where
from jaxgamma.runtime.placement import broadcast, known_value
from jaxgamma.runtime.plan import Place, planned_platform
from jaxgamma.runtime.user_functions import freeze
from jaxgamma.solvers.arguments import check_by_pair, check_features
from jaxgamma.solvers.discounted.evaluation import reaching
from jaxgamma.solvers.simulation import keys_for, sample_index
from jaxgamma.solvers.timeline import is_jitted

StepSize = float | Callable[[Any], Any] | None
Update = Callable[[PRNGKeyArray, Array], Array]
"""From a key and an estimate, to what a step of size 1 would add to the estimate."""

_BLOCK = 64


def td_learning(
    key: PRNGKeyArray,
    mdp: MDP,
    policy: Any,
    steps: int | Sequence[int],
    *,
    step_size: StepSize = None,
    features: Any = None,
    weights: Any = None,
    initial: Any = None,
) -> Float[Array, "... S"]:
    """An estimate of `evaluate(mdp, policy)` from samples, by TD(0).

    Each step samples one action and one next state s' from every state s, and then makes the update
    u(s) += α·(R + Γ·u(s') − u(s)). The estimate has no error bound, and may be any number where the
    utility does not exist. Derivatives hold the samples fixed, so there are none with respect to T
    or the policy.

    Args:
        key: A JAX random key. For many seeds, use `jax.vmap`.
        mdp: The model, in any form except an `Operator`.
        policy: As for `evaluate`.
        steps: The number of steps. With a rising list of T numbers, the result is `[...,T,S]`, and
            holds the estimate after each of them.
        step_size: α, as a number or as a function of the step. The default is (1 + t)^−0.7, on a
            scale that suits the `features` and `weights`. An Optax schedule or a function wrapped
            in `jax.jit` is traced, and any other function is called with each Python integer.
        features: Φ, `[...,S,F]`, for linear TD. The estimate is then Φθ, and each step adds
            α·Σ weights(s)·δ(s)·Φ(s) to θ, where δ is the TD error. With the default step size, the
            features are first made orthonormal under the weights, so their scale does not matter.
            Features `[...,S,A,F]` are averaged over the policy's actions.
        weights: `[...,S]`, not negative. Each weight scales the update of one state. The default is
            1 or, with `features`, in proportion to `S.sum(0) / S.sum(1)`, where S is the policy's
            successor matrix. Linear TD is always stable with those weights, and may not be with
            others. They exist only if the policy has a utility, and otherwise the result is NaN.
        initial: The first estimate, `[...,S]`, which is 0 by default. With `features`, θ starts
            at the best fit to this estimate. If F differs from S, you may give θ itself, `[...,F]`.

    >>> cliff = jg.examples.cliff()
    >>> print(jg.td_learning(jax.random.key(0), cliff, [0, 1, 1], 100_000).round(1))
    [100.  80.  70.]
    """
    require_rows(mdp, "td_learning")
    policy, schedule = check_policy(mdp, policy), _Schedule.of(steps, step_size)
    estimator = _check_estimator(mdp, policy, features, weights, initial)
    learn = with_options(_td_learning, normalise=step_size is None)
    return _differentiable(learn, steps, schedule, key, mdp, policy, *estimator)


def _check_estimator(
    mdp: MDP, policy: Batched, features: Any, weights: Any, initial: Any
) -> tuple[Batched | None, Batched | None, Batched]:
    """The features, the weights and the first coefficients.

    Without features, the coefficients are the utility itself. No weights stand for those that make
    linear TD stable.
    """

    def checked(name: str, x: Any, *core: int) -> Array:
        if x.ndim and x.shape[-len(core) :] != core:
            raise InputError(
                f"{name} has shape {x.shape}, but it must be {core}, after any batch axes."
            )
        values = known_value(x)
        if values is not None and not np.isfinite(values).all():
            place = np.argwhere(~np.isfinite(values))[0].tolist()
            raise InputError(f"{name}{place or ''} is not a finite number.")
        return jnp.broadcast_to(jnp.asarray(x, mdp.reward.dtype), x.shape or core)

    size, has_weights = mdp.n_states, weights is not None
    weights = checked("weights", by_state(mdp, 1 if weights is None else weights, "weights"), size)
    if (values := known_value(weights)) is not None and (np.asarray(values) < 0).any():
        raise InputError(f"weights must not be negative, but one is {np.min(values):g}.")
    initial = 0 if initial is None else initial
    if features is None:
        initial = checked("initial", by_state(mdp, initial, "initial"), size)
        return None, Batched.of(weights, 1, "weights"), Batched.of(initial, 1, "initial")
    features = by_labels(mdp, features, "features", "S F")
    by_pair = (size, mdp.n_actions)
    if features.shape[-3:-1] == by_pair and features.shape[:-2] != mdp.batch_shape:
        features = run(_under_the_policy, mdp, policy, check_features(mdp, features))
    if features.ndim < 2 or not (count := features.shape[-1]):
        raise InputError(f"features has shape {features.shape}, but it must be [{size}, F].")
    features = checked("features", features, size, count)
    if count == size or np.shape(initial)[-1:] != (count,):  # It is a utility, and not θ.
        utility = checked("initial", by_state(mdp, initial, "initial"), size)
        of_a_constant = _least_squares(features, jnp.ones(size, weights.dtype))
        initial = (of_a_constant * utility[..., None, :]).sum(-1)
    initial = checked("initial", as_array("initial", initial), count)
    weights = Batched.of(weights, 1, "weights") if has_weights else None
    return Batched.of(features, 2, "features"), weights, Batched.of(initial, 1, "initial")


def _under_the_policy(mdp: MDP, policy: Policy, features: Array) -> Float[Array, "S F"]:
    weights = probabilities(mdp, policy)[..., None]
    return xp.where(weights > 0, weights * features, 0).sum(1)


def _least_squares(features: Array, weights: Array) -> Float[Array, "... F S"]:
    """From a number for each state, the θ that fits it best, whatever the scale of each feature."""
    root = jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1)), 0)[..., None]
    scale = lax.stop_gradient(jnp.abs(root * features).max(-2, keepdims=True))
    scale = jnp.where(scale > 0, scale, 1)
    return jnp.linalg.pinv(root * features / scale) * (root / scale).swapaxes(-1, -2)


def _stable_weights(mdp: MDP, policy: Policy) -> Float[Array, " S"]:
    """Each state's discounted visits over its horizon, or NaN. The largest is 1."""
    transition, policy = lax.stop_gradient((mdp.transition, policy))
    matrix, reward, _ = follow_for_ever(unchecked(mdp, transition=transition), policy)
    ones = jnp.ones_like(reward)
    weights = linear_solve(matrix, ones, transposed=True) / linear_solve(matrix, ones)
    return weights / highest(weights)


def q_learning(
    key: PRNGKeyArray,
    mdp: MDP,
    steps: int | Sequence[int],
    *,
    step_size: StepSize = None,
    initial: Any = None,
) -> Float[Array, "... S A"]:
    """An estimate of `solve(mdp).q` from samples, by Q-learning.

    Each step samples one next state s' for every state and action, and then makes the update Q(s,a)
    += α·(R + Γ·max Q(s',·) − Q(s,a)). `initial` is the first estimate, `[...,S,A]`, and is 0 by
    default. The other arguments are those of `td_learning`.

    The result is −inf where the action is unavailable. It has no status and no error bound. It may
    grow for ever if the model is not admissible, or if some Γ exceeds 1 and the step size is large.

    >>> q = jg.q_learning(jax.random.key(0), jg.examples.slippery_cliff(), 10_000)
    >>> print(q.argmax(-1))
    [0 1 0]
    """
    require_rows(mdp, "q_learning")
    schedule = _Schedule.of(steps, step_size)
    initial = 0 if initial is None else initial
    if not count_axes(initial):
        initial = broadcast(as_array("initial", initial), (mdp.n_states, mdp.n_actions))
    initial = check_by_pair(mdp, initial, "initial")
    return _differentiable(_q_learning, steps, schedule, key, mdp, initial)


def _differentiable(
    learn: Callable[..., Array], steps: Any, schedule: "_Schedule", key: PRNGKeyArray, *args: Any
) -> Array:
    """The value comes from a loop of any length, and derivatives from a loop of fixed length.

    The first is compiled only once, and reverse mode needs the second.
    """
    batch = joint_batch_shape(*args)
    keys = Batched(keys_for(key, batch), batch)

    def of_fixed_length(params: Any) -> Array:
        fixed = dataclasses.replace(params[0], fixed_stops=tuple(np.ravel(steps).tolist()))
        return run(learn, fixed, *params[1:], needs=Place.TRACED)

    params = schedule, keys, *args
    value = run(learn, *lax.stop_gradient(params), needs=Place.TRACED)
    return with_derivatives_of(of_fixed_length, params, value)


def _default_step_size(step: Array) -> Array:
    return (1.0 + step) ** -0.7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Schedule:
    stops: Int[Array, "*T"]
    factor: Any
    """A number, or one for each step. The step size is this times `shape` of the step."""
    shape: Callable[[Array], Any] = dataclasses.field(metadata={"static": True})
    platform: str = dataclasses.field(metadata={"static": True})
    fixed_stops: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, steps: Any, step_size: StepSize) -> "_Schedule":
        stops = [require_count("steps", n, 0) for n in np.ravel(steps).tolist()]
        rising = all(a <= b for a, b in itertools.pairwise([*stops, 2**31 - 1]))
        if np.ndim(steps) > 1 or not stops or not rising:
            raise InputError("steps must be a number below 2**31, or a rising list of them.")
        ends = jnp.array(stops, jnp.int32).reshape(np.shape(steps))
        platform = planned_platform()
        if step_size is None:
            return cls(ends, 1.0, _default_step_size, platform)
        if is_jitted(step_size) or str(getattr(step_size, "__module__", "")).startswith("optax."):
            return cls(ends, 1.0, freeze(step_size, np.int64(0)), platform)  # type: ignore[arg-type]
        if callable(step_size):
            require_memory(f"A list of {stops[-1]:,} step sizes", 48 * stops[-1])
            sizes = as_array("step_size", [step_size(t) for t in range(max(stops[-1], 1))])
            if (known := known_value(sizes)) is not None:
                for t in np.flatnonzero(~((known >= 0) & (known <= 1)))[:1]:
                    raise InputError(f"step_size({t}) is {known[t]:g}, but it must be from 0 to 1.")
            return cls(ends, sizes, jnp.ones_like, platform)
        if not isinstance(step_size, jax.core.Tracer) and not 0 < step_size <= 1:
            raise InputError(f"step_size must be above 0 and at most 1, not {step_size}.")
        return cls(ends, as_array("step_size", step_size), jnp.ones_like, platform)

    def run(self, key: PRNGKeyArray, update: Update, start: Array) -> Array:
        def step(t: Array, estimate: Array) -> Array:
            factor = self.factor[t] if jnp.ndim(self.factor) else self.factor
            alpha = jnp.asarray(factor * self.shape(t.astype(int)), estimate.dtype)
            return estimate + alpha * update(jax.random.fold_in(key, t), estimate)

        def until(state: tuple[Array, Array], stop: Array) -> tuple[tuple[Array, Array], Array]:
            loop = _in_blocks if self.platform == "gpu" else lax.fori_loop
            estimate = loop(state[0], stop, step, state[1])
            return (stop, estimate), estimate

        if self.fixed_stops:
            so_far = [start]
            for first, stop in itertools.pairwise(np.array([0, *self.fixed_stops], np.int32)):
                so_far.append(lax.fori_loop(first, stop, step, so_far[-1]))
            estimates = jnp.stack(so_far[1:])
        else:
            estimates = lax.scan(until, (jnp.int32(0), start), self.stops.ravel())[1]
        return estimates.reshape(self.stops.shape + start.shape)


def _in_blocks(first: Array, stop: Array, step: Callable[[Array, Array], Array], x: Array) -> Array:
    """`lax.fori_loop`. A GPU waits for the host at each step of a loop of unknown length."""

    def block(number: Array, x: Array) -> Array:
        start = first + number * _BLOCK
        return lax.fori_loop(np.int32(0), np.int32(_BLOCK), lambda t, x: step(start + t, x), x)

    blocks = (stop - first) // _BLOCK
    return lax.fori_loop(first + blocks * _BLOCK, stop, step, lax.fori_loop(0, blocks, block, x))


def _sampled_backups(mdp: MDP) -> Callable[..., Array]:
    draw = require_rows(mdp, "learning").sampler(mdp.discount)

    def backup(key: PRNGKeyArray, state: Array, action: Array, utility: Array) -> Array:
        """R + Γ·u(s'), for one next state."""
        following, discount = draw(jax.random.uniform(key, dtype=mdp.reward.dtype), state, action)
        ends = mdp.terminal[state] | (discount == 0)
        reward = jnp.nan_to_num(mdp.reward[state, action])  # An invalid model gets NaN at the end.
        return reward + jnp.where(ends, 0, discount * utility[following])

    return backup


def _td_learning(
    schedule: _Schedule,
    key: PRNGKeyArray,
    mdp: MDP,
    policy: Policy,
    features: Array | None,
    weights: Array | None,
    initial: Array,
    normalise: bool,
) -> Array:
    backup = _sampled_backups(mdp)
    weights = _stable_weights(mdp, policy) if weights is None else weights
    has_no_weights, weights = jnp.isnan(weights).any(), jnp.nan_to_num(weights, nan=1)
    if features is None:
        gain = weights / jnp.maximum(weights.max(), 1) if normalise else weights
    else:
        gain = _least_squares(features, weights) if normalise else features.T * weights[None]

    def utility_of(coefficients: Array) -> Array:
        return coefficients if features is None else dot(coefficients, features.T)

    def at(key: PRNGKeyArray, state: Array, utility: Array) -> Array:
        if is_deterministic(policy):
            return backup(key, state, policy[state], utility)
        for_action, key = jax.random.split(key)
        return backup(key, state, sample_index(for_action, policy[state]), utility)

    def update(key: PRNGKeyArray, coefficients: Array) -> Array:
        states, utility = jnp.arange(mdp.n_states), utility_of(coefficients)
        targets = jax.vmap(at, (0, 0, None))(jax.random.split(key, len(states)), states, utility)
        return gain * (targets - utility) if features is None else dot(gain, targets - utility)

    chain = follow(mdp, policy)
    undefined = reaching(chain, chain.impossible)
    # With features, all states share θ.
    undefined = undefined if features is None else undefined.any() | has_no_weights
    return nan_where(undefined, utility_of(schedule.run(key, update, initial)), (mdp, policy))


def _q_learning(schedule: _Schedule, key: PRNGKeyArray, mdp: MDP, initial: Array) -> Array:
    sampled = _sampled_backups(mdp)

    def update(key: PRNGKeyArray, q: Array) -> Array:
        best = highest(q, 1, where=mdp.available, initial=-jnp.inf)
        backup = functools.partial(sampled, utility=best)
        return over_batch(backup, 2, keys_for(key, q.shape), *jnp.indices(q.shape)) - q

    q = schedule.run(key, update, jnp.where(mdp.available, initial, 0))
    available = jnp.broadcast_to(mdp.available, q.shape)
    return nan_where(~is_valid(mdp), jnp.where(available, q, -jnp.inf), mdp)
