"""Transitions as one array `[...,S,A,S]`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgamma.errors import InputError
from jaxgamma.linalg.dense import Dense
from jaxgamma.linalg.sparse import PerhapsSparse
from jaxgamma.model.arrays import view_as_array
from jaxgamma.model.transitions.form import Listed, Row
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.machine import require_memory
from jaxgamma.runtime.placement import broadcast, cast


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Full(Listed):
    probability: Any
    complete, slot_name = True, "next_state"

    @property
    def transition(self) -> Array:
        return self.probability

    @property
    def targets(self) -> Any:
        *rows, n_states = self.probability.shape
        return np.arange(n_states, dtype=np.int32).reshape(*[1] * len(rows), n_states)

    def checked_shape(self) -> tuple[int, ...]:
        shape = view_as_array("transition", self.probability).shape
        if len(shape) < 3 or shape[-1] != shape[-3] or 0 in shape[-3:]:
            raise InputError(
                f"transition has shape {shape}, but it must be [..., S, A, S]: state, action, "
                "next state, none of them empty. For [A, S, S], swap the first two axes; "
                "for [S, S], use markov_chain."
            )
        return shape

    def broadcast_to(self, batch: tuple[int, ...], dtype: Any) -> Self:
        probability = cast(view_as_array("transition", self.probability), dtype)
        return type(self)(broadcast(probability, batch + probability.shape[-3:]))

    def holding(self, probability: Array) -> Self:
        return type(self)(probability)

    def gather(self, x: Array) -> Array:
        return x

    def scatter(self, x: Array) -> Array:
        return x

    def matrix(self, discount: Array, available: Array, terminal: Array) -> Dense:
        return PerhapsSparse(*self.discounted(discount, available, terminal))

    def _row(self, discount: Array, state: Array, action: Array) -> Row:
        probability = self.probability[state, action]
        discount = xp.broadcast_to(discount[state, action], probability.shape)
        return Row(xp.arange(len(probability)), probability, discount)

    def at_steps(self, discount: Array, state: Array, action: Array, following: Array) -> Array:
        return discount[state, action, following]

    def layered(self, layer: Array) -> tuple[Array, Callable[[Array], Array]]:
        count, (n_states, n_actions, _) = len(layer), self.probability.shape
        size = count * n_states
        require_memory(f"A dense model of {size:,} states", 32 * size**2 * n_actions)
        reaches = layer[:, :, :, None] == jnp.arange(count).reshape(1, 1, 1, -1, 1)
        transition = (self.probability[None, :, :, None] * reaches).reshape(size, n_actions, size)
        return transition, lambda x: jnp.tile(x.reshape(size, n_actions, -1), count)

    def mixed(self, weights: Array, discount: Array) -> tuple[Array, Array]:
        steps = weights[..., None] * self.probability
        transition = steps.sum(1, keepdims=True)
        by_step = discount.reshape(*weights.shape, -1)
        # A step that cannot happen keeps the mean discount, on which its derivative depends.
        mean = (weights[..., None] * by_step).sum(1, keepdims=True)
        exact = (steps * by_step).sum(1, keepdims=True) / xp.where(transition > 0, transition, 1)
        return transition, xp.where(transition > 0, exact, mean)

    def with_copies(self, diverted: Array) -> Array:
        (size, n_actions, _), dtype = self.probability.shape, self.probability.dtype
        rows = xp.concatenate([self.probability * (1 - diverted), self.probability * diverted], 2)
        copies = xp.repeat(xp.eye(size, 2 * size, size, dtype)[:, None], n_actions, 1)
        return xp.concatenate([rows, copies])

    def staying(self, stays: Array) -> Self:
        return type(self)(xp.where(stays[..., None], self.returns(), self.probability))

    def with_returns(self) -> Self:
        return self

    def arrays(self) -> dict[str, Array]:
        return {"transition": self.probability}
