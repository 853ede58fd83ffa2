"""The factors of I − M by LAPACK. They serve every right side, and every derivative."""

from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgamma.linalg.lanes import every, some
from jaxgamma.runtime.backend import dot, on_host, xp
from jaxgamma.runtime.plan import SMALL, Plan


class Factors(NamedTuple):
    """Of one instance, without lanes."""

    entries: Float[Array, "S S"]
    """L and U of (I − M)ᵀ or, where LAPACK could not be trusted, (I − M)⁻¹."""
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


FACTORS = Factors("float S S", "bool")  # type: ignore[arg-type]


def factorise(
    matrix: Float[Array, "S S"], plan: Plan
) -> tuple[Float[Array, "S S"], Bool[Array, ""]]:
    """L and U, and whether no rows were exchanged. Only then may they be used.

    An exchange would lose the exact zeros. Partial pivoting makes none on (I − M)ᵀ when the rows of
    M sum to at most 1. For another large M, its rows are scaled by falling powers of two while it
    is factorised. That favours the diagonal and changes no digit, but L underflows a little sooner.

    On a CPU, do not put it under `vmap`. Two batched LAPACK calls can deadlock JAX 0.10.
    """
    size, limits = len(matrix), np.finfo(matrix.dtype)
    states, system = np.arange(size, dtype=np.int32), xp.eye(size, dtype=matrix.dtype) - matrix
    # A small matrix is cheap to solve again with care, and a GPU would pay launches for scaling.
    if size <= SMALL or plan.on_gpu:
        packed, exchanges = _lu(system.T)
        return packed, every(exchanges == states)
    grows = some(dot(matrix, xp.ones_like(matrix[0])) > 1 + size * limits.eps)
    falling = np.exp2((size - states) * (limits.maxexp // 8) // size).astype(matrix.dtype)
    scale, inverse = (xp.where(grows, x, 1) for x in (falling, 1 / falling))
    packed, exchanges = _lu((system * scale[None]).T)
    packed *= xp.where(states[:, None] > states[None], scale[None], 1) * inverse[:, None]
    return packed, every(exchanges == states)


def _lu(system: Array) -> tuple[Array, Array]:
    if not on_host():
        return lax.linalg.lu(system)[:2]
    from scipy.linalg import get_lapack_funcs  # Small models do not wait for this import.

    return get_lapack_funcs("getrf", (system,))(system, overwrite_a=True)[:2]


def substitute(packed: Array, b: Float[Array, "S R"], transposed: bool) -> Float[Array, "S R"]:
    """(I − M)⁻¹ b, or the same for Mᵀ, from L and U."""
    if on_host():
        from scipy.linalg import get_lapack_funcs

        states = np.arange(len(packed), dtype=np.int32)
        return get_lapack_funcs("getrs", (packed,))(packed, states, b, trans=int(not transposed))[0]
    for is_lower in transposed, not transposed:
        options = {"lower": is_lower, "unit_diagonal": is_lower, "transpose_a": not transposed}
        b = lax.linalg.triangular_solve(packed, b, left_side=True, **options)
    return b
