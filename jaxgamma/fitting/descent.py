"""The Optax loop. Each turn evaluates one trial point, and accepts it or backs off.

Under `vmap`, a fit that backs off therefore never holds up one that does not. The optimiser works
in natural units, and is restarted with freshly measured units wherever the loss looks flat. The fit
has converged once the loss is flat in the fresh units too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.fitting.objective import Objective
from jaxgamma.fitting.search import Attempt, Iterate, Search, typed_like
from jaxgamma.fitting.units import Gauge, gauge
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.control import norm, repeat

_BACK_OFFS = 40
_POLISH = 1e-3  # Past the test of convergence, steps go on to this share of it while they help.
_MOST_RESTARTS = 8
_STRANDED = 1000  # Times the slope that counts as flat.


class Descent(NamedTuple):
    here: Iterate
    best: Iterate
    validated: Iterate
    """The point that is best on the validation evidence, with its loss there."""
    gauge: Gauge
    """Taken at the last restart or, once the fit is finished, at its best point."""
    update: Any
    promised: Float[Array, ""]
    """The first-order change in the loss along the whole update."""
    back_offs: Int[Array, ""]
    optimizer_state: Any
    history: Float[Array, " steps"]
    steps: Int[Array, ""]
    """Points accepted, the start included."""
    restarts: Int[Array, ""]
    is_first_step: Bool[Array, ""]
    """Whether the point of the last restart has yet to be evaluated."""
    blocked: Bool[Array, ""]
    """Whether the last step met a model with no finite loss."""
    restart: Bool[Array, ""]
    """Whether stepping has stopped, either for a restart or because the fit is finished."""
    finished: Bool[Array, ""]


def begin(search: Search, params: Any, max_steps: int) -> Descent:
    """A fit whose units are still to be measured."""
    x = ravel_pytree(params)[0]
    unknown, zero, no = jnp.full((), jnp.inf, x.dtype), jnp.int32(0), jnp.bool(False)
    start, unmeasured = Iterate(params, unknown, unknown), jnp.full_like(x, jnp.inf)
    return Descent(
        here=start,
        best=start,
        validated=start,
        gauge=Gauge(unmeasured, unmeasured, unknown, unknown, unknown, 0 * x, 0 * x),
        update=jax.tree.map(jnp.zeros_like, params),
        promised=-unknown,
        back_offs=zero,
        optimizer_state=search.optimizer.init(params),
        history=jnp.full(max_steps + 1, unknown),
        steps=zero,
        restarts=zero,
        is_first_step=~no,
        blocked=no,
        restart=~no,
        finished=no,
    )


def _either(condition: Array, a: Any, b: Any) -> Any:
    return typed_like(b, jax.tree.map(functools.partial(jnp.where, condition), a, b))


@functools.partial(bounded_jit, n_static=1)
def advance(search: Search, objective: Objective, state: Descent, until: Array | int) -> Descent:
    """Go on until finished, or until that many points have been accepted."""

    def walking(state: Descent) -> Array:
        return ~state.restart & (state.steps < until)

    def until_restart(state: Descent) -> Descent:
        state = lax.cond(state.restart, lambda: _restarted(objective, search, state), lambda: state)
        return repeat(walking, functools.partial(_turn, objective, search), state)

    def unfinished(state: Descent) -> Array:
        return ~state.finished & (state.restart | walking(state))

    return repeat(unfinished, until_restart, state, like=objective)


def _restarted(objective: Objective, search: Search, state: Descent) -> Descent:
    """Measure the best point afresh, and restart from it unless that is of no use."""
    measured = gauge(objective, state.best.params, state.gauge.measured)
    begun = state.restarts > 0
    rounding = 16 * jnp.finfo(measured.loss.dtype).eps * jnp.abs(measured.loss)
    stalled = ~(measured.loss < state.gauge.loss - rounding) & ~measured.escape.any()
    hopeless = stalled | (state.restarts >= _MOST_RESTARTS)
    x, unravel = ravel_pytree(state.best.params)
    rescue = _rescue(x, measured) * search.works_in_units
    rescue = jnp.where(begun & measured.escape.any(), measured.unit * measured.escape, rescue)
    at_rest = measured.is_flat() & ~rescue.any()
    finished = begun & (at_rest | hopeless | (state.steps == len(state.history)))
    return state._replace(
        here=state.best,
        gauge=measured,
        update=typed_like(state.update, unravel(rescue)),
        back_offs=jnp.int32(0),
        optimizer_state=typed_like(state.optimizer_state, search.optimizer.init(state.best.params)),
        restarts=state.restarts + 1,
        is_first_step=jnp.bool(True),
        restart=finished,
        finished=finished,
    )


def _rescue(x: Float[Array, " N"], measured: Gauge) -> Float[Array, " N"]:
    """A jump back for parameters that overshot onto a plateau, from which the loss falls inward."""
    inward = jnp.sign(x) * measured.saturation > _STRANDED * measured.tolerance(measured.loss)
    stranded = inward & (jnp.abs(x) > measured.unit)
    return jnp.where(stranded, jnp.sign(x) * measured.unit - x, 0)


def _turn(objective: Objective, search: Search, state: Descent) -> Descent:
    here, share = state.here, 0.5 ** state.back_offs.astype(state.promised.dtype)
    params = optax.apply_updates(here.params, jax.tree.map(lambda x: share * x, state.update))
    afresh = functools.partial(jax.value_and_grad(objective.at_step(state.steps)), params)
    is_proposed = ~state.is_first_step & (state.back_offs == 0)
    loss, gradient = search.evaluate(
        afresh, state.optimizer_state, is_proposed, _units(search, state)
    )
    flat = ravel_pytree(gradient)[0]
    trial = Iterate(params, loss.astype(here.loss.dtype), norm(state.gauge.unit * flat))
    finite = jnp.isfinite(loss) & jnp.isfinite(flat).all()
    attempt = Attempt(
        trial, here, state.best, share * state.promised, state.back_offs, state.blocked
    )

    def back_off() -> Descent:
        # Once the test is met, a step that fails is rounding, and not worth many halvings.
        patience = jnp.where(here.slope <= state.gauge.tolerance(here.loss), 3, _BACK_OFFS)
        return state._replace(
            back_offs=state.back_offs + 1,
            blocked=~finite | state.blocked & (state.back_offs > 0),
            restart=state.is_first_step | (state.back_offs >= patience),
        )

    return lax.cond(
        finite & (state.is_first_step | search.accepts(attempt)),
        lambda: _accept(objective, search, state, trial, gradient),
        back_off,
    )


def _units(search: Search, state: Descent) -> tuple[Any, Array]:
    """Of each parameter and of the loss, as the optimiser sees them."""
    unit, height = jnp.ones_like(state.gauge.unit), jnp.ones_like(state.here.loss)
    if search.works_in_units:
        unit, height = state.gauge.unit, jnp.where(state.gauge.slope > 0, state.gauge.slope, 1)
    return ravel_pytree(state.here.params)[1](unit), height


def _accept(
    objective: Objective, search: Search, state: Descent, trial: Iterate, gradient: Any
) -> Descent:
    update, optimizer_state = _propose(objective, search, state, trial, gradient)
    direction = ravel_pytree(update)[0]
    flat_enough = trial.slope <= state.gauge.tolerance(trial.loss)
    polished = trial.slope <= _POLISH * state.gauge.tolerance(trial.loss)
    is_best = (trial.loss <= state.best.loss) | flat_enough & ~trial.is_beaten_by(state.best)
    if objective.batch_size:  # One minibatch shows neither the best point nor the end.
        is_best, polished = jnp.bool(True), jnp.bool(False)
    validated = state.validated
    if objective.validation:
        held_out = trial._replace(loss=objective.held_out_loss(trial.params))
        validated = _either(held_out.loss < validated.loss, held_out, validated)
    steps = state.steps + ~(state.is_first_step & (state.steps > 0))  # A point counts once.
    return state._replace(
        here=trial,
        validated=validated,
        best=_either(is_best, trial, state.best),
        update=typed_like(state.update, update),
        promised=(ravel_pytree(gradient)[0] * direction).sum().astype(trial.loss.dtype),
        back_offs=jnp.int32(0),
        optimizer_state=typed_like(state.optimizer_state, optimizer_state),
        history=jnp.where(
            steps > state.steps, state.history.at[state.steps].set(trial.loss), state.history
        ),
        steps=steps,
        is_first_step=jnp.bool(False),
        blocked=state.blocked & (state.back_offs > 0),
        restart=polished | ~jnp.isfinite(direction).all() | (steps == len(state.history)),
    )


def _propose(
    objective: Objective, search: Search, state: Descent, trial: Iterate, gradient: Any
) -> tuple[Any, Any]:
    """The optimiser's next update, and its new state."""
    unit, height = _units(search, state)

    def value_fn(scaled: Any) -> Array:
        loss = objective.at_step(state.steps)(optax.tree.mul(unit, scaled)) / height
        return jnp.where(jnp.isnan(loss), jnp.inf, loss)

    slopes = jax.tree.map(lambda u, g: u * g / height.astype(g.dtype), unit, gradient)
    update, optimizer_state = search.step(
        slopes,
        state.optimizer_state,
        optax.tree.div(trial.params, unit),
        trial.loss / height,
        value_fn,
    )
    return optax.tree.mul(unit, update), optimizer_state
