"""Matrices that are never formed for a whole batch, so that what it shares is not copied."""

import dataclasses
from typing import Any, Self

import jax
from jaxtyping import Array, Float, Int

from jaxgamma.linalg.lanes import choose, one_hot, total
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import mark_varying
from jaxgamma.runtime.method import PLAIN, Method
from jaxgamma.runtime.storage import Storage, Stored


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Followed(Stored):
    """The square matrix M that a policy makes of K. A product with it is a product with K."""

    rows: Any
    """K, with rows `[S,A]`."""
    choice: Int[Array, "S *B"] | Float[Array, "S A *B"]
    """An action for each state, with −1 for none, or a weight for each action."""
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def storage(self) -> Storage:
        return self.rows.storage

    @property
    def method(self) -> Method:
        return self.rows.method

    @property
    def _is_mixture(self) -> bool:
        return xp.issubdtype(self.choice.dtype, xp.floating)

    def apply(self, x: Array) -> Array:
        if self.transposed:
            x = mark_varying(x, (x, self))
            return jax.vjp(self.transpose().apply, x)[1](x)[0]
        if self._is_mixture:
            return total((self.choice * self.rows.apply(x)).swapaxes(0, 1))
        return choose(self.rows.apply(x), self.choice)

    def transpose(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def scale(self, rows: Float[Array, " S"], columns: Array | None = None) -> Self:
        return dataclasses.replace(self, rows=self.rows.scale(rows[:, None], columns))

    def formed(self) -> Any:
        """As a `Matrix`."""
        matrix = self.rows.mix(self.choice) if self._is_mixture else self.rows.take(self.choice)
        return matrix.transpose() if self.transposed else matrix

    def for_solving(self, method: Method = PLAIN) -> Any:
        if method.shared:
            return dataclasses.replace(self, rows=self.rows.for_solving(method))
        return self.formed().for_solving(method)

    def weights(self) -> Float[Array, "S A B"]:
        """For `Shared` rows, what multiplies each row of their entries."""
        factor = self.rows.factor
        return factor * (self.choice if self._is_mixture else one_hot(self.choice, factor.shape[1]))

    def of_lane(self, weights: Float[Array, "S A"]) -> Float[Array, "S S"]:
        """For `Shared` rows, M in full, from one lane of `weights()`."""
        entries = self.rows.entries
        if self._is_mixture:
            matrix = total((weights[:, :, None] * entries).swapaxes(0, 1))
        else:
            matrix = weights.max(1)[:, None] * choose(entries, weights.argmax(1))
        return matrix.T if self.transposed else matrix

    def in_full(self) -> Float[Array, "S S B"]:
        """For `Shared` rows."""
        weighted = self.weights()[:, :, None] * self.rows.entries[..., None]
        matrix = total(weighted.swapaxes(0, 1))
        return matrix.swapaxes(0, 1) if self.transposed else matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared(Stored):
    """K in lanes that all have the same T. A product with all the lanes is one matrix product."""

    entries: Float[Array, "S A S"]
    factor: Float[Array, "S A B"]
    method: Method

    def apply(self, x: Float[Array, "S B"]) -> Float[Array, "S A B"]:
        product = self.method.dot(self.entries.reshape(-1, len(x)), x)
        return self.factor * product.reshape(self.factor.shape)

    def take(self, index: Int[Array, "S B"]) -> Followed:
        return Followed(self, index)

    def mix(self, weights: Float[Array, "S A B"]) -> Followed:
        return Followed(self, weights)
