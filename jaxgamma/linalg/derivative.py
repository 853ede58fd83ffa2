"""Derivatives of results that were found under `stop_gradient`.

There is one rule. If u = f(θ, u), then du = (I − M)⁻¹ ∂f/∂θ dθ, where M = ∂f/∂u. The right side
uses u again, with this same rule attached, so derivatives of every order are right, and their
cost does not depend on how many iterations it took to find u.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array, Float

from jaxgamma.linalg.leaky import Leaky
from jaxgamma.linalg.matrix import Matrix, Square
from jaxgamma.linalg.sweeps import sum_quickly
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.kernels import FastKernel, Kernel
from jaxgamma.runtime.primitive import tiled

T = TypeVar("T")
Vector = Float[Array, " S"]
Backup = Callable[[Any, Vector], tuple[Vector, Any]]


def sum_series(matrix: Square | Leaky, b: Float[Array, "S B"]) -> Float[Array, "S B"]:
    """Σ Mᵗ b, or NaN."""
    total, failed = matrix.summed(b)
    return xp.where(failed, xp.nan, total)


def _sum_quickly(matrix: Any, b: Float[Array, "S B"]) -> Float[Array, "S B"]:
    if isinstance(matrix, Leaky):
        matrix = matrix.matrix.transpose() if matrix.transposed else matrix.matrix
    total, ok = sum_quickly(matrix, b)
    return xp.where(ok, total, xp.nan)


_QUICKLY = FastKernel(_sum_quickly, lambda found: xp.isnan(found[0]))
_FORWARD = Kernel(
    sum_series,
    "float S",
    lambda method, matrix, b: (matrix.for_solving(method), b),
    shared=_QUICKLY,
)
_BACKWARD = Kernel(
    sum_series,
    "float S",
    lambda method, matrix, b: (matrix.for_solving(method).transpose(), b),
    shared=_QUICKLY,
)


def series_of(matrix: Matrix | Leaky, b: Vector, *, transposed: bool = False) -> Vector:
    """Σ Mᵗ b for one instance, without derivatives; NaN where it fails."""
    return tiled(_BACKWARD if transposed else _FORWARD, b, matrix, b)


def linear_solve(matrix: Matrix | Leaky, b: Vector, *, transposed: bool = False) -> Vector:
    """(I − M)⁻¹ b, or the same for Mᵀ, differentiable in both; NaN where the series fails."""
    if on_host():
        return series_of(matrix, b, transposed=transposed)
    constant, product = lax.stop_gradient(matrix), matrix.transpose() if transposed else matrix
    return lax.custom_linear_solve(
        lambda x: x - product.apply(x),
        b,
        lambda _, b: series_of(constant, b, transposed=transposed),
        lambda _, b: series_of(constant, b, transposed=not transposed),
    )


def fixed_point(f: Backup, params: Any, u: Vector) -> Vector:
    """`u`, which solves u = f(params, u), with the derivatives that follow from that.

    `f` returns its value and its derivative in u, a matrix whose series converges. It must not
    close over traced values.
    """
    return u if on_host() else _fixed_point(f, params, u)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(f: Backup, params: Any, u: Vector) -> Vector:
    return u


@_fixed_point.defjvp
def _fixed_point_jvp(f: Any, primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    params, u = primals[0], _fixed_point(f, *primals)
    _, change, matrix = jax.jvp(lambda p: f(p, u), (params,), (tangents[0],), has_aux=True)
    return u, linear_solve(matrix, change)


def with_derivatives_of(f: Callable[[Any], T], params: Any, value: T) -> T:
    """`value`, with the derivatives of `f(params)`. Only a derivative pays for calling `f`."""
    return value if on_host() else _borrowing(f, params, value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _borrowing(f: Callable[[Any], Any], params: Any, value: Any) -> Any:
    return value


@_borrowing.defjvp
def _borrowing_jvp(f: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _borrowing(f, *primals), jax.jvp(f, primals[:1], tangents[:1])[1]
