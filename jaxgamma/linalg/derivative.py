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
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxgamma.linalg.factors import Factors
from jaxgamma.linalg.followed import Followed
from jaxgamma.linalg.matrix import Square
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import each_column
from jaxgamma.runtime.kernels import Kernel
from jaxgamma.runtime.primitive import tiled
from jaxgamma.runtime.rules import with_rule

T = TypeVar("T")
Vector = Float[Array, " S"]
Backup = Callable[[Any, Vector], tuple[Vector, Followed]]


def _sum(matrix: Followed, b: Float[Array, "S *B"]) -> Float[Array, "S *B"]:
    found = matrix.summed(b, xp.zeros_like(b, bool))
    return xp.where(found.failed, xp.nan, found.total)


_SUM = Kernel(_sum, "float S", shares=True)


def series_of(matrix: Square, b: Vector, *, transposed: bool = False) -> Vector:
    """Σ Mᵗ b for one instance, without derivatives; NaN where it fails."""
    matrix = matrix if isinstance(matrix, Followed) else Followed(matrix)
    return tiled(_SUM, b, matrix.transpose() if transposed else matrix, b)


def _solve(transposed: bool, matrix: Square, factors: Factors | None, b: Vector) -> Vector:
    if factors is None:
        return series_of(matrix, b, transposed=transposed)
    return _by_factors(transposed, matrix, factors, b[:, None])[:, 0]


def _by_factors(transposed: bool, matrix: Square, factors: Factors, b: Array) -> Array:
    """For each column of b. If `vmap` makes a batch of the matrix, the factors are not used."""
    alone = custom_vmap(lambda _, factors, b: factors.solve(b, transposed))

    def anew(matrix: Square, _: Factors, b: Array) -> Array:
        return each_column(functools.partial(series_of, matrix, transposed=transposed), b)

    @alone.def_vmap
    def in_a_batch(count: int, is_batched: Any, matrix: Any, factors: Any, b: Array) -> Any:
        if any(jax.tree.leaves(is_batched[:2])):
            axes = jax.tree.map(lambda x: 0 if x else None, tuple(is_batched))
            return jax.vmap(anew, axes)(matrix, factors, b), True
        size, columns = b.shape[1:]
        joined = b.swapaxes(0, 1).reshape(size, count * columns)
        found = _by_factors(transposed, matrix, factors, joined)
        return found.reshape(size, count, columns).swapaxes(0, 1), True

    return alone(matrix, factors, b)


def linear_solve(
    matrix: Any, b: Vector, factors: Factors | None = None, *, transposed: bool = False
) -> Vector:
    """(I − M)⁻¹ b, or the same for Mᵀ, differentiable in both; NaN where the series fails.

    With `factors`, the matrix must depend on the result that came with them.
    """
    if on_host():
        return series_of(matrix, b, transposed=transposed)
    constants = lax.stop_gradient((matrix, factors))
    product = matrix.transpose() if transposed else matrix
    return lax.custom_linear_solve(
        lambda x: x - product.apply(x),
        b,
        lambda _, b: _solve(transposed, *constants, b),
        lambda _, b: _solve(not transposed, *constants, b),
    )


def fixed_point(f: Backup, params: Any, u: Vector, factors: Factors | None = None) -> Vector:
    """`u`, which solves u = f(params, u), with the derivatives that follow from that.

    `f` returns its value and its derivative in u, a matrix whose series converges. It must not
    close over traced values. With the `factors` of that matrix, nothing is factorised again.
    """

    def rule(jvp: Any, params: Any, u: Vector) -> Vector:
        _, change, matrix = jvp(lambda params: f(params[0], u), has_aux=True)
        return linear_solve(matrix, change, params[1])

    return with_rule(rule, (params, factors), u)


def with_derivatives_of(f: Callable[[Any], T], params: Any, value: T) -> T:
    """`value`, with the derivatives of `f(params)`. Only a derivative pays for calling `f`."""
    return with_rule(lambda jvp, *_: jvp(f)[1], params, value)
