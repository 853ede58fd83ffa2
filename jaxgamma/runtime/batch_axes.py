"""Batch axes that broadcast as in NumPy. What the instances share is not copied.

Every array of a call has the same number of leading batch axes, and each has the batch's length or
the length 1. *Rows* are arrays that have exactly one such axis.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgamma.runtime.placement import broadcast

T = TypeVar("T")


def batch_shape_of(tree: Any, rank: int) -> tuple[int, ...]:
    return np.broadcast_shapes(*{x.shape[:rank] for x in jax.tree.leaves(tree)})


def count_of(rows: Any) -> int:
    """The number of instances."""
    return batch_shape_of(rows, 1)[0]


def with_more_axes(tree: T, count: int) -> T:
    """With that many more batch axes, of length 1, at the front."""
    if not count:
        return tree
    return jax.tree.map(
        lambda x: x[(None,) * count] if hasattr(x, "shape") else np.full((1,) * count, x), tree
    )


def indexer(index: tuple[Any, ...], shape: tuple[int, ...]) -> Callable[[Any], Any]:
    """Applies a NumPy index to batch axes of that shape. What was shared stays shared."""
    parts = [np.asarray(x) if isinstance(x, list) else x for x in index]
    # JAX clamps an index that is out of range, so NumPy judges it first.
    known = (np.zeros(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x for x in parts)
    operator.getitem(np.broadcast_to(0, shape), tuple(known))

    def as_integers(x: Any) -> Any:
        return np.nonzero(x) if getattr(x, "dtype", None) == np.bool_ and x.ndim else (x,)

    parts = [y for x in parts for y in as_integers(x)]
    rest = [slice(None)] * (len(shape) - sum(x is not None and x is not Ellipsis for x in parts))
    parts = [y for x in parts for y in (rest if x is Ellipsis else [x])]

    def pick(array: Any) -> Any:
        is_shared = (n != m for n, m in zip(array.shape, shape, strict=False))
        return array[tuple(_only_row(x) if x is not None and next(is_shared) else x for x in parts)]

    return pick


def _only_row(index: Any) -> Any:
    return slice(None) if isinstance(index, slice) else np.zeros((1,) * np.ndim(index), int)[()]


def over_batch(f: Callable[..., T], rank: int, *args: Any) -> T:
    """`f` of each instance, by `vmap`."""
    if rank == 0:
        return f(*args)
    leaves, tree = jax.tree.flatten(args)
    count = count_of(leaves)

    def one(*leaves: Any) -> T:
        return over_batch(f, rank - 1, *jax.tree.unflatten(tree, leaves))

    axes = [0 if len(x) == count else None for x in leaves]
    return jax.vmap(one, axes)(*(x if len(x) == count else x[0] for x in leaves))


def with_two_axes(arrays: Sequence[Any], rank: int) -> tuple[list[Any], Callable[[Any], Any]]:
    """The arrays with exactly two batch axes, and a function that gives a result the old ones.

    The largest array varies along the first axis, and is shared along the second.
    """
    shape = batch_shape_of(arrays, rank)
    largest = max(arrays, key=lambda x: math.prod(x.shape[rank:]))
    groups = [[i for i in range(rank) if (largest.shape[i] == 1) == x] for x in (False, True)]
    order = groups[0] + groups[1]

    def transposed(x: Any, axes: list[int]) -> Any:
        return x if axes == sorted(axes) else x.transpose(*axes, *range(rank, x.ndim))

    def regrouped(x: Any) -> Any:
        varies = [any(x.shape[i] != 1 for i in group) for group in groups]
        lengths = [[shape[i] if varies[n] else 1 for i in groups[n]] for n in range(2)]
        whole = broadcast(transposed(x, order), (*lengths[0], *lengths[1], *x.shape[rank:]))
        return whole.reshape(*map(math.prod, lengths), *x.shape[rank:])

    def restored(x: Any) -> Any:
        whole = x.reshape((*(shape[i] for i in order), *x.shape[2:]))
        return transposed(whole, np.argsort(order).tolist())

    return list(map(regrouped, arrays)), restored


def along_the_longer_axis(f: Callable[..., T], arrays: Sequence[Any], each: Callable[..., T]) -> T:
    """`f(*rows)` along the longer of two batch axes, for each index of the other.

    `each` is a loop like `lax.map`.
    """
    shape = batch_shape_of(arrays, 2)
    axis = int(shape[1] <= shape[0])  # The shorter one.

    def line(index: Any) -> T:
        return f(*(x[(slice(None),) * axis + (index if x.shape[axis] > 1 else 0,)] for x in arrays))

    if shape[axis] == 1:
        found = line(0)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), found)
    return jax.tree.map(lambda x: x.swapaxes(0, axis), each(line, np.arange(shape[axis])))
