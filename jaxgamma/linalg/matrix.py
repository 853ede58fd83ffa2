"""What the kernels need from a non-negative matrix, however it is stored.

A matrix maps a vector over states to one number a row. Its rows are `[S]`, or `[S,A]` where each
state has several to choose from. Only a dense matrix may have lanes.
"""

import dataclasses
import enum
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import best, every, first_true, some
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import repeat
from jaxgamma.runtime.plan import Plan, Storage, Stored

SINGULAR = 16
"""A radius within this many eps of 1 is 1 up to rounding, and counts as divergent."""


def size_floor(dtype: DTypeLike) -> float:
    """Added to |b|, so that sizes are positive and their rounding errors do not underflow."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps ** 2)


def floored(b: Array, magnitude: Array | None) -> Array:
    """What is summed to find sizes."""
    return xp.abs(b if magnitude is None else magnitude) + size_floor(b.dtype)


def is_singular(size: Array | int, spread: Array) -> Array:
    """Whether spread over size, which is about 1/(1 − ρ), says that ρ is 1 up to rounding."""
    return spread * (SINGULAR * xp.finfo(spread.dtype).eps) > size


def is_modest(x: Array) -> Array:
    """Far from overflow."""
    return xp.abs(x) < xp.finfo(x.dtype).max ** 0.5


def ordinary_horizon(dtype: DTypeLike) -> int:
    """Up to this horizon, any solver keeps about ten digits in float64, and four in float32."""
    return 2**17 if dtype == np.float64 else 2**11


class Cause(enum.IntEnum):
    DIVERGENCE = 0
    UNSOLVED = 1
    """An iterative solve gave up."""
    OVERFLOW = 2


class Series(NamedTuple):
    """b + Mb + M²b + … = S b, for S = (I − M)⁻¹, and what its rounding depends on."""

    total: Float[Array, "S *B"]
    """S b."""
    size: Float[Array, "S *B"]
    """S|b|: the total if nothing cancelled."""
    spread: Float[Array, "S *B"]
    """S S|b|, or more: a relative error of eps in M moves the total by at most eps times this."""
    failed: Bool[Array, "S *B"]
    """Where the above mean nothing: the series diverges or overflows."""
    cause: Int[Array, "*B"]
    """The `Cause` of a failure."""
    sweeps: Any = None
    """For a plan with sweeps, how many have gone into an unfinished sum; or −1 if they gave up."""
    factors: Any = None
    """The `Factors` that gave the sum, if there are any to keep."""

    @classmethod
    def guessed(cls, total: Float[Array, "S *B"], plan: Plan) -> "Series":
        """What an iterative solve starts from."""
        zeros, count = xp.zeros_like(total), xp.zeros_like(total[0], xp.int32)
        return cls(total, zeros, zeros, zeros > 0, count, count if plan.sweeps else None)

    @property
    def is_rough(self) -> Bool[Array, "*B"]:
        """Whether the sum is unfinished, so that it is only a guess for the next call."""
        return xp.zeros_like(self.cause, bool) if self.sweeps is None else self.sweeps > 0


class Product(Stored, ABC):
    """Anything that multiplies a vector."""

    uses_scipy = False

    @abstractmethod
    def apply(self, x: Float[Array, "S *B"]) -> Float[Array, "*rows B"]:
        """M x."""

    @abstractmethod
    def roundings(self) -> Float[Array, "*B"]:
        """The most terms in a row of `apply`; inf if an entry is negative or NaN."""

    def rounding(self) -> Float[Array, "*B"]:
        """η: b + M x, as computed, is off by less than η·(|b| + M|x|)."""
        terms = self.roundings()
        return (terms + 2) * np.finfo(terms.dtype).eps

    def is_sound(self) -> Bool[Array, "*B"]:
        """Whether no entry is negative. A model's arrays can be edited by hand."""
        return self.rounding() < 1

    def leads_to(self, marked: Bool[Array, "S *B"], dtype: DTypeLike) -> Bool[Array, "*rows B"]:
        """The rows with a positive entry in a marked column."""
        # Compiled CPU code takes a subnormal number for zero, so every route does.
        return self.apply(marked.astype(dtype)) >= np.finfo(dtype).tiny

    def infinities(self, x: Float[Array, " S"]) -> Float[Array, "*rows"]:
        """What the infinite and NaN entries of x add to M x: 0, inf, −inf or NaN."""
        # Infinities of both signs meet as NaN, so a NaN counts as both.
        up, down = (self.leads_to(~(sign * x < xp.inf), x.dtype) for sign in (1, -1))
        return (xp.where(up, xp.inf, 0) - xp.where(down, xp.inf, 0)).astype(x.dtype)


