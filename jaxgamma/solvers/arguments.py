"""Checks the shapes of a solver's arguments against the model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.model import naming
from jaxgamma.model.arrays import as_array, require_count
from jaxgamma.model.batches import Batched, joint_batch_shape
from jaxgamma.model.labels import count_axes, from_polars, is_pandas, labels
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.policy import check_policy, is_deterministic
from jaxgamma.model.solutions import in_order_of, is_solution
from jaxgamma.model.validation import divisor, flushed, non_negative, sums_to_one
from jaxgamma.runtime.backend import host, xp
from jaxgamma.runtime.placement import broadcast, cast
from jaxgamma.solvers.discounted.problem import step_limit


def check_number(mdp: MDP, number: Any, name: str) -> Batched:
    """One number for each instance."""
    require_model(mdp)
    return Batched.of(cast(as_array(name, number), mdp.reward.dtype), 0, name)


def check_utility(mdp: MDP, utility: Any, name: str) -> Batched:
    """One number for each state."""
    require_model(mdp)
    utility = cast(naming.by_state(mdp, utility, name), mdp.reward.dtype)
    if utility.shape[-1:] != (mdp.n_states,):
        raise InputError(
            f"{name} has shape {utility.shape}, but this model needs [..., {mdp.n_states}]."
        )
    return Batched.of(utility, 1, name)


def check_final(mdp: MDP, final: Any) -> Batched:
    """The utility of ending in each state, which is 0 wherever it is not given."""
    final = naming.by_state(mdp, 0 if final is None else final, "final", absent=0.0)
    return check_utility(mdp, broadcast(final, final.shape or (mdp.n_states,)), "final")


def check_start(mdp: MDP, start: Any) -> Batched:
    """A distribution over states. A traced one is not checked.

    Integers are states, unless they have the shape of a distribution and not that of the batch.
    """
    require_model(mdp)
    start, size = naming.numbered_states(mdp, start), mdp.n_states
    concrete = not isinstance(start, jax.core.Tracer)
    start = np.asarray(start) if concrete else start
    if is_deterministic(start) and (start.shape == mdp.batch_shape or start.shape[-1:] != (size,)):
        if start.shape == (size,) and concrete and start.sum() == 1 and size > 1:
            raise InputError(
                "start could be a state for each model, or a distribution. "
                "For a distribution, give floats."
            )
        require_states(mdp, start)
        start = start[..., None] == np.arange(size)
    start = check_utility(mdp, start, "start").value
    if concrete:
        with host():
            for place in np.argwhere(~non_negative(start))[:1]:
                value, state = start[*place], labels(mdp.states, size)[place[-1]]
                raise InputError(f"start[state={state}] is {value:g}, not a probability.")
            if (wrong := ~sums_to_one(total := start.sum(-1))).any():
                raise InputError(
                    f"start sums to {total[wrong][0]:g}, not 1. Divide it by its sum or, for a "
                    f"batch of start states, give np.eye({size})[states]."
                )
    return Batched.of(start, 1, "start")


def require_states(mdp: MDP, start: Any) -> None:
    """Refuse concrete integers that are no states."""
    if not isinstance(start, jax.core.Tracer):
        for wrong in np.extract((start < 0) | (start >= mdp.n_states), start)[:1]:
            raise InputError(f"start is {wrong}, but the states are 0 to {mdp.n_states - 1}.")


def masked_start(start: Float[Array, " S"]) -> tuple[Float[Array, " S"], Bool[Array, ""]]:
    """One instance's distribution, or zeros; and whether it was one."""
    sound = non_negative(start).all() & sums_to_one(start.sum())
    start = flushed(xp.where(sound & (start >= 0), start, 0))
    return start / divisor(start.sum()), sound


def check_by_pair(mdp: MDP, x: Any, name: str, axes: str = "S A") -> Batched:
    """An array with those axes, of which any but S and A may have any length.

    Concrete values must be finite where the action is available.
    """
    x, names = cast(naming.by_labels(mdp, x, name, axes), mdp.reward.dtype), axes.split()
    sizes, rank = {"S": mdp.n_states, "A": mdp.n_actions}, x.ndim - len(names)
    core = x.shape[max(rank, 0) :]
    fits = rank >= 0 and all(n == sizes.get(axis, n) for axis, n in zip(names, core, strict=True))
    if not fits:
        wanted = ", ".join(str(sizes.get(axis, axis)) for axis in names)
        raise InputError(f"{name} has shape {x.shape}, but it must be [..., {wanted}].")
    joint_batch_shape(mdp, checked := Batched.of(x, len(names), name))
    free = tuple(i - len(names) for i, axis in enumerate(names) if axis not in sizes)
    refuse_where(mdp, name, lambda x: ~np.isfinite(x).all(free), x, "is not a finite number")
    return checked


