"""Matrices stored in full."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.followed import Followed
from jaxgamma.linalg.lanes import add_up, choose, matmul, matvec
from jaxgamma.linalg.matrix import Matrix, Series, Square
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.control import repeat
from jaxgamma.runtime.plan import PLAIN, SMALL, Plan, Solver

_WRITTEN_OUT_ACTIONS = 12


class _Closure(NamedTuple):
    paths: Bool[Array, "S S *B"]
    growing: Bool[Array, "*B"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense(Matrix):
    entries: Float[Array, "*rows S B"]
    factor: Float[Array, "S A *B"] | None = None
    """Multiplies each row of a model's matrix. Kept apart, it saves a copy of the entries."""
    plan: Plan = PLAIN

    def _holding(self, entries: Array, factor: Array | None = None) -> Self:
        return type(self)(entries, factor, self.plan)

    def is_shared(self) -> bool:
        return len(self.entries) == 1 and self.factor is not None

    def for_solving(self, plan: Plan = PLAIN) -> Matrix:
        return dataclasses.replace(self, plan=plan)

    def apply(self, x: Array) -> Array:
        return matvec(self.entries, x, self.plan, self.factor)

    def under(self, choice: Array) -> Square:
        followed = Followed(self, choice)
        return followed if self.plan.solver is Solver.SHARED else followed.formed()

    def take(self, index: Array) -> Self:
        rows = choose(self.entries, index)
        rows = rows if self.factor is None else choose(self.factor, index)[:, None] * rows
        return self._holding(rows)

    def mix(self, weights: Array) -> Self:
        weights = weights if self.factor is None else weights * self.factor
        if on_host():
            return self._holding(xp.einsum("sa,sat->st", weights, self.entries))
        if weights.shape[1] > _WRITTEN_OUT_ACTIONS:
            return self._holding((weights[:, :, None] * self.entries).sum(1))
        terms = (weights[:, a, None] * self.entries[:, a] for a in range(weights.shape[1]))
        return self._holding(add_up(terms))

    def scale(self, rows: Array, columns: Array | None = None) -> Self:
        rows = rows if self.factor is None else rows * self.factor
        if columns is None and self.factor is not None:
            return self._holding(self.entries, rows)
        if columns is None:  # There are no lanes.
            return self._holding(self.entries * rows[..., None])
        axis = rows.ndim - columns.ndim + 1
        by_column = xp.expand_dims(columns, tuple(range(axis)))
        return self._holding(self.entries * xp.expand_dims(rows, axis) * by_column)

    def in_full(self) -> Array:
        return self.entries if self.factor is None else self.entries * self.factor[..., None]

    def transpose(self) -> Self:
        return self._holding(self.entries.swapaxes(0, 1))

    def roundings(self) -> Array:
        entries = self.entries
        if on_host():
            terms = (entries != 0).sum(-1, dtype=xp.int32).max()
            return xp.asarray(terms if entries.min() >= 0 else xp.inf, entries.dtype)
        if len(entries) <= SMALL:  # A constant needs no kernel.
            return entries.dtype.type(len(entries))
        return xp.where(entries > 0, 1, xp.where(entries == 0, entries, xp.inf)).sum(-1).max()

    def is_sound(self) -> Array:
        entries = self.entries
        if on_host() or len(entries) > SMALL:
            return super().is_sound()
        if self.plan.solver is not Solver.LANES:
            return entries.min() >= 0

        def least(x: Array) -> Array:
            return functools.reduce(xp.minimum, (x[..., j, :] for j in range(len(x))))

        return (self.plan.materialize(least, entries) >= 0).all((0, 1))

    def series(self, b: Array, *options: Any, **named: Any) -> Series:
        return Followed(self).series(b, *options, **named)

    def without_bridges(self, like: Array) -> Self:
        """Keep only the entries inside strongly connected components."""
        entries = self.entries if self.factor is None else self.entries * self.factor[:, :, None]
        choices = entries.reshape(len(like), -1, *like.shape)
        edges = (choices > 0).any(1)

        def square(closure: _Closure) -> _Closure:
            counts = closure.paths.astype(xp.float32)
            longer = closure.paths | (matmul(counts, counts, self.plan) > 0)
            return _Closure(longer, (longer != closure.paths).any((0, 1)) & ~longer.all((0, 1)))

        paths = repeat(lambda x: x.growing, square, _Closure(edges, ~edges.all((0, 1)))).paths
        kept = xp.where(paths.swapaxes(0, 1)[:, None], choices, 0)
        return self._holding(kept.reshape(entries.shape))
