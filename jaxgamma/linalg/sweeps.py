"""Σ Mᵗ b for the fast kernels, which may give up.

Small matrices are solved by elimination, a tile at a time. Larger ones are first solved by
*sweeps*: a few terms of the series, with the rest extrapolated, repeated until the residual is
rounding. Only a matrix that mixes slowly is factorised. Everything here works with lanes or
without.
"""

import functools
import math
from typing import Any, NamedTuple

from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.elimination import eliminate, eliminate_small, factorise, solve_small
from jaxgamma.linalg.followed import Followed, Shared
from jaxgamma.linalg.lanes import (
    every,
    largest,
    matvec,
    total,
)
from jaxgamma.linalg.matrix import SINGULAR, ordinary_horizon
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import repeat, times, when
from jaxgamma.runtime.storage import Storage

_TERMS, _MORE_TERMS = 5, 160  # Of the series, before the rest is extrapolated.
_HORIZON_TERMS = 4
_ROUNDING = 4  # In eps, of the sizes of the terms of a residual.
_MIXED = 0.001  # The most that the last term may stray from geometric, as a share of the first.

MOST_ROUNDS = 32

Vector = Float[Array, "S *B"]


def is_short(horizon: Vector) -> Bool[Array, "S *B"]:
    """Whether the series converges, by so much that the general kernel would agree."""
    longest = 1 / (4 * SINGULAR * len(horizon) * xp.finfo(horizon.dtype).eps)
    return (horizon > 0) & (horizon < longest)


def is_modest(x: Array) -> Array:
    """Far from overflow, near which the general kernel decides."""
    return xp.abs(x) < xp.finfo(x.dtype).max ** 0.5


def has_no_negative_entry(matrix: Any, like: Vector) -> Bool[Array, "*B"]:
    """The constructor leaves none, but a model's arrays can be edited by hand."""
    matrix = matrix.rows if isinstance(matrix, Followed) else matrix
    if isinstance(matrix, Shared):
        return (matrix.entries >= 0).all()
    rows = matrix.entries.reshape(-1, *like.shape)
    if like.ndim == 1:
        return rows.min() >= 0
    least = matrix.method.materialize(
        lambda x: functools.reduce(xp.minimum, x.swapaxes(0, 1)), rows
    )
    return every((least >= 0).reshape(len(like), -1, like.shape[1]).all(1))


def solve_directly(matrix: Any, wanted: Array, *sides: Vector) -> tuple[list[Vector], Vector]:
    """Σ Mᵗ b for each right side b, and the horizon, which `is_short` only if they are right.

    Lanes that are not `wanted` may be left unsolved.
    """
    sides, method = (*sides, xp.ones_like(sides[0])), matrix.method
    if method.eliminates(len(sides[0])) and not method.alone:
        *sums, horizon = solve_small(matrix.in_full(), method, *sides)
    elif sides[0].ndim == 1:
        *sums, horizon = _by_factors(matrix.in_full(), xp.stack(sides))
    else:

        def lane(arrays: tuple[Array, Array, Array]) -> Array:
            is_wanted, own, b = arrays
            return lax.cond(is_wanted, lambda: _by_factors(matrix.of_lane(own), b), lambda: 0 * b)

        by_lane = (xp.moveaxis(x, -1, 0) for x in (wanted, matrix.weights(), xp.stack(sides)))
        *sums, horizon = xp.moveaxis(lax.map(lane, tuple(by_lane)), 0, -1)
    return sums, horizon


def _by_factors(entries: Float[Array, "S S"], sides: Float[Array, "R S"]) -> Float[Array, "R S"]:
    """Zeros if the pivots cannot be trusted."""
    solve, clean = factorise(entries[..., None])
    return xp.where(clean[0], solve(sides[..., None])[..., 0], 0)


