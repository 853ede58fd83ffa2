"""Checks the shapes of a solver's arguments against the model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import as_array, require_count
from jaxgamma.model.labels import count_axes, from_polars, is_pandas, labels
from jaxgamma.model.mdp import MDP, require_model
from jaxgamma.model.naming import by_labels, by_state, numbered_policy, numbered_states
from jaxgamma.model.policy import check_policy, is_deterministic
from jaxgamma.model.validation import divisor, flushed, non_negative, sums_to_one
from jaxgamma.runtime.backend import broadcast, cast, host, xp
from jaxgamma.solvers.discounted.problem import step_limit


def check_number(mdp: MDP, number: Any, name: str) -> Float[Array, "..."]:
    """One number for each instance."""
    require_model(mdp)
    number = cast(as_array(name, number), mdp.reward.dtype)
    if number.shape not in ((), mdp.batch_shape):
        raise InputError(
            f"{name} has shape {number.shape}, but it must be a number or have the batch shape "
            f"{mdp.batch_shape}. For many values on one model, use jax.vmap."
        )
    return broadcast(number, mdp.batch_shape)


def check_utility(mdp: MDP, utility: Any, name: str) -> tuple[Float[Array, "... S"], bool]:
    """One number a state, as an array, and whether the batch shares it."""
    require_model(mdp)
    utility = cast(by_state(mdp, utility, name), mdp.reward.dtype)
    full = (*mdp.batch_shape, mdp.n_states)
    if utility.shape == full[-1:]:
        return utility, True
    batch_fits = all(n in (1, m) for n, m in zip(utility.shape, full, strict=False))
    if utility.ndim != len(full) or utility.shape[-1] != full[-1] or not batch_fits:
        raise InputError(f"{name} has shape {utility.shape}, but this model needs {full}.")
    return broadcast(utility, full), False


def check_start(mdp: MDP, start: Any) -> tuple[Float[Array, "... S"], bool]:
    """A distribution over states, and whether the batch shares it. A traced one is not checked."""
    require_model(mdp)
    start, size = numbered_states(mdp, start), mdp.n_states
    concrete = not isinstance(start, jax.core.Tracer)
    start = np.asarray(start) if concrete else start
    if is_deterministic(start) and start.shape in ((), mdp.batch_shape):
        if start.shape == (size,) and concrete and start.sum() == 1 and size > 1:
            raise InputError(
                "start could be a state for each model, or a distribution. "
                "For a distribution, give floats."
            )
        require_states(mdp, start)
        start = start[..., None] == np.arange(size)
    start, shared = check_utility(mdp, start, "start")
    if concrete:
        with host():
            for place in np.argwhere(~non_negative(start))[:1]:
                value, state = start[*place], labels(mdp.states, size)[place[-1]]
                raise InputError(f"start[state={state}] is {value:g}, not a probability.")
            if (wrong := ~sums_to_one(total := start.sum(-1))).any():
                raise InputError(f"start sums to {total[wrong][0]:g}, not 1. Divide it by its sum.")
    return start, shared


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


def check_by_pair(mdp: MDP, x: Any, name: str, axes: str = "S A") -> tuple[Array, bool]:
    """An array with those axes, of which any but S and A is free, and whether the batch shares it.

    Concrete values must be finite where the action is available.
    """
    x, names = cast(by_labels(mdp, x, name, axes), mdp.reward.dtype), axes.split()
    sizes, rank = {"S": mdp.n_states, "A": mdp.n_actions}, x.ndim - len(names)
    core = x.shape[max(rank, 0) :]
    fits = rank >= 0 and all(n == sizes.get(axis, n) for axis, n in zip(names, core, strict=True))
    if not fits or x.shape[:rank] not in ((), mdp.batch_shape):
        wanted = ", ".join(str(sizes.get(axis, axis)) for axis in names)
        after = f", after the batch axes {mdp.batch_shape} or none" if mdp.batch_shape else ""
        raise InputError(f"{name} has shape {x.shape}, but it must be [{wanted}]{after}.")
    free = tuple(i - len(names) for i, axis in enumerate(names) if axis not in sizes)
    refuse_where(mdp, name, lambda x: ~np.isfinite(x).all(free), x, "is not a finite number")
    return x, rank == 0


def check_duration(mdp: MDP, duration: Any) -> tuple[Float[Array, "... S A"], bool]:
    """The mean time that each step takes, and whether the batch shares it."""
    require_model(mdp)
    advice = "must be above 0"
    if duration is None and mdp._timing is not None:
        duration, advice = (
            mdp._timing.duration,
            "is not known, because that action had no rates or may never jump",
        )
    elif count_axes(duration := 1.0 if duration is None else duration) < 2:
        duration, pairs = by_state(mdp, duration, "duration"), (mdp.n_states, mdp.n_actions)
        if duration.shape in ((), pairs[:1]):
            duration = broadcast(duration[..., None], pairs)
    duration, shared = check_by_pair(mdp, duration, "duration")
    refuse_where(mdp, "duration", lambda x: x <= 0, duration, advice)
    return duration, shared


def masked_duration(mdp: MDP, duration: Array) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    """One instance's durations, with 1 for any that is not positive; and whether all were."""
    positive = (duration > 0) & (duration < xp.inf)
    return xp.where(positive, duration, 1), (positive | ~mdp.available).all()


def refuse_where(mdp: MDP, name: str, wrong: Callable[[Any], Any], x: Any, text: str) -> None:
    """Name the first available action at which a concrete `x` is wrong."""
    if not any(isinstance(y, jax.core.Tracer) for y in (x, mdp.available)):
        for *batch, s, a in np.argwhere(wrong(np.asarray(x)) & np.asarray(mdp.available))[:1]:
            state, action = (
                labels(mdp.states, mdp.n_states)[s],
                labels(mdp.actions, mdp.n_actions)[a],
            )
            instance = "".join(f"instance={i}, " for i in batch)
            raise InputError(f"{name}[{instance}state={state}, action={action}] {text}.")


def check_initial(mdp: MDP, initial: Any) -> tuple[Array | None, bool]:
    """Integer actions or a utility, and whether the batch shares them."""
    require_model(mdp)
    if initial is None:
        return None, True
    if (
        is_pandas(initial := from_polars(initial))
        and initial.ndim == 1
        and initial.dtype.kind == "f"
    ):
        return check_utility(mdp, initial, "initial")
    initial = numbered_policy(mdp, initial, "initial")
    if is_deterministic(initial):
        return check_policy(mdp, initial, "initial")
    pairs = mdp.reward.shape
    if initial.shape in (pairs, pairs[-2:]) and initial.shape != pairs[:-1]:
        return check_policy(mdp, initial.argmax(-1), "initial")
    return check_utility(mdp, initial, "initial")


def check_limits(mdp: MDP, tolerance: Any, max_steps: Any) -> tuple[Any, Any]:
    """The tolerance and the step limit, with their defaults."""
    if tolerance is not None and np.ndim(tolerance) != 0:
        raise InputError(f"tolerance must be one number, not of shape {np.shape(tolerance)}.")
    if isinstance(tolerance, int | float) and not tolerance >= 0:
        raise InputError(f"tolerance must be 0 or more, not {tolerance}.")
    if max_steps is None:
        max_steps = step_limit(mdp.n_states)
    elif not isinstance(max_steps, jax.Array):
        max_steps = min(require_count("max_steps", max_steps, 0), 2**31 - 1)
    tolerance = as_array("tolerance", np.inf if tolerance is None else tolerance)
    return cast(tolerance, mdp.reward.dtype), cast(max_steps, np.int32)
