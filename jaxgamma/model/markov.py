"""Markov chains, as models with one action."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import is_scipy_sparse, view_as_array
from jaxgamma.model.labelled import without_labels
from jaxgamma.model.labels import count_axes, has_labels
from jaxgamma.model.mdp import MDP
from jaxgamma.model.transitions import form_of
from jaxgamma.model.transitions.full import Full
from jaxgamma.model.validation import EMPTY_ROW, SUM_TOLERANCE
from jaxgamma.runtime.placement import known_value


def markov_chain(
    transition: Any,
    reward: Any = 0.0,
    discount: Any = 1.0,
    *,
    states: Iterable[Any] | None = None,
    terminal: Any = None,
) -> MDP:
    """A Markov chain, as a model with one action.

    The arguments are checked as for `MDP`, and data frames are matched by their labels. A data
    frame of transitions has a row for each state and a column for each next state.

    Args:
        transition: `[...,S,S]`, or a SciPy sparse matrix.
        reward: A number, or the batch axes followed by `[S]` or `[S,S]`.
        discount: A number, or the batch axes followed by `[]`, `[S]` or `[S,S]`. `[S]` goes by
            the current state, and `[1,S]` by the next state.
        states: Names for the states.
        terminal: As for `MDP`.

    >>> chain = jg.markov_chain([[0.5, 0.5], [0.5, 0.5]], reward=[1, 3], discount=0.95)
    >>> print(jg.evaluate(chain).round(2))
    [39. 41.]
    """
    if has_labels(transition):
        n_axes = count_axes(transition)
    else:
        is_sparse = is_scipy_sparse(transition)
        shape = transition.shape if is_sparse else view_as_array("transition", transition).shape
        if (n_axes := len(shape)) < 2 or shape[-1] != shape[-2]:
            raise InputError(f"transition has shape {shape}, but a chain needs [..., S, S].")

    def with_action(name: str, x: Any) -> Any:
        if is_scipy_sparse(x) or has_labels(x) or (array := view_as_array(name, x)).ndim != n_axes:
            return x
        expanded = array[..., None, :]
        # A list must stay a list, which takes its dtype from the other arguments.
        is_list = isinstance(x, list | tuple) and type(array) is np.ndarray
        return expanded.tolist() if is_list else expanded

    given = {"transition": transition, "reward": reward, "discount": discount}
    arguments = {name: with_action(name, x) for name, x in given.items()} | {"available": None}
    arrays, named = without_labels(arguments, states, None, terminal, dict.fromkeys(given, "ST"))
    try:
        return MDP(*arrays, **named)
    except InputError as error:
        if EMPTY_ROW in str(error):  # A chain has no other way out.
            raise InputError(f"{str(error).partition(EMPTY_ROW)[0]}{EMPTY_ROW}.") from None
        if advice := " sums to " in str(error) and _advice_on_sums(arrays[0]):
            raise InputError(f"{str(error).split('. If')[0]}. {advice}") from None
        raise


MOST_SLACK = 0.02
"""Probabilities further than this from summing to 1 are not merely rounded."""
TRANSPOSED = (
    "The columns of this matrix sum to 1 better than its rows do. Each row must be the current "
    "state, and each column the next state. Transpose it."
)


def is_transposed(matrix: Any) -> bool:
    """Whether its columns are distributions, up to rounding, and its rows are less nearly so."""
    rows, columns = (np.abs(matrix.sum(axis) - 1).max() for axis in (-1, -2))
    return bool(rows > SUM_TOLERANCE and columns <= MOST_SLACK and columns < rows - 1e-9)


def _advice_on_sums(transition: Any) -> str:
    if not is_scipy_sparse(transition):
        if not isinstance(form_of(transition), Full):
            return ""
        if (known := known_value(view_as_array("transition", transition))) is None:
            return ""
        transition = np.asarray(known)[..., 0, :]
    if is_transposed(transition):
        return TRANSPOSED
    if np.abs(transition.sum(-1) - 1).max() <= MOST_SLACK:
        return "The probabilities look rounded. Divide each row by its sum."
    return "Each row must hold the probabilities of the next states. For rates, use from_rates."
