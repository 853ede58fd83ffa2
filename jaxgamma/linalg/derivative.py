"""Derivatives of results that were found under `stop_gradient`.

There is one rule. If u = f(θ, u), then du = (I − M)⁻¹ ∂f/∂θ dθ, where M = ∂f/∂u. The right side
uses u again, with this same rule attached, so derivatives of every order are right, and their
cost does not depend on how many iterations it took to find u.
"""

import dataclasses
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
from jaxgamma.runtime.plan import Storage
from jaxgamma.runtime.primitive import tiled
from jaxgamma.runtime.rules import with_rule
from jaxgamma.runtime.storage import stored_in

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


def keeping_factors(kernel: Kernel[Any], like: Array, *args: Any) -> tuple[Any, Factors | None]:
    """`tiled`, for a kernel that returns its result and the factors of its last matrix.

    Only one dense model keeps its factors, as those of a batch would take too much memory. Under
    `vmap` they are NaN, and `linear_solve` does not read them.
    """
    result, factors = kernel.result, Factors("float S S", "bool")  # type: ignore[arg-type]
    without = _first_result_of(kernel)
    if on_host() or stored_in(args).storage != Storage.DENSE:
        return tiled(without, like, *args), None
    shape: Any = jax.ShapeDtypeStruct(like.shape, like.dtype)
    keeping = dataclasses.replace(kernel, result=(result, factors))
    alone = custom_vmap(lambda *x: tiled(keeping, shape, *x))

    @alone.def_vmap
    def in_a_batch(_: int, is_batched: Any, *args: Any) -> Any:
        found = _vmapped(lambda *x: tiled(without, shape, *x), is_batched, args)
        unknown = Factors(xp.full(shape.shape[:1] * 2, xp.nan, shape.dtype), xp.bool(True))
        return (found, unknown), (jax.tree.map(lambda _: True, found), Factors(False, False))  # type: ignore[arg-type]

    return alone(*lax.stop_gradient(args))


@functools.cache
def _first_result_of(kernel: Kernel[Any]) -> Kernel[Any]:
    return dataclasses.replace(
        kernel, run=functools.wraps(kernel.run)(lambda *x: kernel.run(*x)[0])
    )


def _vmapped(f: Callable[..., T], is_batched: Any, args: Any) -> T:
    return jax.vmap(f, jax.tree.map(lambda x: 0 if x else None, tuple(is_batched)))(*args)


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
            return _vmapped(anew, is_batched, (matrix, factors, b)), True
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
