"""Fitting."""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.fitting.descent import Descent, advance, begin
from jaxgamma.fitting.objective import Objective, objective_of, unidentified, with_fixed_part
from jaxgamma.fitting.parametric import Parametric, edge_margin
from jaxgamma.fitting.search import search_for
from jaxgamma.fitting.units import Gauge
from jaxgamma.model.arrays import require_count
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.placement import untransformed
from jaxgamma.solvers.discounted.admissibility import certify
from jaxgamma.text import counted

_MAX_STEPS = 2000
_CLEARLY = 10  # Times the slope that counts as flat.
_STRIDE = 25  # Steps between two reports of progress, or two chances to interrupt.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`: the best model that it found.

    >>> chain = jg.tabular(np.ones((1, 1, 1)), discount="constant")
    >>> print(jg.fit(chain, lambda mdp: (mdp.discount.sum() - 0.9) ** 2).converged)
    True
    """

    mdp: MDP
    params: Any
    loss: Float[Array, "..."]
    history: Float[Array, "... steps"]
    """The loss at the start and after each step. Under `jit` or `vmap`, the last one pads it."""
    converged: Bool[Array, "..."]
    """Whether the loss is flat at this point, which is neither a saddle nor at the edge."""
    at_edge: Bool[Array, "..."]
    """Whether the fit ran to the edge of admissibility, beyond which no utility exists."""
    steps: Int[Array, "..."]
    _shrunk_by: str | None = dataclasses.field(default=None, metadata={"static": True})
    """What keeps the estimate from being a maximum of the likelihood, if anything does."""

    def __repr__(self) -> str:
        if not isinstance(self.loss, jax.Array) or isinstance(self.loss, jax.core.Tracer):
            return f"Fit(loss={self.loss!r}, ...)"
        if self.loss.ndim:
            edge = f"{self.at_edge.sum()} at the edge of admissibility"
            return f"Fit: {self.converged.sum()} of {self.loss.size} converged, {edge}"
        ending = (
            "converged"
            if self.converged
            else "at the edge of admissibility"
            if self.at_edge
            else "not converged"
        )
        steps = counted(int(self.steps), "step")
        return f"Fit: {ending} after {steps}, loss {self.loss:.8g}\n  {self.mdp}"


def fit(
    model: Parametric,
    evidence: Any,
    *,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    progress: bool | Callable[[int, float], None] = False,
    penalty: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    validation: Any = None,
) -> Fit:
    """Find the parameters of a model that minimise the loss on some evidence.

    If a step leads to a model with no finite loss, the step is halved until the loss is finite. A
    fit that fails has `converged` set to False. A fit with a penalty or with validation is not a
    maximum of the likelihood, so it has no standard errors.

    `fit` also runs under `jit` and `vmap`. There it cannot refuse a start that has no finite loss,
    so it returns that start with a loss of inf.

    Args:
        model: `tabular(...)`, or your own `Parametric`.
        evidence: `Utilities`, `Preferences`, `Segments`, `Choices`, or a function from an MDP to a
            number. With a list of these, their losses are added.
        optimizer: Any Optax optimiser but `lookahead`. The default is BFGS, or L-BFGS above 1,000
            parameters.
        max_steps: The largest number of steps, which is 2,000 by default.
        progress: True shows the loss on standard error as it falls. A function is called with the
            step and the loss. Neither works under `jit` or `vmap`.
        penalty: A function from the parameters to a number, which is added to the loss.
        batch_size: If given, each step uses this many rows of each piece of evidence, drawn with
            replacement. This needs an `optimizer` and a `key`. The fit returns its last point, and
            `history` holds the estimates of the loss from the minibatches.
        key: A JAX random key, for the minibatches.
        validation: Held-out evidence. The fit returns the point at which its loss was lowest.

    >>> cliff = jg.Parametric(1.0, jg.examples.slippery_cliff)
    >>> found = jg.fit(cliff, jg.Utilities([[0, 1, 0]], [[100, 80, 182.5]]))
    >>> print(f"{found.params:.4f}", found.converged)
    1.2000 True
    """
    given = getattr(model, "params", None)
    objective, params = objective_of(model, evidence, given, penalty, validation)
    if batch_size is not None:
        if optimizer is None or key is None:
            raise InputError(
                "batch_size needs an optimizer, such as optax.adam(1e-2), and a key, such as "
                "jax.random.key(0)."
            )
        size = require_count("batch_size", batch_size)
        objective = dataclasses.replace(objective, key=key, batch_size=size)
    max_steps = _MAX_STEPS if max_steps is None else require_count("max_steps", max_steps, 0)
    if not optax.tree.size(params):
        raise InputError("The model has no parameters to fit.")
    search = search_for(optimizer, params)
    if reason := unidentified(objective):
        warnings.warn(f"This evidence cannot identify Γ: {reason}", stacklevel=2)

    state = begin(search, params, max_steps)
    if not untransformed():
        found = _conclude(objective, params, advance(search, objective, state, max_steps + 1))
        return dataclasses.replace(found, params=with_fixed_part(found.params, given))

    report = _show if progress is True else progress
    while not state.finished:
        state = advance(search, objective, state, int(state.steps) + _STRIDE)
        if report and state.steps:
            report(int(state.steps) - 1, float(state.best.loss))
    if progress is True:
        print(file=sys.stderr)
    if not state.steps:
        raise InputError(
            "The loss or its gradient is not finite at the starting parameters. "
            "Start from a model in which the evidence's utilities exist."
        )
    if objective.validation and not np.isfinite(state.validated.loss):
        raise InputError(
            "The loss on the validation evidence is not finite at any point of the fit."
        )
    found = _conclude(objective, params, state)
    if found.at_edge:
        warnings.warn(
            "The fit ran to the edge of admissibility, beyond which no utility exists. The model "
            "may not suit the evidence, or the evidence may have no noise. A penalty can help.",
            stacklevel=2,
        )
    history = jnp.asarray(jax.device_get(state.history)[: int(state.steps)])
    return dataclasses.replace(found, params=with_fixed_part(found.params, given), history=history)


def _show(step: int, loss: float) -> None:
    print(f"\rstep {step:,}: loss {loss:<16.10g}", end="", file=sys.stderr, flush=True)


def _conclude(objective: Objective, start: Any, state: Descent) -> Fit:
    found, admissible, near_edge = _summarise(objective, start, state)
    if not isinstance(near_edge, jax.core.Tracer) and not near_edge:
        return found
    at_edge = found.at_edge | near_edge & _meets_edge(objective, found, state.gauge, admissible)
    return dataclasses.replace(found, converged=found.converged & ~at_edge, at_edge=at_edge)


def _raised(mdp: MDP, margins: Any) -> MDP:
    margin = jnp.asarray(margins, mdp.reward.dtype) * edge_margin(mdp.reward.dtype)
    return unchecked(mdp, discount=mdp.discount * (1 + margin))


@bounded_jit
def _summarise(objective: Objective, start: Any, state: Descent) -> tuple[Fit, Array, Array]:
    """The fit, whether its model is admissible, and whether it came to that edge or beyond."""
    best, history, steps = state.best, state.history, jnp.maximum(state.steps - 1, 0)
    is_last, shrunk_by = jnp.bool(True), None if objective.penalty is None else "penalty"
    if objective.validation:
        is_last = (ravel_pytree(best.params)[0] == ravel_pytree(state.validated.params)[0]).all()
        best, shrunk_by = state.validated, shrunk_by or "validation"
    if objective.validation or objective.batch_size:
        best = best._replace(loss=jnp.where(state.steps > 0, objective(best.params), jnp.inf))

    def is_admissible(case: tuple[Any, Array]) -> Array:
        return certify(_raised(objective.build(case[0]), case[1])).admissible.all()

    points = jax.tree.map(lambda *x: jnp.stack(x), start, best.params, best.params)
    had_room, has_room, admissible = jax.lax.map(
        is_admissible, (points, np.array([True, True, False]))
    )
    began = (state.steps > 0) & is_last
    blocked = state.blocked & ~state.gauge.is_flat() & began & (state.steps < len(history))
    padded = history[jnp.minimum(jnp.arange(len(history)), steps)]
    converged = state.gauge.is_minimum() & began
    found = Fit(
        objective.build(best.params),
        best.params,
        best.loss,
        padded,
        converged,
        blocked,
        steps,
        shrunk_by,
    )
    # A model that began near the edge, like one with a fixed γ of 0.999999, did not run to it.
    return found, admissible, had_room & ~has_room


@bounded_jit
def _meets_edge(objective: Objective, found: Fit, gauge: Gauge, admissible: Array) -> Array:
    """Whether the edge matters to this loss, which need not involve any infinite sum.

    The edge matters if a slightly larger discount makes the loss infinite or NaN, or clearly lowers
    the loss of a model that is still admissible.
    """
    loss = objective.of_model(_raised(found.mdp, 1)) + objective.penalty_of(found.params)
    clearly = _CLEARLY * gauge.tolerance(found.loss) * edge_margin(found.mdp.reward.dtype)
    return ~jnp.isfinite(loss) | admissible & (loss < found.loss - clearly)
