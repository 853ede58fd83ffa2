"""Transitions as the same number of next states for every state and action."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgamma.errors import InputError
from jaxgamma.linalg.lanes import choose
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.linalg.sparse import Sparse, Wide, compress, is_small
from jaxgamma.model.arrays import view_as_array
from jaxgamma.model.transitions.form import Listed, in_range
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.placement import broadcast, cast
from jaxgamma.runtime.plan import Storage, Stored


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Successors(Stored):
    """Sparse transitions: J next states for each state and action, and their probabilities.

    A state may be listed more than once. Pad a short row with probability 0 and any index.

    Both arrays are `[...,S,A,J]`. `MDP` checks them, and raises a `ValueError` at a bad entry.

    >>> ring = jg.Successors((np.arange(1, 1001) % 1000).reshape(-1, 1, 1), np.ones((1000, 1, 1)))
    >>> print(jg.evaluate(jg.MDP(ring, reward=1, discount=0.9))[:3].round(3))
    [10. 10. 10.]
    """

    index: Any
    """Integers `[...,S,A,J]`."""
    probability: Any
    """`[...,S,A,J]`."""

    @property
    def storage(self) -> Storage:
        n_states, n_actions, _ = np.shape(self.index)[-3:]
        return Storage.DENSE if is_small(n_states, n_states * n_actions) else Storage.SPARSE

    def for_a_gpu(self) -> "Successors":
        if self.storage == Storage.DENSE:
            return self
        index, ones = np.asarray(self.index), np.ones(self.index.shape[:2])
        starts = np.arange(0, index.size + 1, index.shape[-1])
        is_wide = compress(np.asarray(self.probability), index, starts, ones).is_wide()
        return _WideSuccessors(self.index, self.probability) if is_wide else self

    def _form(self) -> "Padded":
        return Padded(self.index, self.probability)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _WideSuccessors(Successors):
    """Their matrix is `Wide`, so a GPU solves it itself."""

    @property
    def storage(self) -> Storage:
        return Storage.FUNCTION

    def _form(self) -> "Padded":
        return Padded(self.index, self.probability, Wide)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded(Listed):
    index: Any
    probability: Any
    kind: type[Sparse] = dataclasses.field(default=Sparse, metadata={"static": True})

    @property
    def transition(self) -> Successors:
        return Successors(self.index, self.probability)

    @property
    def targets(self) -> Array:
        return self.index

    def checked_shape(self) -> tuple[int, ...]:
        index = view_as_array("index", self.index)
        shape = view_as_array("probability", self.probability).shape
        if index.shape != shape or len(shape) < 3 or 0 in shape[-3:]:
            raise InputError(
                f"index has shape {index.shape} and probability {shape}, "
                f"but both must be [..., S, A, J]."
            )
        if not jnp.issubdtype(index.dtype, jnp.integer):
            raise InputError(f"index must hold integers, not {index.dtype}.")
        return shape

    def broadcast_to(self, batch: tuple[int, ...], dtype: Any) -> Self:
        index = view_as_array("index", self.index)
        if isinstance(index, np.ndarray) and index.dtype != np.int32:  # It must not wrap around.
            index = np.clip(index.astype(np.int64, copy=False), -(2**31), 2**31 - 1)
            index = index.astype(np.int32)
        probability = cast(view_as_array("probability", self.probability), dtype)
        return type(self)(*(broadcast(x, batch + x.shape[-3:]) for x in (index, probability)))

    def holding(self, probability: Array) -> Self:
        return type(self)(in_range(self.index, self.index.shape[-3]), probability)

    def gather(self, x: Array) -> Array:
        return xp.take_along_axis(x, xp.clip(self.index, 0, x.shape[-1] - 1), -1)

    def scatter(self, x: Array) -> Array:
        return Sparse(self.index, x, xp.ones_like(x[..., 0])).in_full()

    def matrix(self, discount: Array, available: Array, terminal: Array) -> Matrix:
        return self.kind(self.index, *self.discounted(discount, available, terminal)).for_host()

    def layered(self, layer: Array) -> tuple[Successors, Callable[[Array], Array]]:
        index = layer * len(self.index) + self.index[None]

        def stack(x: Array) -> Array:
            return jnp.broadcast_to(x, index.shape).reshape(-1, *index.shape[2:])

        return Successors(stack(index), stack(self.probability)), stack

    def mixed(self, weights: Array, discount: Array) -> tuple[Successors, Array]:
        def in_one_row(x: Array) -> Array:
            return xp.broadcast_to(x, self.index.shape).reshape(len(weights), 1, -1)

        rows = Successors(in_one_row(self.index), in_one_row(weights[..., None] * self.probability))
        by_step = in_one_row(discount.reshape(*weights.shape, -1))
        return rows, by_step[..., 0] if by_step.shape[-1] == 1 else by_step

    def taken(self, action: Array, discount: Array) -> tuple[Successors, Array]:
        arrays = self.index, self.probability, discount
        index, probability, discount = (choose(x, action)[:, None] for x in arrays)
        return Successors(index, probability), discount

    def with_copies(self, diverted: Array) -> Successors:
        size, probability = len(self.index), self.probability
        index = xp.concatenate([self.index, self.index + size], 2)
        chance = xp.concatenate([probability * (1 - diverted), probability * diverted], 2)
        own = xp.arange(size, 2 * size, dtype=index.dtype)[:, None, None]
        first = (xp.arange(index.shape[2]) == 0).astype(chance.dtype)
        pairs = (index, own), (chance, first)
        return Successors(*(xp.concatenate([x, xp.broadcast_to(y, x.shape)]) for x, y in pairs))

    def staying(self, stays: Array) -> Self:
        *_, n_states, _, width = self.index.shape
        own, stays = np.arange(n_states, dtype=np.int32)[:, None, None], stays[..., None]
        own, first = (broadcast(x, self.index.shape) for x in (own, np.arange(width) == 0))
        index = xp.where(stays, own, self.index)
        return type(self)(index, xp.where(stays, first, self.probability))

    def with_returns(self) -> Self:
        shape = (*self.index.shape[:-1], 1)
        own = xp.broadcast_to(xp.arange(shape[-3], dtype=self.index.dtype)[:, None, None], shape)
        zeros = xp.zeros(shape, self.probability.dtype)
        pairs = (self.index, own), (self.probability, zeros)
        joined: list[Any] = [xp.concatenate(pair, -1) for pair in pairs]
        return type(self)(*joined)

    def arrays(self) -> dict[str, Array]:
        return {"transition": self.probability, "index": self.index}
