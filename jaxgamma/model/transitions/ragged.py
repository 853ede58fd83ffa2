"""Transitions as rows of any length, laid end to end, so that memory follows the entries."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgamma.errors import InputError
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.linalg.sparse import is_small, scatter, segmented
from jaxgamma.model.arrays import is_scipy_sparse, view_as_array
from jaxgamma.model.transitions.form import ByEntry, Listed, Sampler, in_range
from jaxgamma.runtime.backend import host, on_host, xp
from jaxgamma.runtime.machine import aligned_empty, in_blocks
from jaxgamma.runtime.placement import broadcast, cast, is_cheap_to_read
from jaxgamma.runtime.plan import Storage, Stored


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Listed, Stored):
    """Row s·A + a holds the entries from `starts[s·A + a]` up to the next row's.

    An array by entry is `[...,1,1,N]`. N is neither 1 nor S, so that such an array is never taken
    for a number or for one by tomorrow's state.
    """

    starts: Any
    index: Any
    probability: Any
    n_actions: int = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})
    """The length of the longest row."""
    slot_name = "next_state"

    @classmethod
    def from_rows(
        cls, starts: Any, index: Any, values: Any, n_actions: int, absent: float = 0
    ) -> Self:
        """From NumPy arrays. If an entry must be added, it holds `absent`."""
        if starts.dtype.kind != "i" or starts.ndim < 1 or (starts.shape[-1] - 1) % n_actions:
            raise InputError("starts must be integers, one for each row and one more.")
        lengths, count = np.diff(starts), values.shape[-1]
        fits = (starts[..., 0] == 0) & (starts[..., -1] == count) & (lengths >= 0).all(-1)
        if not fits.all() or index.shape != values.shape or index.dtype.kind != "i":
            raise InputError("starts, index and transition do not describe the same rows.")
        if count >= 2**31:
            raise InputError(f"transition has {count:,} entries, past the limit of 2**31.")
        starts = starts.astype(np.int32)
        while values.shape[-1] in (0, 1, lengths.shape[-1] // n_actions):
            index = np.append(index, np.int32(0))
            values = np.append(values, values.dtype.type(absent))
            starts[..., -1] += 1
        shape = *starts.shape[:-1], 1, 1, -1
        width = int(np.diff(starts).max(initial=1))
        return cls(starts, index.reshape(shape), values.reshape(shape), n_actions, width)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1]:
            raise InputError(
                f"transition is a sparse matrix of shape {matrix.shape}, but it must be [S·A, S], "
                "with row s·A + a for action a in state s."
            )
        rows = matrix.tocsr()
        values = view_as_array("transition", rows.data)
        return cls.from_rows(rows.indptr, rows.indices, values, rows.shape[0] // rows.shape[1])

    def _form(self) -> Self:
        return self

    @property
    def _pairs(self) -> tuple[int, ...]:
        *batch, count = self.starts.shape
        return *batch, (count - 1) // self.n_actions, self.n_actions

    @property
    def storage(self) -> Storage:
        small = is_small(self._pairs[-2], math.prod(self._pairs[-2:]))
        return Storage.DENSE if small else Storage.SPARSE

    @property
    def transition(self) -> Self:
        return self

    @property
    def targets(self) -> Array:
        return self.index

    def checked_shape(self) -> tuple[int, ...]:
        return *self._pairs, self.index.shape[-1]

    def accepted(self, name: str, x: Any) -> Any:
        """A number for every next state becomes one for each entry."""
        n_states, n_actions = self._pairs[-2:]
        if is_scipy_sparse(x):
            if x.shape != (n_states * n_actions, n_states):
                raise InputError(
                    f"{name} is a sparse matrix of shape {x.shape}, but it must have the shape of "
                    f"transition, {n_states * n_actions, n_states}."
                )
            rows = np.repeat(np.arange(x.shape[0]), np.diff(self.starts))
            return np.asarray(x.tocsr()[rows, np.ravel(self.index)]).reshape(self.index.shape)
        shape, full = view_as_array(name, x).shape, (n_states, n_actions, n_states)
        by_step = len(shape) == 3 and shape[2] == n_states > 1 and shape[:2] != (1, 1)
        if by_step and all(n in (1, m) for n, m in zip(shape, full, strict=True)):
            x = view_as_array(name, x)
            with host(is_cheap_to_read((self, x))):
                return self.gather(x)
        return x

    def broadcast_to(self, batch: tuple[int, ...], dtype: Any) -> Self:
        index = view_as_array("transition", self.index)
        probability = view_as_array("transition", self.probability)
        starts = broadcast(view_as_array("starts", self.starts), batch + self.starts.shape[-1:])
        index = broadcast(cast(index, np.int32), batch + index.shape[-3:])
        probability = broadcast(cast(probability, dtype), batch + probability.shape[-3:])
        return dataclasses.replace(self, starts=starts, index=index, probability=probability)

    def holding(self, probability: Array) -> Self:
        index = in_range(self.index, self._pairs[-2])
        return dataclasses.replace(self, index=index, probability=probability)

    def _with_batch(self, batch: tuple[int, ...]) -> Self:
        """Expanded along the batch axes on which another array varies."""
        batch = np.broadcast_shapes(batch, self._pairs[:-2])
        is_same = batch == self._pairs[:-2]
        return self if is_same else self.broadcast_to(batch, self.probability.dtype)

    def spread(self, x: Array) -> ByEntry:
        if (rows := self._with_batch(np.shape(x)[:-2])) is not self:
            return rows.spread(x)
        lengths, x = xp.diff(self.starts).ravel(), xp.broadcast_to(x, self._pairs).ravel()
        known = {} if on_host() else {"total_repeat_length": self.index.size}
        return xp.repeat(x, lengths, **known).reshape(self.index.shape)

    def _rows(self) -> ByEntry:
        """The number of each entry's row, counted through the whole batch."""
        return self.spread(xp.arange(math.prod(self._pairs), dtype=np.int32).reshape(self._pairs))

    def _reduce(self, op: np.ufunc, x: Any) -> Any:
        if self.starts.ndim == 1 and (self.starts[1:] > self.starts[:-1]).all():
            whole = np.broadcast_to(x, self.index.shape).ravel()
            return op.reduceat(whole, self.starts[:-1], dtype=x.dtype).reshape(self._pairs)
        lengths = np.diff(self.starts).ravel()
        found, filled = np.zeros(lengths.size, x.dtype), lengths > 0
        firsts = (np.cumsum(lengths) - lengths)[filled]
        found[filled] = op.reduceat(np.broadcast_to(x, self.index.shape).ravel(), firsts)
        return found.reshape(self._pairs)

    def total(self, x: ByEntry) -> Array:
        rows = self._with_batch(x.shape[:-3])
        if on_host():
            return rows._reduce(np.add, x)
        return scatter(x, rows._rows(), math.prod(rows._pairs)).reshape(rows._pairs)

    def any(self, x: ByEntry) -> Array:
        if on_host():
            return self._with_batch(x.shape[:-3])._reduce(np.logical_or, x)
        return self.total(x.astype(np.int32)) > 0

    def divided(self, x: ByEntry, by: Array) -> ByEntry:
        if not on_host() or by.ndim > 2:
            return super().divided(x, by)
        found: Any = aligned_empty(x.shape, x.dtype)

        def divide(rows: slice) -> None:
            starts = self.starts[rows.start : rows.stop + 1]
            part = 0, 0, slice(starts[0], starts[-1])
            np.divide(x[part], np.repeat(by.ravel()[rows], np.diff(starts)), out=found[part])

        in_blocks(divide, by.size, x.size)
        return found

    def gather(self, x: Array) -> ByEntry:
        rows = xp.arange(math.prod(x.shape[:-1]), dtype=np.int32).reshape(x.shape[:-1])
        targets = xp.clip(self.index, 0, x.shape[-1] - 1)
        return xp.asarray(x).reshape(-1, x.shape[-1])[self.spread(rows), targets]

    def scatter(self, x: ByEntry) -> Array:
        n_states, n_actions = self._pairs
        places = self._rows().astype(int) * n_states + self.index
        return scatter(x, places, n_states**2 * n_actions).reshape(n_states, n_actions, -1)

    def matrix(self, discount: Array, available: Array, terminal: Array) -> Matrix:
        entries, factor = self.discounted(discount, available, terminal)
        return segmented(self.starts, self.index.ravel(), entries.ravel(), factor)

    def layered(self, layer: Array) -> tuple[Self, Callable[[Array], Array]]:
        count, size = len(layer), self.index.size
        index = layer * self._pairs[0] + self.index[None]
        starts = self.starts[None, :-1] + size * jnp.arange(count, dtype=np.int32)[:, None]

        def stack(x: Array) -> Array:
            return jnp.broadcast_to(x, index.shape).reshape(1, 1, -1)

        starts = jnp.append(starts, np.int32(count * size))
        arrays = starts, stack(index), stack(self.probability)
        return type(self)(*arrays, self.n_actions, self.width), stack

    def mixed(self, weights: Array, discount: Array) -> tuple[Self, Array]:
        """The rows of a state's actions already lie end to end, and become one."""
        arrays = self.starts[:: self.n_actions], self.index, self.spread(weights) * self.probability
        by_step = self.spread(discount) if discount.ndim == 2 else discount
        return type(self)(*arrays, 1, self.width * self.n_actions), by_step

    def with_copies(self, diverted: ByEntry) -> Self:
        size, n_actions = self._pairs
        rows = xp.arange(size * n_actions, dtype=np.int32)

        def laid_out(kept: Array, moved: Array, of_copies: Array) -> Array:
            return xp.concatenate([xp.stack([kept, moved], -1).ravel(), of_copies])[None, None]

        chances = self.probability * (1 - diverted), self.probability * diverted
        starts = xp.concatenate([2 * self.starts, 2 * self.index.size + 1 + rows])
        index = laid_out(self.index, self.index + size, size + rows // n_actions)
        probability = laid_out(*chances, xp.ones_like(rows, self.probability.dtype))
        return type(self)(starts, index, probability, n_actions, 2 * self.width)

    def staying(self, stays: Array) -> Self:
        """An empty row stays empty, so `with_an_entry_in_each_row` must come first."""
        rows = self._with_batch(stays.shape[:-2])
        own = rows.spread(xp.broadcast_to(xp.arange(stays.shape[-2])[:, None], rows._pairs))
        entry = xp.broadcast_to(xp.arange(rows.index.shape[-1]), rows.index.shape)
        is_first = entry == rows.spread(rows.starts[..., :-1].reshape(rows._pairs))
        index = xp.where(rows.spread(stays), own.astype(np.int32), rows.index)
        probability = xp.where(rows.spread(stays), is_first, rows.probability)
        return dataclasses.replace(rows, index=index, probability=probability)

    def with_an_entry_in_each_row(self) -> Self:
        """Of one instance whose rows are concrete. An empty row gets a return of probability 0."""
        return self._with_returns(np.diff(self.starts) == 0)

    def with_returns(self) -> Self:
        """Of one instance whose rows are concrete."""
        return self._with_returns(np.ones(self.starts.shape[-1] - 1, bool))

    def _with_returns(self, marked: np.ndarray) -> Self:
        starts, rows = np.asarray(self.starts), np.flatnonzero(marked)
        index = np.insert(np.ravel(self.index), starts[rows + 1], rows // self.n_actions)
        values = np.insert(np.ravel(self.probability), starts[rows + 1], 0)
        return self.from_rows(starts + np.r_[0, marked.cumsum()], index, values, self.n_actions)

    def arrays(self) -> dict[str, Array]:
        return {"transition": self.probability, "index": self.index, "starts": self.starts}

    def _span(self, state: Array, action: Array) -> tuple[Array, Array]:
        row, starts = state * self.n_actions + action, jnp.asarray(self.starts)
        return starts[row], starts[row + 1]

    def sampler(self, discount: Array, draws: float = 0) -> Sampler:
        def extend(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
            return after[0], after[1] + jnp.where(before[0] == after[0], before[1], 0)

        weights = lax.stop_gradient(self.probability.ravel())
        running = lax.associative_scan(extend, (self._rows().ravel(), weights))[1]

        def draw(level: Array, state: Array, action: Array) -> tuple[Array, Array]:
            first, end = self._span(state, action)
            wanted = level * running[end - 1]

            def halve(_: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
                middle = span[0] + (span[1] - span[0]) // 2
                enough = running[middle] > wanted
                return jnp.where(enough, span[0], middle + 1), jnp.where(enough, middle, span[1])

            entry = lax.fori_loop(0, self.width.bit_length(), halve, (first, end - 1))[1]
            by_entry = discount.ndim == 3
            return self.index[0, 0, entry], discount[(0, 0, entry) if by_entry else (state, action)]

        return draw

    def at_steps(self, discount: ByEntry, state: Array, action: Array, following: Array) -> Array:
        first, end = self._span(state, action)

        def add(slot: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            entry = 0, 0, first + slot
            found = (first + slot < end) & (self.index[entry] == following)
            weight = jnp.where(found, self.probability[entry], 0)
            return sums[0] + weight, sums[1] + weight * discount[entry]

        zeros = jnp.zeros(jnp.broadcast_shapes(first.shape, following.shape), discount.dtype)
        total, weighted = lax.fori_loop(0, self.width, add, (zeros, zeros))
        return jnp.where(total > 0, weighted / jnp.where(total > 0, total, 1), jnp.nan)

    def locate(self, places: tuple[Any, ...]) -> tuple[Any, ...]:
        *batch, _, _, entry = places
        row = np.searchsorted(np.asarray(self.starts)[*batch, :], entry, "right") - 1
        return *batch, *np.divmod(row, self.n_actions), np.asarray(self.index)[places]

    def carries_by_slot(self, other: Any) -> bool:
        if not isinstance(other, Ragged) or other.index.shape != self.index.shape:
            return False
        pairs = (self.starts, other.starts), (self.index, other.index)
        # Under `jit`, only the model's own arrays can have been handed on.
        traced = any(isinstance(x, jax.core.Tracer) for pair in pairs for x in pair)
        return all(x is y if traced else np.array_equal(x, y) for x, y in pairs)
