"""What the runtime may ask of a matrix, or of the transitions from which one will be made."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxgamma.runtime.plan import PLAIN, Plan, Storage

T = TypeVar("T")


class Stored:
    """A node of a pytree that holds a matrix."""

    plan = PLAIN

    @property
    def storage(self) -> Storage:
        return Storage.DENSE

    def is_shared(self) -> bool:
        """For arrays with one batch axis, whether all the instances have the same transitions."""
        return False

    def for_solving(self, plan: Plan = PLAIN) -> Any:
        """One instance's matrix, stored as suits that plan. It has no lanes yet."""
        return self

    def for_a_gpu(self) -> Any:
        """One instance with known values, stored as suits a plain call on a GPU."""
        return self


def _is_stored(node: Any) -> bool:
    return isinstance(node, Stored)


def stored_in(tree: Any) -> Stored:
    """The matrix in a pytree that is hardest to solve."""
    matrices = filter(_is_stored, jax.tree.leaves(tree, _is_stored))
    return max(matrices, key=lambda node: node.storage, default=Stored())


def map_stored(f: Callable[[Stored], Any], tree: T) -> T:
    """The pytree, with `f` of each of its matrices."""
    return jax.tree.map(lambda x: f(x) if _is_stored(x) else x, tree, is_leaf=_is_stored)