def check_features(mdp: MDP, features: Any) -> Batched:
    """As `[...,S,A,F]`. With two axes they are `[S,F]`, and do not depend on the action."""
    return check_by_pair(mdp, naming.features_by_pair(mdp, features), "features", "S A F")


def check_duration(mdp: MDP, duration: Any) -> Batched:
    """The mean time that each step takes."""
    require_model(mdp)
    advice = "must be above 0"
    if duration is None and mdp._timing is not None:
        duration = mdp._timing.duration
        advice = "is not known, because that action had no rates or may never jump"
    elif count_axes(duration := 1.0 if duration is None else duration) < 2:
        duration, pairs = naming.by_state(mdp, duration, "duration"), (mdp.n_states, mdp.n_actions)
        if duration.shape in ((), pairs[:1]):
            duration = broadcast(duration[..., None], pairs)
    duration = check_by_pair(mdp, duration, "duration")
    refuse_where(mdp, "duration", lambda x: x <= 0, duration.value, advice)
    return duration


def masked_duration(mdp: MDP, duration: Array) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    """One instance's durations, with 1 for any that is not positive; and whether all were."""
    positive = (duration > 0) & (duration < xp.inf)
    return xp.where(positive, duration, 1), (positive | ~mdp.available).all()


def refuse_where(mdp: MDP, name: str, wrong: Callable[[Any], Any], x: Any, text: str) -> None:
    """Name the first available action at which a concrete `x` is wrong."""
    if not any(isinstance(y, jax.core.Tracer) for y in (x, mdp.available)):
        for *batch, s, a in np.argwhere(wrong(np.asarray(x)) & np.asarray(mdp.available))[:1]:
            state = labels(mdp.states, mdp.n_states)[s]
            action = labels(mdp.actions, mdp.n_actions)[a]
            instance = "".join(f"instance={i}, " for i in batch)
            raise InputError(f"{name}[{instance}state={state}, action={action}] {text}.")


def check_initial(mdp: MDP, initial: Any) -> Batched | None:
    """Integer actions or a utility."""
    require_model(mdp)
    if initial is None:
        return None
    if is_solution(initial):
        policy = in_order_of(mdp, initial, "initial").policy
        initial = policy if is_deterministic(policy) else policy.argmax(-1)
    initial = from_polars(initial)
    if is_pandas(initial) and initial.ndim == 1 and initial.dtype.kind == "f":
        return check_utility(mdp, initial, "initial")
    given, initial = initial, naming.numbered_policy(mdp, initial, "initial")
    if is_deterministic(initial):
        return check_policy(mdp, given, "initial")
    pairs = (*mdp.batch_shape, mdp.n_states, mdp.n_actions)
    if initial.shape in (pairs, pairs[-2:]) and initial.shape != pairs[:-1]:
        return Batched.of(cast(initial.argmax(-1), np.int32), 1, "initial")
    return check_utility(mdp, initial, "initial")


def check_limits(mdp: MDP, tolerance: Any, max_steps: Any) -> tuple[Any, Any]:
    """The tolerance and the step limit, with their defaults."""
    if tolerance is not None and np.ndim(tolerance) != 0:
        raise InputError(f"tolerance must be one number, not of shape {np.shape(tolerance)}.")
    if isinstance(tolerance, int | float | np.number) and not tolerance >= 0:
        raise InputError(f"tolerance must be 0 or more, not {tolerance}.")
    if max_steps is None:
        max_steps = step_limit(mdp.n_states)
    elif not isinstance(max_steps, jax.Array):
        max_steps = min(require_count("max_steps", max_steps, 0), 2**31 - 1)
    tolerance = as_array("tolerance", np.inf if tolerance is None else tolerance)
    return cast(tolerance, mdp.reward.dtype), cast(max_steps, np.int32)
