"""The factors of I − M by LAPACK. They serve every right side, and every derivative."""

from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.lanes import every
from jaxgamma.runtime.backend import dot, on_host, xp


class Factors(NamedTuple):
    """Of one instance, without lanes."""

    entries: Float[Array, "S S"]
    """L and U of (I − M)ᵀ with scaled rows or, where LAPACK could not be trusted, (I − M)⁻¹."""
    is_inverse: Bool[Array, ""]

    def solve(self, b: Float[Array, "S R"], transposed: bool = False) -> Float[Array, "S R"]:
        """(I − M)⁻¹ b, or the same for Mᵀ."""

        def by_product() -> Array:
            return dot(self.entries.T if transposed else self.entries, b)

        def by_substitution() -> Array:
            return substitute(self.entries, b, transposed)

        if on_host():
            return by_product() if self.is_inverse else by_substitution()
        return lax.cond(self.is_inverse, by_product, by_substitution)


def _scale(like: Array) -> np.ndarray:
    size = len(like)
    exponents = np.arange(size) * (np.finfo(like.dtype).maxexp // 3) // size
    return np.exp2(-exponents).astype(like.dtype)[:, None]


def factorise(matrix: Float[Array, "S S"]) -> tuple[Float[Array, "S S"], Bool[Array, ""]]:
    """L and U, and whether no rows were exchanged. Only then may they be used.

    An exchange would lose the exact zeros. Partial pivoting makes none on (I − M)ᵀ when the rows of
    M sum to at most 1. For other M, the rows of (I − M)ᵀ are scaled by falling powers of two, which
    changes no digit and favours the diagonal.

    On a CPU, do not put it under `vmap`. Two batched LAPACK calls can deadlock JAX 0.10.
    """
    states = np.arange(len(matrix), dtype=np.int32)
    system = ((xp.eye(len(matrix), dtype=matrix.dtype) - matrix) * _scale(matrix).T).T
    if on_host():
        from scipy.linalg import get_lapack_funcs  # Small models do not wait for this import.

        packed, exchanges, _ = get_lapack_funcs("getrf", (system,))(system, overwrite_a=True)
    else:
        packed, exchanges, _ = lax.linalg.lu(system)
    return packed, every(exchanges == states)


def substitute(packed: Array, b: Float[Array, "S R"], transposed: bool) -> Float[Array, "S R"]:
    """(I − M)⁻¹ b, or the same for Mᵀ, from L and U."""
    x = b * _scale(packed) if transposed else b
    if on_host():
        from scipy.linalg import get_lapack_funcs

        states = np.arange(len(packed), dtype=np.int32)
        x = get_lapack_funcs("getrs", (packed,))(packed, states, x, trans=int(not transposed))[0]
    else:
        for is_lower in transposed, not transposed:
            options = {"lower": is_lower, "unit_diagonal": is_lower, "transpose_a": not transposed}
            x = lax.linalg.triangular_solve(packed, x, left_side=True, **options)
    return x if transposed else x * _scale(packed)
