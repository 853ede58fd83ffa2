"""The questions that every form of `transition` answers, so that no one need ask which it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.linalg.lanes import choose
from jaxgamma.linalg.matrix import Matrix
from jaxgamma.runtime.backend import certainly, on_host, stop_gradient, xp
from jaxgamma.runtime.machine import aligned_empty, in_blocks
from jaxgamma.runtime.placement import cast

_SHORT = 32  # NumPy's `sum` is slow on rows up to this long, and `einsum` as accurate.

ByEntry = Array
"""One number for each listed next state: shaped like `Listed.probability`, or broadcast to it."""


Sampler = Callable[[Array, Array, Array], tuple[Array, Array]]
"""From a uniform number, a state and an action, to the next state and the step's discount."""


def in_range(index: Any, n_states: int) -> Any:
    """A copy in int32, with 0 for what is no state."""
    if certainly(lambda: index.size and 0 <= index.min() <= index.max() < n_states):
        copy, flat = aligned_empty(index.shape, np.int32), index.ravel()
        in_blocks(lambda part: np.copyto(copy.ravel()[part], flat[part]), copy.size, copy.size)
        return copy
    return cast(xp.where((index >= 0) & (index < n_states), index, 0), np.int32)


def index_at(level: Array, probability: Array) -> Array:
    """The inverse of the distribution function."""
    cumulative = xp.cumsum(probability)
    return xp.argmax((cumulative >= level * cumulative[-1]) & (probability > 0))


def cumulative(probability: Array) -> Array:
    """Sums along the last axis. Rounding never lets one rise at a probability of 0."""
    sums = xp.where(probability > 0, xp.cumsum(probability, -1), 0)
    return lax.cummax(sums, sums.ndim - 1)


class StandIn(NamedTuple):
    """What the constructor checks."""

    rows: "Listed"
    discount: Any
    ends: Any
    stored: Callable[[Any, Array, Any, Any], tuple[Any, ...]] = lambda *checked: checked[:3]
    """The transition, discount and ends to store, from those that were checked, and from the mask
    of the rows that were made to stay, or None."""


class Form(ABC):
    """One `transition`, with or without batch axes."""

    @property
    @abstractmethod
    def rows(self) -> "Listed | None":
        """Itself, if it lists its next states."""

    @abstractmethod
    def checked_shape(self) -> tuple[int, ...]:
        """`[...,S,A,J]`, where J is the length of a last axis that goes by next state."""

    def accepted(self, name: str, x: Any) -> Any:
        """A user's reward or discount, with any axis of next states as this form has it."""
        return x

    def carries_by_slot(self, other: "Form") -> bool:
        """Whether an array by this form's entries is also one by the other's."""
        return type(other) is type(self)

    @abstractmethod
    def stand_in(self, reward: Any, discount: Any, ends: Any) -> StandIn: ...

    @abstractmethod
    def matrix(
        self, discount: Array, available: Bool[Array, "S A"], terminal: Bool[Array, " S"]
    ) -> Matrix:
        """K = Γ·T of one instance, with nothing beyond a terminal state."""

    @abstractmethod
    def at_steps(self, discount: ByEntry, state: Array, action: Array, following: Array) -> Array:
        """A discount by next state, at those steps of one instance."""

    @abstractmethod
    def mixed(self, weights: Float[Array, "S A"], discount: Array) -> tuple[Any, Array]:
        """The transition and discount of one instance's chain under those action probabilities."""

    def taken(self, action: Int[Array, " S"], discount: Array) -> tuple[Any, Array]:
        """As `mixed`, for one action in each state."""
        weights = (action[:, None] == xp.arange(self.checked_shape()[1])).astype(discount.dtype)
        transition, by_step = self.mixed(weights, discount)
        return transition, choose(discount, action)[:, None] if discount.ndim == 2 else by_step


