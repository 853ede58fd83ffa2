"""The Optax loop. Each turn evaluates one trial point, and accepts it or backs off.

Under `vmap`, a fit that backs off therefore never holds up one that does not. The optimiser works
in natural units, and is restarted with freshly measured units wherever the loss looks flat. The fit
has converged once the loss is flat in the fresh units too.

It is written on `xp`. A plain fit by the default optimiser runs it in NumPy, and compiles only the
loss with its gradient.
"""

import functools
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxgamma.fitting.objective import Objective
from jaxgamma.fitting.search import Attempt, Iterate, Search, typed_like
from jaxgamma.fitting.units import Gauge, gauge
from jaxgamma.runtime.backend import in_jax, xp
from jaxgamma.runtime.control import either, norm, repeat, when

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
    update: Float[Array, " N"]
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


def begin(search: Search, objective: Objective, x: Float[Array, " N"], max_steps: int) -> Descent:
    """A fit whose units are still to be measured."""
    unknown, zero, no = xp.full((), xp.inf, x.dtype), xp.int32(0), xp.bool(False)
    start, unmeasured = Iterate(x, unknown, unknown), xp.full_like(x, xp.inf)
    return Descent(
        here=start,
        best=start,
        validated=start,
        gauge=Gauge(unmeasured, unmeasured, unknown, unknown, unknown, 0 * x, 0 * x),
        update=xp.zeros_like(x),
        promised=-unknown,
        back_offs=zero,
        optimizer_state=search.init(x, objective.unravel),
        history=xp.full(max_steps + 1, unknown),
        steps=zero,
        restarts=zero,
        is_first_step=~no,
        blocked=no,
        restart=~no,
        finished=no,
    )


def advance(search: Search, objective: Objective, state: Descent, until: Array | int) -> Descent:
    """Go on until finished, or until that many points have been accepted."""

    def walking(state: Descent) -> Array:
        return ~state.restart & (state.steps < until)

    def until_restart(state: Descent) -> Descent:
        state = when(state.restart, lambda: _restarted(objective, search, state), state)
        return repeat(walking, functools.partial(_turn, objective, search), state)

    def unfinished(state: Descent) -> Array:
        return ~state.finished & (state.restart | walking(state))

    return repeat(unfinished, until_restart, state, like=objective)


def _restarted(objective: Objective, search: Search, state: Descent) -> Descent:
    """Measure the best point afresh, and restart from it unless that is of no use."""
    measured = gauge(objective, state.best.x, state.gauge.measured)
    begun = state.restarts > 0
    rounding = 16 * xp.finfo(measured.loss.dtype).eps * xp.abs(measured.loss)
    stalled = ~(measured.loss < state.gauge.loss - rounding) & ~measured.escape.any()
    hopeless = stalled | (state.restarts >= _MOST_RESTARTS)
    rescue = _rescue(state.best.x, measured) * search.works_in_units
    rescue = xp.where(begun & measured.escape.any(), measured.unit * measured.escape, rescue)
    at_rest = measured.is_flat() & ~rescue.any()
    finished = begun & (at_rest | hopeless | (state.steps == len(state.history)))
    fresh = search.init(state.best.x, objective.unravel)
    return state._replace(
        here=state.best,
        gauge=measured,
        update=rescue,
        back_offs=xp.int32(0),
        optimizer_state=typed_like(state.optimizer_state, fresh),
        restarts=state.restarts + 1,
        is_first_step=xp.bool(True),
        restart=finished,
        finished=finished,
    )


def _rescue(x: Float[Array, " N"], measured: Gauge) -> Float[Array, " N"]:
    """A jump back for parameters that overshot onto a plateau, from which the loss falls inward."""
    inward = xp.sign(x) * measured.saturation > _STRANDED * measured.tolerance(measured.loss)
    stranded = inward & (xp.abs(x) > measured.unit)
    return xp.where(stranded, xp.sign(x) * measured.unit - x, 0)


