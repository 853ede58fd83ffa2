"""What the solvers need from a non-negative matrix, however it is stored.

A matrix maps a vector over states to one number a row. Its rows are `[S]`, or `[S,A]` where each
state has several to choose from. Methods work with lanes or without, unless they say otherwise.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.batching import repeat
from jaxgamma.linalg.lanes import every, some

SINGULAR = 16
"""A radius within this many eps of 1 is 1 up to rounding, and counts as divergent."""


def size_floor(dtype: DTypeLike) -> float:
    """Added to |b|, so that sizes are positive and their rounding errors do not underflow."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps ** 2)


class Series(NamedTuple):
    """b + Mb + M²b + … = S b, for S = (I − M)⁻¹, and what its rounding depends on."""

    total: Float[Array, "*R S B"]
    """S b."""
    size: Float[Array, "S B"]
    """S|b|: the total if nothing cancelled."""
    spread: Float[Array, "S B"]
    """S S|b|: a relative error of eps in M moves the total by at most eps times this."""
    failed: Bool[Array, "S B"]
    """Where the above mean nothing: the series diverges or overflows."""
    overflow: Bool[Array, " B"]
    """Whether overflow, and not divergence, was the cause."""


class Matrix(ABC):
    """A non-negative matrix. Every kind is a pytree."""

    @abstractmethod
    def apply(self, x: Float[Array, "S *B"]) -> Float[Array, "*rows B"]:
        """M x."""

    @abstractmethod
    def take(self, index: Int[Array, "S *B"]) -> Self:
        """The square matrix of each state's chosen row, or of zeros where the index is −1."""

    @abstractmethod
    def mix(self, weights: Float[Array, "S A *B"]) -> Self:
        """The square matrix of each state's weighted sum of rows."""

    @abstractmethod
    def scale(self, rows: Array, columns: Float[Array, "S *B"] | None = None) -> Self:
        """Each entry times its row's factor and its column's."""

    @abstractmethod
    def transpose(self) -> "Matrix":
        """Of a square matrix."""

    @abstractmethod
    def roundings(self) -> Float[Array, " B"]:
        """The most terms in a row of `apply`; inf if an entry is negative or NaN. Lanes only."""

    @abstractmethod
    def series(
        self, b: Float[Array, "S B"], magnitude: Float[Array, "S B"] | None = None
    ) -> Series:
        """Σ Mᵗ b, for a square matrix. Sizes are of `magnitude`, by default |b|. Lanes only."""

    def leads_to(self, marked: Bool[Array, "S *B"], dtype: DTypeLike) -> Bool[Array, "*rows B"]:
        """The rows with a positive entry in a marked column."""
        return self.apply(marked.astype(dtype)) > 0

    def reaching(self, marked: Bool[Array, "S B"], dtype: DTypeLike) -> Bool[Array, "S B"]:
        """The states with a path to a marked one. It goes edge by edge, so nothing underflows."""

        def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
            wider = state[0] | self.leads_to(state[0], dtype)
            return wider, some(wider != state[0]) & ~every(wider)

        unsettled = some(marked) & ~every(marked)
        return repeat(lambda state: state[1], widen, (marked, unsettled))[0]

    def without_bridges(self) -> Self:
        """A matrix with the same radius, under any choice of rows, that is easier to find."""
        return self
