"""BFGS, as an Optax optimiser that leaves the line search to its caller.

It is the default for small fits. Optax's L-BFGS recovers as many models, but on them it takes 3.6
times as many steps and 17 times as long.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float


class _State(NamedTuple):
    inverse_hessian: Float[Array, "N N"]
    position: Float[Array, " N"]
    gradient: Float[Array, " N"]
    scaled: Bool[Array, ""]
    """Whether any curvature has been seen."""


def _init(params: Any) -> _State:
    x = ravel_pytree(params)[0]
    return _State(jnp.eye(len(x), dtype=x.dtype), x, jnp.zeros_like(x), jnp.bool(False))


def _update(updates: Any, state: _State, params: Any = None) -> tuple[Any, _State]:
    (x, unravel), g = ravel_pytree(params), ravel_pytree(updates)[0]
    s, y = x - state.position, g - state.gradient
    with jax.default_matmul_precision("highest"):
        curvature = s @ y
        convex = curvature > jnp.finfo(x.dtype).eps * jnp.linalg.norm(s) * jnp.linalg.norm(y)
        rho = jnp.where(convex, 1 / curvature, 0)
        # Backtracking never lengthens a step, so where the loss is not convex, this does.
        moved = (s != 0).any()
        scale = jnp.where(
            convex,
            jnp.where(state.scaled, 1, (s @ s) * rho),
            jnp.where(moved, 2, 1 / jnp.abs(g).max()),
        )
        scale = jnp.where(convex & ~state.scaled, scale / state.inverse_hessian[0, 0], scale)
        hy = scale * (state.inverse_hessian @ y)
        v = rho * ((1 + rho * (y @ hy)) / 2 * s - hy)
        inverse_hessian = scale * state.inverse_hessian + jnp.outer(s, v) + jnp.outer(v, s)
        step = -inverse_hessian @ g
    # A long step can land where a sigmoid is flat, and never come back.
    step = step / jnp.maximum(1, (jnp.abs(step) / jnp.maximum(1, jnp.abs(x))).max())
    return unravel(step), _State(inverse_hessian, x, g, state.scaled | convex)


BFGS = optax.GradientTransformation(_init, _update)