def _turn(objective: Objective, search: Search, state: Descent) -> Descent:
    here, share = state.here, 0.5 ** state.back_offs.astype(state.promised.dtype)
    x = here.x + share * state.update

    def afresh() -> tuple[Array, Array]:
        if not objective.batch_size:
            return in_jax(objective.with_gradient, x)
        return jax.value_and_grad(functools.partial(_loss_at_step, objective, state.steps))(x)

    is_proposed = ~state.is_first_step & (state.back_offs == 0)
    units = _units(search, state)
    loss, gradient = search.evaluate(afresh, state.optimizer_state, is_proposed, units)
    trial = Iterate(x, loss, norm(state.gauge.unit * gradient))
    finite = xp.isfinite(loss) & xp.isfinite(gradient).all()
    promised = share * state.promised
    attempt = Attempt(trial, here, state.best, promised, state.back_offs, state.blocked)

    # Once the test is met, a step that fails is rounding, and not worth many halvings.
    patience = xp.where(here.slope <= state.gauge.tolerance(here.loss), 3, _BACK_OFFS)
    backed_off = state._replace(
        back_offs=state.back_offs + 1,
        blocked=~finite | state.blocked & (state.back_offs > 0),
        restart=state.is_first_step | (state.back_offs >= patience),
    )
    is_accepted = finite & (state.is_first_step | search.accepts(attempt))
    return when(is_accepted, lambda: _accept(objective, search, state, trial, gradient), backed_off)


def _loss_at_step(objective: Objective, step: Array, x: Array) -> Array:
    return objective.at_step(step)(objective.unravel(x)).astype(x.dtype)


def _units(search: Search, state: Descent) -> tuple[Array, Array]:
    """Of each parameter and of the loss, as the optimiser sees them."""
    unit, height = xp.ones_like(state.gauge.unit), xp.ones_like(state.here.loss)
    if search.works_in_units:
        unit, height = state.gauge.unit, xp.where(state.gauge.slope > 0, state.gauge.slope, 1)
    return unit, height


def _accept(
    objective: Objective, search: Search, state: Descent, trial: Iterate, gradient: Any
) -> Descent:
    update, optimizer_state = _propose(objective, search, state, trial, gradient)
    flat_enough = trial.slope <= state.gauge.tolerance(trial.loss)
    polished = trial.slope <= _POLISH * state.gauge.tolerance(trial.loss)
    is_best = (trial.loss <= state.best.loss) | flat_enough & ~trial.is_beaten_by(state.best)
    if objective.batch_size:  # One minibatch shows neither the best point nor the end.
        is_best, polished = xp.bool(True), xp.bool(False)
    validated = state.validated
    if objective.validation:
        held_out = trial._replace(loss=in_jax(objective.held_out_loss, trial.x))
        validated = either(held_out.loss < validated.loss, held_out, validated)
    steps = state.steps + ~(state.is_first_step & (state.steps > 0))  # A point counts once.
    is_new = (steps > state.steps) & (xp.arange(len(state.history)) == state.steps)
    return state._replace(
        here=trial,
        validated=validated,
        best=either(is_best, trial, state.best),
        update=update,
        promised=(gradient * update).sum(),
        back_offs=xp.int32(0),
        optimizer_state=optimizer_state,
        history=xp.where(is_new, trial.loss, state.history),
        steps=steps,
        is_first_step=xp.bool(False),
        blocked=state.blocked & (state.back_offs > 0),
        restart=polished | ~xp.isfinite(update).all() | (steps == len(state.history)),
    )


def _propose(
    objective: Objective, search: Search, state: Descent, trial: Iterate, gradient: Any
) -> tuple[Any, Any]:
    """The optimiser's next update, and its new state."""
    unit, height = _units(search, state)

    def value_fn(scaled: Array) -> Array:
        loss = _loss_at_step(objective, state.steps, unit * scaled) / height
        return xp.where(xp.isnan(loss), xp.inf, loss)

    given = unit * gradient / height, state.optimizer_state, trial.x / unit, trial.loss / height
    update, optimizer_state = search.step(*given, value_fn, objective.unravel)
    return (unit * update).astype(unit.dtype), optimizer_state
