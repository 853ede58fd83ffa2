"""The square matrix M that a policy makes of K, and its sums.

A row's *leak* is what its sum lacks of 1. If the leak is 1e-12, the entries hold only four of its
digits, and a solver that subtracts them from 1 gets no more right. So the leak is kept beside the
matrix. Over a long horizon, a final sum is found again from the leaks, with no subtraction.
"""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.direct import directly
from jaxgamma.linalg.lanes import action_sum, choose
from jaxgamma.linalg.matrix import Series, Square, floored
from jaxgamma.linalg.sweeps import by_sweeps, final_sum
from jaxgamma.runtime.backend import xp
from jaxgamma.runtime.control import mark_varying
from jaxgamma.runtime.plan import PLAIN, Plan, Solver, Storage


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Followed(Square):
    """Until it is formed, a product with M is a product with K, so a shared T is not copied."""

    rows: Any
    """K, with rows `[S,A]`; or M itself, if there is no `choice`."""
    choice: Int[Array, "S *B"] | Float[Array, "S A *B"] | None = None
    """An action for each state, with −1 for none, or a weight for each action."""
    leak: Float[Array, "S *B"] | None = None
    """Of each row of M. If it is negative anywhere, it is not used."""
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def storage(self) -> Storage:
        return self.rows.storage

    @property
    def plan(self) -> Plan:  # type: ignore[override]
        return self.rows.plan

    def is_shared(self) -> bool:
        return self.choice is not None and self.rows.is_shared()

    def apply(self, x: Array) -> Array:
        if self.choice is None:
            return (self.rows.transpose() if self.transposed else self.rows).apply(x)
        if self.transposed:
            x = mark_varying(x, (x, self))
            return jax.vjp(self.transpose().apply, x)[1](x)[0]
        if xp.issubdtype(self.choice.dtype, xp.floating):
            return action_sum(self.choice * self.rows.apply(x))
        return choose(self.rows.apply(x), self.choice)

    def roundings(self) -> Array:
        return self.rows.roundings()

    def transpose(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def without(self, states: Bool[Array, " S"]) -> Self:
        """With nothing beyond those states."""
        leak = None if self.leak is None else xp.where(states, 1, self.leak)
        if self.choice is None:
            return dataclasses.replace(self, rows=self.rows.scale(~states), leak=leak)
        is_mixture = self.choice.ndim == 2
        where, nothing = (states[:, None], 0) if is_mixture else (states, -1)
        choice = xp.where(where, nothing, self.choice)
        return dataclasses.replace(self, choice=choice, leak=leak)

    def formed(self) -> Self:
        """With M as a matrix of its own."""
        if self.choice is None:
            return self
        is_mixture = xp.issubdtype(self.choice.dtype, xp.floating)
        rows = self.rows.mix(self.choice) if is_mixture else self.rows.take(self.choice)
        return dataclasses.replace(self, rows=rows, choice=None)

    def for_solving(self, plan: Plan = PLAIN) -> Self:
        own = self if plan.solver is Solver.SHARED else self.formed()
        return dataclasses.replace(own, rows=own.rows.for_solving(plan))

    def series(
        self, b: Array, magnitude: Any = None, guess: Series | None = None, wanted: Any = np.True_
    ) -> Series:
        """Of a dense matrix."""
        if self.plan.sweeps and guess is not None:
            return by_sweeps(self, b, floored(b, magnitude), guess, wanted, None)
        return directly(self, b, magnitude, wanted, None)

    def summed(self, b: Float[Array, "S *B"], stuck: Bool[Array, "S *B"]) -> Series:
        """The final sum. It fails exactly where it diverges, or reaches a state that is `stuck`."""
        if self.storage != Storage.DENSE:
            found = self.rows.final_sum(b, self.leak, self.transposed)
            return found._replace(failed=found.failed | self.rows.reaching(stuck, b.dtype))
        if self.plan.sweeps:
            return final_sum(self, b, stuck)
        return directly(self, b, None, np.True_, stuck)
