"""Loops, branches and reductions that work on the host, under `jit`, and inside `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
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


def shortened(op: Callable[[Array, Array], Array], x: Array) -> Array:
    """`x` with overlapping pieces of its first axis joined by `op`, as before `any` or `max`.

    XLA's CPU compiler takes three kernels to reduce an axis that is longer than 32.
    """
    if on_host() or not 32 < len(x) <= 256:
        return x
    return functools.reduce(op, [x[min(i, len(x) - 32) :][:32] for i in range(0, len(x), 32)])


def anywhere(x: Bool[Array, "*B"]) -> Bool[Array, ""]:
    return shortened(xp.logical_or, x.ravel()).any()


def repeat(running: Callable[[T], Array], step: Callable[[T], T], state: T, like: Any = ()) -> T:
    """Step while `running`. With lanes, one that has finished keeps its state.

    `like` is any input of the loop, for when no part of `state` comes from one.
    """
    if on_host():
        while running(state):
            state = step(state)
        return state

    def advance(old: T) -> T:
        new, is_running = step(old), running(old)
        return mark_varying(either(is_running, new, old) if is_running.ndim else new, old)

    first = mark_varying(state, (state, like))
    return lax.while_loop(lambda x: anywhere(running(x)), advance, first)


def times(count: Array | int, step: Callable[[Any, T], T], state: T) -> T:
    """`lax.fori_loop` from 0."""
    if not on_host():
        first = mark_varying(state, state)
        return lax.fori_loop(0, count, lambda i, s: mark_varying(step(i, s), s), first)
    for i in range(count):
        state = step(i, state)
    return state


def scan(
    step: Callable[[T, Any], tuple[T, Any]], state: T, rows: Any, *, reverse: bool = False
) -> tuple[T, Any]:
    """`lax.scan`. With no rows, the host returns None for the results."""
    if not on_host():
        return lax.scan(step, state, rows, reverse=reverse)
    order, results = slice(None, None, -1 if reverse else 1), []
    for row in list(zip(*rows, strict=True) if isinstance(rows, tuple) else rows)[order]:
        state, result = step(state, row)
        results.append(result)
    return state, jax.tree.map(lambda *x: np.stack(x), *results[order]) if results else None


def when(needed: Bool[Array, ""], slow: Callable[[], T], otherwise: T) -> T:
    """`slow()` if it is needed. For a tile of instances, use `Plan.when`."""
    if on_host():
        return slow() if needed else otherwise
    like = needed, otherwise
    branches = lambda: mark_varying(slow(), like), lambda: mark_varying(otherwise, like)
    return lax.cond(needed, *branches)


def either(chosen: Bool[Array, "*B"], tree: T, otherwise: T) -> T:
    """`where`, for two pytrees and one choice a lane."""
    if on_host():
        return tree if chosen else otherwise
    return jax.tree.map(lambda new, old: jnp.where(chosen, new, old), tree, otherwise)


def across_tile(reduce: Callable[[Array], Array], x: Array) -> Array:
    """One value for all the instances of a tile under `vmap`: `reduce` along their axis.

    A branch on such a value stays a branch, where `vmap` would compute both of its sides.
    """
    f = custom_vmap(lambda x: x)
    f.def_vmap(lambda size, is_batched, x: (reduce(x) if is_batched[0] else x, False))
    return f(x)


def in_groups(size: int, f: Callable[..., T], *args: Any) -> T:
    """`f(*args)`, which under `vmap` takes only so many instances at a time."""
    leaves, tree = jax.tree.flatten(args)
    whole = custom_vmap(lambda *leaves: f(*jax.tree.unflatten(tree, leaves)))

    @whole.def_vmap
    def in_turn(_: int, is_batched: list[bool], *leaves: Array) -> tuple[T, Any]:
        def one(own: list[Any]) -> T:
            mixed = [y if x is None else x for x, y in zip(own, leaves, strict=True)]
            return f(*jax.tree.unflatten(tree, mixed))

        rows = [x if varies else None for x, varies in zip(leaves, is_batched, strict=True)]
        found = lax.map(one, rows, batch_size=size if size > 1 else None)
        return found, jax.tree.map(lambda _: True, found)

    return whole(*leaves)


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
