"""Sparse matrices that JAX can trace and differentiate, and the rule for when to use SciPy."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.iterative import SPARE_TERMS, Iterative, MatrixFree
from jaxgamma.linalg.lanes import choose
from jaxgamma.linalg.matrix import Matrix, Square
from jaxgamma.runtime.backend import on_host, xp
from jaxgamma.runtime.plan import PLAIN, Plan, Storage

SPARSE_FROM = 128
"""With fewer states, elimination in full is faster than any sparse method."""

_MOST_ENTRIES = 2**20  # A small model with very many actions would not fit in full.
_MOST_FILLED, _SAMPLED_ROWS = 1 / 16, 16


def is_small(n_states: int, n_rows: int) -> bool:
    """Whether a sparse matrix of that size is solved as a dense one."""
    return n_states < SPARSE_FROM and n_states * n_rows <= _MOST_ENTRIES


def compress(entries: Any, index: Any, starts: Any, factor: Any) -> Any:
    """SciPy's form of rows that are laid end to end. Nothing is copied."""
    from jaxgamma.linalg.compressed import Compressed  # Small models do not wait for SciPy.

    return Compressed.from_rows(entries, index, starts, factor)


def gather(x: Array, index: Array) -> Array:
    if on_host():
        return x.take(index)
    return jnp.asarray(x).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter(values: Array, index: Any, size: int) -> Array:
    """The sum of the values at each index."""
    if on_host():
        return np.bincount(index.ravel(), values.ravel(), size).astype(values.dtype)  # type: ignore[return-value]
    return jnp.zeros(size, values.dtype).at[index.ravel()].add(values.ravel())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse(Iterative):
    """J entries in each row. A column may be listed more than once."""

    index: Int[Array, "*rows J"]
    entries: Float[Array, "*rows J"]
    factor: Float[Array, "*rows"]
    """Multiplies each row. Kept apart, it saves a copy of the entries."""

    @property
    def storage(self) -> Storage:
        return Storage.DENSE if is_small(len(self.index), self.factor.size) else Storage.SPARSE

    def is_shared(self) -> bool:
        return len(self.entries) == 1

    def apply(self, x: Array) -> Array:
        return self.factor * (self.entries * gather(x, self.index)).sum(-1)

    def transposed_product(self, x: Array) -> Array:
        return scatter(self.entries * (self.factor * x)[:, None], self.index, len(x))

    def cost(self) -> int:
        return self.entries.size

    def take(self, index: Array) -> Self:
        return jax.tree.map(lambda x: choose(x, index), self)

    def mix(self, weights: Array) -> Self:
        shape = len(weights), -1
        entries = ((weights * self.factor)[:, :, None] * self.entries).reshape(shape)
        return type(self)(self.index.reshape(shape), entries, xp.ones_like(weights[:, 0]))

    def scale(self, rows: Array, columns: Array | None = None) -> Self:
        entries = self.entries
        if columns is not None:
            entries = entries * gather(columns, self.index)
        return type(self)(self.index, entries, self.factor * rows)

    def roundings(self) -> Array:
        terms = xp.asarray(self.entries.shape[-1] + SPARE_TERMS, self.entries.dtype)
        return xp.where((self.entries >= 0).all() & (self.factor >= 0).all(), terms, xp.inf)

    def for_solving(self, plan: Plan = PLAIN) -> Matrix:
        if self.storage != Storage.DENSE:
            return self.for_host()
        if self.factor.ndim == 1:
            return Dense(self.in_full(), plan=plan)
        unscaled = type(self)(self.index, self.entries, xp.ones_like(self.factor))
        return Dense(unscaled.in_full(), self.factor, plan)

    def for_host(self) -> Matrix:
        """In SciPy's hands, if this runs on the host and is not small."""
        if not on_host() or self.storage == Storage.DENSE:
            return self
        starts = np.arange(0, self.index.size + 1, self.index.shape[-1])
        return compress(self.entries, self.index, starts, self.factor)

    def in_full(self) -> Array:
        rows, n_states = self.factor.shape, len(self.index)
        values = self.entries * self.factor[..., None]
        if on_host():
            flat = np.arange(math.prod(rows)).reshape(*rows, 1) * n_states + self.index
            return scatter(values, flat, math.prod(rows) * n_states).reshape(*rows, -1)
        places = (*jnp.indices(self.index.shape, sparse=True)[:-1], self.index)
        return jnp.zeros((*rows, n_states), values.dtype).at[places].add(values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide(Sparse):
    """A few steps lead to very many states, so iteration converges quickly and needs no SciPy."""

    @property
    def storage(self) -> Storage:
        return Storage.FUNCTION


def segmented(
    starts: Array, index: Int[Array, " N"], entries: Float[Array, " N"], factor: Float[Array, "S A"]
) -> Matrix:
    """From rows laid end to end, and a factor for each."""
    if on_host():
        matrix = compress(entries, index, starts, factor)
        return Dense(matrix.in_full()) if is_small(len(factor), factor.size) else matrix
    numbers = jnp.arange(factor.size, dtype=jnp.int32)
    rows = jnp.repeat(numbers, jnp.diff(starts), total_repeat_length=len(index))
    params, used = (starts, rows, index, entries), jnp.ones_like(factor, bool)
    return Segmented(params, used, factor, jnp.ones_like(factor[:, 0]), _expect, None)


def _expect(x: Array, starts: Array, rows: Array, index: Array, entries: Array) -> Array:
    terms = entries * gather(x, index)
    sums = jax.ops.segment_sum(terms, rows, len(starts) - 1, indices_are_sorted=True)
    return sums.reshape(len(x), -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segmented(MatrixFree):
    """Choosing rows only masks the others, since the lengths of those chosen are not known."""

    @property
    def storage(self) -> Storage:
        return Storage.DENSE if is_small(len(self.left), self.left.size) else Storage.SPARSE

    def cost(self) -> int:
        return self.params[-1].size

    def roundings(self) -> Array:
        starts, *_, entries = self.params
        terms = xp.diff(starts).max() + self.left.shape[1] * self.square + SPARE_TERMS
        is_positive = (entries >= 0).all() & (self.left >= 0).all()
        return xp.where(is_positive, terms, xp.inf).astype(entries.dtype)

    def reaching(self, marked: Array, dtype: Any) -> Array:
        return Square.reaching(self, marked, dtype)

    def in_full(self) -> Array:
        _, rows, index, entries = self.params
        zeros = jnp.zeros((self.left.size, len(self.left)), entries.dtype)
        full = zeros.at[rows, index].add(entries)
        left = jnp.where(self.used, self.left, 0)
        full = left[..., None] * full.reshape(*left.shape, -1) * self.right[None, None]
        return full.sum(1) if self.square else full

    def for_solving(self, plan: Plan = PLAIN) -> Matrix:
        if not on_host():
            return Dense(self.in_full(), plan=plan) if self.storage == Storage.DENSE else self
        starts, _, index, entries = self.params
        scaled = entries * gather(self.right, index)
        matrix = segmented(starts, index, scaled, self.left * self.used)
        return matrix.mix(self.used) if self.square else matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerhapsSparse(Dense):
    """A matrix that is stored in full, and may turn out to be nearly all zeros."""

    def for_solving(self, plan: Plan = PLAIN) -> Matrix:
        """On the host, a long, thin model is solved as a sparse one, whatever its form."""
        n_states = len(self.entries)
        if not on_host() or n_states < SPARSE_FROM:
            return super().for_solving(plan)
        for part in self.entries[:: n_states // _SAMPLED_ROWS], self.entries:
            if np.count_nonzero(filled := np.asarray(part != 0)) > _MOST_FILLED * part.size:
                return self
        factor = np.ones_like(self.entries[..., 0]) if self.factor is None else self.factor
        places = np.flatnonzero(filled)
        starts = np.searchsorted(places, np.arange(factor.size + 1) * n_states)
        index = (places % n_states).astype(np.int32)
        return compress(np.asarray(self.entries).flat[places], index, starts, factor)
