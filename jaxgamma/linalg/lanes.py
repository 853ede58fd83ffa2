"""Products and choices along short axes, in the form that is fastest for the number of lanes.

XLA vectorises a sum that is written out term by term, but not a reduction over a middle axis.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxgamma.runtime.backend import on_host, traced_once, xp
from jaxgamma.runtime.control import highest, shortened
from jaxgamma.runtime.plan import SMALL, Plan, Solver

_FEW = 8  # Up to this many alternatives, a chain of selects beats a gather.
_FEW_COLUMNS = 12
_LONG = 512  # From 512 states, comparing the actions one by one is faster than NumPy's argmax.


def add_up(terms: Iterable[Array]) -> Array:
    """The sum of the terms, as one elementwise expression."""
    return functools.reduce(operator.add, terms)


def _over_actions(op: Any, reduce: Callable[[Array], Array]) -> Callable[[Array], Array]:
    @traced_once
    def fold(x: Shaped[Array, "S A *B"]) -> Shaped[Array, "S *B"]:
        is_short = x.shape[1] <= SMALL and not on_host()
        return functools.reduce(op, x.swapaxes(0, 1)) if is_short else reduce(x)

    return fold


# These reduce the second axis. Written out, they need no kernel of their own.
action_sum = _over_actions(jnp.add, lambda x: x.sum(1))
action_max = _over_actions(jnp.maximum, lambda x: highest(x, 1))
some_action = _over_actions(jnp.logical_or, lambda x: x.any(1))


def largest(x: Float[Array, "N *B"], axes: int = 1) -> Float[Array, "*B"]:
    """Over the first axis or two, as `some` and `every` are. It may pass over a NaN."""
    return shortened(xp.maximum, x).max(tuple(range(axes)))


def some(x: Bool[Array, "N *B"], axes: int = 1) -> Bool[Array, "*B"]:
    return shortened(xp.logical_or, x).any(tuple(range(axes)))


def every(x: Bool[Array, "N *B"], axes: int = 1) -> Bool[Array, "*B"]:
    return shortened(xp.logical_and, x).all(tuple(range(axes)))


def matvec(
    matrix: Float[Array, "*rows S B"], x: Float[Array, "S *B"], plan: Plan, factor: Any = None
) -> Float[Array, "*rows B"]:
    """`matrix @ x` in each lane, times a `factor` for each row."""
    if x.ndim > 1:
        return _in_lanes(matrix, x, factor, plan)
    rows = matrix.reshape(-1, len(x))
    if len(x) <= _FEW_COLUMNS and not on_host():  # This beats a tiny matrix product.
        found = (matrix * jnp.expand_dims(x, range(matrix.ndim - 1))).sum(-1)
    elif plan.solver is Solver.SHARED:  # Under `vmap`, the instances come out on the first axis.
        found = plan.dot(x, rows.T).reshape(matrix.shape[:-1])
    else:
        found = plan.dot(rows, x).reshape(matrix.shape[:-1])
    return found if factor is None else factor * found


@traced_once
def _in_lanes(matrix: Array, x: Array, factor: Array | None, plan: Plan) -> Array:
    def product(matrix: Array, x: Array, factor: Array | None) -> Array:
        found = add_up(matrix[..., j, :] * x[j][(None,) * (matrix.ndim - 2)] for j in range(len(x)))
        return found if factor is None else factor * found

    return plan.materialize(product, matrix, x, factor)


def matmul(
    a: Float[Array, "I J *B"], b: Float[Array, "J K *B"], plan: Plan
) -> Float[Array, "I K *B"]:
    """`a @ b` in each lane."""
    if a.ndim == 2:
        return plan.dot(a, b)
    return add_up(a[:, j, None] * b[j][None] for j in range(len(b)))


@traced_once
def choose(
    options: Shaped[Array, "S A *rest"], index: Int[Array, "S *B"]
) -> Shaped[Array, "S *rest"]:
    """`options[s, index[s]]` for each s, and zero where the index is out of range."""
    count, extra = options.shape[1], options.ndim - 1 - index.ndim
    if on_host():
        outside = (index < 0) | (index >= count)
        chosen = options[np.arange(len(index)), np.where(outside, 0, index)]
        chosen[outside] = 0
        return chosen
    index = jnp.expand_dims(index, range(1, 1 + extra))
    if count <= _FEW and (len(options) <= SMALL or extra == 0):
        chosen = jnp.zeros_like(options[:, 0])
        for a in range(count):
            chosen = jnp.where(index == a, options[:, a], chosen)
        return chosen
    chosen = jnp.take_along_axis(options, jnp.clip(index, 0, count - 1)[:, None], 1, mode="clip")
    return jnp.where((index >= 0) & (index < count), chosen[:, 0], 0).astype(options.dtype)


@traced_once
def best(scores: Float[Array, "S A *B"]) -> tuple[Float[Array, "S *B"], Int[Array, "S *B"]]:
    """The largest score in each row, and the first index that has it."""
    if scores.shape[1] > _FEW or (on_host() and len(scores) < _LONG):
        return highest(scores, 1), scores.argmax(1).astype(xp.int32)
    top, index = scores[:, 0], xp.zeros_like(scores[:, 0])
    for a in range(1, scores.shape[1]):
        higher = scores[:, a] > top
        top, index = xp.where(higher, scores[:, a], top), xp.where(higher, a, index)
    return top, index.astype(xp.int32)


@traced_once
def first_true(marked: Bool[Array, "S A *B"]) -> Int[Array, "S *B"]:
    """The first marked index in each row. Some index in each row must be marked."""
    count = marked.shape[1]
    if count > _FEW or on_host():
        return marked.argmax(1).astype(xp.int32)
    index = jnp.full_like(marked[:, 0], count - 1, jnp.int32)
    for a in reversed(range(count - 1)):
        index = jnp.where(marked[:, a], a, index)
    return index


def one_hot(index: Int[Array, "S *B"], count: int) -> Bool[Array, "S A *B"]:
    choices = xp.arange(count, dtype=xp.int32).reshape(1, -1, *[1] * (index.ndim - 1))
    return index[:, None] == choices


def first_near_best(scores: Float[Array, "S A *B"], tie: int) -> Int[Array, "S *B"]:
    """The first index in each row whose score is within `tie` eps of the largest."""
    top = best(scores)[0]
    return first_true(scores >= (top - tie * xp.finfo(top.dtype).eps * xp.abs(top))[:, None])
