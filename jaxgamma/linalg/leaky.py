"""Σ Mᵗ b with all its digits, however long the horizon, for a matrix whose rows sum to at most 1.

A row's *leak* is what its sum lacks of 1. If the leak is 1e-12, the entries hold only four of its
digits, and a solver that subtracts them from 1 gets no more right. So the leak is kept beside the
matrix. Where the ordinary solver fails or meets a long horizon, the sum is found again from the
leak, with no subtraction.
"""

import dataclasses
from typing import Any, Self

import jax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.elimination import eliminate
from jaxgamma.linalg.iterative import laneless
from jaxgamma.linalg.matrix import Product, Series, Square, ordinary_horizon
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import when
from jaxgamma.runtime.method import PLAIN, Method
from jaxgamma.runtime.storage import Storage

Vector = Float[Array, "S B"]
States = Bool[Array, "S B"]

_IN_FULL_UP_TO = 2048  # States of a matrix that is not stored in full.
_HALF_THE_DIGITS = 2**26  # Over a longer horizon, an ordinary solver loses half of float64.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaky(Product):
    """A square matrix, or its transpose, and the leak of each row of the matrix itself."""

    matrix: Any
    """A `Matrix` or, until `for_solving` forms it, a `Followed`."""
    leak: Vector
    """If it is negative anywhere, the ordinary solver has the last word."""
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def storage(self) -> Storage:
        return self.matrix.storage

    @property
    def _oriented(self) -> Square:
        return self.matrix.transpose() if self.transposed else self.matrix

    def apply(self, x: Array) -> Array:
        return self._oriented.apply(x)

    def roundings(self) -> Array:
        return self._oriented.roundings()

    def reaching(self, marked: States, dtype: Any) -> States:
        return self._oriented.reaching(marked, dtype)

    def transpose(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def for_solving(self, method: Method = PLAIN) -> Self:
        return dataclasses.replace(self, matrix=self.matrix.for_solving(method))

    def without(self, states: Bool[Array, " S"]) -> Self:
        """With nothing beyond those states."""
        matrix = self.matrix.scale(xp.where(states, 0, xp.ones_like(self.leak)))
        return dataclasses.replace(self, matrix=matrix, leak=xp.where(states, 1, self.leak))

    def summed(self, b: Vector) -> tuple[Vector, States]:
        """Σ Mᵗ b, and where it fails. Lanes only."""
        found = self._oriented.series(b)
        ordinary = found.total, found.failed
        return when(self._is_in_doubt(found), lambda: self._summed_again(b, found), ordinary)

    def inverse(self) -> tuple[Float[Array, "S S B"], States]:
        """(I − M)⁻¹ of a dense matrix, and the rows in which the series fails. Lanes only."""
        assert isinstance(self.matrix, Dense)
        inverse, found = self.matrix.inverse()
        return when(self._is_in_doubt(found), self._exact_inverse, (inverse, found.failed))

    def _is_in_doubt(self, found: Series) -> Bool[Array, " B"]:
        is_long = found.spread > ordinary_horizon(found.size.dtype) * found.size
        return (self.leak >= 0).all(0) & (found.failed | is_long).any(0)

    def _exact_inverse(self) -> tuple[Float[Array, "S S B"], States]:
        matrix, dtype = self.matrix, self.leak.dtype
        dense = (
            matrix if isinstance(matrix, Dense) else Dense(laneless(matrix).in_full()[..., None])
        )
        short = dataclasses.replace(dense.method, written_out=False)  # This path is rare.
        paths = eliminate(dense.entries, short, leak=xp.maximum(self.leak, 0))
        # A class that nothing leaves has a pivot of 0, which makes its visits as good as infinite.
        endless = ~(paths.sum(1) < 0.5 / xp.finfo(dtype).tiny)
        return xp.eye(len(paths), dtype=dtype)[..., None] + paths, matrix.reaching(endless, dtype)

    def _summed_again(self, b: Vector, found: Series) -> tuple[Any, Any]:
        if self.matrix.uses_scipy:
            from jaxgamma.linalg.refinement import sum_by_refinement  # It imports SciPy.

            return sum_by_refinement(self.matrix, self.leak, b, self.transposed, found)
        if not isinstance(self.matrix, Dense) and len(b) > _IN_FULL_UP_TO:
            return found.total, found.failed | (found.spread > _HALF_THE_DIGITS * found.size)
        inverse, failed = self._exact_inverse()
        if self.transposed:
            inverse, failed = inverse.swapaxes(0, 1), failed | failed.any(0, keepdims=True)
        total = (inverse * b[None]).sum(1)
        return total, failed | ~xp.isfinite(total)