def sweep(matrix: Any, b: Vector, terms: int | None = None) -> tuple[Vector, Bool[Array, "*B"]]:
    """Roughly Σ Mᵗ b, and whether the terms had become geometric."""

    def inner(x: Vector, y: Vector) -> Array:
        return matrix.method.dot(x, y) if b.ndim == 1 else total(x * y)

    # The larger a random model is, the faster it mixes.
    so_far = times(terms or _TERMS + _MORE_TERMS // len(b), lambda _, x: b + matrix.apply(x), b)
    term = b + matrix.apply(so_far) - so_far
    last = matrix.apply(term)
    overlap, length = inner(last, term), inner(term, term)
    ratio = xp.where(xp.abs(overlap) < length, overlap / length, 0)
    mixed = inner(last, last) - ratio * overlap <= _MIXED**2 * inner(b, b)
    return so_far + term + last / (1 - ratio), mixed


def is_rounding(matrix: Any, paid: Vector, utility: Vector, residual: Vector) -> Bool[Array, "*B"]:
    """The rounding of a row's sum grows about as the square root of its length."""
    size = xp.abs(paid) + matrix.apply(xp.abs(utility))
    allowed = max(_ROUNDING, math.isqrt(len(size))) * xp.finfo(size.dtype).eps
    return every(xp.abs(residual) <= allowed * size)


def rough_horizon(matrix: Any, wanted: Array, like: Vector) -> Vector:
    """An h with M h ≤ h − 1 in the lanes where it is wanted and found, and otherwise zeros."""

    def found() -> Vector:
        horizon = sweep(matrix, xp.ones_like(like), _HORIZON_TERMS)[0]
        least = -largest(matrix.apply(horizon) - horizon)
        return xp.where(wanted & (least > 0.01), horizon / least, 0)

    return matrix.method.branch(wanted.any(), found, xp.zeros_like(like))


class _Sum(NamedTuple):
    total: Vector
    residual: Vector
    exact: Bool[Array, "*B"]
    running: Bool[Array, "*B"]
    rounds: Int[Array, ""]


def _by_sweeps(matrix: Any, wanted: Array, b: Vector) -> tuple[Vector, Vector]:
    def refine(old: _Sum) -> _Sum:
        change, mixed = sweep(matrix, old.residual)
        found = old.total + xp.where(old.running, change, 0)
        residual = b + matrix.apply(found) - found
        exact = is_rounding(matrix, b, found, residual)
        running = old.running & mixed & ~exact & (old.rounds < MOST_ROUNDS)
        return _Sum(found, residual, exact, running, old.rounds + 1)

    first = _Sum(xp.zeros_like(b), b, wanted & False, wanted, xp.int32(0))
    found = repeat(lambda x: x.running, refine, first)
    return found.total, rough_horizon(matrix, found.exact, b)


def _by_one_factorisation(matrix: Followed, b: Vector) -> tuple[Vector, Vector]:
    """If most lanes have the same matrix as the first, this solves those."""
    weights = matrix.weights()
    is_same = (weights == weights[..., :1]).all((0, 1))

    def solved() -> tuple[Vector, Vector]:
        sides = xp.concatenate([xp.ones_like(b[:, :1]), b], 1)
        found = _by_factors(matrix.of_lane(weights[..., 0]), sides.T).T
        return found[:, 1:], xp.where(is_same, found[:, :1], 0)

    return lax.cond(2 * is_same.sum() > len(is_same), solved, lambda: (0 * b, 0 * b))


def sum_quickly(matrix: Any, b: Vector) -> tuple[Vector, Bool[Array, "*B"]]:
    """Σ Mᵗ b, and whether it is right. Each way gets the lanes that the last one left."""

    def directly(wanted: Array) -> tuple[Vector, Vector]:
        (found,), horizon = solve_directly(matrix, wanted, b)
        return found, horizon

    method, size = matrix.method, len(b)
    ways = [lambda _: _by_one_factorisation(matrix, b)] * method.shared
    ways += [lambda wanted: _by_sweeps(matrix, wanted, b)] * method.sweeps(size)
    ways += [directly] * method.solves_directly(size)
    found = ways[0](xp.ones_like(b[0], bool))
    for way in ways[1:]:
        unsolved = ~(found[1][0] > 0)
        found = when(unsolved, functools.partial(way, unsolved), found)
    summed, horizon = found
    ok = every(_keeps_its_digits(horizon) & is_modest(summed))
    return summed, ok & has_no_negative_entry(matrix, b)


def invert_quickly(matrix: Any) -> tuple[Float[Array, "S S *B"], Bool[Array, "*B"]]:
    """(I − M)⁻¹, and whether it is right."""
    entries, method = matrix.in_full(), matrix.method
    if method.alone or not method.eliminates(len(entries)):
        paths = eliminate(entries[..., None], method, halvings=2)[..., 0]
    else:
        paths = eliminate(entries, method) if method.on_gpu else eliminate_small(entries, method)
    horizon = 1 + matvec(paths, xp.ones_like(paths[0]), method)
    identity = xp.eye(len(paths), dtype=paths.dtype).reshape(
        paths.shape[:2] + (1,) * (paths.ndim - 2)
    )
    return identity + paths, every(_keeps_its_digits(horizon)) & has_no_negative_entry(
        matrix, horizon
    )


def sum_at_once(matrix: Any, columns: Float[Array, "S F"]) -> Float[Array, "S F"] | None:
    """On the host, Σ Mᵗ b for every column from one factorisation; or None, if it gives up."""
    if matrix.storage != Storage.DENSE or not (entries := matrix.in_full()).min() >= 0:
        return None
    found = _by_factors(entries, xp.concatenate([xp.ones_like(columns[:, :1]), columns], 1).T)
    return found[1:].T if _keeps_its_digits(found[0]).all() and is_modest(found).all() else None


def _keeps_its_digits(horizon: Vector) -> Bool[Array, "S *B"]:
    return is_short(horizon) & (horizon <= ordinary_horizon(horizon.dtype))
