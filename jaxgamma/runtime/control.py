"""Loops, branches and reductions that work on the host, under `jit`, and inside `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxgamma.runtime.backend import on_host, xp

T = TypeVar("T")


def mark_varying(tree: T, like: Any) -> T:
    """Inside `shard_map`, mark every leaf as differing between devices wherever `like` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def axes(x: Any) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves(like)))

    def mark(x: Any) -> Any:
        missing = every - axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(mark, tree)


def repeat(running: Callable[[T], Array], step: Callable[[T], T], state: T, like: Any = ()) -> T:
    """Step while any lane is running. `step` must leave the finished lanes as they are.

    `like` is any input of the loop, for when no part of `state` comes from one.
    """
    if on_host():
        while running(state).any():
            state = step(state)
        return state
    state = mark_varying(state, (state, like))
    return lax.while_loop(lambda s: running(s).any(), lambda s: mark_varying(step(s), s), state)


def times(count: Array | int, step: Callable[[Any, T], T], state: T) -> T:
    """`lax.fori_loop` from 0."""
    if not on_host():
        return lax.fori_loop(
            0, count, lambda i, s: mark_varying(step(i, s), s), mark_varying(state, state)
        )
    for i in range(count):
        state = step(i, state)
    return state


def scan(
    step: Callable[[T, Any], tuple[T, Any]], state: T, rows: Any, *, reverse: bool = False
) -> tuple[T, Any]:
    """`lax.scan` over one array. With no rows, the host returns None for the results."""
    if not on_host():
        return lax.scan(step, state, rows, reverse=reverse)
    order, results = slice(None, None, -1 if reverse else 1), []
    for row in rows[order]:
        state, result = step(state, row)
        results.append(result)
    return state, jax.tree.map(lambda *x: np.stack(x), *results[order]) if results else None


def when(needed: Bool[Array, "*B"], slow: Callable[[], T], otherwise: T) -> T:
    """`slow()` in the lanes that need it. A tile in which none does pays nothing."""
    if on_host():  # It has one lane.
        return slow() if needed.any() else otherwise
    return lax.cond(
        needed.any(),
        lambda: either(needed, slow(), otherwise),
        lambda: mark_varying(otherwise, needed),
    )


def switch(number: Array, branches: Sequence[Callable[..., T]], *args: Any) -> T:
    """`lax.switch`."""
    if on_host():
        return branches[int(number)](*args)
    return lax.switch(number, [lambda *x, f=f: mark_varying(f(*x), x) for f in branches], *args)


def either(chosen: Bool[Array, "*B"], tree: T, otherwise: T) -> T:
    """`where`, for two pytrees and one choice a lane."""
    if on_host():
        return tree if chosen.any() else otherwise
    return jax.tree.map(lambda new, old: jnp.where(chosen, new, old), tree, otherwise)


def highest(x: Array, axis: int | None = None, **options: Any) -> Array:
    """`x.max(axis)`, which is NaN wherever an entry that counts is NaN.

    On JAX 0.10's CPU, a `max` or `min` over 4,096 or more elements drops NaN, and so does a
    `maximum` that feeds a sum. Under `vmap`, any reduction may be that large.
    """
    if on_host():
        return x.max(axis, **options)
    lost = xp.isnan(x).any(axis, where=options.get("where"))
    return xp.where(lost, xp.nan, x.max(axis, **options))


def norm(x: Array) -> Array:
    """The largest entry in absolute value, or NaN."""
    return highest(xp.abs(x))


def each_column(f: Callable[[Array], T], columns: Array) -> T:
    """`jax.vmap` along the second axis."""
    if on_host():
        return jax.tree.map(lambda *x: np.stack(x, 1), *map(f, columns.T))
    return jax.vmap(f, 1, 1)(columns)
