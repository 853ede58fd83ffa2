"""Matrices that are known by their products, such as a user's function. They have no lanes."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.direct import carefully
from jaxgamma.linalg.followed import Followed
from jaxgamma.linalg.krylov import approximate, sum_iteratively
from jaxgamma.linalg.lanes import choose, one_hot
from jaxgamma.linalg.matrix import Matrix, Series, Square, ordinary_horizon
from jaxgamma.runtime.backend import host, on_host, xp
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.control import norm, repeat, scan, times, when
from jaxgamma.runtime.plan import Storage

SPARE_TERMS = 4
"""An iterative solve must be able to get its residual below one product's rounding."""

_WORK = 2 * 10**10  # A solve gives up once a turn would multiply about this many entries.
_CALL = 10**5  # Calling a product costs as much as this many entries.
_ROUGH_REDUCTION, _ROUGH_ITERATIONS = 0.05, 10
_LEAST_LEAK = 1e-5
_IN_FULL_UP_TO = 2048  # States.
_HALF_THE_DIGITS = 2**26  # Over a longer horizon, an ordinary solver loses half of float64.


class Iterated(Square):
    """Its series is found by iteration."""

    @property
    def storage(self) -> Storage:
        return Storage.FUNCTION

    @abstractmethod
    def cost(self) -> int:
        """About how many entries a product touches."""

    def series(
        self, b: Array, magnitude: Any = None, guess: Any = None, wanted: Any = None
    ) -> Series:
        work = _WORK // (self.cost() + _CALL)
        return self.iterated_series(b, magnitude, guess, min(max(work, 2**14), 2**20))

    def iterated_series(
        self, b: Array, magnitude: Array | None, guess: Series | None, max_sweeps: int
    ) -> Series:
        return sum_iteratively(
            self.apply,
            lambda marked: self.reaching(marked, b.dtype),
            b,
            xp.abs(b if magnitude is None else magnitude),
            guess or Series.guessed(xp.zeros_like(b), self.plan),
            self.rounding(),
            max_sweeps,
        )

    def typical_sum(self, like: Float[Array, " S"]) -> Float[Array, ""]:
        """Roughly that of a row."""
        return self.apply(xp.ones_like(like)).mean()

    def rough_solve(self, b: Float[Array, " S"]) -> Float[Array, " S"]:
        """Roughly (I − M)⁻¹ b, by BiCGSTAB or, if that made no headway, by as many sweeps."""
        going_on = self.typical_sum(b)
        tail = xp.where(going_on < 1 - _LEAST_LEAK, going_on / (1 - going_on), 0)
        x = approximate(self.apply, b, _ROUGH_REDUCTION, _ROUGH_ITERATIONS, tail)
        lost = ~(norm(b + self.apply(x) - x) < norm(b))
        sweeps = 2 * _ROUGH_ITERATIONS
        return when(lost, lambda: times(sweeps, lambda _, x: b + self.apply(x), b), x)


class _Lasting(NamedTuple):
    states: Bool[Array, " S"]
    shrinking: Bool[Array, ""]


