"""Preferences that depend on history (section 4.3)."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.labels import check_names, count_axes, labels
from jaxgamma.model.mdp import MDP, timed
from jaxgamma.model.naming import by_labels
from jaxgamma.model.replacement import discount_if_going_on


def with_memory(
    environment: MDP,
    update: Any,
    *,
    reward: Any = None,
    discount: Any = None,
    memories: Iterable[Any] | None = None,
) -> MDP:
    """A larger model whose states also hold a memory, for preferences that depend on history.

    This is the internal MDP of the paper's section 4.3. Its state m·S + s is the environment's
    state s with the memory m, so `utility.reshape(M, S)` has a row for each memory. A step to s'
    changes the memory to `update[m,s,a,s']`.

    Args:
        environment: One model, in any form except an `Operator`.
        update: The next memory, as integers `[M,S,A,S]`. Trailing axes may be left out, and axes of
            length 1 are broadcast. So `[M,1,1,S]` depends only on the memory and the next state.
        reward: A number, `[M]`, `[M,S]`, `[M,S,A]` or `[M,S,A,S]`. The default is the reward of the
            environment. In continuous time, it is the reward of one jump, and not a rate.
        discount: It has the same shapes as `reward`. The default is the environment's discount.
            The steps that end the environment's episode still do.
        memories: Names for the memories.

    Raises:
        ValueError: For a wrong shape, a memory that is out of range, or a model that is too large.

    >>> coin = jg.markov_chain([[0.5, 0.5], [0.5, 0.5]], discount=0.5)
    >>> seen_heads = [[0, 1], [1, 1]]  # [memory, state]
    >>> first_only = jg.with_memory(coin, seen_heads, reward=[[0, 3], [0, 0]])
    >>> print(jg.evaluate(first_only).reshape(2, 2).round(2))
    [[1. 3.]
     [0. 0.]]
    """
    if not isinstance(environment, MDP) or environment.batch_shape:
        raise InputError("environment must be one MDP. For a batch, use jax.vmap.")
    rows = require_rows(environment, "with_memory")

    def as_numbers(name: str, x: Any) -> Any:
        return by_labels(environment, x, name, " ".join("MSAS"[: count_axes(x)]))

    update = as_numbers("update", update)
    if update.ndim == 0 or len(update) == 0 or not jnp.issubdtype(update.dtype, jnp.integer):
        raise InputError("update must be integers, with a first axis of memories.")
    n_memories, (n_states, n_actions) = len(update), environment.reward.shape
    if not isinstance(update, jax.core.Tracer):
        for place in np.argwhere((np.asarray(update) < 0) | (np.asarray(update) >= n_memories)):
            raise InputError(
                f"update{place.tolist()} is {update[tuple(place)]}, "
                f"but the memories are 0 to {n_memories - 1}."
            )
    full, size = (n_memories, n_states, n_actions, n_states), n_memories * n_states

    declared = environment._declared

    def by_outcome(name: str, given: Any) -> Any:
        """`[M]` arrays by entry, or `[M,S,A,1]` if the next state does not matter."""
        if given is None:
            x = getattr(environment, name)
            if name == "discount" and environment.ends is not None:
                x = discount_if_going_on(environment, as_given=False)
            return jnp.repeat((x if x.ndim == 3 else x[..., None])[None], n_memories, 0)
        x = as_numbers(name, given)
        if x.ndim > 4 or any(n not in (1, m) for n, m in zip(x.shape, full, strict=False)):
            raise InputError(
                f"{name} has shape {x.shape}, but its axes must be those of "
                f"[memory, state, action, next state] = {list(full)}, or of length 1."
            )
        x = jnp.asarray(x, int if name == "update" else environment.reward.dtype)
        x = x.reshape(x.shape + (1,) * (4 - x.ndim))
        if name == "reward" and declared is not None and x.shape[1] < n_states:
            x = jnp.where(declared[None, :, None, None], 0, x)  # It is not meant for those states.
        if x.shape[3] == 1:
            return jnp.broadcast_to(x, (*full[:3], 1))
        return jnp.broadcast_to(jax.vmap(rows.gather)(x), (n_memories, *rows.probability.shape))

    transition, stack = rows.layered(jax.vmap(rows.by_entry)(by_outcome("update", update)))

    def stacked(x: Any) -> Any:
        return x.reshape(size, n_actions) if x.shape[3] == 1 else stack(x)

    names, states = check_names("memories", memories, n_memories), None
    if names or environment.states:
        inner = labels(environment.states, n_states)
        states = [f"{s}, {m}" for m in labels(names, n_memories) for s in inner]
    internal = MDP(
        transition,
        stacked(by_outcome("reward", reward)),
        stacked(by_outcome("discount", discount)),
        jnp.tile(environment.available, (n_memories, 1)),
        states=states,
        actions=environment.actions,
        ends=None if environment.ends is None else stacked(by_outcome("ends", None)),
        terminal=None if declared is None else jnp.tile(declared, n_memories),
    )
    if environment._timing is None:
        return internal
    timing = jax.tree.map(lambda x: jnp.tile(x, (n_memories, 1)), environment._timing)
    return timed(internal, timing, repaid=reward is not None)
