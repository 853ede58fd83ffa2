"""The edge of a call: from a model and its checked arguments to bare arrays with batch axes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.model.mdp import MDP, renamed
from jaxgamma.runtime.dispatch import dispatch

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batched:
    """An argument that has been checked against a model."""

    value: Any
    """An array, or a pytree of them. Its first axes are batch axes."""
    batch_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(default="An argument", metadata={"static": True})

    @classmethod
    def of(cls, array: Any, own_axes: int, name: str) -> "Batched":
        """Every axis but the last `own_axes` is a batch axis."""
        return cls(array, array.shape[: array.ndim - own_axes], name)


def joint_batch_shape(*args: Any) -> tuple[int, ...]:
    """The batch axes of the models and of the `Batched` arguments, broadcast as in NumPy."""
    return functools.reduce(_joined, (x for x in args if isinstance(x, MDP | Batched)), ())


def _joined(shape: tuple[int, ...], argument: MDP | Batched) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(shape, argument.batch_shape)
    except ValueError:
        name = getattr(argument, "name", "The model")
        axes = ", ".join([":"] * len(shape) + ["None"] * len(argument.batch_shape))
        raise InputError(
            f"{name} has the batch axes {argument.batch_shape}, which do not broadcast with "
            f"{shape}. For every combination, add an axis, as in models[{axes}]."
        ) from None


def run(one: Callable[..., T], *args: Any, **options: Any) -> T:
    """`one(*args)` for each instance. Only a model or a `Batched` argument has batch axes.

    Names stop here, so below this there are only arrays. The options are those of `dispatch`.
    """
    joint_batch_shape(*args)
    ranks = tuple(len(x.batch_shape) if isinstance(x, MDP | Batched) else 0 for x in args)
    unnamed = (renamed(x, None, None) if isinstance(x, MDP) else x for x in args)
    bare = [x.value if isinstance(x, Batched) else x for x in unnamed]
    n_states = next((x.n_states for x in args if isinstance(x, MDP)), 1)
    return dispatch(one, bare, ranks, n_states, **options)
