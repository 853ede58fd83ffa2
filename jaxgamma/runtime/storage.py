"""How a matrix is stored, which decides the kind of algorithm that can solve it."""

import enum
from typing import Any

import jax


class Storage(enum.IntEnum):
    """How the matrices of a call are solved."""

    DENSE = 0
    """By elimination. Small sparse matrices are solved this way too."""
    FUNCTION = 1
    """By Krylov methods, because only products with the matrix are known."""
    SPARSE = 2
    """By SciPy, which factorises or iterates as the graph suits."""


class Stored:
    """A node of a pytree that holds a matrix."""

    @property
    def storage(self) -> Storage:
        return Storage.DENSE

    def is_wide(self) -> bool:
        """Whether a few steps lead to very many states, so that iteration converges quickly."""
        return False


def stored_in(tree: Any) -> Stored:
    """The matrix in a pytree that is hardest to solve."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Stored))
    matrices = (node for node in nodes if isinstance(node, Stored))
    return max(matrices, key=lambda node: node.storage, default=Stored())