class _Reached(NamedTuple):
    states: Bool[Array, "S *B"]
    growing: Bool[Array, "*B"]


class Square(Product):
    """A matrix with one row a state."""

    @abstractmethod
    def series(
        self,
        b: Float[Array, "S *B"],
        magnitude: Float[Array, "S *B"] | None = None,
        guess: Series | None = None,
        wanted: Any = np.True_,
    ) -> Series:
        """Σ Mᵗ b. Sizes are of `magnitude`, by default |b|.

        `guess` is the series of a similar matrix, from which an iterative solve may start. An
        instance that is not `wanted` may be left unsolved.
        """

    def reaching(self, marked: Bool[Array, "S *B"], dtype: DTypeLike) -> Bool[Array, "S *B"]:
        """The states with a path to a marked one. It goes edge by edge, so nothing underflows."""

        def widen(reached: _Reached) -> _Reached:
            wider = reached.states | self.leads_to(reached.states, dtype)
            return _Reached(wider, some(wider != reached.states) & ~every(wider))

        start = _Reached(marked, some(marked) & ~every(marked))
        return repeat(lambda reached: reached.growing, widen, start).states


class RowChoices(Product):
    """A matrix from which each state chooses a row."""

    radius_shift = 0.0
    """Its series can be summed only while 1 − ρ is above eps to this power; 0 for no such limit."""

    @abstractmethod
    def take(self, index: Int[Array, "S *B"]) -> "Matrix":
        """The square matrix of each state's chosen row, or of zeros where the index is −1."""

    def under(self, choice: Array) -> Square:
        """As `take` or, for weights, as `mix`; but only to be multiplied and summed."""
        is_mixture = xp.issubdtype(choice.dtype, xp.floating)
        return self.mix(choice) if is_mixture else self.take(choice)  # type: ignore[attr-defined]

    @abstractmethod
    def scale(self, rows: Array, columns: Float[Array, "S *B"] | None = None) -> Self:
        """Each entry times its row's factor and its column's."""

    @abstractmethod
    def without_bridges(self, like: Float[Array, "S *B"]) -> Self:
        """A matrix with the same radius, under any choice of rows, that is easier to find."""

    def lasting(self, sums: Float[Array, "S A *B"], floor: Array) -> Bool[Array, "S *B"]:
        """At least the states whose row sums reach `floor` if only such states are counted."""
        return best(sums)[0] >= floor

    def first_step_toward(self, allowed: Any, targets: Any, dtype: DTypeLike) -> Int[Array, " S"]:
        """On the host: each state's first allowed row that may step nearer to a target, or −1."""
        action = xp.full_like(targets, -1, xp.int32)
        while (steps := allowed & self.leads_to(targets, dtype) & ~targets[:, None]).any():
            action = xp.where(steps.any(1), first_true(steps), action)
            targets = targets | steps.any(1)
        return action


class Matrix(Square, RowChoices):
    """A model's matrix, or a policy's."""

    @abstractmethod
    def mix(self, weights: Float[Array, "S A *B"]) -> Self:
        """The square matrix of each state's weighted sum of rows."""

    @abstractmethod
    def in_full(self) -> Float[Array, "*rows S"]:
        """Every entry, without lanes."""

    @abstractmethod
    def transpose(self) -> Square:
        """Of a square matrix."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneRow(RowChoices):
    """A square matrix, seen as one row for each state to choose."""

    square: Matrix

    @property
    def radius_shift(self) -> float:  # type: ignore[override]
        return self.square.radius_shift

    @property
    def storage(self) -> Storage:
        return self.square.storage

    @property
    def plan(self) -> Plan:  # type: ignore[override]
        return self.square.plan

    def apply(self, x: Array) -> Array:
        return self.square.apply(x)[:, None]

    def take(self, index: Array) -> Matrix:
        return self.square

    def scale(self, rows: Array, columns: Array | None = None) -> Self:
        return type(self)(self.square.scale(rows[:, 0], columns))

    def roundings(self) -> Array:
        return self.square.roundings()

    def is_sound(self) -> Array:
        return self.square.is_sound()

    def without_bridges(self, like: Array) -> Self:
        return type(self)(self.square.without_bridges(like))

    def lasting(self, sums: Array, floor: Array) -> Array:
        return self.square.lasting(sums, floor)
