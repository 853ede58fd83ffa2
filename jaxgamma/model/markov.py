"""Markov chains, as models with one action."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.arrays import is_scipy_sparse, view_as_array
from jaxgamma.model.labelled import without_labels
from jaxgamma.model.labels import count_axes, has_labels
from jaxgamma.model.mdp import MDP


def markov_chain(
    transition: Any, reward: Any = 0.0, discount: Any = 1.0, *, states: Iterable[Any] | None = None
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

    >>> chain = jg.markov_chain([[0.5, 0.5], [0.5, 0.5]], reward=[1, 3], discount=0.95)
    >>> print(jg.evaluate(chain).round(2))
    [39. 41.]
    """
    if has_labels(transition):
        n_axes = count_axes(transition)
    else:
        shape = (
            transition if is_scipy_sparse(transition) else view_as_array("transition", transition)
        ).shape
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
    *arrays, states, _ = without_labels(arguments, states, None, dict.fromkeys(given, "ST"))
    return MDP(*arrays, states=states)