class Listing(NamedTuple):
    """The steps of one instance that can happen, in order of state and action."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    places: tuple[np.ndarray, ...]
    """Their index in an array by entry."""

    def pick(self, x: Any) -> np.ndarray:
        """The values at these steps of `[S,A]`, or of an array by entry."""
        x = np.asarray(x)
        return x[self.state, self.action] if x.ndim == 2 else x[self.places]


class Row(NamedTuple):
    """What follows one state and action."""

    targets: Int[Array, "... J"]
    probability: Float[Array, "... J"]
    discount: Float[Array, "... J"]


class Listed(Form):
    """It lists next states. Methods allow batch axes unless they speak of one instance."""

    probability: Any
    complete = False
    """Whether every row lists every state, in order."""
    slot_name = "successor"
    """What a message calls the last number that `locate` gives."""

    @property
    def rows(self) -> Self:
        return self

    @property
    @abstractmethod
    def transition(self) -> Any:
        """As a model stores it."""

    @property
    @abstractmethod
    def targets(self) -> ByEntry:
        """The next states."""

    @abstractmethod
    def broadcast_to(self, batch: tuple[int, ...], dtype: Any) -> Self:
        """As arrays with those batch axes."""

    @abstractmethod
    def holding(self, probability: ByEntry) -> Self:
        """The same steps with other probabilities, and with every next state in range."""

    @abstractmethod
    def gather(self, x: Float[Array, "... #S #A S"]) -> ByEntry:
        """From numbers for all next states, those of the listed ones."""

    @abstractmethod
    def scatter(self, x: ByEntry) -> Float[Array, "S A S"]:
        """For one instance, the sum at each next state."""

    @abstractmethod
    def layered(self, layer: Int[Array, "M ..."]) -> tuple[Any, Callable[[Array], Array]]:
        """M copies of one instance, in which each entry leads to the copy `layer[m]`.

        With the transition comes a function from `[M]` arrays by entry to one array by its entries.
        """

    @abstractmethod
    def with_copies(self, diverted: ByEntry) -> Any:
        """The transition of one instance in which state s has an absorbing copy, S + s.

        That share of each step leads to the copy of its next state.
        """

    @abstractmethod
    def staying(self, stays: Bool[Array, "... S A"]) -> Self:
        """With a sure return to the state in place of the marked rows."""

    @abstractmethod
    def with_returns(self) -> Self:
        """With an entry, perhaps of 0, by which each state and action returns to its state."""

    @abstractmethod
    def arrays(self) -> dict[str, Array]:
        """By their names in an archive."""

    def stand_in(self, reward: Any, discount: Any, ends: Any) -> StandIn:
        return StandIn(self, discount, ends)

    def spread(self, x: Array) -> ByEntry:
        """Each pair's number, from `[...,S,A]`, for its entries."""
        return x[..., None]

    def returns(self) -> ByEntry:
        """Which entries lead back to their own state."""
        pairs = self.checked_shape()[:-1]
        return self.targets == self.spread(xp.broadcast_to(xp.arange(pairs[-2])[:, None], pairs))

    def by_entry(self, x: Array) -> ByEntry:
        """From `[...,S,A,1]`, or from an array by entry."""
        return self.spread(x[..., 0]) if x.shape[-1] == 1 else x

    def discounted(
        self, discount: Array, available: Array, terminal: Array
    ) -> tuple[ByEntry, Float[Array, "S A"]]:
        """The K of one instance, as entries and a factor for each row. Masks act on the factor."""
        goes_on = available & ~terminal[:, None]
        if discount.ndim == 2:
            return self.probability, xp.where(goes_on, discount, 0)
        return discount * self.probability, goes_on.astype(discount.dtype)

    def total(self, x: ByEntry) -> Float[Array, "... S A"]:
        return np.einsum("...j->...", x) if on_host() and x.shape[-1] <= _SHORT else x.sum(-1)

    def divided(self, x: ByEntry, by: Float[Array, "... S A"]) -> ByEntry:
        """On the host, in memory that JAX can take as it is."""
        if not on_host():
            return x / self.spread(by)
        found, by = aligned_empty(x.shape, x.dtype), self.spread(by)
        in_blocks(lambda part: np.divide(x[part], by[part], out=found[part]), len(x), x.size)
        return found  # type: ignore[return-value]

    def any(self, x: ByEntry) -> Bool[Array, "... S A"]:
        return x.any(-1)

    def _row(self, discount: Array, state: Array, action: Array) -> Row:
        """Of one instance."""
        probability, by_entry = self.probability[state, action], discount.ndim == 3
        discount = discount[state, action] if by_entry else discount[state, action][..., None]
        targets = xp.broadcast_to(self.targets, self.probability.shape)[state, action]
        return Row(targets, probability, xp.broadcast_to(discount, probability.shape))

    def sampler(self, discount: Array, draws: float = 0) -> Sampler:
        """Of one instance. If there will be more `draws` than rows, all rows are summed first."""

        def from_its_row(level: Array, state: Array, action: Array) -> tuple[Array, Array]:
            row = self._row(discount, state, action)
            slot = index_at(level, row.probability)
            return row.targets[slot], row.discount[slot]

        n_states, n_actions, width = self.probability.shape
        if draws <= n_states * n_actions:
            return from_its_row
        table = cumulative(stop_gradient(self.probability))
        targets = xp.broadcast_to(self.targets, table.shape)

        def from_the_table(level: Array, state: Array, action: Array) -> tuple[Array, Array]:
            wanted = xp.maximum(level * table[state, action, -1], xp.finfo(table.dtype).tiny)
            slot = xp.zeros_like(state)
            for stride in 2 ** np.arange((width - 1).bit_length())[::-1]:  # A binary search.
                last = xp.minimum(slot + int(stride) - 1, width - 1)
                slot = xp.where(table[state, action, last] < wanted, last + 1, slot)
            place = state, action, xp.minimum(slot, width - 1)
            return place[2] if self.complete else targets[place], discount[place[: discount.ndim]]

        return from_the_table

    def at_steps(self, discount: ByEntry, state: Array, action: Array, following: Array) -> Array:
        row = self._row(discount, state, action)
        weights = xp.where(row.targets == following[..., None], row.probability, 0)
        total = weights.sum(-1)
        mean = (weights * row.discount).sum(-1) / xp.where(total > 0, total, 1)
        return xp.where(total > 0, mean, xp.nan)  # A step that cannot happen has no discount.

    def locate(self, places: tuple[Any, ...]) -> tuple[Any, ...]:
        """From an index into an array by entry, the batch index, state, action and slot."""
        return places

    def listing(self, available: Any = None) -> Listing:
        """In NumPy. If `available` is given, it lists only the steps of those actions."""
        places = np.nonzero(np.asarray(self.probability))
        targets = np.broadcast_to(np.asarray(self.targets), self.probability.shape)
        state, action, *_ = self.locate(places)
        if available is not None and not (kept := np.asarray(available)[state, action]).all():
            state, action, places = state[kept], action[kept], tuple(x[kept] for x in places)
        return Listing(state, action, targets[places], places)
