"""Cuts a batch into tiles, and hands the instances that a kernel gave up on to another.

A *tile* is as many instances as a kernel takes at once. Both functions here take *rows*: arrays
whose first axis runs over the instances, or has the length 1 if all share them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxgamma.runtime.batch_axes import count_of
from jaxgamma.runtime.control import mark_varying, repeat, times
from jaxgamma.runtime.method import SMALL, Method

T = TypeVar("T")


def map_tiles(
    run_tile: Callable[..., T],
    rows: Sequence[Array],
    width: int,
    method: Method,
    tiles: Array | None = None,
) -> T:
    """`run_tile(*rows)`, `width` instances at a time. If `tiles` is given, only so many are run.

    The last tile needs no padding, because a slice that runs past the end is moved back.
    """
    if (count := count_of(rows)) <= width:
        return run_tile(*rows)

    def cut(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, width, allow_negative_indices=False)

    @jax.jit
    def tile_at(start: Array, rows: Sequence[Array]) -> T:
        def part(x: Array) -> Array:
            # Fused, a large matrix would be copied once for each shape in which it is used.
            is_large = x.ndim > 2 and x.shape[-1] > SMALL
            return method.materialize(cut, x, start) if is_large else cut(x, start)

        return run_tile(*(x if len(x) == 1 else part(x) for x in rows))

    def fill(number: Array, found: T) -> T:
        start = (number * width).astype(np.int32)

        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                whole, part, start, 0, allow_negative_indices=False
            )

        return jax.tree.map(put, found, tile_at(start, rows))

    shapes = tile_at.eval_shape(np.int32(0), rows)
    empty = jax.tree.map(lambda x: lax.empty((count, *x.shape[1:]), x.dtype), shapes)
    return times(-(-count // width) if tiles is None else tiles, fill, mark_varying(empty, rows))


def hand_on(
    run_tile: Callable[..., T],
    rows: Sequence[Any],
    found: T,
    unsettled: Bool[Array, " N"],
    width: int | None = None,
) -> T:
    """`found`, with the results of `run_tile` for the unsettled instances.

    Those are gathered, so that the others cost nothing. In a traced program, they are gathered into
    tiles of `width`. Without a width, the values are known, and all go in one call.
    """

    def redo(found: T, at: Any) -> T:
        new = run_tile(*(x if len(x) == 1 else x.take(at, 0, mode="clip") for x in rows))
        return jax.tree.map(lambda whole, part: _put(whole, at, part), found, new)

    if width is None:
        return redo(found, at) if len(at := np.flatnonzero(unsettled)) else found

    if len(unsettled) == 1:
        return lax.cond(unsettled[0], lambda: run_tile(*rows), lambda: found)

    def redo_all() -> T:
        places = jnp.nonzero(unsettled, size=len(unsettled) + width, fill_value=unsettled.argmax())

        def redo_tile(state: tuple[Array, T]) -> tuple[Array, T]:
            done, found = state
            return done + width, redo(found, lax.dynamic_slice_in_dim(places[0], done, width))

        total = unsettled.sum()
        return repeat(lambda state: state[0] < total, redo_tile, (0 * total, found))[1]

    return lax.cond(unsettled.any(), redo_all, lambda: found)


def _put(whole: Any, index: Any, part: Any) -> Any:
    if isinstance(whole, jax.Array):
        return whole.at[index].set(part)
    whole[index] = part
    return whole