class Iterative(Iterated, Matrix):
    radius_shift = 0.4

    @abstractmethod
    def take(self, index: Array) -> Self: ...

    @abstractmethod
    def transposed_product(self, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """Mᵀ x for a square matrix, without lanes."""

    def transpose(self) -> Square:
        return _Transposed(self)

    def final_sum(self, b: Array, leak: Array | None, transposed: bool) -> Series:
        """The series. If it fails or has a long horizon, it is found again from any leaks."""
        found = (self.transpose() if transposed else self).series(b)
        if leak is None:
            return found
        is_long = found.spread > ordinary_horizon(b.dtype) * found.size
        is_in_doubt = (leak >= 0).all() & (found.failed | is_long).any()
        again = functools.partial(self._from_leaks, b, leak, transposed, found)
        total, failed = when(is_in_doubt, again, (found.total, found.failed))
        return found._replace(total=total, failed=failed)

    def _from_leaks(self, b: Array, leak: Array, transposed: bool, found: Series) -> Any:
        if len(b) > _IN_FULL_UP_TO:
            return found.total, found.failed | (found.spread > _HALF_THE_DIGITS * found.size)
        written_out = Followed(Dense(self.in_full()), None, leak, transposed)
        exact = carefully(written_out, b, None, leak < 0)
        return exact.total, exact.failed

    def without_bridges(self, like: Array) -> Self:
        """Drop the states from which every path ends."""

        def trim(old: _Lasting) -> _Lasting:
            lasting = self.leads_to(old.states, like.dtype).reshape(len(like), -1).any(1)
            return _Lasting(lasting, (lasting != old.states).any(0))

        everywhere = xp.ones_like(like, bool)
        lasting = repeat(lambda x: x.shrinking, trim, _Lasting(everywhere, everywhere[0])).states
        return self.scale(xp.ones_like(self.apply(like)), lasting.astype(like.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Transposed(Iterated):
    inner: Iterative

    @property
    def storage(self) -> Storage:
        return self.inner.storage

    def apply(self, x: Array) -> Array:
        return self.inner.transposed_product(x)

    def cost(self) -> int:
        return self.inner.cost()

    def roundings(self) -> Array:
        return 4 * self.inner.roundings()  # A column may be much longer than any row.


_COST_OF_A_ROW = 100  # A guess, in entries.


@functools.partial(bounded_jit, n_static=1)
def _call(f: Callable[..., Array], *args: Any) -> Array:
    with host(False), jax.default_matmul_precision("highest"):
        return f(*args)


@bounded_jit
def _transposed_product(matrix: "MatrixFree", x: Array) -> Array:
    with host(False):
        return jax.vjp(matrix.apply, x)[1](x)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MatrixFree(Iterative):
    """x ↦ left·expect(right·x), which is `[S,A]`, or that summed over A."""

    params: Any
    used: Bool[Array, "S A"]
    """Elsewhere `expect` may return anything."""
    left: Float[Array, "S A"]
    right: Float[Array, " S"]
    expect: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    expect_policy: Callable[..., Array] | None = dataclasses.field(metadata={"static": True})
    action: Int[Array, " S"] | None = None
    """The rows taken, where `expect_policy` computes just those. A is then 1."""
    square: bool = dataclasses.field(default=False, metadata={"static": True})

    def apply(self, x: Array) -> Array:
        if self.action is None or self.expect_policy is None:
            expected = xp.asarray(_call(self.expect, self.right * x, *self.params), x.dtype)
        else:
            expected = _call(self.expect_policy, self.right * x, self.action, *self.params)
            expected = xp.asarray(expected, x.dtype)[:, None]
        rows = self.left * xp.where(self.used, expected, 0)
        return rows.sum(1) if self.square else rows

    def transposed_product(self, x: Array) -> Array:
        found = _transposed_product(self, x)
        return np.asarray(found) if on_host() else found  # type: ignore[return-value]

    def cost(self) -> int:
        return _COST_OF_A_ROW * self.left.size

    def take(self, index: Array) -> Self:
        if self.expect_policy is not None:
            used, left = (choose(x, index)[:, None] for x in (self.used, self.left))
            action = xp.maximum(index, 0).astype(xp.int32)
            return dataclasses.replace(self, used=used, left=left, action=action, square=True)
        used = self.used & one_hot(index, self.left.shape[1])
        return dataclasses.replace(self, used=used, square=True)

    def mix(self, weights: Array) -> Self:
        return dataclasses.replace(self, left=self.left * weights, square=True)

    def scale(self, rows: Array, columns: Array | None = None) -> Self:
        left = self.left * (rows[:, None] if self.square else rows)
        right = self.right if columns is None else self.right * columns
        return dataclasses.replace(self, left=left, right=right)

    def roundings(self) -> Array:
        """Unknown, so those of a sum over all states whose errors add like a random walk."""
        terms = xp.asarray(math.isqrt(len(self.left)) + 2 * SPARE_TERMS, self.left.dtype)
        return xp.where(xp.isfinite(self.left).all(), terms, xp.inf)

    def in_full(self) -> Array:
        def column(_: None, state: Array) -> tuple[None, Array]:
            return None, self.apply((states == state).astype(self.left.dtype))

        states = xp.arange(len(self.left))
        return xp.moveaxis(scan(column, None, states)[1], 0, -1)

    def reaching(self, marked: Array, dtype: Any) -> Array:
        """With no rows to follow, every state may."""
        return marked | marked.any(0, keepdims=True)
