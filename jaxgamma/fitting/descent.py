"""The Optax loop. Each turn evaluates one trial point, and accepts it or backs off.

Under `vmap`, a fit that backs off therefore never holds up one that does not.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.batching import repeat
from jaxgamma.fitting.bfgs import BFGS
from jaxgamma.fitting.objective import Objective

_BACK_OFFS = 40
_SUFFICIENT = 1e-4  # Armijo's share of the promised decrease.
_POLISH = 1e-3  # Past the test of convergence, steps go on to this share of it while they help.


class Point(NamedTuple):
    params: Any
    loss: Float[Array, ""]
    slope: Float[Array, ""]
    """The largest entry of the gradient, in absolute value."""


class Descent(NamedTuple):
    here: Point
    best: Point
    update: Any
    promised: Float[Array, ""]
    """The first-order change in the loss along the whole update."""
    back_offs: Int[Array, ""]
    optimizer_state: Any
    history: Float[Array, " steps"]
    steps: Int[Array, ""]
    """Points accepted, the start included."""
    blocked: Bool[Array, ""]
    """Whether the last step met a model with no finite loss."""
    done: Bool[Array, ""]


def threshold(loss: Array, first_loss: Array) -> Array:
    """A fit has converged if no entry of its gradient exceeds this."""
    eps = jnp.finfo(loss.dtype).eps
    return eps ** (1 / 3) * (jnp.abs(loss) + 1e-4) + eps**0.75 * jnp.abs(first_loss)


def begin(objective: Objective, optimizer: Any, params: Any, max_steps: int) -> Descent:
    unknown = jnp.full(
        (), jnp.inf, jnp.result_type(jax.eval_shape(_loss, objective, params).dtype, float)
    )
    start, zero, no = Point(params, unknown, unknown), jnp.int32(0), jnp.bool(False)
    stay = jax.tree.map(jnp.zeros_like, params)
    history = jnp.full(max_steps + 1, unknown)
    return Descent(
        start, start, stay, -unknown, zero, optimizer.init(params), history, zero, no, no
    )


@jax.jit
def _loss(objective: Objective, params: Any) -> Array:
    return objective(params)


def _either(condition: Array | bool, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y).astype(jnp.result_type(y)), a, b)


@functools.partial(jax.jit, static_argnums=1)
def advance(objective: Objective, optimizer: Any, state: Descent, until: Array | int) -> Descent:
    """Go on until done, or until that many points have been accepted."""
    searching = optimizer is BFGS  # Any other optimiser chooses the length of its own steps.

    def value_fn(params: Any) -> Array:
        loss = _loss(objective, params)
        return jnp.where(jnp.isnan(loss), jnp.inf, loss)

    def turn(state: Descent) -> Descent:
        here, share = state.here, 0.5 ** state.back_offs.astype(state.promised.dtype)
        params = optax.apply_updates(here.params, jax.tree.map(lambda x: share * x, state.update))
        loss, gradient = jax.value_and_grad(_loss, 1)(objective, params)
        flat = ravel_pytree(gradient)[0]
        trial = Point(
            params, loss.astype(here.loss.dtype), jnp.abs(flat).max().astype(here.loss.dtype)
        )
        finite, first = jnp.isfinite(loss) & jnp.isfinite(flat).all(), state.steps == 0
        accepted = finite
        if searching:
            accepted &= first | (loss < here.loss) & (
                loss <= here.loss + _SUFFICIENT * share * state.promised
            )
        else:
            # Just inside the edge the loss is huge, and would wreck an optimiser's state.
            accepted &= ~(
                state.blocked & (state.back_offs > 0) & (state.back_offs < 10) & (loss > here.loss)
            )

        def accept() -> Descent:
            update, optimizer_state = optax.with_extra_args_support(optimizer).update(
                gradient,
                state.optimizer_state,
                params,
                value=loss,
                grad=gradient,
                value_fn=value_fn,
            )
            history, direction = (
                state.history.at[state.steps].set(trial.loss),
                ravel_pytree(update)[0],
            )
            polished = trial.slope <= _POLISH * threshold(trial.loss, history[0])
            stuck = ~jnp.isfinite(direction).all()
            return Descent(
                here=trial,
                best=_either(
                    (trial.loss <= state.best.loss) | polished & ~_beaten(trial, state.best),
                    trial,
                    state.best,
                ),
                update=_either(True, update, state.update),
                promised=(flat * direction).sum().astype(here.loss.dtype),
                back_offs=jnp.int32(0),
                optimizer_state=_either(True, optimizer_state, state.optimizer_state),
                history=history,
                steps=state.steps + 1,
                blocked=state.blocked & (state.back_offs > 0),
                done=polished | stuck | (state.steps + 1 == len(history)),
            )

        def back_off() -> Descent:
            # Once the test is met, a step that fails is rounding, and not worth many halvings.
            patience = jnp.where(
                here.slope <= threshold(here.loss, state.history[0]), 3, _BACK_OFFS
            )
            return state._replace(
                back_offs=state.back_offs + 1,
                blocked=~finite | state.blocked & (state.back_offs > 0),
                done=first | (state.back_offs >= patience),
            )

        return lax.cond(accepted, accept, back_off)

    return repeat(lambda state: ~state.done & (state.steps < until), turn, state, like=objective)


def _beaten(trial: Point, best: Point) -> Array:
    """Whether an earlier point is better by more than rounding."""
    return trial.loss - best.loss > jnp.finfo(trial.loss.dtype).eps ** 0.75 * jnp.abs(best.loss)
