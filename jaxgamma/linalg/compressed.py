"""A sparse matrix on the host, which is factorised or iterated on as its structure suits."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array
from scipy.sparse import csr_array

from jaxgamma.linalg import graph
from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.iterative import SPARE_TERMS, Iterative
from jaxgamma.linalg.matrix import Cause, Series, floored
from jaxgamma.linalg.refinement import sum_by_refinement
from jaxgamma.linalg.sparse_lu import Factors, Fill, factorise, foresee, spreads_fast, sum_directly
from jaxgamma.runtime.machine import in_blocks

_TRIAL_SWEEPS = 64  # The sweeps that a Krylov method gets before a heavy factorisation.
_FITS_IN_FULL = 5000  # Up to this many states, LAPACK is the faster where fill is heavy.


def _view(matrix: csr_array, rows: slice) -> csr_array:
    """Those rows, for multiplying. SciPy's own slice would copy them."""
    if rows.stop - rows.start == matrix.shape[0]:
        return matrix
    part = csr_array((rows.stop - rows.start, matrix.shape[1]), dtype=matrix.dtype)
    part.data, part.indices = matrix.data, matrix.indices
    part.indptr = matrix.indptr[rows.start : rows.stop + 1]
    return part


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Compressed(Iterative):
    rows: csr_array
    """Perhaps a view of a model's arrays, with zeros and repeats. SciPy must not tidy it."""
    factor: np.ndarray
    """`[S]` or `[S,A]`. Multiplies each row."""
    memo: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What is worth keeping from one round of policy iteration to the next."""

    uses_scipy = True

    @classmethod
    def from_rows(cls, entries: Any, index: Any, starts: Any, factor: Any) -> Self:
        starts = np.asarray(starts, np.int32 if index.size < 2**31 else np.int64)
        arrays = entries.ravel(), index.ravel(), starts
        return cls(csr_array(arrays, (factor.size, len(factor))), factor)

    @functools.cached_property
    def tidy(self) -> csr_array:
        """The matrix itself, in float64, with no zero and no repeat."""
        factors = np.repeat(self.factor.ravel().astype(float), np.diff(self.rows.indptr))
        arrays = self.rows.data * factors, self.rows.indices.copy(), self.rows.indptr.copy()
        tidy = csr_array(arrays, self.rows.shape)
        tidy.data[abs(tidy.data) < np.finfo(self.factor.dtype).tiny] = 0  # As in `leads_to`.
        tidy.eliminate_zeros()
        tidy.sum_duplicates()
        return tidy

    def is_wide(self) -> bool:
        return spreads_fast(self.rows)

    @functools.cached_property
    def fill(self) -> Fill:
        """Under any choice of rows."""
        return foresee(self.tidy if self.factor.ndim == 1 else graph.between_states(self.tidy))

    @functools.cached_property
    def factors(self) -> Factors:
        return factorise(self.tidy)

    @property
    def is_factorised(self) -> bool:
        return "factors" in vars(self)

    @property
    def radius_shift(self) -> float:  # type: ignore[override]
        return Iterative.radius_shift if self.fill == Fill.TOO_HEAVY else 0

    def apply(self, x: Any) -> Any:
        factor = self.factor.ravel()
        found = np.empty(factor.shape, np.result_type(self.rows.dtype, x))

        def multiply(rows: slice) -> None:
            np.multiply(_view(self.rows, rows) @ x, factor[rows], out=found[rows])

        in_blocks(multiply, len(found), self.rows.nnz)
        return found.reshape(self.factor.shape)

    def transposed_product(self, x: Any) -> Any:
        return self.rows.T @ (self.factor * x)

    def typical_sum(self, like: Any) -> Any:
        return self.rows.data.sum() / len(like) * self.factor.mean()

    def cost(self) -> int:
        return self.rows.nnz

    def roundings(self) -> Any:
        if "terms" not in self.memo:
            sound = self.rows.data.min(initial=0) >= 0 and self.factor.min() >= 0
            self.memo["terms"] = np.diff(self.rows.indptr).max() + SPARE_TERMS if sound else np.inf
        return self.factor.dtype.type(self.memo["terms"])

    def take(self, index: Any) -> Self:
        if not np.array_equal(index, self.memo.get("policy", ())):
            self.memo.pop("taken", None)  # Two of them might not fit.
            states, action = np.arange(len(index)), np.maximum(index, 0)
            rows = self.rows[states * self.factor.shape[1] + action]
            factor = np.where(index < 0, 0, self.factor[states, action])
            self.memo.update(policy=index.copy(), taken=type(self)(rows, factor))
        return self.memo["taken"]

    def mix(self, weights: Any) -> Self:
        weights = weights * self.factor
        starts = np.arange(0, weights.size + 1, weights.shape[1], dtype=self.rows.indptr.dtype)
        columns = np.arange(weights.size, dtype=starts.dtype)
        mixer = csr_array((weights.ravel(), columns, starts), self.rows.shape[::-1])
        mixer.eliminate_zeros()
        return type(self)(mixer @ self.rows, np.ones(len(weights), weights.dtype))

    def scale(self, rows: Any, columns: Any = None) -> Self:
        scaled = self.rows
        if columns is not None:
            entries = scaled.data * columns.take(scaled.indices)
            scaled = csr_array((entries, scaled.indices, scaled.indptr), scaled.shape)
        return type(self)(scaled, self.factor * rows.reshape(self.factor.shape))

    def _holding(self, rows: csr_array) -> Self:
        return type(self)(rows.astype(self.factor.dtype), np.ones_like(self.factor))

    def transpose(self) -> Self:
        return self._holding(self.tidy.T.tocsr())

    def without_bridges(self, like: Array) -> Self:
        labels = graph.classes(graph.between_states(self.tidy))
        return self._holding(graph.keeping(self.tidy, graph.stays_within(self.tidy, labels)))

    def lasting(self, sums: Any, floor: Any) -> Any:
        spare = sums.astype(float) - floor
        return graph.lasting(self.tidy, spare >= 0, spare).any(1)

    def reaching(self, marked: Any, dtype: Any) -> Any:
        return graph.reaching(self.tidy, marked) if marked.any() else marked

    def in_full(self) -> Any:
        return self.tidy.astype(self.factor.dtype).toarray().reshape(*self.factor.shape, -1)

    def series(
        self, b: Any, magnitude: Any = None, guess: Any = None, wanted: Any = None
    ) -> Series:
        if not self.is_factorised and (self.is_wide() or self.fill > Fill.LIGHT):
            found = self.iterated_series(b, magnitude, guess, _TRIAL_SWEEPS)
            if found.cause != Cause.UNSOLVED:
                return found
            if self.fill == Fill.TOO_HEAVY:
                return super().series(b, magnitude, guess)
            if self.fill == Fill.HEAVY and len(b) <= _FITS_IN_FULL:
                return Dense(self.in_full()).series(b, magnitude)
        return sum_directly(self.tidy, self.factors, b, floored(b, magnitude))

    def _from_leaks(self, b: Any, leak: Any, transposed: bool, found: Series) -> Any:
        def as_matrix(rows: csr_array) -> Compressed:
            return Compressed(rows, np.ones(len(b)))

        return sum_by_refinement(self.tidy, leak, b, transposed, found, as_matrix)

    def first_step_toward(self, allowed: Any, targets: Any, dtype: Any) -> Any:
        nearer = graph.steps_nearer(self.tidy, allowed, targets)[0]
        return np.where(nearer.any(1), nearer.argmax(1), -1).astype(np.int32)
