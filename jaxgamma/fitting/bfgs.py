"""BFGS, as an Optax optimiser of one vector, which leaves the line search to its caller.

It is the default for small fits. Optax's L-BFGS recovers as many models, but on them it takes 3.6
times as many steps and 17 times as long.
"""

from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, Bool, Float

from jaxgamma.runtime.backend import xp


class _State(NamedTuple):
    inverse_hessian: Float[Array, "N N"]
    position: Float[Array, " N"]
    gradient: Float[Array, " N"]
    scaled: Bool[Array, ""]
    """Whether any curvature has been seen."""


def _init(x: Any) -> _State:
    return _State(xp.eye(len(x), dtype=x.dtype), x, xp.zeros_like(x), xp.bool(False))


def _update(g: Any, state: _State, x: Any = None) -> tuple[Any, _State]:
    s, y = x - state.position, g - state.gradient
    with jax.default_matmul_precision("highest"):
        curvature = s @ y
        convex = curvature > xp.finfo(x.dtype).eps * xp.linalg.norm(s) * xp.linalg.norm(y)
        rho = xp.where(convex, 1 / curvature, 0)
        # Backtracking never lengthens a step, so where the loss is not convex, this does.
        moved = (s != 0).any()
        scale = xp.where(
            convex,
            xp.where(state.scaled, 1, (s @ s) * rho),
            xp.where(moved, 2, 1 / xp.abs(g).max()),
        )
        scale = xp.where(convex & ~state.scaled, scale / state.inverse_hessian[0, 0], scale)
        hy = scale * (state.inverse_hessian @ y)
        v = rho * ((1 + rho * (y @ hy)) / 2 * s - hy)
        inverse_hessian = scale * state.inverse_hessian + xp.outer(s, v) + xp.outer(v, s)
        step = -inverse_hessian @ g
    # A long step can land where a sigmoid is flat, and never come back.
    step = step / xp.maximum(1, (xp.abs(step) / xp.maximum(1, xp.abs(x))).max())
    return step, _State(inverse_hessian, x, g, state.scaled | convex)


BFGS = optax.GradientTransformation(_init, _update)
