"""Fitting."""

import dataclasses
import functools
import sys
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgamma.errors import InputError
from jaxgamma.fitting.descent import Descent, advance, begin
from jaxgamma.fitting.objective import (
    Objective,
    objective_of,
    raveled,
    unidentified,
    with_fixed_part,
)
from jaxgamma.fitting.parametric import Parametric, edge_margin
from jaxgamma.fitting.search import FOR_FEW, Search, search_for
from jaxgamma.fitting.units import Gauge
from jaxgamma.model.arrays import require_count
from jaxgamma.model.mdp import MDP, unchecked
from jaxgamma.runtime.backend import certainly, host, in_jax, xp
from jaxgamma.runtime.compiling import bounded_jit
from jaxgamma.runtime.control import scan
from jaxgamma.runtime.placement import untransformed
from jaxgamma.solvers.discounted.admissibility import certify
from jaxgamma.text import counted

_MAX_STEPS = 2000
_CLEARLY = 10  # Times the slope that counts as flat.
_STRIDE = 25  # Steps between two reports of progress, or two chances to interrupt.
_WHY = (
    "The loss still falls toward a model with no utility. Add a penalty, or try another family.",
    "The loss on the validation evidence was lowest before the end, so that point was kept.",
    "It reached the step limit. Raise max_steps. If the parameters grow without end, as they do on "
    "choices with no noise, add a penalty.",
    "It stopped at a saddle that it could not leave. Start from other parameters.",
    "No step lowers the loss, though its slope is not 0. The loss may have a kink, as from max or "
    "abs, or too much rounding. Make it smooth, use float64, or pass an optimizer such as Adam.",
)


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
    _ending: Int[Array, "..."] | int = 4
    """Which of `_WHY` applies, if it did not converge."""

    def __repr__(self) -> str:
        if not isinstance(self.loss, jax.Array) or isinstance(self.loss, jax.core.Tracer):
            return f"Fit(loss={self.loss!r}, ...)"
        if self.loss.ndim:
            edge = f"{self.at_edge.sum()} at the edge of admissibility"
            return f"Fit: {self.converged.sum()} of {self.loss.size} converged, {edge}"
        failure = "at the edge of admissibility" if self.at_edge else "not converged"
        ending = "converged" if self.converged else failure
        steps = counted(int(self.steps), "step")
        why = [] if self.converged else textwrap.wrap(_WHY[int(self._ending)], 88)
        first = f"Fit: {ending} after {steps}, loss {self.loss:.8g}"
        return "\n  ".join([first, *why, str(self.mdp)])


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

    if not untransformed():
        found = _fit_as_one_program(search, max_steps, objective, params)
        return dataclasses.replace(found, params=with_fixed_part(found.params, given))

    # An optimiser of the user's is written in JAX, and may take very many cheap steps.
    in_numpy, report = search is FOR_FEW, _show if progress is True else progress
    with host():
        start = raveled(params)
    with host(in_numpy):
        state = begin(search, objective, start, max_steps)
    while not state.finished:
        with host(in_numpy):
            until = int(state.steps) + _STRIDE
            state = (advance if in_numpy else _advance)(search, objective, state, until)
        if report and state.steps:
            report(int(state.steps) - 1, float(state.best.loss))
    state = jax.device_get(state._replace(optimizer_state=None))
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
    with host():
        found = _conclude(objective, start, state)
    if found.at_edge:
        warnings.warn(
            "The fit ran to the edge of admissibility, beyond which no utility exists. The model "
            "may not suit the evidence, or the evidence may have no noise. A penalty can help.",
            stacklevel=2,
        )
    found = jax.device_put(dataclasses.replace(found, history=state.history[: state.steps]))
    return dataclasses.replace(found, params=with_fixed_part(found.params, given))


_advance = bounded_jit(advance, 1)


@functools.partial(bounded_jit, n_static=2)
def _fit_as_one_program(search: Search, max_steps: int, objective: Objective, params: Any) -> Fit:
    state = begin(search, objective, start := raveled(params), max_steps)
    return _conclude(objective, start, advance(search, objective, state, max_steps + 1))


def _show(step: int, loss: float) -> None:
    print(f"\rstep {step:,}: loss {loss:<16.10g}", end="", file=sys.stderr, flush=True)


def _raised(mdp: MDP, margins: Any) -> MDP:
    margin = xp.asarray(margins, mdp.reward.dtype) * edge_margin(mdp.reward.dtype)
    return unchecked(mdp, discount=mdp.discount * (1 + margin))


def _conclude(objective: Objective, start: Array, state: Descent) -> Fit:
    best, history, steps = state.best, state.history, xp.maximum(state.steps - 1, 0)
    is_last, shrunk_by = xp.bool(True), None if objective.penalty is None else "penalty"
    if objective.validation:
        is_last = (best.x == state.validated.x).all()
        best, shrunk_by = state.validated, shrunk_by or "validation"
    mdp, params = in_jax(objective.model_at, best.x)
    loss = best.loss
    if objective.validation or objective.batch_size:
        loss = xp.where(state.steps > 0, in_jax(objective, params), xp.inf)
    began, is_cut_short = (state.steps > 0) & is_last, state.steps == len(history)
    at_edge = state.blocked & ~state.gauge.is_flat() & began & ~is_cut_short
    at_edge |= _ran_to_the_edge(objective, start, best.x, loss, state.gauge)
    reasons = [at_edge, ~is_last, is_cut_short, state.gauge.is_flat()]  # In the order of `_WHY`.
    ending = xp.select(reasons, list(map(xp.int32, range(4))), xp.int32(4))
    converged = state.gauge.is_minimum() & began & ~at_edge
    padded = history[xp.minimum(xp.arange(len(history)), steps)]
    return Fit(mdp, params, loss, padded, converged, at_edge, steps, shrunk_by, ending)


def _ran_to_the_edge(
    objective: Objective, start: Array, x: Array, loss: Array, gauge: Gauge
) -> Array:
    def is_admissible(_: None, case: tuple[Array, Array]) -> tuple[None, Array]:
        mdp = _raised(in_jax(objective.model_at, case[0])[0], case[1])
        return None, in_jax(certify, mdp).admissible.all()

    cases = xp.stack([start, x, x]), np.array([True, True, False])
    had_room, has_room, admissible = scan(is_admissible, None, cases)[1]
    # A model that began near the edge, like one with a fixed γ of 0.999999, did not run to it.
    is_near = had_room & ~has_room
    if certainly(lambda: not is_near):
        return is_near
    return is_near & in_jax(_meets_edge, objective, x, loss, gauge, admissible)


@bounded_jit
def _meets_edge(
    objective: Objective, x: Array, loss: Array, gauge: Gauge, admissible: Array
) -> Array:
    """Whether the edge matters to this loss, which need not involve any infinite sum.

    The edge matters if a slightly larger discount makes the loss infinite or NaN, or clearly lowers
    the loss of a model that is still admissible.
    """
    mdp, params = objective.model_at(x)
    raised = objective.of_model(_raised(mdp, 1)) + objective.penalty_of(params)
    clearly = _CLEARLY * gauge.tolerance(loss) * edge_margin(mdp.reward.dtype)
    return ~jnp.isfinite(raised) | admissible & (raised < loss - clearly)
