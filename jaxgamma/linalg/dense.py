"""Matrices stored in full."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.elimination import Solve, eliminate, factorise
from jaxgamma.linalg.followed import Shared
from jaxgamma.linalg.lanes import add_up, choose, every, largest, matmul, matvec, some, total
from jaxgamma.linalg.matrix import SINGULAR, Cause, Matrix, Series, size_floor
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import repeat, when
from jaxgamma.runtime.method import PLAIN, SMALL, Method

_WRITTEN_OUT_ACTIONS = 12


class _Closure(NamedTuple):
    paths: Bool[Array, "S S B"]
    growing: Bool[Array, " B"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense(Matrix):
    entries: Float[Array, "*rows S B"]
    factor: Float[Array, "S A B"] | None = None
    """Multiplies each row of a model's matrix. Kept apart, it saves a copy of the entries."""
    method: Method = PLAIN

    def _holding(self, entries: Array, factor: Array | None = None) -> Self:
        return type(self)(entries, factor, self.method)

    def for_solving(self, method: Method = PLAIN) -> Any:
        if method.shared and self.factor is not None:
            return Shared(self.entries, self.factor, method)
        return dataclasses.replace(self, method=method)

    def apply(self, x: Array) -> Array:
        product = matvec(self.entries, x, self.method)
        return product if self.factor is None else self.factor * product

    def take(self, index: Array) -> Self:
        rows = choose(self.entries, index)
        return self._holding(
            rows if self.factor is None else choose(self.factor, index)[:, None] * rows
        )

    def mix(self, weights: Array) -> Self:
        weights = weights if self.factor is None else weights * self.factor
        if on_host():
            return self._holding(xp.einsum("sa...,sat...->st...", weights, self.entries))
        if weights.shape[1] > _WRITTEN_OUT_ACTIONS:
            return self._holding((weights[:, :, None] * self.entries).sum(1))
        terms = (weights[:, a, None] * self.entries[:, a] for a in range(weights.shape[1]))
        return self._holding(add_up(terms))

    def scale(self, rows: Array, columns: Array | None = None) -> Self:
        rows = rows if self.factor is None else rows * self.factor
        if columns is None and (self.factor is not None or rows.ndim > 2):
            return self._holding(self.entries, rows)
        if columns is None:
            return self._holding(self.entries * rows[..., None])
        axis = rows.ndim - columns.ndim + 1
        by_column = xp.expand_dims(columns, tuple(range(axis)))
        return self._holding(self.entries * xp.expand_dims(rows, axis) * by_column)

    def in_full(self) -> Array:
        return self.entries if self.factor is None else self.entries * self.factor[..., None]

    def transpose(self) -> Self:
        return self._holding(self.entries.swapaxes(0, 1))

    def roundings(self) -> Array:
        """Lanes only."""
        if on_host():
            terms = (self.entries != 0).sum(-2, dtype=xp.int32).max()
            return xp.full(1, terms if self.entries.min() >= 0 else xp.inf, self.entries.dtype)

        def count(x: Array) -> Array:
            return total(xp.moveaxis(xp.where(x > 0, 1, xp.where(x == 0, x, xp.inf)), -2, 0))

        counts = self.method.materialize(count, self.entries)
        return largest(counts if counts.ndim == 2 else largest(counts))

    def series(
        self, b: Array, magnitude: Array | None = None, guess: Series | None = None
    ) -> Series:
        magnitude = (xp.abs(b) if magnitude is None else magnitude) + size_floor(b.dtype)
        # On a CPU, LAPACK must not be given several lanes.
        if len(b) <= SMALL or (not self.method.on_gpu and b.shape[-1] > 1):
            return self._by_elimination(b, magnitude)
        solve, clean = factorise(self.entries)
        found = by_solving(solve, b, magnitude)
        doubtful = ~(clean & is_sound(self, found, magnitude, len(b)))
        return when(doubtful, lambda: self._by_elimination(b, magnitude), found)

    def inverse(self) -> tuple[Float[Array, "S S B"], Series]:
        """(I − M)⁻¹, and the series of ones, which says where it fails. Lanes only."""
        paths = eliminate(self.entries, self.method, halvings=2)
        identity = xp.eye(len(paths), dtype=paths.dtype)[..., None]
        return identity + paths, self._sizes(paths, xp.ones_like(paths[0]))

    def _by_elimination(self, b: Array, magnitude: Array) -> Series:
        paths = eliminate(self.entries, self.method)
        return self._sizes(paths, magnitude)._replace(total=b + matvec(paths, b, self.method))

    def _sizes(self, paths: Float[Array, "S S B"], magnitude: Float[Array, "S B"]) -> Series:
        """The series on `magnitude`, from M + M² + …, and where and why it fails."""
        size = magnitude + matvec(paths, magnitude, self.method)
        spread = size + matvec(paths, xp.where(size < xp.inf, size, 0), self.method)
        overflow = ~(spread < xp.inf)
        # Spread over size is at most the trace of S. If it seems more, a path has underflowed.
        returns = xp.diagonal(paths).T
        failed = overflow | is_singular(size, spread) & is_singular(1, 2 * total(1 + returns))
        diverged = xp.full_like(size[0], Cause.DIVERGENCE, xp.int32)

        def diagnose() -> tuple[Array, Array]:
            # Returns to a state do not depend on scaling, so only divergence makes them huge.
            divergent = is_singular(1, returns) | failed & ~overflow
            cause = xp.where(some(divergent), diverged, xp.int32(Cause.OVERFLOW))
            return self.reaching(failed, size.dtype), cause

        return Series(size, size, spread, *when(some(failed), diagnose, (failed, diverged)))

    def without_bridges(self, like: Array) -> Self:
        """Keep only the entries inside strongly connected components."""
        entries = self.entries if self.factor is None else self.entries * self.factor[:, :, None]
        choices = entries.reshape(len(like), -1, *like.shape)
        edges = (choices > 0).any(1)

        def square(closure: _Closure) -> _Closure:
            counts = closure.paths.astype(xp.float32)
            longer = closure.paths | (matmul(counts, counts, self.method) > 0)
            return _Closure(longer, (longer != closure.paths).any((0, 1)) & ~longer.all((0, 1)))

        paths = repeat(lambda x: x.growing, square, _Closure(edges, ~edges.all((0, 1)))).paths
        return self._holding(
            xp.where(paths.swapaxes(0, 1)[:, None], choices, 0).reshape(entries.shape)
        )


def is_singular(size: Array | int, spread: Array) -> Array:
    """Whether spread over size, which is about 1/(1 − ρ), says that ρ is 1 up to rounding."""
    return spread * (SINGULAR * xp.finfo(spread.dtype).eps) > size


def by_solving(solve: Solve, b: Float[Array, "S B"], magnitude: Float[Array, "S B"]) -> Series:
    """The series from a factorisation, with no failure marked."""
    both = solve(xp.stack([b, magnitude]))
    none = xp.zeros_like(magnitude, bool)
    return Series(both[0], both[1], solve(both[1:])[0], none, none[0].astype(xp.int32))


def is_sound(matrix: Matrix, found: Series, magnitude: Array, terms: int) -> Bool[Array, " B"]:
    """A library's scaling could flush a tiny entry to zero; the residual shows if that mattered."""
    residual = magnitude + matrix.apply(found.size) - found.size
    small = xp.abs(residual) <= 2 * terms * xp.finfo(residual.dtype).eps * found.size
    return every(small & (found.spread < xp.inf) & ~is_singular(found.size, found.spread))
