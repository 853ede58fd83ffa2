"""Cuts a batch into tiles. A *tile* is as many instances as a kernel takes at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgamma.runtime.batch_axes import count_of
from jaxgamma.runtime.control import mark_varying, times
from jaxgamma.runtime.plan import SMALL, Plan

T = TypeVar("T")


def map_tiles(
    run_tile: Callable[..., T], rows: Sequence[Array], plan: Plan, tiles: Array | None = None
) -> T:
    """`run_tile(*rows)`, a tile at a time. If `tiles` is given, only so many are run.

    The first axis of each of the `rows` runs over the instances, or has the length 1 if all share
    it. The last tile needs no padding, because a slice that runs past the end is moved back.
    """
    if (count := count_of(rows)) <= (width := plan.width):
        return run_tile(*rows)

    def cut(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, width, allow_negative_indices=False)

    @jax.jit
    def tile_at(start: Array, rows: Sequence[Array]) -> T:
        def part(x: Array) -> Array:
            # Fused, a large matrix would be copied once for each shape in which it is used.
            is_large = x.ndim > 2 and x.shape[-1] > SMALL
            return plan.materialize(cut, x, start) if is_large else cut(x, start)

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
