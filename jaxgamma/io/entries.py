"""From a list of transitions to a model's arrays: dense, padded or ragged."""

from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.transitions import Successors
from jaxgamma.model.transitions.ragged import Ragged
from jaxgamma.runtime.machine import free_memory, require_memory

_LITTLE, _MOST_PADDING = 2**20, 4  # Rows are padded up to that many entries, or that many times.
_BYTES_A_PAIR = 80  # To build and solve a model, whether or not the action is available.
_MOST_IDLE_PAIRS = 2**27


def require_shared_actions(n_states: int, n_actions: int, n_used: int) -> None:
    """Refuse a model whose arrays `[S,A]` would be huge, and nearly empty."""
    pairs = n_states * n_actions
    too_many = pairs > _MOST_IDLE_PAIRS or _BYTES_A_PAIR * pairs > free_memory()
    if too_many and pairs > 4 * n_used:
        raise InputError(
            f"{n_states:,} states and {n_actions:,} different actions make {pairs:,} pairs, of "
            f"which only {n_used:,} are used. If each state has actions of its own, renumber them "
            "1, 2, 3, … within each state. In pandas: "
            'table["action"] = table.groupby("state")["action"].rank(method="dense").astype(int)'
        )


def sparse_rows(
    lengths: np.ndarray, index: np.ndarray, values: np.ndarray, absent: float = 0
) -> Successors | Ragged:
    """Rows of these lengths `[S,A]`, laid end to end: padded, unless that would waste much."""
    shape = (*lengths.shape, max(int(lengths.max()), 1))
    if lengths.size * shape[2] > max(_LITTLE, _MOST_PADDING * len(index)):
        return Ragged.from_rows(np.r_[0, lengths.cumsum()], index, values, shape[1], absent)
    if lengths.min() == shape[2]:
        return Successors(index.reshape(shape), values.reshape(shape))
    filled = np.arange(shape[2]) < lengths[..., None]
    padded = Successors(np.zeros(shape, np.int32), np.full(shape, absent, values.dtype))
    padded.index[filled], padded.probability[filled] = index, values
    return padded


class Layout:
    """Where each transition goes in `[S,A,S]` or, if sparse, in `sparse_rows`. Repeats add up.

    `steps` holds the states, the actions and the next states, and `pairs` is the shape `[S,A]`.
    """

    def __init__(self, steps: Any, probability: Any, pairs: tuple[int, int], sparse: bool) -> None:
        self._shape, self._sparse, self._probability = (*pairs, pairs[0]), sparse, probability
        if not sparse:
            require_memory(f"Transitions of shape {self._shape}", 32 * pairs[0] ** 2 * pairs[1])
        places = np.ravel_multi_index(steps, self._shape)
        self._places, self._merged = np.unique(places, return_inverse=True)

    def _place(self, values: np.ndarray, absent: float = 0) -> Any:
        if self._sparse:
            pair, targets = np.divmod(self._places, self._shape[0])
            lengths = np.bincount(pair, minlength=self._shape[0] * self._shape[1])
            return sparse_rows(lengths.reshape(self._shape[:2]), targets, values, absent)
        array = np.full(self._shape, absent, values.dtype)
        array.flat[self._places] = values
        return array

    def _add(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._merged, values, len(self._places))

    def transition(self) -> Any:
        dtype = np.float32 if self._probability.dtype == np.float32 else np.float64
        return self._place(self._add(self._probability).astype(dtype))

    def average(self, values: np.ndarray, absent: float = 0) -> np.ndarray:
        """A number for each transition, averaged over repeats, in this layout."""
        total = self._add(self._probability)
        weighted = self._add(self._probability * np.where(self._probability > 0, values, 0))
        mean = np.divide(weighted, total, out=np.full_like(total, absent), where=total > 0)
        placed = self._place(mean, absent)
        return placed.probability if self._sparse else placed
